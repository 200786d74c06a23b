package cep

import (
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// A timer cannot tell a lost message from one that waits for a slow consumer. Another agent can
// be asked which it is: see inquiry.go. This file keeps the list of the messages to ask about.
//
// None of it is stored. It only decides when a message is sent again, which the protocol allows at any time.

// maxTracked bounds one peer's list. A message that finds it full gets early retries.
const maxTracked = 4096

// receiptSupport is what is known of a peer's answers to inquiries.
type receiptSupport uint8

const (
	receiptsUnknown receiptSupport = iota
	receiptsGiven
	// receiptsLacking is a kernel, or an agent of an earlier release.
	receiptsLacking
)

// tracked is one copy of a message that needs an answer.
type tracked struct {
	endpoint cm.Handle
	sent     Time
	// due is the earliest time for an inquiry about it, or if isLost for its retry.
	due Time
	// attr and try tell it from the endpoint's later messages and copies.
	attr mad.Attr
	try  uint8
	// position is its place in the open inquiry, counted from 1, or zero.
	position uint8
	isLost   bool
}

// peerLosses is what a peer has only while messages to it are tracked.
type peerLosses struct {
	peer peerID
	// tracked is in the order of sending. Those that have been answered stay until the next review.
	tracked []tracked
	// due is the time of that review.
	due Time

	// open is the last inquiry, or zero once it has been answered. It left at inquiredAt.
	open       mad.InquiryID
	inquiredAt Time
	// repeatAt is when it counts as lost. ignored counts the inquiries since the last receipt.
	repeatAt Time
	ignored  uint8

	// answeredAt is when the peer last answered a message, and newestAnswered when the newest of those had left.
	answeredAt, newestAnswered Time
}

// losses is the manager's part.
type losses struct {
	// peers have something tracked. due is no later than any of theirs, or Never.
	peers []peerLosses
	due   Time
	// count sums the lengths of their lists.
	count int
	// receiptTime is how long the last receipt took.
	receiptTime time.Duration
}

// patience is how long a message goes unanswered before anything is asked about it.
func (m *Manager) patience() time.Duration { return m.cfg.RetryFloor / 8 }

// reorderWindow is how far a receipt may overtake an answer. It is also the least time between two reviews.
func (m *Manager) reorderWindow() time.Duration { return m.patience() / 8 }

// mayInquire reports whether an inquiry about the endpoint's message can reach the agent that has its other end.
func (m *Manager) mayInquire(e *endpoint) bool {
	p := m.port(e.port)
	mayBeAgent := e.version == mad.VersionPrivate || (e.version == mad.VersionStandard && p.AgentsUseStandard)
	if m.cfg.RetryFloor == 0 || !mayBeAgent || m.peers.at(e.peer).receipts == receiptsLacking {
		return false
	}
	// After a change of path the two ends may know each other by different addresses.
	if m.pathChanges[e.slot] != nil {
		return false
	}
	// Pods can share an InfiniBand port, and only an IP address tells them apart.
	return p.Ethernet || (e.ipVersion != 0 && !m.podAddress(e).IsLoopback())
}

// podAddress is what an inquiry about the endpoint is addressed to.
func (m *Manager) podAddress(e *endpoint) netip.Addr {
	if m.port(e.port).Ethernet {
		return netip.Addr{}
	}
	return netip.AddrFrom16(e.remoteIP).Unmap()
}

// reliesOnReceipts reports an endpoint that needs no early retry, since a loss will be found out.
func (m *Manager) reliesOnReceipts(e *endpoint) bool {
	if !e.isTracked || !m.mayInquire(e) || m.isWithheld(e) {
		return false
	}
	return e.version == mad.VersionPrivate || m.peers.at(e.peer).receipts == receiptsGiven
}

// lossesOf is nil while nothing is tracked for the peer. It is valid until another peer starts or stops being tracked.
func (m *Manager) lossesOf(id peerID) *peerLosses {
	if at := m.peers.at(id).lossesAt; at != 0 {
		return &m.losses.peers[at-1]
	}
	return nil
}

// startTracking reuses the list that an earlier peer has left, so that one connection after another allocates nothing.
func (m *Manager) startTracking(id peerID) *peerLosses {
	all := &m.losses
	count := len(all.peers) + 1
	all.peers = slices.Grow(all.peers, 1)[:count]
	l := &all.peers[count-1]
	*l = peerLosses{peer: id, tracked: l.tracked, due: Never}
	m.peers.at(id).lossesAt = uint32(count)
	return l
}

// track notes the copy of the endpoint's request that has just left.
func (m *Manager) track(e *endpoint) {
	l := m.lossesOf(e.peer)
	e.isTracked = m.mayInquire(e) && (l == nil || len(l.tracked) < maxTracked)
	if !e.isTracked {
		return
	}
	if l == nil {
		l = m.startTracking(e.peer)
	}
	// A peer that drops every copy, as a full backlog does, is asked less and less often.
	const mostDoublings = 7
	due := m.now.add(m.patience() << min(e.tries-1, mostDoublings))
	l.tracked = append(l.tracked, tracked{endpoint: e.handle(), sent: m.now, due: due, attr: m.messages.at(e.request).Attr(), try: e.tries})
	m.losses.count++
	// A new message must not wait out the pause that an absent agent has earned.
	if e.tries == 1 && l.open != 0 {
		l.repeatAt = min(l.repeatAt, m.now.add(max(m.cfg.RetryFloor, m.inquiryTimeout())))
	}
	m.reviewBy(l, due)
}

func (m *Manager) reviewBy(l *peerLosses, due Time) {
	l.due = min(l.due, due)
	m.losses.due = min(m.losses.due, due)
}

func (m *Manager) noteAnswer(e *endpoint) {
	if l := m.lossesOf(e.peer); l != nil {
		l.answeredAt = m.now
		l.newestAnswered = max(l.newestAnswered, e.since)
	}
}

// stopTracking moves the last peer into this one's place.
func (m *Manager) stopTracking(id peerID) {
	const keptMessages, keptPeers = 64, 16
	l, all := m.lossesOf(id), &m.losses
	if l == nil {
		return
	}
	all.count -= len(l.tracked)
	spare := l.tracked[:0]
	if cap(spare) > keptMessages {
		spare = nil
	}
	last := &all.peers[len(all.peers)-1]
	m.peers.at(last.peer).lossesAt = m.peers.at(id).lossesAt
	m.peers.at(id).lossesAt = 0
	*l = *last
	*last = peerLosses{tracked: spare}
	all.peers = all.peers[:len(all.peers)-1]
	if len(all.peers) > 0 {
		return
	}
	all.due = Never
	if cap(all.peers) > keptPeers {
		all.peers = nil
	}
}

// unanswered is the endpoint that still waits for an answer to this very copy, or nil.
func (m *Manager) unanswered(t *tracked) *endpoint {
	if Slot(t.endpoint) > m.slots.size() {
		return nil
	}
	e := m.slots.at(Slot(t.endpoint))
	isWaiting := e.handle() == t.endpoint && e.isTracked && e.tries == t.try
	if !isWaiting || e.since > t.sent || m.messages.at(e.request).Attr() != t.attr {
		return nil
	}
	return e
}

// dropAnswered also drops what can no longer be asked about.
func (m *Manager) dropAnswered(l *peerLosses) {
	m.losses.count -= len(l.tracked)
	l.tracked = slices.DeleteFunc(l.tracked, func(t tracked) bool {
		e := m.unanswered(&t)
		if e == nil || e.peer != l.peer {
			return true
		}
		e.isTracked = m.mayInquire(e)
		return !e.isTracked
	})
	m.losses.count += len(l.tracked)
}

// retryLost sends again what a receipt has shown to be lost, unless its answer has come after all.
func (m *Manager) retryLost(l *peerLosses) {
	// A retry adds to the list.
	for i := range len(l.tracked) {
		t := &l.tracked[i]
		if !t.isLost || t.due > m.now {
			continue
		}
		t.isLost = false
		// If its timer is overdue we may have stalled, and only the timer allows for that.
		if e := m.unanswered(t); e != nil && m.timerOf(e) > m.now {
			m.markChanged(e)
			m.sendAgain(e)
		}
	}
}
