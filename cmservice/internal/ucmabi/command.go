package ucmabi

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// ID is the number of an rdma_cm_id.
type ID uint32

// UserID is the writer's own name for an ID or a join. Events carry it back.
type UserID uint64

// Pointer is the address of a response or of an option's value, in the writer's memory.
type Pointer uint64

// Header comes before each command's structure.
type Header struct {
	Command Command
	// Size is that structure's, and Room is for the response.
	Size, Room uint16
}

// Question is for the commands with a response that name one ID: DestroyID, LeaveMulticast,
// Query, QueryRoute, InitQPAttr and MigrateID.
type Question struct {
	Response Pointer
	ID       ID
	Argument uint32
}

// Order is for those without one: ResolveRoute, Listen, Notify and Disconnect.
type Order struct {
	ID       ID
	Argument uint32
}

// CreateIDArgs is CreateID's.
type CreateIDArgs struct {
	User     UserID
	Response Pointer
	Space    mad.PortSpace
	QPType   QPType
	_        [5]byte
}

// BindIPArgs is BindIP's.
type BindIPArgs struct {
	_       Pointer
	Address IPAddress
	ID      ID
}

// BindArgs is Bind's.
type BindArgs struct {
	ID                    ID
	AddressSize, Reserved uint16
	Address               AnyAddress
}

// ResolveIPArgs is ResolveIP's.
type ResolveIPArgs struct {
	From, To  IPAddress
	ID        ID
	TimeoutMS uint32
}

// ResolveAddrArgs is ResolveAddr's.
type ResolveAddrArgs struct {
	ID               ID
	TimeoutMS        uint32
	FromSize, ToSize uint16
	Reserved         uint32
	From, To         AnyAddress
}

// ConnParam is what one side offers for a connection.
type ConnParam struct {
	QPN                                mad.QPN
	QKey                               mad.QKey
	Private                            [256]byte
	PrivateSize                        uint8
	SRQ                                Flag
	ResponderResources, InitiatorDepth uint8
	FlowControl                        Flag
	RetryCount, RNRRetryCount          uint8
	// Valid is not set in the Accept that confirms a reply.
	Valid Flag
}

// Set leaves Valid alone.
func (p *ConnParam) Set(o *cm.Offer, retryCount uint8) {
	p.QPN, p.SRQ, p.FlowControl = o.QPN, FlagOf(o.SRQ), FlagOf(o.FlowControl)
	p.ResponderResources, p.InitiatorDepth = o.ResponderResources, o.InitiatorDepth
	p.RetryCount, p.RNRRetryCount = retryCount, o.RNRRetryCount
	p.PrivateSize = uint8(copy(p.Private[:], o.PrivateData))
}

// ConnectArgs is Connect's.
type ConnectArgs struct {
	Param ConnParam
	ID    ID
	_     uint32
	ECE   cm.ECE
}

// AcceptArgs is Accept's.
type AcceptArgs struct {
	User  UserID
	Param ConnParam
	ID    ID
	_     uint32
	ECE   cm.ECE
}

// RejectArgs is Reject's.
type RejectArgs struct {
	ID                  ID
	PrivateSize, Reason uint8
	_                   [2]byte
	Private             [256]byte
}

// SetOptionArgs is SetOption's.
type SetOptionArgs struct {
	Value             Pointer
	ID                ID
	Level, Name, Size uint32
}

// JoinIPArgs is JoinIPMulticast's.
type JoinIPArgs struct {
	Response Pointer
	User     UserID
	Group    IPAddress
	ID       ID
}

// JoinArgs is JoinMulticast's.
type JoinArgs struct {
	Response         Pointer
	User             UserID
	ID               ID
	GroupSize, Flags uint16
	Group            AnyAddress
}

// WriteEventArgs is the start of WriteEvent's.
type WriteEventArgs struct {
	ID       ID
	_        uint32
	Kind     Event
	Status   int32
	Argument [8]byte
}
