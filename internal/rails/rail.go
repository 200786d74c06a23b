package rails

import (
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
)

// rail is an interface, with its routable addresses.
type rail struct {
	name    string
	index   int
	subnets []netip.Prefix
	// routes are the main table's through it.
	routes []netlink.Route
}

// contains reports whether an address is on one of the rail's subnets.
func (r *rail) contains(ip net.IP) bool {
	a, _ := netip.AddrFromSlice(ip)
	return slices.ContainsFunc(r.subnets, func(subnet netip.Prefix) bool { return subnet.Contains(a.Unmap()) })
}

// sharedSubnet is one of r's subnets that overlaps one of other's, and passes the filter.
func (r *rail) sharedSubnet(other *rail, filter func(netip.Addr) bool) (netip.Prefix, bool) {
	for _, subnet := range r.subnets {
		if r != other && filter(subnet.Addr()) && slices.ContainsFunc(other.subnets, subnet.Overlaps) {
			return subnet, true
		}
	}
	return netip.Prefix{}, false
}

func (r *rail) overlaps(other *rail) bool {
	if _, shared := r.sharedSubnet(other, netip.Addr.IsValid); shared || r == other {
		return shared
	}
	return slices.ContainsFunc(r.routes, func(mine netlink.Route) bool {
		return mine.Gw != nil && slices.ContainsFunc(other.routes, func(theirs netlink.Route) bool {
			return theirs.Gw != nil && prefixOf(theirs.Dst) == prefixOf(mine.Dst)
		})
	})
}

func prefixOf(n *net.IPNet) netip.Prefix {
	if n == nil {
		return netip.Prefix{}
	}
	ip, _ := netip.AddrFromSlice(n.IP)
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(ip.Unmap(), bits)
}
