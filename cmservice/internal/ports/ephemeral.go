package ports

import (
	"math/bits"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Linux's default range of ephemeral ports.
const firstEphemeral, ephemeralPorts = 32768, 28232

func isEphemeral(port uint16) bool {
	return port >= firstEphemeral && port < firstEphemeral+ephemeralPorts
}

// bitmap has a bit for each ephemeral port.
type bitmap [(ephemeralPorts + 63) / 64]uint64

func (b *bitmap) set(port uint16, on bool) {
	word, bit := (port-firstEphemeral)/64, uint64(1)<<((port-firstEphemeral)%64)
	b[word] &^= bit
	if on {
		b[word] |= bit
	}
}

// firstClear searches from an offset, and wraps round. It returns zero if every bit is set.
func (b *bitmap) firstClear(from int) uint16 {
	for _, start := range [...]int{from, 0} {
		// The bits below the start count as set.
		skipped := uint64(1)<<(start%64) - 1
		for word := start / 64; word < len(b); word++ {
			offset := word*64 + bits.TrailingZeros64(^(b[word] | skipped))
			if offset < min((word+1)*64, ephemeralPorts) {
				return uint16(firstEphemeral + offset)
			}
			skipped = 0
		}
	}
	return 0
}

// sourcePorts has the ports that one source address uses towards one peer: in few,
// until they outgrow it, and then in many.
type sourcePorts struct {
	source netip.Addr
	count  int
	few    []uint16
	many   *bitmap
}

const maxFew = 256

func (s *sourcePorts) add(port uint16) {
	s.count++
	if s.many == nil && len(s.few) == maxFew {
		many := new(bitmap)
		s.markIn(many)
		s.many, s.few = many, nil
	}
	if s.many != nil {
		s.many.set(port, true)
	} else {
		s.few = append(s.few, port)
	}
}

func (s *sourcePorts) remove(port uint16) {
	s.count--
	if s.many != nil {
		s.many.set(port, false)
	} else if i := slices.Index(s.few, port); i >= 0 {
		s.few = slices.Delete(s.few, i, i+1)
	}
}

func (s *sourcePorts) markIn(b *bitmap) {
	for _, port := range s.few {
		b.set(port, true)
	}
	if s.many != nil {
		for word := range b {
			b[word] |= s.many[word]
		}
	}
}

// ephemeralRange indexes one port space's ephemeral ports.
type ephemeralRange struct {
	// used has the ports with any claim, and peerless those with a claim that has no peer.
	used, peerless bitmap
	peers          map[netip.AddrPort][]sourcePorts
}

func (t *Table) rangeOf(space mad.PortSpace) *ephemeralRange {
	if t.ranges[space] == nil {
		t.ranges[space] = &ephemeralRange{peers: map[netip.AddrPort][]sourcePorts{}}
	}
	return t.ranges[space]
}

func (r *ephemeralRange) follow(port uint16, e *entry) {
	r.used.set(port, len(e.groups) > 0)
	r.peerless.set(port, e.peerless > 0)
}

func (r *ephemeralRange) indexOf(c Claim) int {
	return slices.IndexFunc(r.peers[c.Peer], func(s sourcePorts) bool { return s.source == c.IP })
}

func (r *ephemeralRange) add(c Claim, e *entry) {
	r.follow(c.Port, e)
	if c.Peer.Port() == 0 {
		return
	}
	if r.indexOf(c) < 0 {
		r.peers[c.Peer] = append(r.peers[c.Peer], sourcePorts{source: c.IP})
	}
	r.peers[c.Peer][r.indexOf(c)].add(c.Port)
}

func (r *ephemeralRange) remove(c Claim, e *entry) {
	r.follow(c.Port, e)
	if c.Peer.Port() == 0 {
		return
	}
	sources, i := r.peers[c.Peer], r.indexOf(c)
	sources[i].remove(c.Port)
	switch {
	case sources[i].count > 0:
	case len(sources) == 1:
		delete(r.peers, c.Peer)
	default:
		r.peers[c.Peer] = slices.Delete(sources, i, i+1)
	}
}

// Ephemeral picks a port for a claim that has none, or returns zero. It prefers a free
// one. When none is left, connections to different peers share one, as on Linux.
func (t *Table) Ephemeral(c Claim, random uint64) uint16 {
	r, start := t.ranges[c.Space], int(random%ephemeralPorts)
	if r == nil {
		return uint16(firstEphemeral + start)
	}
	if port := r.used.firstClear(start); port != 0 || c.Peer.Port() == 0 {
		return port
	}
	taken := r.peerless
	for _, s := range r.peers[c.Peer] {
		if !c.IP.IsValid() || s.source == c.IP {
			s.markIn(&taken)
		}
	}
	return taken.firstClear(start)
}
