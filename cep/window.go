package cep

// A storm of REQs and DREQs waits here, where no clock runs, rather than in the
// peer's QP1, which it would overflow, or before the peer's program.

// wholeWindows is how many peers get a whole window each. More peers share that many.
const wholeWindows = 4

func (m *Manager) windowIsFull(p *peer) bool {
	window := m.cfg.Window
	return window > 0 && p.inWindow > 0 && p.inWindow >= min(window, wholeWindows*window/m.peers.asked)
}

// enterWindow reports whether the request may go now. If not, it is queued.
func (m *Manager) enterWindow(e *endpoint) bool {
	if p := m.peers.at(e.peer); len(p.queue) > 0 || m.windowIsFull(p) {
		e.set(queued, true)
		p.queue = append(p.queue, e.handle())
		m.arm(e, e.giveUp)
		return false
	}
	m.occupyWindow(e)
	return true
}

func (m *Manager) occupyWindow(e *endpoint) {
	p := m.peers.at(e.peer)
	p.inWindow++
	if p.inWindow == 1 {
		m.peers.asked++
	}
	m.load.unanswered++
	e.set(inWindow, true)
}

func (m *Manager) leaveWindow(e *endpoint) {
	e.set(queued, false)
	if !e.has(inWindow) {
		return
	}
	e.set(inWindow, false)
	m.load.unanswered--
	p := m.peers.at(e.peer)
	p.inWindow--
	if p.inWindow == 0 {
		m.peers.asked--
	}
	for len(p.queue) > 0 && !m.windowIsFull(p) {
		if next := m.dequeue(e.peer); next != nil {
			m.occupyWindow(next)
			m.transmit(next)
		}
	}
}

// dequeue takes the first entry of a peer's queue. It is nil if that no longer waits.
func (m *Manager) dequeue(id peerID) *endpoint {
	p := m.peers.at(id)
	h := p.queue[0]
	p.queue = p.queue[1:]
	if Slot(h) > m.slots.size() {
		return nil
	}
	e := m.slots.at(Slot(h))
	if e.handle() != h || !e.has(queued) || e.peer != id {
		return nil
	}
	e.set(queued, false)
	m.markChanged(e)
	return e
}

// SendQueued sends up to limit of the messages that wait for room in a window, on a
// port that cannot wait any longer. It returns how many it sent.
func (m *Manager) SendQueued(port PortID, limit int) (sent int) {
	for id := peerID(1); id <= m.peers.size(); id++ {
		p := m.peers.at(id)
		for sent < limit && len(p.queue) > 0 && p.address.port == port {
			if e := m.dequeue(id); e != nil {
				m.transmit(e)
				sent++
			}
		}
	}
	return sent
}
