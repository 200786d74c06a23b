package pod

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// The methods here change nothing, and return nothing that the core will change.

// View lists the pod's scopes and counts.
func (p *Pod) View() nodeapi.Pod {
	usage := p.cm.Usage()
	v := nodeapi.Pod{Identity: p.cfg.Identity, Endpoints: usage.Endpoints, Listeners: usage.Listeners, Clients: len(p.clients.byOwner),
		Quarantined: p.policies.IsQuarantined}
	for _, s := range p.scopes.all {
		scope, rules := s.view(), p.policies.rulesOf(s)
		scope.Audited = rules.Audited()
		v.Scopes = append(v.Scopes, scope)
	}
	for _, m := range p.ids.Memberships() {
		v.Groups = append(v.Groups, m.Group)
	}
	return v
}

// Scope reports false if there is none.
func (p *Pod) Scope(port cep.PortID) (nodeapi.Scope, bool) {
	if s := p.scopes.find(port); s != nil {
		return s.view(), true
	}
	return nodeapi.Scope{}, false
}

// HasScope reports whether any scope's partition matches.
func (p *Pod) HasScope(match func(mad.PKey) bool) bool {
	return slices.ContainsFunc(p.scopes.all, func(s *scope) bool { return match(s.PKey) })
}

// Listeners lists the listeners and SIDR registrations.
func (p *Pod) Listeners() (all []nodeapi.Listener) {
	for _, l := range p.cm.Listeners() {
		v := nodeapi.Listener{Identity: p.cfg.Identity, State: cm.Listen, ServiceID: l.ServiceID, Service: l.ServiceID.String(),
			Address: "*", Backlog: l.Backlog, Pending: l.Pending, Process: p.clients.processOf(l.Owner), CMs: []nodeapi.CM{nodeapi.CEP}}
		if p.carrier.KernelListens(l.ServiceID) {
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

// Conns appends the connections in some slots, from the first. next is zero after the last slot.
func (p *Pod) Conns(into []history.Sighting, first cep.Slot, slots int) (_ []history.Sighting, next cep.Slot) {
	for next = first; next < first+cep.Slot(slots); next++ {
		if next > p.cm.Slots() {
			return into, 0
		}
		if snap, _ := p.cm.Inspect(next); snap.Info.LocalID != 0 {
			into = append(into, p.reporter.sight(&snap))
		}
	}
	return into, next
}

// Describe finds a connection, live or lately ended.
func (p *Pod) Describe(id mad.CommID) (d nodeapi.Description, found bool) {
	snap, live := p.cm.Lookup(id)
	if !live {
		return p.history.DescribeEnded(id)
	}
	return p.history.DescribeLive(&snap, new(p.reporter.side(snap.Port, snap.Owner))), true
}

// Past copies the last endings.
func (p *Pod) Past() *history.Past { return p.history.Past() }

// ClosedQPs has those of the endings that the pod remembers.
func (p *Pod) ClosedQPs() map[history.ClosedQP]bool { return p.history.ClosedQPs() }

// NamePeer is empty unless the controller has said whose an address is.
func (p *Pod) NamePeer(ifName string, address netip.Addr) string {
	return p.reporter.namePeer(ifName, address)
}
