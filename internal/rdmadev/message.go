package rdmadev

import (
	"encoding/binary"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func newRequest(command, flags int, attrs ...*nl.RtAttr) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(nl.RDMA_NL_NLDEV<<nl.RDMA_NL_GET_CLIENT_SHIFT|command, flags)
	for _, attr := range attrs {
		request.AddData(attr)
	}
	return request
}

func indexAttr(index Index) *nl.RtAttr {
	return nl.NewRtAttr(nl.RDMA_NLDEV_ATTR_DEV_INDEX, nl.Uint32Attr(uint32(index)))
}

func portAttr(port uint8) *nl.RtAttr { return nl.NewRtAttr(attrPortIndex, nl.Uint32Attr(uint32(port))) }

// attributes are those of one level of a message, by type.
type attributes map[uint16][]byte

// eachAttribute stops at the first that does not fit. nl.ParseRouteAttr would panic at a last one without its padding.
func eachAttribute(b []byte, visit func(kind uint16, value []byte)) {
	for len(b) >= unix.SizeofNlAttr {
		length := int(binary.NativeEndian.Uint16(b))
		if length < unix.SizeofNlAttr || length > len(b) {
			return
		}
		visit(binary.NativeEndian.Uint16(b[2:])&nl.NLA_TYPE_MASK, b[unix.SizeofNlAttr:length])
		padded := (length + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
		b = b[min(padded, len(b)):]
	}
}

func parseAttributes(b []byte) attributes {
	a := attributes{}
	eachAttribute(b, func(kind uint16, value []byte) { a[kind] = value })
	return a
}

func (a attributes) has(kind uint16) bool { return a[kind] != nil }

// number is zero for an attribute that is absent, or has neither 8 nor 32 bits.
func (a attributes) number(kind uint16) uint32 {
	switch value := a[kind]; len(value) {
	case 1:
		return uint32(value[0])
	case 4:
		return binary.NativeEndian.Uint32(value)
	}
	return 0
}

// wideNumber is zero for an attribute that is absent, or has not 64 bits.
func (a attributes) wideNumber(kind uint16) uint64 {
	if len(a[kind]) != 8 {
		return 0
	}
	return binary.NativeEndian.Uint64(a[kind])
}
