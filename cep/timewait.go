package cep

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
)

func (m *Manager) expireAfter(e *endpoint, d time.Duration) {
	e.giveUp = m.now.add(d)
	m.arm(e, e.giveUp)
}

// timeWait holds the QP and the IDs until every packet of the connection has
// left the fabric, which is what the ACK timeout measures.
func (m *Manager) timeWait(e *endpoint) {
	m.end(e, Closed, nil)
	m.endWait(e)
	m.enter(e, cm.TimeWait)
	// The peer's time-wait may end before ours, and it is then free to reuse its QP.
	deleteIf(m.byRemoteQP, e.remoteQPKey(), e.slot)
	m.expireAfter(e, min(e.Primary.AckTimeout, maxPeerTimeout).Duration())
}

func enterTimeWait(m *Manager, e *endpoint, _ *arguments) error {
	m.timeWait(e)
	return nil
}

func timeWaitOver(m *Manager, e *endpoint, _ *arguments) error {
	if e.has(timeWaitEvent) {
		if ev := m.emit(e, cm.EventTimeWaitOver, nil); ev != nil {
			ev.Info.State = cm.Idle
		}
	}
	if m.mayStillBeAsked(e) && !m.port(e.port).closed {
		m.forget(e)
	} else {
		m.reset(e)
	}
	return nil
}

// forget ends an attempt whose QP never carried a packet. The endpoint and its
// QP are free at once; a stand-in keeps the IDs and the last answer through
// time-wait, so that a late duplicate is not taken for something new.
func (m *Manager) forget(e *endpoint) {
	m.endWait(e)
	m.releaseQP(e)
	deleteIf(m.byRemoteQP, e.remoteQPKey(), e.slot)

	standIn := m.allocate(0)
	standIn.Connection, standIn.port, standIn.version, standIn.tid = e.Connection, e.port, e.version, e.tid
	standIn.responseTimeout, standIn.ladder, standIn.flags = e.responseTimeout, e.ladder, ended
	standIn.localIP, standIn.remoteIP, standIn.localPort, standIn.remotePort, standIn.ipVersion = e.localIP, e.remoteIP, e.localPort, e.remotePort, e.ipVersion
	standIn.peer = m.peers.acquire(m.peers.at(e.peer).address)
	standIn.answer, e.answer = e.answer, 0
	m.enter(standIn, cm.TimeWait)
	m.byID[standIn.LocalID] = standIn.slot
	m.indexRemote(standIn)
	m.expireAfter(standIn, standIn.standInLife())
	m.reset(e)
}

// standInLife is how long a stand-in lives. One that answered a request must outlast
// the requester's next retry, in case the answer was lost.
func (e *endpoint) standInLife() time.Duration {
	if !e.Active && e.answer != 0 {
		return 2 * e.responseTimeout
	}
	return (e.Primary.PacketLife + 1).Duration()
}

func forget(m *Manager, e *endpoint, _ *arguments) error {
	m.forget(e)
	return nil
}

// answerLate repeats a refusal, and stays for the retry after this one.
func answerLate(m *Manager, e *endpoint, in *arguments) error {
	if e.owner == 0 && !e.has(holdsLocalQP) {
		m.expireAfter(e, max(e.standInLife(), time.Duration(e.giveUp-m.now)))
	}
	return answerAgain(m, e, in)
}
