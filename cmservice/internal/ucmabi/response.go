package ucmabi

import (
	"unsafe"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// OptionalTail is how many bytes at the end of an AddrResponse or a RouteResponse a caller may leave no room for.
const OptionalTail = 8

// AddressVector is struct ib_uverbs_ah_attr.
type AddressVector struct {
	GID                              mad.GID
	FlowLabel                        uint32
	GIDIndex, HopLimit, TrafficClass uint8
	_                                uint8
	LID                              mad.LID
	SL, _                            uint8
	Rate                             mad.Rate
	Global                           Flag
	PortNum, _                       uint8
}

// VectorOf fills in the global route header only for a route that has one.
func VectorOf(r *cm.Route) AddressVector {
	v := AddressVector{LID: r.RemoteLID, SL: r.SL, Rate: r.Rate, Global: FlagOf(r.Global), PortNum: r.PortNum}
	if r.Global {
		v.GID, v.FlowLabel = r.RemoteGID, r.FlowLabel
		v.GIDIndex, v.HopLimit, v.TrafficClass = r.GIDIndex, r.HopLimit, r.TrafficClass
	}
	return v
}

// Route is the inverse of VectorOf.
func (v *AddressVector) Route() cm.Route {
	return cm.Route{GIDIndex: v.GIDIndex, PortNum: v.PortNum, Global: v.Global.IsSet(),
		Path: cm.Path{RemoteGID: v.GID, RemoteLID: v.LID, FlowLabel: v.FlowLabel, HopLimit: v.HopLimit,
			TrafficClass: v.TrafficClass, SL: v.SL, Rate: v.Rate}}
}

// DatagramParam says where to send datagrams.
type DatagramParam struct {
	QPN         mad.QPN
	QKey        mad.QKey
	Vector      AddressVector
	Private     [256]byte
	PrivateSize uint8
	_           [7]byte
}

// EventResponse is GetEvent's.
type EventResponse struct {
	// For a request, User is the listener's and ID the request's own.
	User   UserID
	ID     ID
	Kind   Event
	Status int32
	// Datagram shares its room with Conn, which is the smaller.
	Datagram DatagramParam
	_        uint32
	ECE      cm.ECE
}

// Conn is for the events of an ID that connects.
func (e *EventResponse) Conn() *ConnParam { return (*ConnParam)(unsafe.Pointer(&e.Datagram)) }

// QPAttributes is InitQPAttr's, struct ib_uverbs_qp_attr. Mask says which fields count.
type QPAttributes struct {
	Mask, State, _                        uint32
	MTU, _                                uint32
	QKey                                  mad.QKey
	ReceivePSN, SendPSN                   mad.PSN
	RemoteQPN                             mad.QPN
	Access                                uint32
	Vector, _                             AddressVector
	_                                     [5]uint32
	PKeyIndex, _                          uint16
	_                                     [2]uint8
	InitiatorDepth, ResponderResources, _ uint8
	PortNum                               uint8
	AckTimeout                            mad.Timeout
	RetryCount, RNRRetryCount             uint8
	_                                     [7]byte
}

// AddrResponse is Query's, for an address or a GID.
type AddrResponse struct {
	Adapter               Net64
	PortNum, _            uint8
	PKey                  Net16
	LocalSize, RemoteSize uint16
	Local, Remote         AnyAddress
	DeviceIndex, _        uint32
}

// PathsResponse is Query's for the paths. As many PathData follow it.
type PathsResponse struct{ Paths, _ uint32 }

// PathData is struct ib_path_rec_data, which is also the value of OptionPath.
type PathData struct {
	Flags, _ uint32
	Record   [mad.PathRecordSize]byte
}

// UserPath is struct ib_user_path_rec.
type UserPath struct {
	RemoteGID, LocalGID       mad.GID
	RemoteLID, LocalLID       Net16
	_                         uint32
	FlowLabel                 Net32
	Reversible, MTU           uint32
	PKey                      Net16
	HopLimit, TrafficClass, _ uint8
	SL                        uint8
	MTUSelector, RateSelector uint8
	Rate                      mad.Rate
	PacketLifeSelector        uint8
	PacketLife                mad.Timeout
	_                         uint8
}

// RouteResponse is QueryRoute's.
type RouteResponse struct {
	Adapter        Net64
	Path, _        UserPath
	Local, Remote  IPAddress
	Paths          uint32
	PortNum        uint8
	_              [3]byte
	DeviceIndex, _ uint32
}
