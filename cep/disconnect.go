package cep

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func (m *Manager) dreq(e *endpoint, private []byte) (msg mad.MAD) {
	dreq := mad.DREQ{IDPair: e.ids(), RemoteQPN: e.RemoteQPN}
	copy(dreq.PrivateData[:], private)
	dreq.Encode(&msg)
	e.tid = mad.TID(m.rand.Uint64())
	e.stamp(&msg)
	return msg
}

func (m *Manager) startDisconnect(e *endpoint, private []byte) {
	m.endWait(e)
	msg := m.dreq(e, private)
	m.enter(e, cm.DREQSent)
	m.sendRequest(e, &msg, e.retries)
}

func sendDREQ(m *Manager, e *endpoint, in *arguments) error {
	if err := checkPrivate(mad.AttrDREQ, in.private); err != nil {
		return err
	}
	m.startDisconnect(e, in.private)
	return nil
}

// disconnectUnasked disconnects for a consumer that did not ask.
func disconnectUnasked(m *Manager, e *endpoint, _ *arguments) error {
	m.startDisconnect(e, nil)
	return nil
}

// lastDREQ is the one try that a vanishing port allows.
func lastDREQ(m *Manager, e *endpoint, _ *arguments) error {
	msg := m.dreq(e, nil)
	m.send(e, &msg)
	return nil
}

func broken(m *Manager, e *endpoint, in *arguments) error {
	m.end(e, in.outcome, nil)
	m.emit(e, cm.EventBroken, nil)
	e.set(lastEventSent, true)
	return nil
}

// breakStale ends a connection whose remote QP has turned up in a new one. One
// that is still opening or already closing is left to finish by itself.
func (m *Manager) breakStale(old *endpoint) {
	if old.state.Connected() {
		m.in.outcome = Stale
		m.force(old, callBreak)
	}
}

func takeDREQ(m *Manager, e *endpoint, in *arguments) error {
	m.endWait(e)
	e.tid = in.datagram.MAD.Header().TID
	m.enter(e, cm.DREQRcvd)
	m.emit(e, cm.EventDisconnectRequest, &in.datagram.MAD)
	return nil
}

func (e *endpoint) drep(private []byte) (msg mad.MAD) {
	drep := mad.DREP{IDPair: e.ids()}
	copy(drep.PrivateData[:], private)
	drep.Encode(&msg)
	e.stamp(&msg)
	return msg
}

// crossDREQ answers at once: our consumer has already agreed to disconnect, and
// if both sides waited for a second call, neither might ever get its DREP.
func crossDREQ(m *Manager, e *endpoint, in *arguments) error {
	e.tid = in.datagram.MAD.Header().TID
	msg := e.drep(nil)
	m.sendPlain(e, &msg, nil)
	m.enter(e, cm.SimDREQRcvd)
	m.emit(e, cm.EventDisconnectRequest, &in.datagram.MAD)
	return nil
}

func (m *Manager) finishDisconnect(e *endpoint, private []byte) {
	msg := e.drep(private)
	m.sendPlain(e, &msg, private)
	m.timeWait(e)
}

func sendDREP(m *Manager, e *endpoint, in *arguments) error {
	if err := checkPrivate(mad.AttrDREP, in.private); err != nil {
		return err
	}
	m.finishDisconnect(e, in.private)
	return nil
}

// acknowledge sends the DREP for a consumer that will not.
func acknowledge(m *Manager, e *endpoint, _ *arguments) error {
	m.finishDisconnect(e, nil)
	return nil
}

func repeatDREP(m *Manager, e *endpoint, in *arguments) error {
	msg := e.drep(nil)
	msg.Stamp(e.version, in.datagram.MAD.Header().TID, 0)
	m.repeatPlain(e, &msg)
	return nil
}

func takeDREP(m *Manager, e *endpoint, in *arguments) error {
	m.answered(e)
	m.timeWait(e)
	m.emit(e, cm.EventDisconnectReply, &in.datagram.MAD)
	return nil
}
