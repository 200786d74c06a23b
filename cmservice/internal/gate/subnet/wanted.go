package subnet

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// The limits of one interface.
const (
	// MaxPeers bounds the addresses that are asked for, and the peers that are known.
	MaxPeers = 4096
	// maxIPv6 of those addresses may be IPv6. Each takes an entry of the kernel's neighbour table.
	maxIPv6 = 256
)

// wanted has the addresses to ask for.
type wanted struct {
	// ips are found by ARP or neighbour discovery. gids are peers that a policy names so.
	ips  []netip.Addr
	gids []mad.GID
	// isCut means that policy allows more addresses on the link than are asked for.
	isCut bool
}

// wantedOf takes the allowed ranges as GIDs, the interface's addresses with their subnets, and its port's GID.
// The narrowest ranges go first, since those are most likely to be somebody's.
func wantedOf(open, onLink []netip.Prefix, own mad.GID) (w wanted) {
	portGIDs := netip.PrefixFrom(netip.AddrFrom16(own), 64).Masked()
	var allowsGIDRange bool
	var ranges []netip.Prefix
	for _, p := range open {
		switch {
		case !p.Overlaps(portGIDs):
		case p.Bits() >= 120:
			w.addGIDs(p, own)
			continue
		default:
			allowsGIDRange = true
		}
		ranges = append(ranges, p)
	}
	slices.SortStableFunc(ranges, func(a, b netip.Prefix) int { return cmp.Compare(b.Bits(), a.Bits()) })
	// Whoever is on the link may have an allowed GID.
	if allowsGIDRange {
		ranges = append(ranges, netip.PrefixFrom(netip.IPv6Unspecified(), 0))
	}
	seen := map[netip.Addr]bool{}
	for _, subnet := range onLink {
		seen[subnet.Addr()] = true
	}
	for _, p := range ranges {
		for _, subnet := range onLink {
			w.addIPs(within(p, subnet.Masked()), seen)
		}
	}
	return w
}

// within is the part of a range of GIDs that is in a subnet, as IP addresses. It is not valid if there is none.
func within(gids, subnet netip.Prefix) netip.Prefix {
	const mappedBits = 96
	if !subnet.Addr().Is4() {
		if !gids.Overlaps(subnet) || subnet.Addr().IsLinkLocalUnicast() {
			return netip.Prefix{}
		}
		return narrower(gids, subnet)
	}
	mapped := netip.PrefixFrom(netip.AddrFrom16(subnet.Addr().As16()), mappedBits+subnet.Bits())
	if !gids.Overlaps(mapped) {
		return netip.Prefix{}
	}
	part := narrower(gids, mapped)
	return netip.PrefixFrom(part.Addr().Unmap(), part.Bits()-mappedBits)
}

func narrower(a, b netip.Prefix) netip.Prefix {
	if a.Bits() > b.Bits() {
		return a
	}
	return b
}

func (w *wanted) isFull() bool { return len(w.ips)+len(w.gids) >= MaxPeers }

func (w *wanted) addGIDs(p netip.Prefix, own mad.GID) {
	for a := p.Addr(); p.Contains(a); a = a.Next() {
		if w.isFull() {
			w.isCut = true
			return
		}
		if a.As16() != own {
			w.gids = append(w.gids, a.As16())
		}
	}
}

// addIPs passes over an IPv6 range that is too wide to search, as a whole subnet is. Its peers are found by their IPv4 addresses, if at all.
func (w *wanted) addIPs(p netip.Prefix, seen map[netip.Addr]bool) {
	if !p.IsValid() || (p.Addr().Is6() && p.Bits() < 120) {
		return
	}
	var ipv6 int
	if p.Addr().Is6() {
		ipv6 = len(slices.DeleteFunc(slices.Clone(w.ips), netip.Addr.Is4))
	}
	last := netipx.PrefixLastIP(p)
	for a := p.Addr(); a.IsValid() && a.Compare(last) <= 0; a = a.Next() {
		if seen[a] {
			continue
		}
		if w.isFull() || ipv6 == maxIPv6 {
			w.isCut = true
			return
		}
		seen[a] = true
		w.ips = append(w.ips, a)
		if a.Is6() {
			ipv6++
		}
	}
}
