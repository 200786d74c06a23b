package policy

import (
	"math/bits"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// set is a set of rules, or of partitions, by their position. Nil is empty.
type set []uint64

func (s set) word(i int) uint64 {
	if i < len(s) {
		return s[i]
	}
	return 0
}

func (s set) first() (member int, found bool) {
	for i, word := range s {
		if word != 0 {
			return 64*i + bits.TrailingZeros64(word), true
		}
	}
	return 0, false
}

func (s *set) put(member int, in bool) {
	for len(*s) <= member/64 {
		*s = append(*s, 0)
	}
	(*s)[member/64] &^= 1 << (member % 64)
	if in {
		(*s)[member/64] |= 1 << (member % 64)
	}
}

// ranges finds the members whose ranges hold a value, by one binary search.
type ranges[T any] struct {
	compare func(a, b T) int
	// edges are where a member's range begins or ends, until seal has turned them
	// into starts, and the members that hold from each start to the next.
	edges   []edge[T]
	starts  []T
	members []set
}

type edge[T any] struct {
	at             T
	member, change int
}

func (r *ranges[T]) begin(member int, at T) { r.edges = append(r.edges, edge[T]{at, member, 1}) }
func (r *ranges[T]) end(member int, at T)   { r.edges = append(r.edges, edge[T]{at, member, -1}) }

func (r *ranges[T]) seal() {
	slices.SortFunc(r.edges, func(a, b edge[T]) int { return r.compare(a.at, b.at) })
	var current set
	depth := map[int]int{} // one member's ranges can overlap
	for i, e := range r.edges {
		depth[e.member] += e.change
		current.put(e.member, depth[e.member] > 0)
		if i+1 == len(r.edges) || r.compare(r.edges[i+1].at, e.at) != 0 {
			r.starts = append(r.starts, e.at)
			r.members = append(r.members, slices.Clone(current))
		}
	}
	r.edges = nil
}

func (r *ranges[T]) holding(value T) set {
	i, exact := slices.BinarySearchFunc(r.starts, value, r.compare)
	if !exact {
		i--
	}
	if i < 0 {
		return nil
	}
	return r.members[i]
}

// addPeers uses netip's order, in which IPv6 follows IPv4.
func addPeers(r *ranges[netip.Addr], member int, peers []Peers) {
	for _, p := range peers {
		if !p.IsValid() {
			continue
		}
		r.begin(member, p.Masked().Addr())
		end := netipx.PrefixLastIP(p.Prefix)
		switch {
		case end.Next().IsValid():
			r.end(member, end.Next())
		case end.Is4():
			r.end(member, netip.IPv6Unspecified())
		}
	}
}
