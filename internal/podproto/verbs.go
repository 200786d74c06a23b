package podproto

import (
	"fmt"
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// Op is a verb. The values are on the wire.
type Op uint8

// The verbs. OpListen, OpConnect and OpQuery create their endpoint if the handle is zero.
const (
	OpAck Op = iota
	OpCreate
	OpDestroy
	OpOptions
	OpInfo
	OpResolve
	OpResolveGID
	OpPrepare
	OpListen
	OpConnect
	OpAccept
	OpEstablish
	OpReject
	OpMRA
	OpHandOff
	OpCancel
	OpLoadAlternate
	OpAnswerAlternate
	OpMigrated
	OpDisconnect
	OpQuery
	OpRespond
)

var opNames = []string{"ack", "create", "destroy", "options", "info", "resolve", "resolve GID", "prepare", "listen", "connect", "accept", "establish",
	"reject", "MRA", "hand off", "cancel", "load alternate", "answer alternate", "migrated", "disconnect", "query", "respond"}

func (op Op) String() string {
	if int(op) < len(opNames) {
		return opNames[op]
	}
	return fmt.Sprint("verb ", uint8(op))
}

// Request is one call. Each Op uses only some of the fields.
type Request struct {
	Op Op
	// Quiet asks for no reply.
	Quiet bool
	// Seq counts requests, so that one sent again after a restart runs only once.
	Seq uint32
	// Ack is how many frames the client has received; the agent keeps the rest.
	Ack    uint32
	Handle cm.Handle

	cm.Request
	Options   cm.Options
	Listening cm.Listening
	// Code is the reject reason, MRA service time, APR status or SIDR status.
	Code     uint16
	Info     []byte
	QKey     mad.QKey
	From, To netip.Addr
	IfIndex  uint32
}

// Walk reads or writes the message.
func (r *Request) Walk(c *codec.Coder) {
	codec.Int(c, &r.Op)
	c.Bool(&r.Quiet)
	codec.Int(c, &r.Seq)
	codec.Int(c, &r.Ack)
	codec.Int(c, &r.Handle)
	switch r.Op {
	case OpCreate, OpOptions:
		c.Options(&r.Options)
	case OpResolve, OpResolveGID:
		c.Addr(&r.From)
		c.Addr(&r.To)
		codec.Int(c, &r.IfIndex)
		codec.Trailing(c, &r.ServiceID)
	case OpListen:
		c.Options(&r.Options)
		c.Listening(&r.Listening)
	case OpConnect, OpQuery, OpPrepare, OpLoadAlternate, OpHandOff:
		c.Options(&r.Options)
		c.Request(&r.Request)
		c.TrailingBool(&r.NewQP)
	case OpAccept:
		c.Offer(&r.Offer)
		c.TrailingBool(&r.NewQP)
	case OpRespond:
		c.Offer(&r.Offer)
		codec.Int(c, &r.Code)
		codec.Int(c, &r.QKey)
	case OpReject, OpMRA, OpAnswerAlternate, OpDisconnect:
		codec.Int(c, &r.Code)
		c.Bytes(&r.Info)
		c.Bytes(&r.PrivateData)
	default:
	}
}

// FrameKind tells the agent's frames apart.
type FrameKind uint8

// The kinds.
const (
	Reply FrameKind = iota + 1
	ReplyInfo
	ReplyRequest
	Event
)

// Frame is anything that the agent sends in the Verbs dialect.
type Frame struct {
	Kind FrameKind
	Seq  uint32
	Failure
	// A reply uses Event.Endpoint for a new handle, and Event.Info.
	Event cm.Event
	// Request is a prepared one. After OpResolve, Source and Adapter are the
	// pod's end of its path.
	Request cm.Request
	Source  netip.Addr
	Adapter mad.GUID
}

// Walk reads or writes the message.
func (f *Frame) Walk(c *codec.Coder) {
	codec.Int(c, &f.Kind)
	if f.Kind == Event {
		c.Event(&f.Event)
		// A timeout comes with the agent's account of it.
		if f.Event.Kind == cm.EventTimedOut {
			c.String(&f.Detail)
		}
		return
	}
	codec.Int(c, &f.Seq)
	f.Failure.Walk(c)
	codec.Int(c, &f.Event.Endpoint)
	switch f.Kind {
	case ReplyInfo:
		c.Info(&f.Event.Info)
	case ReplyRequest:
		c.Request(&f.Request)
		c.Addr(&f.Source)
		codec.Int(c, &f.Adapter)
	default:
	}
}
