// Package ucmabi has the numbers and structures of the kernel's rdma_user_cm.h. The agent is on
// both sides of that interface: it serves it to librdmacm, and uses the kernel's.
package ucmabi

import "fmt"

// Command is the number that heads a write.
type Command uint32

// The commands.
const (
	CreateID Command = iota
	DestroyID
	BindIP
	ResolveIP
	ResolveRoute
	QueryRoute
	Connect
	Listen
	Accept
	Reject
	Disconnect
	InitQPAttr
	GetEvent
	GetOption
	SetOption
	Notify
	JoinIPMulticast
	LeaveMulticast
	MigrateID
	Query
	Bind
	ResolveAddr
	JoinMulticast
	ResolveIBService
	WriteEvent
	NumCommands
)

var commandNames = [NumCommands]string{"CREATE_ID", "DESTROY_ID", "BIND_IP", "RESOLVE_IP", "RESOLVE_ROUTE", "QUERY_ROUTE", "CONNECT", "LISTEN",
	"ACCEPT", "REJECT", "DISCONNECT", "INIT_QP_ATTR", "GET_EVENT", "GET_OPTION", "SET_OPTION", "NOTIFY", "JOIN_IP_MCAST", "LEAVE_MCAST",
	"MIGRATE_ID", "QUERY", "BIND", "RESOLVE_ADDR", "JOIN_MCAST", "RESOLVE_IB_SERVICE", "WRITE_CM_EVENT"}

func (c Command) String() string {
	if c < NumCommands {
		return commandNames[c]
	}
	return fmt.Sprint("command ", uint32(c))
}

// Event is a kind of event.
type Event uint32

// The events.
const (
	AddrResolved Event = iota
	AddrError
	RouteResolved
	RouteError
	ConnectRequest
	ConnectResponse
	ConnectError
	Unreachable
	Rejected
	Established
	Disconnected
	DeviceRemoval
	MulticastJoined
	MulticastError
	AddrChange
	TimeWaitExit
	AddrInfoResolved
	AddrInfoError
	// User and Internal are those that WriteEvent takes.
	User
	Internal
	NumEvents
)

// QPType is libibverbs' enumeration.
type QPType uint8

// The types of QP. A listener with QPAny hears them all.
const (
	QPAny          QPType = 0
	QPRC           QPType = 2
	QPUC           QPType = 3
	QPUD           QPType = 4
	QPXRCInitiator QPType = 9
	QPXRCTarget    QPType = 10
)

// The QP states that InitQPAttr takes.
const (
	StateInit  = 1
	StateRTR   = 2
	StateRTS   = 3
	StateError = 6
)

// The levels of SetOption, and the options of each.
const (
	LevelID          = 0
	OptionTOS        = 0
	OptionReuseAddr  = 1
	OptionAFOnly     = 2
	OptionAckTimeout = 3

	LevelIB    = 1
	OptionPath = 1
)

// What Query asks for.
const (
	QueryAddr = 0
	QueryPath = 1
	QueryGID  = 2
)

// PrimaryPath flags a path as the primary one, for management datagrams too, in both directions.
const PrimaryPath = 1 | 2 | 8 | 32

// CommunicationEstablished is the one event that Notify takes.
const CommunicationEstablished = 4

// SendOnly is JoinMulticast's flag for a member that receives nothing.
const SendOnly = 1

// Bits of the QP attribute mask.
const (
	MaskState       = 1 << 0
	MaskAccess      = 1 << 3
	MaskPKeyIndex   = 1 << 4
	MaskPort        = 1 << 5
	MaskQKey        = 1 << 6
	MaskAV          = 1 << 7
	MaskPathMTU     = 1 << 8
	MaskTimeout     = 1 << 9
	MaskRetryCount  = 1 << 10
	MaskRNRRetry    = 1 << 11
	MaskReceivePSN  = 1 << 12
	MaskInitiator   = 1 << 13
	MaskMinRNRTimer = 1 << 15
	MaskSendPSN     = 1 << 16
	MaskResponder   = 1 << 17
	MaskRemoteQPN   = 1 << 20
)
