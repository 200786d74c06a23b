package cep

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Datagram is a MAD and its way, in either direction.
type Datagram struct {
	// Port is where it arrived, or is to leave.
	Port PortID
	// Path needs, on arrival, LocalGID and the sender's RemoteGID or RemoteLID. On
	// InfiniBand a HopLimit above zero says that it came with a global route header.
	Path cm.Path
	// MAD is the message.
	MAD mad.MAD
}

func (m *Manager) datagram(port PortID, path *cm.Path) *Datagram {
	m.Ready.Send = append(m.Ready.Send, Datagram{Port: port, Path: *path})
	return &m.Ready.Send[len(m.Ready.Send)-1]
}

// stamp gives a message the header of the endpoint's current exchange.
func (e *endpoint) stamp(msg *mad.MAD) *mad.MAD {
	msg.Stamp(e.version, e.tid, 0)
	return msg
}

func (e *endpoint) ids() mad.IDPair { return mad.IDPair{LocalID: e.LocalID, RemoteID: e.RemoteID} }

func (m *Manager) send(e *endpoint, msg *mad.MAD) {
	d := m.datagram(e.port, &e.Primary.Path)
	d.MAD = *msg
	e.ladder.add(m.now, msg.Attr(), true)
	m.countSent(d)
}

// respond sends a message that a duplicate of the peer's will get again.
func (m *Manager) respond(e *endpoint, msg *mad.MAD) {
	m.keep(&e.answer, msg)
	m.send(e, msg)
}

// replyTo answers a message without the help of an endpoint.
func (m *Manager) replyTo(to *Datagram, msg *mad.MAD) {
	d := m.datagram(to.Port, &to.Path)
	d.MAD = *msg
	d.MAD.Stamp(to.MAD.Version(), to.MAD.Header().TID, 0)
	m.countSent(d)
}

// sendRequest sends a message that needs an answer, and retries it until the spec's
// deadline: retries + 1 times the endpoint's responseTimeout.
func (m *Manager) sendRequest(e *endpoint, msg *mad.MAD, retries uint8) {
	m.keep(&e.request, msg)
	e.tries, e.service, e.isTracked = 0, 0, false
	e.giveUp = m.now.add(e.responseTimeout * time.Duration(retries+1))
	if attr := msg.Attr(); e.delegated() || attr != mad.AttrREQ && attr != mad.AttrDREQ || m.enterWindow(e) {
		m.transmit(e)
	}
}

// transmit sends the request and sets the timer for its next try.
func (m *Manager) transmit(e *endpoint) {
	if e.tries == 0 {
		e.since = m.now
	}
	gap := m.retryGap(e, e.tries)
	e.tries = min(e.tries, 254) + 1
	m.send(e, m.messages.at(e.request))
	if e.delegated() {
		m.awaitDelegate(e)
		return
	}
	m.track(e)
	// The first copy keeps its early timer, which also ends its turn in the window.
	if e.tries > 1 && m.reliesOnReceipts(e) {
		gap = e.responseTimeout
	}
	m.arm(e, min(m.now.add(gap), e.giveUp))
}

func checkPrivate(attr mad.Attr, data []byte) error {
	if room := attr.PrivateDataSize(); len(data) > room {
		return cm.ErrPrivateData.With("%d bytes given, and a %v holds %d", len(data), attr, room)
	}
	return nil
}
