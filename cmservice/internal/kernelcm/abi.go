package kernelcm

import (
	"bytes"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// newAddress gives a link-local address the interface that it needs.
func newAddress(a netip.AddrPort, ifIndex int) (address ucmabi.IPAddress) {
	if a.Addr().Is4() {
		v4 := ucmabi.View[ucmabi.Inet4](address[:])
		v4.Family, v4.IP = unix.AF_INET, a.Addr().As4()
		v4.Port.Set(a.Port())
		return address
	}
	v6 := ucmabi.View[ucmabi.Inet6](address[:])
	v6.Family, v6.IP = unix.AF_INET6, a.Addr().As16()
	v6.Port.Set(a.Port())
	if a.Addr().IsLinkLocalUnicast() {
		v6.IfIndex = uint32(ifIndex)
	}
	return address
}

func newGIDAddress(gid mad.GID, pkey mad.PKey, service mad.ServiceID, mask uint64) (address ucmabi.AnyAddress) {
	ib := ucmabi.View[ucmabi.InfiniBand](address[:])
	ib.Family, ib.GID = unix.AF_IB, gid
	ib.PKey.Set(uint16(pkey))
	ib.Service.Set(uint64(service))
	ib.ServiceMask.Set(mask)
	return address
}

func addrPortOf(address *ucmabi.IPAddress) netip.AddrPort {
	if v4 := ucmabi.View[ucmabi.Inet4](address[:]); v4.Family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4(v4.IP), v4.Port.Get())
	}
	v6 := ucmabi.View[ucmabi.Inet6](address[:])
	return netip.AddrPortFrom(netip.AddrFrom16(v6.IP), v6.Port.Get())
}

func newConnParam(o *cm.Offer, retryCount uint8) ucmabi.ConnParam {
	p := ucmabi.ConnParam{Valid: ucmabi.FlagOf(true)}
	p.Set(o, retryCount)
	return p
}

// offerIn reads a connected ID's event. The kernel has swapped the read depths to
// our point of view, and an Offer has them as the peer sent them.
func offerIn(e *ucmabi.EventResponse) (_ cm.Offer, retryCount uint8) {
	p := e.Conn()
	return cm.Offer{QPN: p.QPN, ResponderResources: p.InitiatorDepth, InitiatorDepth: p.ResponderResources,
		RNRRetryCount: p.RNRRetryCount, FlowControl: p.FlowControl.IsSet(), SRQ: p.SRQ.IsSet(), ECE: e.ECE,
		PrivateData: bytes.Clone(p.Private[:p.PrivateSize])}, p.RetryCount
}

// datagramOfferIn reads a datagram ID's event.
func datagramOfferIn(e *ucmabi.EventResponse) cm.Offer {
	p := &e.Datagram
	return cm.Offer{QPN: p.QPN, ECE: e.ECE, PrivateData: bytes.Clone(p.Private[:p.PrivateSize])}
}

// completePath adds what an address vector lacks. One without a global route header has no GID either.
func completePath(path *cm.Path, from *ucmabi.UserPath) {
	path.LocalGID, path.RemoteGID, path.PKey = from.LocalGID, from.RemoteGID, mad.PKey(from.PKey.Get())
}
