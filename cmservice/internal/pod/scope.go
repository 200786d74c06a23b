package pod

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// linkState is where a scope is in its life.
//
//	       the link is found           its ports open
//	down ─────────────────▶ suspended ◀──────────────▶ serving
//	 ▲                          │     they fail to open    │
//	 └──── the link is gone ────┴──────────────────────────┤
//	                                                Detach ▼
//	                        removed ◀── peers are told ── draining
type linkState uint8

const (
	// down has no link, and so no connections.
	down linkState = iota
	// suspended keeps its connections, though it may have no port for their messages.
	// After a restart a scope starts here, with the link that the journal has.
	suspended
	serving
	// draining only disconnects.
	draining
)

// scope is one attachment: a pod's port in one partition.
type scope struct {
	record.Attachment
	id    cep.PortID
	state linkState
	// problem says why the scope is down or suspended, if anything has gone wrong.
	problem error
	// qp1Failed is from the last look at the link.
	qp1Failed bool
	// judge is the network's policy.
	judge *policy.Judge
	peers *discovery.Table

	// link is nil exactly while the scope is down. Nobody changes what it points at.
	link   *gsi.Link
	limits gsi.Limits
	// lost has addresses that have no GID just now, whose connections are to outlast
	// that. Nothing is sent or received for them: their index may be another pod's.
	lost []gsi.Address
	// standard means that the port has the standard CM class.
	standard bool
	// noKernel says why the kernel's CM cannot be used, or is nil.
	noKernel error
	// classes has what the kernel's CM last said of each source address.
	classes map[netip.Addr]qos.Classes

	// retired has the counts of its earlier links, and cleared what each viewer last cleared.
	retired cep.Counters
	cleared [NumViewers]cep.Counters

	drain drain
}

// PortOf is the name that an attachment's scope has, in every release.
func PortOf(k record.Key) cep.PortID {
	hash := k.Hash()
	return cep.PortID(binary.BigEndian.Uint32(hash[:])) | 1
}

func (p *Pod) scope(id cep.PortID) *scope {
	for _, s := range p.scopes {
		if s.id == id {
			return s
		}
	}
	return nil
}

// linkedScope is nil for a scope that is gone or down.
func (p *Pod) linkedScope(id cep.PortID) *scope {
	if s := p.scope(id); s != nil && s.link != nil {
		return s
	}
	return nil
}

// takesConnections reports whether the scope's addresses can be bound and dialled from.
func (s *scope) takesConnections() bool { return s.state == serving || s.state == suspended }

// Attach adds a scope, which is down until it is Surveyed. An attachment that is put
// again keeps its connections if its network is the same.
type Attach struct {
	Attachment *record.Attachment
	// Stored is what the last agent knew of the link, if anything.
	Stored *StoredScope
}

func (in Attach) apply(p *Pod) {
	at := in.Attachment
	s := p.scope(PortOf(at.Key))
	if s != nil && (s.state == draining || !s.sameNetwork(at)) {
		p.removeScope(s)
		s = nil
	}
	if s == nil {
		s = &scope{id: PortOf(at.Key), standard: true, peers: discovery.New(p.cfg.Discovery), classes: map[netip.Addr]qos.Classes{}}
		p.scopes = append(p.scopes, s)
	}
	s.Attachment, s.judge = *at, policy.NewJudge(at.Policy)
	if warning := s.fallback(); warning != "" {
		p.cfg.Log.Warn(warning)
		p.noteFailure(nodeapi.Failure{Cause: nodeapi.CauseNoDevice, Interface: s.IfName, PKey: s.PKey, Reason: warning})
	}
	if in.Stored != nil && in.Stored.Link != nil {
		s.link, s.limits, s.standard, s.state = in.Stored.Link, in.Stored.limits, in.Stored.standard, suspended
		p.usePort(s)
	}
	p.saveScope(s)
}

func (s *scope) sameNetwork(at *record.Attachment) bool {
	return s.Key == at.Key && (s.PKey == at.PKey || s.OwnPKey && at.OwnPKey) && s.RDMADevice == at.RDMADevice
}

// fallback says that a PCI function was asked for and RDMA cannot be had on it, or is empty.
func (s *scope) fallback() string {
	if _, err := sysfs.ParsePCI(s.DeviceID); err != nil || s.RDMADevice != "" {
		return ""
	}
	return fmt.Sprintf("%s (%s) has no RDMA device, so it uses the udp transport, which sets connections up but has no QPs", s.IfName, s.DeviceID)
}

// deviceName follows a rename.
func (s *scope) deviceName() string {
	if s.link != nil {
		return s.link.Device
	}
	return s.RDMADevice
}

func (s *scope) port() cep.Port {
	l := s.link
	return cep.Port{ID: s.id, Adapter: l.Adapter, Num: l.PortNum, PKey: l.Granted, PKeyIndex: l.PKeyIndex, LID: l.LID,
		Ethernet: l.Ethernet, Addresses: s.addresses(), MTU: l.MTU, AckDelay: s.limits.AckDelay, Version: s.firstVersion(),
		MaxResponderResources: s.limits.ResponderResources, MaxInitiatorDepth: s.limits.InitiatorDepth}
}

func (s *scope) addresses() (all []cep.Address) {
	for _, a := range slices.Concat(s.link.Addresses, s.lost) {
		all = append(all, cep.Address(a))
	}
	return all
}

// followDevices tells librdmacm's side what the pod has now. It must hear before cep does.
func (p *Pod) followDevices() {
	p.devices = nil
	for _, s := range p.scopes {
		if l := s.link; s.takesConnections() {
			p.devices = append(p.devices, ucma.Device{Port: s.id, Adapter: l.Adapter, Index: l.DeviceIndex, IfIndex: l.IfIndex,
				PortNum: l.PortNum, PKey: l.Granted, PKeyIndex: l.PKeyIndex, Ethernet: l.Ethernet, Addresses: s.addresses()})
		}
	}
	p.forgetRoutes()
	p.ids.Review()
}

func (p *Pod) removeScope(s *scope) {
	p.takeDown(s)
	p.retired.Add(&s.retired)
	p.removed = append(p.removed, s)
	p.scopes = slices.DeleteFunc(slices.Clone(p.scopes), func(other *scope) bool { return other == s })
	p.records.Store(journal.Scope, uint64(s.id), nil)
	p.ready.Links = append(p.ready.Links, LinkChange{Port: s.id, Removed: true})
	p.cfg.Log.Info("detached", zap.String("interface", s.IfName))
}
