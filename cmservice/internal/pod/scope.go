package pod

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos"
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
//	 ▲                          │  they fail, or no P_Key  │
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

	// link is nil exactly while the scope is down. Nobody changes what it points at.
	link   *gsi.Link
	limits gsi.Limits
	// lastLink is the one that it had before it was last taken down.
	lastLink *gsi.Link
	// lost has addresses that have no GID just now, whose connections are to outlast
	// that. Nothing is sent or received for them: their index may be another pod's.
	lost []gsi.Address
	// standard means that the port has the standard CM class.
	standard bool
	// besideIWARP is from the last look at the link.
	besideIWARP bool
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

// takesConnections reports whether the scope's addresses can be bound and dialled from.
func (s *scope) takesConnections() bool { return s.state == serving || s.state == suspended }

func (s *scope) sameNetwork(at *record.Attachment) bool {
	samePartition := s.PKey == at.PKey || (s.OwnPKey && at.OwnPKey)
	return s.Key == at.Key && samePartition && s.RDMADevice == at.RDMADevice
}

// withoutRDMA says that a PCI function was asked for and RDMA cannot be had on it, or is empty.
func (s *scope) withoutRDMA() string {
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

// ways is the scope as the carrier sees it. Whoever changes what this reads must tell the carrier.
func (s *scope) ways() carrier.Port {
	return carrier.Port{ID: s.id, Link: s.link, Open: s.takesConnections(), Standard: s.standard, BesideIWARP: s.besideIWARP, NoKernel: s.noKernel}
}

func (s *scope) port() cep.Port {
	l := s.link
	return cep.Port{ID: s.id, Adapter: l.Adapter, Num: l.PortNum, PKey: l.Granted, PKeyIndex: l.PKeyIndex, LID: l.LID,
		Ethernet: l.Ethernet, Addresses: s.addresses(), MTU: l.MTU, AckDelay: s.limits.AckDelay, Version: s.ways().FirstVersion(),
		AgentsUseStandard:     l.Transport == gsi.UDP,
		MaxResponderResources: s.limits.ResponderResources, MaxInitiatorDepth: s.limits.InitiatorDepth}
}

func (s *scope) addresses() (all []cep.Address) {
	for _, a := range slices.Concat(s.link.Addresses, s.lost) {
		all = append(all, cep.Address(a))
	}
	return all
}

func (s *scope) view() nodeapi.Scope {
	v := nodeapi.Scope{Interface: s.IfName, Network: s.Network, DeviceID: s.DeviceID, RDMADevice: s.deviceName(),
		PKey: s.PKey, Fallback: s.withoutRDMA(), Addresses: []nodeapi.Address{}}
	if s.problem != nil {
		v.Problem = s.problem.Error()
	} else if s.qp1Failed {
		v.Problem = s.explainQP1()
	}
	l := s.link
	if l == nil {
		return v
	}
	v.Transport, v.WireMode, v.OtherPeers = string(l.Transport), s.ways().WireMode(), s.ways().OtherPeers()
	v.PKey, v.PKeyIndex, v.LID, v.Up = l.Granted, l.PKeyIndex, l.LID, l.Up && !errors.Is(s.problem, gsi.ErrNotReady)
	v.InfiniBand, v.NoCarrier, v.DEVX = !l.Ethernet, !l.Ethernet && !l.Carrier, l.HasDEVX()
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
		v.Addresses = append(v.Addresses, nodeapi.Address{IP: a.IP, GID: a.GID, GIDIndex: a.Index, Interface: l.Others[a.IP].IfName})
	}
	return v
}

func (s *scope) explainQP1() string {
	return fmt.Sprintf("QP 1 of %s is in the error state, so no CM can set up or end a connection there; "+
		"only making the device anew mends that: delete the pod, and if the device is shared, reload its driver", s.deviceName())
}

// lostWith lists the addresses that a link has lost only for the time being: one
// that is down has no GIDs.
func (s *scope) lostWith(link *gsi.Link) []gsi.Address {
	return slices.DeleteFunc(slices.Concat(s.link.Addresses, s.lost), func(old gsi.Address) bool {
		removed := link.Up && !slices.Contains(link.Missing, old.IP)
		return removed || slices.ContainsFunc(link.Addresses, func(a gsi.Address) bool { return a.IP == old.IP })
	})
}

// pathOf leads back to a message's sender.
func (s *scope) pathOf(in *gsi.Datagram) cm.Path {
	path := cm.Path{LocalGID: in.LocalGID, RemoteGID: in.RemoteGID, SL: in.SL, TrafficClass: cmp.Or(in.TrafficClass, s.TrafficClass)}
	if !s.link.Ethernet {
		path.LocalLID, path.RemoteLID = s.link.LID, in.RemoteLID
	}
	if in.Global {
		path.HopLimit = cmp.Or(s.HopLimit, gsi.DefaultHopLimit)
	}
	return path
}

// hopLimit is what the kernel will give the QP, which takes it from the route.
func (s *scope) hopLimit(hop gsi.Hop, to netip.Addr) uint8 {
	if to.Unmap().Is4() {
		return cmp.Or(hop.HopLimit, s.HopLimit, s.link.HopLimit4)
	}
	return cmp.Or(hop.HopLimit, s.HopLimit, s.link.HopLimit6)
}
