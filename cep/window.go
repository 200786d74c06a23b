package cep

// A storm of REQs and DREQs waits here, where no clock runs, rather than in the
// peer's QP1, which it would overflow, or before the peer's program.

// wholeWindows is how many peers get a whole window each. More peers share that many.
const wholeWindows = 4

func (m *Manager) windowIsFull(p *peer) bool {
	window := m.cfg.Window
	return window > 0 && p.inWindow > 0 && p.inWindow >= min(window, wholeWindows*window/m.peers.asked)
}

// enterWindow reports whether the question may go now. If not, it is queued.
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
	if p.inWindow++; p.inWindow == 1 {
		m.peers.asked++
	}
	m.cfg.Node.load.unanswered++
	e.set(inWindow, true)
}

func (m *Manager) leaveWindow(e *endpoint) {
	e.set(queued, false)
	if !e.has(inWindow) {
		return
	}
	e.set(inWindow, false)
	m.cfg.Node.load.unanswered--
	p := m.peers.at(e.peer)
	if p.inWindow--; p.inWindow == 0 {
		m.peers.asked--
	}
	for len(p.queue) > 0 && !m.windowIsFull(p) {
		h := p.queue[0]
		p.queue = p.queue[1:]
		if next := m.slots.at(Slot(h)); next.handle() == h && next.has(queued) && next.peer == e.peer {
			next.set(queued, false)
			m.touch(next)
			m.occupyWindow(next)
			m.transmit(next)
		}
	}
}
