package cep

import (
	"maps"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// ladderSize is how many distinct steps an endpoint remembers. When it is full,
// the handshake stays and the latest steps replace each other.
const ladderSize = 8

// ladder is kept small, since every endpoint has one.
type ladder struct {
	born Time
	// seconds after born, the attribute's low bits with rungSent, and repeats.
	at    [ladderSize]float32
	what  [ladderSize]uint8
	count [ladderSize]uint8
}

func (l *ladder) len() (n uint8) {
	for n < ladderSize && l.count[n] > 0 {
		n++
	}
	return n
}

const rungSent = 0x80

func (l *ladder) add(now Time, attr mad.Attr, sent bool) {
	what := uint8(attr)
	if sent {
		what |= rungSent
	}
	n := l.len()
	if n > 0 && l.what[n-1] == what {
		l.count[n-1] = min(l.count[n-1], 254) + 1
		return
	}
	if n == ladderSize {
		const handshake = 4
		copy(l.at[handshake:], l.at[handshake+1:])
		copy(l.what[handshake:], l.what[handshake+1:])
		copy(l.count[handshake:], l.count[handshake+1:])
		n--
	}
	l.at[n], l.what[n], l.count[n] = float32(now-l.born)/1e9, what, 1
}

// Rung is one step of a connection's message ladder.
type Rung struct {
	// After is the time of the first of Count like messages, from the start.
	After time.Duration
	// Message is their kind.
	Message mad.Attr
	// Sent is false for messages that were received.
	Sent bool
	// Count is how many came in a row, up to 255.
	Count int
}

// Outcome is how a connection or an attempt ended.
type Outcome uint8

// The outcomes.
const (
	// Open has not ended.
	Open Outcome = iota
	// Closed is an orderly disconnect, or a query that was answered.
	Closed
	// Abandoned attempts were cancelled or destroyed by their consumer.
	Abandoned
	// Rejected is the peer's refusal.
	Rejected
	// Refused is this side's, once the attempt had an endpoint.
	Refused
	// TurnedAway is the agent's refusal, before any consumer heard of the request.
	TurnedAway
	// Unanswered ran out of retries.
	Unanswered
	// PortLost lost its port or its address.
	PortLost
	// Stale was ended because the peer's QP turned up in a new connection.
	Stale
	// PeerDead answered no probe of [Manager.Watch].
	PeerDead
	// ByOperator was ended by the command disconnect.
	ByOperator
	// ByPolicy was ended by a change of policy.
	ByPolicy
	// KernelLost is a delegated connection that the kernel's CM no longer has.
	KernelLost
	// Quarantined was ended by the command quarantine.
	Quarantined
	// NotStopped was to be ended by an operator or a policy, and its QP may still run.
	NotStopped
)

// Snapshot is an endpoint as inspection sees it. The fields from Outcome on are set only in [Ready.Ended].
type Snapshot struct {
	// Handle is the endpoint's name for its consumer.
	Handle cm.Handle
	// Owner is the last one, if the endpoint has been destroyed.
	Owner Owner
	// Port is zero until it has a peer.
	Port PortID
	// Info is its state and its connection.
	Info cm.Info
	// Version is the class version of its messages, or [Delegated].
	Version mad.Version
	// Born is when its first message was sent or received.
	Born Time

	// Outcome is how it ended.
	Outcome Outcome
	// At is when.
	At Time
	// Tries is how often its last message was sent.
	Tries int
	// Waited is how long that message went unanswered.
	Waited time.Duration
	// Reason is that of the REJ that ended it, if one did.
	Reason mad.RejectReason
	// Status is that of the SIDR_REP that refused it, if one did.
	Status mad.SIDRStatus
	// Denied means that the peer's REJ blamed its policy.
	Denied bool
	// MaxMTU is the largest that the rejecting side takes, if the REJ was about the MTU and said so.
	MaxMTU mad.MTU
	// Drop is why it was [TurnedAway].
	Drop DropReason
	// Err is the error of [Config.Admit], or of a quota, that turned it away.
	Err error

	ladder ladder
}

// Ladder lists the messages sent and received.
func (s *Snapshot) Ladder() []Rung {
	rungs := make([]Rung, s.ladder.len())
	for i := range rungs {
		what := s.ladder.what[i]
		rungs[i] = Rung{time.Duration(s.ladder.at[i] * 1e9), mad.Attr(what &^ rungSent), what&rungSent != 0, int(s.ladder.count[i])}
	}
	return rungs
}

func (e *endpoint) snapshot() Snapshot {
	return Snapshot{Handle: e.handle(), Owner: e.lastOwner, Port: e.port, Info: e.info(), Version: e.version,
		Born: e.ladder.born, ladder: e.ladder}
}

// end records the outcome. The first one recorded stands.
func (m *Manager) end(e *endpoint, outcome Outcome, refusal *mad.MAD) *Snapshot {
	if e.has(ended) || e.port == 0 {
		return nil
	}
	e.set(ended, true)
	m.Ready.Ended = append(m.Ready.Ended, e.snapshot())
	s := &m.Ready.Ended[len(m.Ready.Ended)-1]
	s.Outcome, s.At, s.Tries, s.Waited = outcome, m.now, int(e.tries), time.Duration(m.now-e.since)
	switch {
	case refusal == nil:
	case refusal.Attr() == mad.AttrREJ:
		var rej mad.REJ
		rej.Decode(refusal)
		r := cm.Rejection{Reason: rej.Reason, Info: rej.Info[:min(rej.InfoLength, mad.InfoSize)]}
		s.Reason, s.Denied, s.MaxMTU = r.Reason, string(r.Info) == DeniedInfo, r.MaxMTU()
	default:
		var rep mad.SIDRRep
		rep.Decode(refusal)
		s.Status = rep.Status
	}
	return s
}

// Slots is the highest slot in use.
func (m *Manager) Slots() Slot { return m.slots.size() }

// Inspect reads the endpoint in a slot, if there is one.
func (m *Manager) Inspect(slot Slot) (Snapshot, bool) {
	if slot == 0 || slot > m.slots.size() || !m.slots.at(slot).live() {
		return Snapshot{}, false
	}
	return m.slots.at(slot).snapshot(), true
}

// IDAt is the communication ID of the endpoint in a slot, or zero.
func (m *Manager) IDAt(slot Slot) mad.CommID {
	if slot == 0 || slot > m.slots.size() {
		return 0
	}
	return m.slots.at(slot).LocalID
}

// StateAt is the state of the endpoint in a slot. A free slot is idle.
func (m *Manager) StateAt(slot Slot) cm.State {
	if slot == 0 || slot > m.slots.size() {
		return cm.Idle
	}
	return m.slots.at(slot).state
}

// OwnerAt is zero for a slot that is free, or whose endpoint has been destroyed.
func (m *Manager) OwnerAt(slot Slot) Owner {
	if slot == 0 || slot > m.slots.size() {
		return 0
	}
	return m.slots.at(slot).owner
}

// Lookup finds the endpoint that has a communication ID.
func (m *Manager) Lookup(id mad.CommID) (Snapshot, bool) { return m.Inspect(m.byID[id]) }

// Listener is a listener as inspection sees it.
type Listener struct {
	// Listening is what its consumer asked for.
	cm.Listening
	// Owner is that consumer.
	Owner Owner
	// Pending counts the requests in its backlog.
	Pending int
	// Slot is where its endpoint is stored.
	Slot Slot
}

// Listeners lists the listeners and registrations.
func (m *Manager) Listeners() []Listener {
	var all []Listener
	for _, slot := range slices.Sorted(maps.Keys(m.listeners)) {
		all = append(all, Listener{m.listeners[slot].Listening, m.slots.at(slot).owner, len(m.listeners[slot].pending), slot})
	}
	return all
}
