package cep

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Limits on the times that a peer can make us wait or remember.
const (
	maxPeerTimeout                = MaxPacketLife
	maxServiceTimeout mad.Timeout = 28 // 18 min
)

type timer struct {
	at   Time
	slot Slot
}

// timers is a binary heap; each endpoint knows its own position plus one.
// container/heap would allocate for every push.
type timers []timer

func (m *Manager) placeTimer(i int, t timer) {
	h := m.timers
	move := func(from int) {
		h[i] = h[from]
		m.slots.at(h[i].slot).timer = uint32(i + 1)
		i = from
	}
	for i > 0 && h[(i-1)/2].at > t.at {
		move((i - 1) / 2)
	}
	for child := 2*i + 1; child < len(h); child = 2*i + 1 {
		if child+1 < len(h) && h[child+1].at < h[child].at {
			child++
		}
		if h[child].at >= t.at {
			break
		}
		move(child)
	}
	h[i] = t
	m.slots.at(t.slot).timer = uint32(i + 1)
}

func (m *Manager) arm(e *endpoint, at Time) {
	if e.timer == 0 {
		m.timers = append(m.timers, timer{})
		e.timer = uint32(len(m.timers))
	}
	m.placeTimer(int(e.timer-1), timer{at, e.slot})
}

func (m *Manager) disarm(e *endpoint) {
	if e.timer == 0 {
		return
	}
	i, last := int(e.timer-1), m.timers[len(m.timers)-1]
	m.timers, e.timer = m.timers[:len(m.timers)-1], 0
	if i < len(m.timers) {
		m.placeTimer(i, last)
	}
}

// Deadline is when Expire next has work.
func (m *Manager) Deadline() Time {
	if len(m.inquiriesIn) > 0 {
		return m.now
	}
	return min(m.firstTimer(), m.losses.due)
}

func (m *Manager) firstTimer() Time {
	if len(m.timers) == 0 {
		return Never
	}
	return m.timers[0].at
}

// timerOf is Never for an endpoint without one.
func (m *Manager) timerOf(e *endpoint) Time {
	if e.timer == 0 {
		return Never
	}
	return m.timers[e.timer-1].at
}

// Expire fires up to limit timers that are due, and sends the inquiries and receipts that are.
func (m *Manager) Expire(limit int) {
	m.sendReceipts()
	m.fireTimers(limit)
	if m.losses.due <= m.now {
		m.reviewLosses()
	}
}

func (m *Manager) fireTimers(limit int) {
	for ; limit > 0 && m.firstTimer() <= m.now; limit-- {
		e := m.slots.at(m.timers[0].slot)
		stall := time.Duration(m.now - m.timers[0].at)
		m.disarm(e)
		if stall > ownStall && m.allowForStall(e, stall) {
			continue
		}
		if m.now < e.giveUp {
			m.force(e, timerRetry)
		} else {
			m.force(e, timerExpired)
		}
	}
}

// MaxPacketLife is the longest packet lifetime that a path may have, about 17 s.
const MaxPacketLife mad.Timeout = 22
