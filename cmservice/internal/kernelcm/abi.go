package kernelcm

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// The structures of rdma_user_cm.h that the driver uses. Go lays them out as C does.

// pointer is the address of a response or of an option's value.
type pointer uint64

// socketAddress is a struct sockaddr_in6, or a sockaddr_in at its start.
type socketAddress struct {
	family  uint16
	port    [2]byte
	v4      [4]byte
	v6      [16]byte
	ifIndex uint32
}

// newSocketAddress gives a link-local address the interface that it needs.
func newSocketAddress(a netip.AddrPort, ifIndex int) socketAddress {
	var s socketAddress
	binary.BigEndian.PutUint16(s.port[:], a.Port())
	if a.Addr().Is4() {
		s.family, s.v4 = unix.AF_INET, a.Addr().As4()
		return s
	}
	s.family, s.v6 = unix.AF_INET6, a.Addr().As16()
	if a.Addr().IsLinkLocalUnicast() {
		s.ifIndex = uint32(ifIndex)
	}
	return s
}

func (s *socketAddress) addrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(s.port[:])
	if s.family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4(s.v4), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16(s.v6), port)
}

type createID struct {
	key      Key
	response pointer
	space    mad.PortSpace
	qpType   ucmabi.QPType
	_        [5]byte
}

// question is a command with a response, about one ID.
type question struct {
	response pointer
	id       ID
	argument uint32
}

// order is a command without a response, about one ID.
type order struct {
	id       ID
	argument uint32
}

type bindIP struct {
	_       pointer
	address socketAddress
	id      ID
}

type resolveIP struct {
	_, to     socketAddress
	id        ID
	timeoutMS uint32
}

type setOption struct {
	value             pointer
	id                ID
	level, name, size uint32
}

type pathOption struct {
	flags  uint32
	_      uint32
	record [mad.PathRecordSize]byte
}

type joinMulticast struct {
	response    pointer
	key         Key
	id          ID
	size, flags uint16
	group       socketAddress
	_           [100]byte
}

type connParam struct {
	qpn                                    mad.QPN
	qkey                                   mad.QKey
	private                                [256]byte
	privateSize                            uint8
	srq                                    bool
	responderResources, initiatorDepth     uint8
	flowControl, retryCount, rnrRetryCount uint8
	valid                                  bool
}

func newConnParam(o *cm.Offer, retryCount uint8) connParam {
	p := connParam{qpn: o.QPN, srq: o.SRQ, responderResources: o.ResponderResources, initiatorDepth: o.InitiatorDepth,
		retryCount: retryCount, rnrRetryCount: o.RNRRetryCount, valid: true}
	p.privateSize = uint8(copy(p.private[:], o.PrivateData))
	if o.FlowControl {
		p.flowControl = 1
	}
	return p
}

type connect struct {
	param connParam
	id    ID
	_     uint32
	ece   cm.ECE
}

type accept struct {
	key Key
	connect
}

type reject struct {
	id                  ID
	privateSize, reason uint8
	_                   [2]byte
	private             [256]byte
}

// addressVector is struct ib_uverbs_ah_attr.
type addressVector struct {
	gid                              mad.GID
	flowLabel                        uint32
	gidIndex, hopLimit, trafficClass uint8
	_                                uint8
	lid                              mad.LID
	sl, _                            uint8
	rate                             mad.Rate
	global, portNum                  uint8
	_                                uint8
}

func (v *addressVector) route() cm.Route {
	return cm.Route{GIDIndex: v.gidIndex, PortNum: v.portNum, Global: v.global != 0, Path: cm.Path{RemoteGID: v.gid, RemoteLID: v.lid,
		FlowLabel: v.flowLabel, HopLimit: v.hopLimit, TrafficClass: v.trafficClass, SL: v.sl, Rate: v.rate}}
}

type datagramParam struct {
	qpn         mad.QPN
	qkey        mad.QKey
	vector      addressVector
	private     [256]byte
	privateSize uint8
	_           [7]byte
}

type event struct {
	// key is the listener's for a request, whose own ID is id.
	key    Key
	id     ID
	kind   ucmabi.Event
	status int32
	// datagram is a union with connParam, which is the smaller.
	datagram datagramParam
	_        uint32
	ece      cm.ECE
}

type qpAttributes struct {
	mask       uint32
	_          [2]uint32
	mtu        uint32
	_          [2]uint32
	receivePSN mad.PSN
	sendPSN    mad.PSN
	_          [2]uint32
	vector     addressVector
	_          [62]byte
	ackTimeout mad.Timeout
	_          [9]byte
}

// pathRecord is struct ib_user_path_rec.
type pathRecord struct {
	remoteGID, localGID mad.GID
	_                   [20]byte
	pkey                [2]byte
	_, trafficClass     uint8
	_, sl               uint8
	_                   [6]byte
}

type routeResponse struct {
	_             uint64
	path, _       pathRecord
	local, remote socketAddress
	paths         uint32
	_             [12]byte
}
