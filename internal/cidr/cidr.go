// Package cidr has what net/netip lacks for ranges of addresses.
package cidr

import "net/netip"

// Last is the highest address of a range.
func Last(p netip.Prefix) netip.Addr {
	raw := p.Addr().AsSlice()
	for bit := p.Bits(); bit < 8*len(raw); bit++ {
		raw[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(raw) // the length is that of an address
	return last
}
