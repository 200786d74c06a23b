package rails

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Diagnose says, for each interface of a namespace, how another in its subnet gets in its way.
func Diagnose(ns *netns.NS) map[string][]string {
	problems := map[string][]string{}
	_ = ns.Do(func() error { // a namespace that cannot be read has worse problems, which show elsewhere
		all, err := read()
		for _, r := range all {
			for _, other := range all {
				if problem := r.problemWith(other); problem != "" {
					problems[r.name] = append(problems[r.name], problem)
				}
			}
		}
		return err
	})
	return problems
}

// problemWith looks at IPv4 alone: IPv6 has neither fault.
func (r *rail) problemWith(other *rail) string {
	const strict = 1
	subnet, shared := r.sharedSubnet(other, netip.Addr.Is4)
	if !shared {
		return ""
	}
	if arpIgnore.effective(other.name) == 0 && arpFilter.effective(other.name) == 0 {
		return fmt.Sprintf("%s is in %v too, and answers ARP for %v, so peers reach that address only at times", other.name, subnet.Masked(), subnet.Addr())
	}
	filters := rpFilter.effective(r.name) == strict || arpFilter.effective(r.name) != 0
	if filters && r.repliesThrough(subnet) == other.index {
		return fmt.Sprintf("replies from %v are routed through %s, so rp_filter or arp_filter drops what arrives for it", subnet.Addr(), other.name)
	}
	return ""
}

// repliesThrough is the interface that an address's traffic to its own subnet leaves by.
func (r *rail) repliesThrough(subnet netip.Prefix) int {
	const tries = 64
	peer := subnet.Masked().Addr()
	for range tries {
		peer = peer.Next()
		routes, _ := netlink.RouteGetWithOptions(peer.AsSlice(), &netlink.RouteGetOptions{SrcAddr: subnet.Addr().AsSlice()})
		// The pod's own addresses are reached over loopback.
		if subnet.Contains(peer) && len(routes) > 0 && routes[0].Type != unix.RTN_LOCAL {
			return routes[0].LinkIndex
		}
	}
	return r.index
}
