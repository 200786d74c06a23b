package mad

import (
	"fmt"
	"net/netip"
)

// ServiceID names what a listener offers.
type ServiceID uint64

// PortSpace is librdmacm's name for a range of 65,536 service IDs.
type PortSpace uint16

// The port spaces of the RDMA IP CM service (IBA annex A11).
const (
	SpaceIPoIB PortSpace = 0x0002
	SpaceTCP   PortSpace = 0x0106
	SpaceUDP   PortSpace = 0x0111
	SpaceIB    PortSpace = 0x013f
)

// Service is the service ID of a port in this space.
func (s PortSpace) Service(port uint16) ServiceID { return ServiceID(s)<<16 | ServiceID(port) }

// Valid reports whether s is one of the four spaces.
func (s PortSpace) Valid() bool {
	return s == SpaceTCP || s == SpaceUDP || s == SpaceIB || s == SpaceIPoIB
}

// Port is the inverse of PortSpace.Service; ok is false for any other service ID.
func (id ServiceID) Port() (space PortSpace, port uint16, ok bool) {
	space = PortSpace(id >> 16)
	return space, uint16(id), id>>32 == 0 && space.Valid()
}

// QKey is the Q_Key that Linux gives the datagram services of the ID's port space.
func (id ServiceID) QKey() QKey {
	if space, _, _ := id.Port(); space == SpaceIPoIB {
		return 0x0b1b
	}
	return 0x01234567
}

func (id ServiceID) String() string {
	space, port, ok := id.Port()
	switch {
	case !ok:
		return fmt.Sprintf("service 0x%016x", uint64(id))
	case space == SpaceTCP:
		return fmt.Sprintf("port %d", port)
	default:
		return fmt.Sprintf("%s port %d", map[PortSpace]string{SpaceUDP: "UDP", SpaceIB: "IB", SpaceIPoIB: "IPoIB"}[space], port)
	}
}

// Layout of the header that opens the private data of an IP-addressed request.
const (
	IPHeaderSize      = 36
	IPVersionOffset   = 1
	IPDestinationFrom = 20
)

// IPHeader holds the IP addresses of a REQ or SIDR_REQ. The destination port
// is in the service ID.
type IPHeader struct {
	Source      netip.AddrPort
	Destination netip.Addr
}

// Append adds the header's 36 bytes to b.
func (h IPHeader) Append(b []byte) []byte {
	version := byte(6)
	src, dst := h.Source.Addr().As16(), h.Destination.As16()
	if h.Destination.Is4() {
		version = 4
		clear(src[:12])
		clear(dst[:12])
	}
	b = be.AppendUint16(append(b, 0, version<<4), h.Source.Port())
	return append(append(b, src[:]...), dst[:]...)
}

// ParseIPHeader reads the start of private data; ok is false if no header is there.
func ParseIPHeader(b []byte) (h IPHeader, ok bool) {
	if len(b) < IPHeaderSize || b[0] != 0 {
		return h, false
	}
	var src netip.Addr
	switch b[IPVersionOffset] >> 4 {
	case 4:
		src, h.Destination = netip.AddrFrom4([4]byte(b[16:])), netip.AddrFrom4([4]byte(b[32:]))
	case 6:
		src, h.Destination = netip.AddrFrom16([16]byte(b[4:])), netip.AddrFrom16([16]byte(b[20:]))
	default:
		return h, false
	}
	h.Source = netip.AddrPortFrom(src, be.Uint16(b[2:]))
	return h, true
}
