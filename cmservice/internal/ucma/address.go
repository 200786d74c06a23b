package ucma

import (
	"math"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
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
		return ucmabi.Size[ucmabi.Inet4]()
	case unix.AF_INET6:
		return ucmabi.Size[ucmabi.Inet6]()
	case unix.AF_IB:
		return ucmabi.Size[ucmabi.InfiniBand]()
	}
	return 0
}

func familyOf(b []byte) uint16 { return ucmabi.View[ucmabi.Inet4](b).Family }

// parseSockaddr gives family zero for an address that is unknown or does not fit b.
func parseSockaddr(b []byte) (a sockaddr) {
	family := familyOf(b)
	if size := sizeOfFamily(family); size == 0 || size > len(b) {
		return a
	}
	a.family = family
	switch family {
	case unix.AF_INET:
		v4 := ucmabi.View[ucmabi.Inet4](b)
		a.address, a.port = pack(netip.AddrFrom4(v4.IP)), v4.Port.Get()
	case unix.AF_INET6:
		v6 := ucmabi.View[ucmabi.Inet6](b)
		a.address, a.port, a.scope = pack(netip.AddrFrom16(v6.IP)), v6.Port.Get(), v6.IfIndex
	default:
		ib := ucmabi.View[ucmabi.InfiniBand](b)
		a.address, a.pkey = pack(netip.AddrFrom16(ib.GID)), mad.PKey(ib.PKey.Get())
		a.sid, a.sidMask = mad.ServiceID(ib.Service.Get()), ib.ServiceMask.Get()
		a.port = uint16(uint64(a.sid) & a.sidMask)
	}
	return a
}

// put writes nothing if the address does not fit b.
func (a *sockaddr) put(b []byte) {
	if sizeOfFamily(a.family) > len(b) {
		return
	}
	raw := a.ip().As16()
	switch a.family {
	case unix.AF_INET:
		v4 := ucmabi.View[ucmabi.Inet4](b)
		v4.Family, v4.IP = a.family, [4]byte(raw[len(raw)-4:])
		v4.Port.Set(a.port)
	case unix.AF_INET6:
		v6 := ucmabi.View[ucmabi.Inet6](b)
		v6.Family, v6.IP, v6.IfIndex = a.family, raw, a.scope
		v6.Port.Set(a.port)
	case unix.AF_IB:
		ib := ucmabi.View[ucmabi.InfiniBand](b)
		ib.Family, ib.GID = a.family, raw
		ib.PKey.Set(uint16(a.pkey))
		ib.Service.Set(uint64(a.sid))
		ib.ServiceMask.Set(a.sidMask)
	}
}

// wildcard is true of loopback too, which has no device of its own.
func (a *sockaddr) wildcard() bool {
	return a.ip().IsUnspecified() || (a.ip().IsLoopback() && !a.ip().Is4In6())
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

func ibAddress(gid mad.GID, pkey mad.PKey, service mad.ServiceID) sockaddr {
	a := sockaddr{family: unix.AF_IB, address: pack(netip.AddrFrom16(gid)), pkey: pkey, sid: service, port: uint16(service)}
	if service != 0 {
		a.sidMask = math.MaxUint64
	}
	return a
}

// ibSpace picks the port space that an AF_IB address's masked service ID allows.
func ibSpace(own mad.PortSpace, a *sockaddr) mad.PortSpace {
	mask := mad.ServiceID(a.sidMask) &^ 0xffff
	for _, space := range []mad.PortSpace{mad.SpaceIB, mad.SpaceTCP, mad.SpaceUDP} {
		if (own == mad.SpaceIB || own == space) && a.sid&mask == space.Service(0)&mask {
			return space
		}
	}
	return 0
}
