// Package cm is the vocabulary that the connection manager (CM) and its consumers
// share: states, events, the parameters of each verb, QP attributes and errors.
// It holds no state and does no I/O.
//
// The API for programs is [github.com/rdma-cm-plugin/rdma-cm-plugin/client], whose
// calls take and return these types.
//
// A consumer is a program that uses the CM, and an endpoint is its end of one connection,
// or a listener. Data moves between two queue pairs (QPs). To connect them, the active side
// sends a request (REQ), the passive side a reply (REP), and the active side "ready to use"
// (RTU). A REJ refuses, and an MRA asks for more time. DREQ and DREP disconnect, and LAP and
// APR load an alternate path. SIDR looks up the QP of a datagram service. docs/glossary.md
// has the other terms.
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
	// Idle is an endpoint that is new, or free to be used again.
	Idle State = iota
	// Listen waits for requests.
	Listen
	// TimeWait follows a connection, until its last packets must have left the fabric.
	TimeWait
	// REQSent waits for the answer to its request.
	REQSent
	// REPWait does so too, after the peer has asked for more time.
	REPWait
	// REPRcvd has the peer's reply, and waits for its consumer to accept or reject that.
	REPRcvd
	// MRAREPSent does so too, and has asked the peer for more time.
	MRAREPSent
	// REQRcvd has a peer's request, and waits for its consumer to accept or reject that.
	REQRcvd
	// MRAREQSent does so too, and has asked the peer for more time.
	MRAREQSent
	// REPSent has accepted, and waits for the peer's RTU.
	REPSent
	// MRAREPRcvd does so too, after the peer has asked for more time.
	MRAREPRcvd
	// Established is a connection that can carry data.
	Established
	// LAPSent is established, and waits for the answer to its offer of an alternate path.
	LAPSent
	// MRALAPRcvd does so too, after the peer has asked for more time.
	MRALAPRcvd
	// LAPRcvd is established, and waits for its consumer to answer an offer of an alternate path.
	LAPRcvd
	// MRALAPSent does so too, and has asked the peer for more time.
	MRALAPSent
	// DREQSent waits for the peer to confirm a disconnect.
	DREQSent
	// DREQRcvd waits for its consumer to confirm the peer's disconnect.
	DREQRcvd
	// SimDREQRcvd is DREQSent after the peer has disconnected at the same time.
	SimDREQRcvd
	// Registered waits for SIDR queries.
	Registered
	// SIDRReqSent waits for the answer to its query.
	SIDRReqSent
	// SIDRReqRcvd has a peer's query, and waits for its consumer to answer.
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
	// EventRequest is a peer's REQ, to be accepted or rejected.
	EventRequest EventKind = iota + 1
	// EventReply is the peer's REP, to be accepted or rejected.
	EventReply
	// EventEstablished means that the connection can carry data.
	EventEstablished
	// EventRejected ends an attempt; [Event.Rejection] says why.
	EventRejected
	// EventMRA means that the peer has asked for more time.
	EventMRA
	// EventTimedOut means that every retry of a message went unanswered.
	EventTimedOut
	// EventCancelled follows the cancelling of a connect or a query, or of a pending request's listener.
	EventCancelled
	// EventAltPathRequest is the peer's offer of an alternate path, to be answered.
	EventAltPathRequest
	// EventAltPathReply answers ours; [Event.AltPathStatus] says how.
	EventAltPathReply
	// EventDisconnectRequest is the peer's DREQ. Disconnecting confirms it.
	EventDisconnectRequest
	// EventDisconnectReply is the peer's confirmation of our disconnect.
	EventDisconnectReply
	// EventTimeWaitOver means that the QP may be used again. It comes only with [Options.TimeWaitEvent].
	EventTimeWaitOver
	// EventSIDRRequest is a peer's query, to be answered.
	EventSIDRRequest
	// EventSIDRReply answers ours; [Event.Resolution] has the answer.
	EventSIDRReply
	// EventPortGone means that the pod has lost the endpoint's interface or address.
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
