package pod

import (
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// The methods here change nothing, and return nothing that the core will change.

// View lists the pod's scopes and counts.
func (p *Pod) View() nodeapi.Pod {
	usage := p.cm.Usage()
	v := nodeapi.Pod{Identity: p.cfg.Identity, Endpoints: usage.Endpoints, Listeners: usage.Listeners, Clients: len(p.clients)}
	for _, s := range p.scopes {
		v.Scopes = append(v.Scopes, s.view())
	}
	for _, m := range p.ids.Memberships() {
		v.Groups = append(v.Groups, m.Group)
	}
	return v
}

// Scope reports false if there is none.
func (p *Pod) Scope(port cep.PortID) (nodeapi.Scope, bool) {
	if s := p.scope(port); s != nil {
		return s.view(), true
	}
	return nodeapi.Scope{}, false
}

// HasScope reports whether any scope's partition matches.
func (p *Pod) HasScope(match func(mad.PKey) bool) bool {
	return slices.ContainsFunc(p.scopes, func(s *scope) bool { return match(s.PKey) })
}

func (s *scope) view() nodeapi.Scope {
	v := nodeapi.Scope{Interface: s.IfName, Network: s.Network, DeviceID: s.DeviceID, RDMADevice: s.deviceName(),
		PKey: s.PKey, Fallback: s.fallback(), Addresses: []nodeapi.Address{}}
	if s.problem != nil {
		v.Problem = s.problem.Error()
	} else if s.qp1Failed {
		v.Problem = s.explainQP1()
	}
	l := s.link
	if l == nil {
		return v
	}
	v.Transport, v.WireMode, v.OtherPeers = string(l.Transport), s.wireMode(), s.otherPeers()
	v.PKey, v.PKeyIndex, v.LID, v.Up = l.Granted, l.PKeyIndex, l.LID, l.Up
	v.InfiniBand = !l.Ethernet
	if l.Device != "" {
		v.Port, v.VerbsNode = l.PortNum, l.VerbsNode
	}
	if s.HasTrafficClass || s.TrafficClass != 0 {
		v.TrafficClass = new(s.TrafficClass)
	}
	if s.noKernel != nil {
		v.NoKernelCM = s.noKernel.Error()
	}
	for _, a := range l.Addresses {
		v.Addresses = append(v.Addresses, nodeapi.Address{IP: a.IP, GID: a.GID, GIDIndex: a.Index, VLAN: l.VLANs[a.IP].IfName})
	}
	return v
}

// Listeners lists the listeners and SIDR registrations.
func (p *Pod) Listeners() (all []nodeapi.Listener) {
	for _, l := range p.cm.Listeners() {
		v := nodeapi.Listener{Identity: p.cfg.Identity, State: cm.Listen, ServiceID: l.ServiceID, Service: l.ServiceID.String(),
			Address: "*", Backlog: l.Backlog, Pending: l.Pending, Process: p.processOf(l.Owner), CMs: []nodeapi.CM{nodeapi.CEP}}
		if p.kernel.bridge.Listeners.Hears(l.ServiceID) {
			v.CMs = append(v.CMs, nodeapi.Kernel)
		}
		if l.Datagram {
			v.State = cm.Registered
		}
		if l.LocalIP.IsValid() {
			v.Address = l.LocalIP.String()
		} else if !l.LocalGID.IsZero() {
			v.Address = l.LocalGID.String()
		}
		all = append(all, v)
	}
	return all
}

// Sighting is a connection at one moment. Formatting it is left to another goroutine.
type Sighting struct {
	Info     cm.Info
	version  mad.Version
	started  time.Time
	identity *nodeapi.Identity
	ifName   string
}

func (p *Pod) sight(snap *cep.Snapshot) Sighting {
	var ifName string
	if s := p.scope(snap.Port); s != nil {
		ifName = s.IfName
	}
	return p.cfg.sight(snap, ifName)
}

func (c *Config) sight(snap *cep.Snapshot, ifName string) Sighting {
	v := Sighting{Info: snap.Info, version: snap.Version, started: c.wallClock(snap.Born), identity: &c.Identity, ifName: ifName}
	if snap.Version == cep.Delegated {
		v.Info.RemoteID = 0 // it only stands in for the peer's
	}
	return v
}

// Interface names the scope that the connection is on.
func (s *Sighting) Interface() string { return s.ifName }

// Conn is the sighting as the node API has it.
func (s *Sighting) Conn() nodeapi.Conn {
	i, role := &s.Info, "passive"
	if i.Active {
		role = "active"
	}
	return nodeapi.Conn{ID: nodeapi.ConnID(i.LocalID), Identity: *s.identity, Interface: s.ifName, State: i.State, Role: role,
		Transport: i.Transport.String(), PKey: i.Primary.PKey,
		Local: addressOf(i.Local, i.Primary.LocalGID), Remote: addressOf(i.Remote, i.Primary.RemoteGID),
		LocalQPN: i.LocalQPN, RemoteQPN: i.RemoteQPN, LocalCommID: i.LocalID, RemoteCommID: i.RemoteID, Started: s.started,
		CM: carrierName(s.version)}
}

func addressOf(ip netip.AddrPort, gid mad.GID) string {
	if ip.IsValid() {
		return ip.String()
	}
	return gid.String()
}

// Conns appends the connections in some slots, from the first. next is zero after the last slot.
func (p *Pod) Conns(into []Sighting, first cep.Slot, slots int) (_ []Sighting, next cep.Slot) {
	for next = first; next < first+cep.Slot(slots); next++ {
		if next > p.cm.Slots() {
			return into, 0
		}
		if snap, _ := p.cm.Inspect(next); snap.Info.LocalID != 0 {
			into = append(into, p.sight(&snap))
		}
	}
	return into, next
}

// Describe finds a connection, live or lately ended. The ending has the story, and a
// live endpoint the latest state and messages.
func (p *Pod) Describe(id mad.CommID) (d nodeapi.Description, found bool) {
	snap, live := p.cm.Lookup(id)
	e := p.endingOf(id)
	switch {
	case live && e != nil:
		d = p.cfg.describe(&snap, &e.scope, e.process)
		d.Outcome = p.cfg.explain(e)
	case live:
		here := p.snapshotScope(snap.Port)
		d = p.cfg.describe(&snap, &here, p.processOf(snap.Owner))
	case e != nil:
		d = p.cfg.describeEnding(e)
	}
	return d, live || e != nil
}

func (c *Config) describe(snap *cep.Snapshot, at *scopeSnapshot, process nodeapi.Process) nodeapi.Description {
	seen := c.sight(snap, at.ifName)
	d := nodeapi.Description{Conn: seen.Conn(), Attributes: seen.Info.Connection, RDMADevice: at.device, WireMode: modeName(snap.Version), Process: process}
	for _, rung := range snap.Ladder() {
		d.Ladder = append(d.Ladder, nodeapi.Rung{Seconds: rung.After.Seconds(), Message: rung.Message.String(), Sent: rung.Sent, Count: rung.Count})
	}
	return d
}

func (c *Config) describeEnding(e *ending) nodeapi.Description {
	d := c.describe(&e.snapshot, &e.scope, e.process)
	d.State, d.Outcome = cm.Idle, c.explain(e)
	return d
}

// Break is an operator's disconnect.
type Break struct {
	ID mad.CommID
	// Done is set if the connection was established, and some client's.
	Done bool
}

func (in *Break) apply(p *Pod) {
	snap, _ := p.cm.Lookup(in.ID)
	err := p.cm.Break(snap.Handle, cep.ByOperator)
	in.Done = err == nil
}
