package gate

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/subnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
)

// nic is one of the pod's interfaces, and what its rules come to.
type nic struct {
	access.Rules
	// open is the rules' OpenRanges.
	open []netip.Prefix
	// audited is set for an InfiniBand interface that only policies in audit mode restrict. It has them as if they were in force.
	audited *nic
	// peers has the InfiniBand ports that have been found and are allowed. isSearched means that those are all there are.
	peers      []subnet.Entry
	isSearched bool
}

func newNIC(rules *access.Rules) *nic {
	n := &nic{Rules: *rules, open: rules.OpenRanges()}
	if n.isInfiniBand() && !n.isRestricted() && len(rules.Audited()) > 0 {
		if written := newNIC(rules.AsWritten()); written.isRestricted() {
			n.audited = written
		}
	}
	return n
}

// searched has the rules by which InfiniBand peers are looked for, or is nil. Audit mode must know the peers that the gate would.
func (n *nic) searched() *nic {
	if n.isInfiniBand() && n.isRestricted() {
		return n
	}
	return n.audited
}

func (n *nic) isRestricted() bool { return !slices.Equal(n.open, []netip.Prefix{access.Everything}) }

func (n *nic) device() rdmadev.Index { return rdmadev.Index(n.Link.DeviceIndex) }

// hasPort is false for an interface whose link has never been seen. Only its device is known.
func (n *nic) hasPort() bool { return n.Link.PortNum != 0 }

func (n *nic) isInfiniBand() bool { return n.hasPort() && !n.Link.Ethernet }

func (n *nic) sharesPortWith(other *nic) bool {
	return n != other && n.device() == other.device() && n.Link.PortNum == other.Link.PortNum
}

// layout is all of a pod's interfaces. It says what the kernel's maps are to hold.
type layout []*nic

func (l layout) isRestricted() bool { return slices.ContainsFunc(l, (*nic).isRestricted) }

func (l layout) on(device rdmadev.Index) layout {
	return slices.DeleteFunc(slices.Clone(l), func(n *nic) bool { return n.device() != device })
}

// isBySource reports that, on one device, only the source address can say whose rules apply.
func (l layout) isBySource() bool {
	for _, n := range l {
		if n.Link.Ethernet && slices.ContainsFunc(l, n.sharesPortWith) {
			return true
		}
	}
	return false
}

// devices has an entry for each.
func (l layout) devices() (all []bpf.Device) {
	for _, n := range l {
		if !slices.ContainsFunc(all, func(d bpf.Device) bool { return d.Index == n.device() }) {
			all = append(all, l.on(n.device()).describeDevice())
		}
	}
	return all
}

// describeDevice takes the interfaces of one. A datagram QP or a DEVX context can serve any of them.
func (l layout) describeDevice() bpf.Device {
	d := bpf.Device{Index: l[0].device(), IsRestricted: l.isRestricted()}
	d.BySource = d.IsRestricted && l.isBySource()
	d.RefusesDatagramQPs = d.IsRestricted
	for _, n := range l {
		if n.isInfiniBand() {
			d.InfiniBandPorts = append(d.InfiniBandPorts, n.Link.PortNum)
		}
		if n.ExplainShut() == "" {
			d.RefusesDatagramQPs = false
		}
		if n.isRestricted() && n.Link.HasDEVX() && !n.AllowsDEVX {
			d.RefusesDEVX = true
		}
	}
	return d
}

// openRanges has those of the restricted devices, up to bpf.MaxOpen.
func (l layout) openRanges() (all map[bpf.OpenRange]access.Peer, isCut bool) {
	all = map[bpf.OpenRange]access.Peer{}
	add := func(r bpf.OpenRange, peer access.Peer) {
		_, isKnown := all[r]
		switch {
		case isKnown:
		case len(all) < bpf.MaxOpen:
			all[r] = peer
		default:
			isCut = true
		}
	}
	for _, n := range l {
		siblings := l.on(n.device())
		if !siblings.isRestricted() || !n.hasPort() {
			continue
		}
		for _, source := range n.sources(siblings.isBySource()) {
			n.eachRange(source, add)
		}
	}
	return all, isCut
}

