package cep

import "time"

// An early retry repairs a loss long before the spec's interval would. But a
// request that is merely waiting its turn gets no answer sooner for being asked
// again, and makes a storm worse. So the node's load puts early retries off.
// Towards another agent, inquiries take their place: see inquiry.go.
const (
	// busyTrips is how many round trips a request waits while answers keep coming.
	busyTrips = 8
	// eachUnanswered is how long every request in the node's windows makes the others wait.
	eachUnanswered = time.Millisecond
)

// load is how busy the manager's requests are.
type load struct {
	unanswered int
	roundTrip  time.Duration
	answeredAt Time
}

// QueueTime estimates how long the unanswered requests make another one wait.
func (m *Manager) QueueTime() time.Duration {
	return time.Duration(m.load.unanswered) * eachUnanswered
}

// loadExplains is until when the load accounts for a request's going unanswered.
func (m *Manager) loadExplains(asked Time) Time {
	l := &m.load
	flowing := min(asked.add(busyTrips*l.roundTrip), l.answeredAt.add(max(m.cfg.RetryFloor, l.roundTrip)))
	queueTime := m.QueueTime()
	if m.cfg.OthersQueueTime != nil {
		queueTime += m.cfg.OthersQueueTime()
	}
	return max(flowing, asked.add(queueTime))
}

func retry(m *Manager, e *endpoint, _ *arguments) error {
	if later := min(m.loadExplains(e.since), e.since.add(e.responseTimeout), e.giveUp); later > m.now {
		// The storm may end sooner.
		m.arm(e, min(later, m.now.add(max(m.cfg.RetryFloor, time.Duration(m.now-e.since)/2))))
		return nil
	}
	specRetry := min(e.since.add(e.responseTimeout), e.giveUp)
	if e.tries == 1 && m.now < specRetry && m.reliesOnReceipts(e) {
		m.leaveWindow(e)
		m.arm(e, specRetry)
		return nil
	}
	m.sendAgain(e)
	return nil
}

func (m *Manager) sendAgain(e *endpoint) {
	// A slow peer must not hold up the others' turn for more than one try.
	m.leaveWindow(e)
	m.Counters(e.port).Retries++
	m.transmit(e)
}

// retryGap is how long a copy waits for its answer, after so many earlier ones.
func (m *Manager) retryGap(e *endpoint, earlier uint8) time.Duration {
	const mostDoublings = 15
	if m.cfg.RetryFloor == 0 || e.service != 0 || earlier > mostDoublings {
		return e.responseTimeout
	}
	return min(e.responseTimeout, m.cfg.RetryFloor<<earlier)
}

// answered notes word from the peer about our request.
func (m *Manager) answered(e *endpoint) {
	if l, took := &m.load, min(time.Duration(m.now-e.since), e.responseTimeout); e.tries > 0 && !e.delegated() {
		// After a retry we cannot tell which send was answered. Counting none of the
		// time would keep a slow peer's retries early for ever, and counting all of
		// it would let losses put them off further and further.
		if e.tries > 1 {
			took /= busyTrips / 2
		}
		l.roundTrip += (took - l.roundTrip) / 8
		l.answeredAt = m.now
		m.noteAnswer(e)
	}
	m.leaveWindow(e)
}
