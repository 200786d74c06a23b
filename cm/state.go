// Package cm is the vocabulary that the connection manager and its consumers
// share: states, events, the parameters of each verb, QP attributes and errors.
// It holds no state and does no I/O.
package cm

import (
	"fmt"
	"slices"
	"strings"
)

// Handle names an endpoint. A handle is never used twice, and zero is none.
type Handle uint64

// State is the state of a connection endpoint.
type State uint8

// The states, as inspection names them.
const (
	Idle State = iota
	Listen
	TimeWait
	REQSent
	REPWait
	REPRcvd
	MRAREPSent
	REQRcvd
	MRAREQSent
	REPSent
	MRAREPRcvd
	Established
	LAPSent
	MRALAPRcvd
	LAPRcvd
	MRALAPSent
	DREQSent
	DREQRcvd
	SimDREQRcvd
	Registered
	SIDRReqSent
	SIDRReqRcvd

	// NumStates is how many states there are.
	NumStates = iota
)

var stateNames = [NumStates]string{
	"IDLE", "LISTEN", "TIMEWAIT", "REQ_SENT", "REP_WAIT", "REP_RCVD", "MRA_REP_SENT",
	"REQ_RCVD", "MRA_REQ_SENT", "REP_SENT", "MRA_REP_RCVD",
	"ESTABLISHED", "LAP_SENT", "MRA_LAP_RCVD", "LAP_RCVD", "MRA_LAP_SENT",
	"DREQ_SENT", "DREQ_RCVD", "SIM_DREQ_RCVD", "REGISTERED", "SIDR_REQ_SENT", "SIDR_REQ_RCVD",
}

func (s State) String() string {
	if s >= NumStates {
		return fmt.Sprintf("state %d", uint8(s))
	}
	return stateNames[s]
}

// MarshalText gives the state's name.
func (s State) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText reads a state's name, in either case.
func (s *State) UnmarshalText(b []byte) error {
	i := slices.Index(stateNames[:], strings.ToUpper(string(b)))
	if i < 0 {
		return fmt.Errorf("%q is not a state: use one of %s", b, strings.Join(stateNames[:], ", "))
	}
	*s = State(i)
	return nil
}

// Connected reports ESTABLISHED and the four states that change its alternate path.
func (s State) Connected() bool { return s >= Established && s <= MRALAPSent }

// Listening reports LISTEN and REGISTERED.
func (s State) Listening() bool { return s == Listen || s == Registered }

// EventKind says what happened to an endpoint.
type EventKind uint8

// The events. An attempt to connect ends in exactly one of EventEstablished,
// EventRejected, EventTimedOut, EventCancelled, EventDisconnectRequest and
// EventPortGone, unless the consumer ends it first.
const (
	EventRequest EventKind = iota + 1
	EventReply
	EventEstablished
	EventRejected
	EventMRA
	EventTimedOut
	EventCancelled
	EventAltPathRequest
	EventAltPathReply
	EventDisconnectRequest
	EventDisconnectReply
	EventTimeWaitOver
	EventSIDRRequest
	EventSIDRReply
	EventPortGone
	// EventBroken means that the agent ended the connection: an operator or the
	// policy asked, the peer is dead, or the peer has reused its QP.
	EventBroken
)

func (k EventKind) String() string {
	names := [...]string{"no event", "request", "reply", "established", "rejected", "MRA", "timed out", "cancelled",
		"alternate path request", "alternate path reply", "disconnect request", "disconnect reply",
		"time-wait over", "SIDR request", "SIDR reply", "port gone", "broken"}
	if int(k) >= len(names) {
		return fmt.Sprintf("event %d", uint8(k))
	}
	return names[k]
}
