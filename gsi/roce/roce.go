// Package roce is the RoCEv2 framing of a MAD for QP 1: base and datagram
// transport headers before it, the invariant CRC after it. It has no socket.
package roce

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"net/netip"
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// UDPPort is where RoCEv2 packets go.
const UDPPort = 4791

const (
	bthSize    = 12
	dethSize   = 8
	madOffset  = bthSize + dethSize
	icrcOffset = madOffset + mad.Size
	udpSize    = 8

	// Size is the UDP payload of a packet that carries a MAD.
	Size = icrcOffset + 4

	opcodeUDSendOnly = 0x64
)

var be = binary.BigEndian

// Errors of Decode.
var (
	ErrMalformed = errors.New("roce: not a whole, undamaged MAD packet")
	ErrNotQP1    = errors.New("roce: not from QP 1 to QP 1")
)

// Packet is a UDP payload.
type Packet [Size]byte

// Encode frames a MAD. Over IPv4 the CRC assumes IP ID 0 with don't-fragment
// set, which is what an unconnected socket with IP_PMTUDISC_DO sends.
func (p *Packet) Encode(msg *mad.MAD, from, to netip.AddrPort) {
	clear(p[:madOffset])
	p[0] = opcodeUDSendOnly
	be.PutUint16(p[2:], uint16(mad.DefaultPKey))
	be.PutUint32(p[4:], uint32(mad.GSIQPN))
	be.PutUint32(p[bthSize:], uint32(mad.GSIQKey))
	be.PutUint32(p[bthSize+4:], uint32(mad.GSIQPN))
	copy(p[madOffset:], msg[:])
	binary.LittleEndian.PutUint32(p[icrcOffset:], p.icrc(from, to))
}

// Decode checks a UDP payload and returns the MAD inside it, in place.
func Decode(b []byte, from, to netip.AddrPort) (*mad.MAD, error) {
	if len(b) != Size || b[0] != opcodeUDSendOnly || b[1]&0x3f != 0 || from.Addr().Is4() != to.Addr().Is4() {
		return nil, ErrMalformed
	}
	p := (*Packet)(b)
	syndrome := p.icrc(from, to) ^ binary.LittleEndian.Uint32(p[icrcOffset:])
	if syndrome != 0 && (!to.Addr().Is4() || !explainedByIPID(syndrome)) {
		return nil, ErrMalformed
	}
	if mad.QPN(be.Uint32(p[4:]))&mad.MaxQPN != mad.GSIQPN || mad.QPN(be.Uint32(p[bthSize+4:]))&mad.MaxQPN != mad.GSIQPN ||
		mad.QKey(be.Uint32(p[bthSize:])) != mad.GSIQKey || !mad.DefaultPKey.Admits(mad.PKey(be.Uint16(p[2:]))) {
		return nil, ErrNotQP1
	}
	return (*mad.MAD)(p[madOffset:]), nil
}

// AppendIP adds the IP and UDP headers that carry a packet, without checksums.
func AppendIP(b []byte, from, to netip.AddrPort) []byte {
	const hops, udp = 64, 17
	src, dst := from.Addr().As16(), to.Addr().As16()
	if to.Addr().Is4() {
		b = be.AppendUint16(append(b, 0x45, 0), 20+udpSize+Size)
		b = append(append(append(b, 0, 0, 0x40, 0, hops, udp, 0, 0), src[12:]...), dst[12:]...)
	} else {
		b = be.AppendUint16(append(b, 0x60, 0, 0, 0), udpSize+Size)
		b = append(append(append(b, udp, hops), src[:]...), dst[:]...)
	}
	b = be.AppendUint16(be.AppendUint16(b, from.Port()), to.Port())
	return append(be.AppendUint16(b, udpSize+Size), 0, 0)
}

// scratch keeps the CRC's input off the heap's books: hash/crc32 makes its argument escape.
var scratch = sync.Pool{New: func() any { return new([8 + 40 + udpSize + Size]byte) }}

// icrc covers the headers too, with ones in place of the local route header
// and of every field that a router may change (IBA annex A17.3.3).
func (p *Packet) icrc(from, to netip.AddrPort) uint32 {
	const ones = "\xff\xff\xff\xff\xff\xff\xff\xff"
	buf := scratch.Get().(*[8 + 40 + udpSize + Size]byte)
	defer scratch.Put(buf)
	b := AppendIP(append(buf[:0], ones...), from, to)
	if ip := b[len(ones):]; to.Addr().Is4() {
		ip[1], ip[8], ip[10], ip[11] = 0xff, 0xff, 0xff, 0xff
	} else {
		ip[0], ip[1], ip[2], ip[3], ip[7] = 0x6f, 0xff, 0xff, 0xff, 0xff
	}
	bth := len(b)
	b = append(b, p[:icrcOffset]...)
	b[bth-2], b[bth-1], b[bth+4] = 0xff, 0xff, 0xff
	return crc32.ChecksumIEEE(b)
}

// explainedByIPID reports whether a CRC mismatch is only the sender's choice of
// IP ID, which a UDP socket does not show. A CRC is linear, so running it
// backwards to that field yields the difference there; the other
// 16 bits that must then be zero still catch damage.
func explainedByIPID(syndrome uint32) bool {
	const bytesFromID = 16 + udpSize + icrcOffset
	for range 8 * bytesFromID {
		top := syndrome >> 31
		syndrome = (syndrome^crc32.IEEE*top)<<1 | top
	}
	return syndrome>>16 == 0
}
