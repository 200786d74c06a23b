// Package ucma is the agent's side of the kernel's rdma_user_cm.h: the IDs,
// port spaces, commands and events that librdmacm expects, on top of cep. Its
// results and errno values follow Linux's. It has no socket: commands come in
// as bytes, and what it needs from the node it asks of a Host.
package ucma

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// Both supported architectures are little-endian.
var le, be = binary.LittleEndian, binary.BigEndian

// Sizes of the ABI's structures.
const (
	connParamSize = 272
	eventSize     = 336
	qpAttrSize    = 144
	addrRespSize  = 280
	routeRespSize = 208
	pathDataSize  = 72
	maxCommand    = 296
	// The last eight bytes of these responses came later, and are optional.
	optionalTail = 8
)

// sockaddr is an AF_INET, AF_INET6 or AF_IB address, or none.
type sockaddr struct {
	family uint16
	port   uint16
	pkey   mad.PKey
	// address is the GID, for AF_IB.
	address packedIP
	scope   uint32
	sid     mad.ServiceID
	sidMask uint64
}

// packedIP is a netip.Addr without its pointer, so that the garbage collector need
// not look inside a pod's IDs.
type packedIP struct {
	bytes [16]byte
	// size is 4, 16, or 0 for no address.
	size uint8
}

func pack(ip netip.Addr) packedIP { return packedIP{ip.As16(), uint8(ip.BitLen() / 8)} }

func (a *sockaddr) ip() netip.Addr {
	ip, _ := netip.AddrFromSlice(a.address.bytes[16-a.address.size:])
	return ip
}

func sizeOfFamily(family uint16) int {
	switch family {
	case unix.AF_INET:
		return 16
	case unix.AF_INET6:
		return 28
	case unix.AF_IB:
		return 48
	}
	return 0
}

// parseSockaddr gives family zero for an address that is unknown or does not fit b.
func parseSockaddr(b []byte) (a sockaddr) {
	family := le.Uint16(b)
	if size := sizeOfFamily(family); size == 0 || size > len(b) {
		return a
	}
	a.family, a.port = family, be.Uint16(b[2:])
	switch family {
	case unix.AF_INET:
		a.address = pack(netip.AddrFrom4([4]byte(b[4:])))
	case unix.AF_INET6:
		a.address, a.scope = packedIP{[16]byte(b[8:]), 16}, le.Uint32(b[24:])
	default:
		a.address, a.pkey = packedIP{[16]byte(b[8:]), 16}, mad.PKey(a.port)
		a.sid, a.sidMask = mad.ServiceID(be.Uint64(b[24:])), be.Uint64(b[32:])
		a.port = uint16(uint64(a.sid) & a.sidMask)
	}
	return a
}

func (a *sockaddr) put(b []byte) {
	if sizeOfFamily(a.family) > len(b) || a.family == 0 {
		return
	}
	le.PutUint16(b, a.family)
	be.PutUint16(b[2:], a.port)
	raw := a.ip().As16()
	switch a.family {
	case unix.AF_INET:
		copy(b[4:], raw[12:])
	case unix.AF_INET6:
		copy(b[8:], raw[:])
		le.PutUint32(b[24:], a.scope)
	default:
		be.PutUint16(b[2:], uint16(a.pkey))
		copy(b[8:], raw[:])
		be.PutUint64(b[24:], uint64(a.sid))
		be.PutUint64(b[32:], a.sidMask)
	}
}

// wildcard is true of loopback too, which has no device of its own.
func (a *sockaddr) wildcard() bool {
	return a.ip().IsUnspecified() || a.ip().IsLoopback() && !a.ip().Is4In6()
}

func anyAddress(family uint16) sockaddr {
	if family == unix.AF_INET {
		return sockaddr{family: family, address: pack(netip.IPv4Unspecified())}
	}
	return sockaddr{family: family, address: pack(netip.IPv6Unspecified())}
}

func fromAddrPort(a netip.AddrPort) sockaddr {
	if a.Addr().Is4() {
		return sockaddr{family: unix.AF_INET, address: pack(a.Addr()), port: a.Port()}
	}
	return sockaddr{family: unix.AF_INET6, address: pack(a.Addr()), port: a.Port()}
}

func (a *sockaddr) walk(c *codec.Coder) {
	codec.Int(c, &a.family)
	codec.Int(c, &a.port)
	ip := a.ip()
	c.Addr(&ip)
	a.address = pack(ip)
	codec.Int(c, &a.scope)
	codec.Int(c, &a.pkey)
	codec.Int(c, &a.sid)
	codec.Int(c, &a.sidMask)
}

// connParam is struct rdma_ucm_conn_param.
type connParam struct {
	cm.Offer
	qkey       mad.QKey
	retryCount uint8
	valid      bool
}

func parseConnParam(b, ece []byte) connParam {
	const tail = 264
	return connParam{Offer: cm.Offer{QPN: mad.QPN(le.Uint32(b)) & mad.MaxQPN, PrivateData: b[8 : 8+int(b[tail])], SRQ: b[tail+1] != 0,
		ResponderResources: b[tail+2], InitiatorDepth: b[tail+3], FlowControl: b[tail+4]&1 != 0, RNRRetryCount: min(b[tail+6], 7),
		ECE: cm.ECE{VendorID: le.Uint32(ece), Options: le.Uint32(ece[4:])}},
		qkey: mad.QKey(le.Uint32(b[4:])), retryCount: min(b[tail+5], 7), valid: b[tail+7] != 0}
}

func boolByte(b bool) byte {
	if b {
		return 1
	}
	return 0
}

// eventBytes is struct rdma_ucm_event_resp.
type eventBytes [eventSize]byte

const eventParam = 20

func (e *eventBytes) kind() ucmabi.Event { return ucmabi.Event(le.Uint32(e[12:])) }
func (e *eventBytes) id() IDNumber       { return IDNumber(le.Uint32(e[8:])) }

func (e *eventBytes) setConn(p *connParam) {
	b := e[eventParam:]
	le.PutUint32(b, uint32(p.QPN))
	copy(b[8:], p.PrivateData)
	copy(b[264:], []byte{byte(len(p.PrivateData)), boolByte(p.SRQ), p.ResponderResources, p.InitiatorDepth,
		boolByte(p.FlowControl), p.retryCount, p.RNRRetryCount})
	le.PutUint32(e[eventSize-8:], p.ECE.VendorID)
	le.PutUint32(e[eventSize-4:], p.ECE.Options)
}

func (e *eventBytes) setDatagram(r *cm.Resolution, route *cm.Route) {
	b := e[eventParam:]
	le.PutUint32(b, uint32(r.QPN))
	le.PutUint32(b[4:], uint32(r.QKey))
	if route != nil {
		putAddressVector(b[8:], route)
	}
	b[40+256] = byte(copy(b[40:], r.PrivateData))
}

// putAddressVector writes struct ib_uverbs_ah_attr.
func putAddressVector(b []byte, r *cm.Route) {
	if r.Global {
		copy(b, r.RemoteGID[:])
		le.PutUint32(b[16:], r.FlowLabel)
		b[20], b[21], b[22] = r.GIDIndex, r.HopLimit, r.TrafficClass
	}
	le.PutUint16(b[24:], uint16(r.RemoteLID))
	b[26], b[28], b[29], b[30] = r.SL, byte(r.Rate), boolByte(r.Global), r.PortNum
}
