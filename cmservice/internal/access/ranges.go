package access

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Here an address is a GID, in the form of an IPv6 address. IPv4 is the range ::ffff:0:0/96.
var (
	// Everything has all GIDs.
	Everything = netip.MustParsePrefix("::/0")
	ipv4       = netip.MustParsePrefix("::ffff:0:0/96")
)

// OpenRanges has exactly the GIDs for which AllowsPeer holds, in order. On InfiniBand it takes each
// for the peer's IP address too.
//
// It evaluates nothing itself. The policies say at which addresses their verdicts can change,
// and AllowsPeer is asked about the first address of each stretch between two of those.
func (r *Rules) OpenRanges() (open []netip.Prefix) {
	edges := r.edges()
	// first begins the run of allowed stretches that we are in. It is not valid between runs.
	var first netip.Addr
	for _, edge := range edges {
		isAllowed := r.AllowsPeer(Peer{GID: mad.GID(edge.As16()), IP: edge.Unmap()})
		switch {
		case isAllowed && !first.IsValid():
			first = edge
		case !isAllowed && first.IsValid():
			open = netipx.IPRangeFrom(first, edge.Prev()).AppendPrefixes(open)
			first = netip.Addr{}
		}
	}
	if first.IsValid() {
		open = netipx.IPRangeFrom(first, netipx.PrefixLastIP(Everything)).AppendPrefixes(open)
	}
	return open
}

// edges is sorted, and begins with the first GID.
func (r *Rules) edges() []netip.Addr {
	ranges := slices.Concat([]netip.Prefix{Everything, ipv4}, r.Agent.Ranges(), r.Network.Ranges())
	if r.Labels != nil {
		ranges = append(ranges, r.Labels.Ranges(r.Pod, r.IfName)...)
	}
	for _, own := range r.Link.Addresses {
		ranges = append(ranges, netip.PrefixFrom(netip.AddrFrom16(own.GID), 128))
	}
	edges := make([]netip.Addr, 0, 2*len(ranges))
	for _, prefix := range ranges {
		first := netip.AddrFrom16(prefix.Masked().Addr().As16())
		last := netip.AddrFrom16(netipx.PrefixLastIP(prefix).As16())
		edges = append(edges, first)
		if last.Next().IsValid() {
			edges = append(edges, last.Next())
		}
	}
	slices.SortFunc(edges, netip.Addr.Compare)
	return slices.Compact(edges)
}
