package cep

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// An inquiry lists messages that a peer has not answered, and follows them on the wire. The peer's
// receipt follows its answers likewise, and says which messages wait for a consumer. So any other that
// is still unanswered has been lost, or its answer has. One round trip shows that for a whole list.
//
// This file decides when to ask. Each peer has one inquiry open at most.

const (
	// maxGuesses bounds the open inquiries that only a peer's silence has caused. On an
	// overloaded node every peer is silent, and asking them all would add to the load.
	maxGuesses = 2
	// maxIgnored is how many inquiries a peer may ignore before it is taken for a kernel, if it can be one.
	maxIgnored = 4
)

// reviewLosses looks at the peers that are due.
func (m *Manager) reviewLosses() {
	all := &m.losses
	guessesLeft := maxGuesses - m.countOpenInquiries()
	next := Never
	// It goes backwards, since stopTracking moves the last peer.
	for i := len(all.peers) - 1; i >= 0; i-- {
		l := &all.peers[i]
		if l.due <= m.now && m.reviewPeer(l, guessesLeft > 0) {
			guessesLeft--
		}
		if len(l.tracked) == 0 {
			m.stopTracking(l.peer)
		} else {
			next = min(next, l.due)
		}
	}
	all.due = max(next, m.now.add(m.reorderWindow()), m.now+1)
}

// countOpenInquiries leaves out those of peers that have ignored one before, so that dead peers hold nobody up.
func (m *Manager) countOpenInquiries() (count int) {
	for i := range m.losses.peers {
		l := &m.losses.peers[i]
		if l.open != 0 && l.ignored == 1 && m.now < l.inquiredAt.add(m.cfg.RetryFloor) {
			count++
		}
	}
	return count
}

// reviewPeer sets the time of the next review, and reports whether it has sent an inquiry.
func (m *Manager) reviewPeer(l *peerLosses, mayGuess bool) (hasInquired bool) {
	m.retryLost(l)
	m.dropAnswered(l)
	isAwaitingReceipt := l.open != 0 && m.now < l.repeatAt
	if oldest := m.oldestToAskAbout(l); oldest != nil && !isAwaitingReceipt && m.isWorthAsking(l, oldest, mayGuess) {
		m.inquire(l, m.unanswered(oldest))
		hasInquired = true
	}
	l.due = m.nextReview(l)
	return hasInquired
}

func (m *Manager) nextReview(l *peerLosses) Time {
	inquiry, retry := Never, Never
	for i := range l.tracked {
		if t := &l.tracked[i]; t.isLost {
			retry = min(retry, t.due)
		} else {
			inquiry = min(inquiry, t.due)
		}
	}
	// What is due and was not worth asking about is looked at again.
	inquiry = max(inquiry, m.now.add(m.patience()/2))
	if l.open != 0 {
		inquiry = max(inquiry, l.repeatAt)
	}
	return min(inquiry, retry)
}

// mayAskAbout is for a message that dropAnswered has left.
func (m *Manager) mayAskAbout(t *tracked) bool {
	return t.due <= m.now && !t.isLost && !m.isWithheld(m.unanswered(t))
}

func (m *Manager) oldestToAskAbout(l *peerLosses) *tracked {
	for i := range l.tracked {
		if m.mayAskAbout(&l.tracked[i]) {
			return &l.tracked[i]
		}
	}
	return nil
}

// isWorthAsking holds for a gap in the peer's answers, and no later than an early retry would be sent.
func (m *Manager) isWorthAsking(l *peerLosses, t *tracked, mayGuess bool) bool {
	isOvertaken := t.sent < l.newestAnswered
	isOverdue := m.now >= max(t.sent.add(m.cfg.RetryFloor), m.loadExplains(t.sent))
	if isOvertaken || isOverdue {
		return true
	}
	// The last messages of a burst have nothing to overtake them.
	isPeerSilent := m.now >= l.answeredAt.add(m.patience())
	areAllSilent := m.now >= m.load.answeredAt.add(m.patience())
	isSlowerThanUsual := m.now >= t.sent.add(2*m.load.roundTrip)
	return mayGuess && isPeerSilent && (areAllSilent || isSlowerThanUsual)
}

// inquire asks about the messages for the same pod as first's.
func (m *Manager) inquire(l *peerLosses, first *endpoint) {
	mayBeKernel := m.peers.at(l.peer).receipts == receiptsUnknown && first.version != mad.VersionPrivate
	if mayBeKernel && l.ignored >= maxIgnored {
		m.doWithoutReceipts(l)
		return
	}
	var senders [mad.MaxInquiryIDs]mad.CommID
	inquiry := mad.Inquiry{ID: mad.InquiryID(m.rand.Uint64()) | 1, To: m.podAddress(first), Senders: senders[:0]}
	for i := range l.tracked {
		t := &l.tracked[i]
		t.position = 0
		if len(inquiry.Senders) == mad.MaxInquiryIDs || !m.mayAskAbout(t) {
			continue
		}
		if e := m.unanswered(t); m.podAddress(e) == inquiry.To {
			inquiry.Senders = append(inquiry.Senders, e.LocalID)
			t.position = uint8(len(inquiry.Senders))
		}
	}
	d := m.datagram(first.port, &first.Primary.Path)
	inquiry.Encode(&d.MAD, mad.TID(m.rand.Uint64()))
	m.countSent(d)

	const mostDoublings = 16
	l.open, l.inquiredAt = inquiry.ID, m.now
	l.repeatAt = m.now.add(min(m.inquiryTimeout()<<l.ignored, first.responseTimeout))
	l.ignored = min(l.ignored+1, mostDoublings)
}

func (m *Manager) inquiryTimeout() time.Duration { return max(m.patience(), 2*m.losses.receiptTime) }

// takeReceipt takes the answer to a probe or to an inquiry. On a shared port it may be another pod's.
func (m *Manager) takeReceipt(in *arguments) {
	if in.peer == 0 {
		return
	}
	msg, l := &in.datagram.MAD, m.lossesOf(in.peer)
	_, answers := msg.IDs()
	if l == nil || l.open == 0 || l.open != mad.InquiryID(answers) {
		return
	}
	if !msg.IsReceipt() {
		m.doWithoutReceipts(l)
		return
	}
	m.peers.at(l.peer).receipts = receiptsGiven
	l.open, l.ignored = 0, 0
	// One slow peer must not put off the inquiries to all others for long.
	m.losses.receiptTime = min(time.Duration(m.now-l.inquiredAt), m.cfg.RetryFloor)
	waiting := msg.Receipt().Waiting
	for i := range l.tracked {
		t := &l.tracked[i]
		switch {
		case t.position == 0:
		case waiting.Has(int(t.position) - 1):
			// Its answer can still be lost, so it is asked about again, less and less often.
			t.due = m.now.add(max(m.patience(), time.Duration(m.now-t.sent)/2))
		default:
			t.isLost, t.due = true, m.now.add(m.reorderWindow())
		}
		t.position = 0
	}
	m.reviewBy(l, m.now.add(m.reorderWindow()))
}

// doWithoutReceipts gives a peer's messages their early retries back.
func (m *Manager) doWithoutReceipts(l *peerLosses) {
	for i := range l.tracked {
		t := &l.tracked[i]
		if e := m.unanswered(t); e != nil && e.service == 0 {
			m.arm(e, min(m.timerOf(e), max(m.now, t.sent.add(m.retryGap(e, e.tries-1)))))
		}
	}
	m.peers.at(l.peer).receipts = receiptsLacking
	l.open = 0
	m.reviewBy(l, m.now)
}