func (n *nic) sources(bySource bool) (indexes []uint8) {
	if !bySource {
		return []uint8{0}
	}
	for _, a := range n.Link.Addresses {
		indexes = append(indexes, a.Index)
	}
	return indexes
}

func (n *nic) eachRange(source uint8, visit func(bpf.OpenRange, access.Peer)) {
	at := func(lid mad.LID, gid mad.GID, bits int) bpf.OpenRange {
		to := access.Destination{Device: n.device(), Port: n.Link.PortNum, LID: lid, GID: gid}
		return bpf.OpenRange{Target: bpf.Target{Destination: to, Source: source}, GIDBits: bits}
	}
	const wholeGID = 128
	switch {
	case !n.isRestricted():
		visit(at(0, mad.GID{}, bpf.AnyPeer), access.Peer{})
	case n.Link.Ethernet:
		for _, p := range n.open {
			visit(at(0, p.Addr().As16(), p.Bits()), access.Peer{})
		}
	default:
		for _, entry := range n.withItself() {
			visit(at(entry.LID, entry.GID, wholeGID), entry.Peer)
			if !entry.NeedsGID {
				visit(at(entry.LID, mad.GID{}, wholeGID), entry.Peer)
			}
		}
	}
}

// withItself has the InfiniBand peers, and the interface's own port. One that shares its LID cannot send without a GID.
func (n *nic) withItself() []subnet.Entry {
	if len(n.Link.Addresses) == 0 {
		return n.peers
	}
	own := subnet.Entry{Peer: access.Peer{GID: n.Link.Addresses[0].GID}, LID: n.Link.LID}
	return append([]subnet.Entry{own}, n.peers...)
}

// carrying has the interfaces whose rules apply to a target. Any one of them can allow it.
func (l layout) carrying(target bpf.Target) layout {
	siblings := l.on(target.Device)
	bySource := siblings.isBySource()
	return slices.DeleteFunc(siblings, func(n *nic) bool {
		hasSource := !bySource || slices.ContainsFunc(n.Link.Addresses, func(a gsi.Address) bool { return a.Index == target.Source })
		return n.Link.PortNum != target.Port || !hasSource
	})
}

// identify gives the peer that a target is. On InfiniBand it knows only the allowed ones.
func (n *nic) identify(to access.Destination) (peer access.Peer, found bool) {
	if n.Link.Ethernet {
		return access.Peer{GID: to.GID}, true
	}
	isAt := func(e subnet.Entry) bool {
		return e.LID == to.LID && (e.GID == to.GID || (to.GID.IsZero() && !e.NeedsGID))
	}
	if at := slices.IndexFunc(n.peers, isAt); at >= 0 {
		return n.peers[at].Peer, true
	}
	isOwn := to.LID == n.Link.LID && (to.GID.IsZero() || n.IsOwn(to.GID))
	if isOwn && len(n.Link.Addresses) > 0 {
		return access.Peer{GID: n.Link.Addresses[0].GID}, true
	}
	return peer, false
}

// identifyOr falls back on the peer that an InfiniBand destination was earlier, unless that is zero.
func (n *nic) identifyOr(to access.Destination, earlier access.Peer) (peer access.Peer, found bool) {
	peer, found = n.identify(to)
	if found {
		return peer, true
	}
	return earlier, earlier != access.Peer{}
}

// first is nil if there is none.
func (l layout) first() *nic {
	if len(l) == 0 {
		return nil
	}
	return l[0]
}

// peerAt is zero unless some interface knows an InfiniBand destination.
func (l layout) peerAt(to access.Destination) access.Peer {
	for _, n := range l {
		peer, found := n.identify(to)
		if found && n.isInfiniBand() {
			return peer
		}
	}
	return access.Peer{}
}

// nameOf is empty unless policy by label knows the pod that has an address.
func (l layout) nameOf(address netip.Addr) string {
	for _, n := range l {
		if n.Labels != nil {
			return n.NamePeer(address)
		}
	}
	return ""
}

func (l layout) isQuarantined() bool { return len(l) > 0 && l[0].IsQuarantined }
