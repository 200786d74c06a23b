package cep

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Receive takes a CM message that arrived on a port.
func (m *Manager) Receive(d *Datagram) {
	p := m.port(d.Port)
	if p == nil {
		return
	}
	in := &m.in
	in.datagram, in.port = *d, p
	in.from = p.peerAddress(&d.Path)
	in.peer = m.peers.byAddress[in.from]
	kind, ok := messageInput(&d.MAD)
	if !ok {
		p.counters.Drops[DropMalformed]++
		return
	}
	p.counters.Received[KindOf(&d.MAD)]++
	if in.peer != 0 {
		sender := m.peers.at(in.peer)
		sender.heard, sender.asked = m.now, 0
	}
	if d.MAD.IsInquiry() {
		m.takeInquiry(in)
		return
	}
	// A DREP from nobody answers a probe or an inquiry.
	if sender, _ := d.MAD.IDs(); kind == msgDREP && sender == 0 {
		m.takeReceipt(in)
		return
	}

	e, why := m.addressee(in, kind)
	switch {
	case e != nil:
		if kind == msgDREQ && hasMoved(e, in) {
			e.Primary.RemoteLID = in.from.lid
		}
		e.ladder.add(m.now, d.MAD.Attr(), false)
		m.markChanged(e)
		m.force(e, kind)
	case kind == msgREQ || kind == msgSIDRReq:
		m.newRequest(in, kind)
	case kind == msgDREQ && why != DropWrongQP:
		// The peer's last DREP may have been lost, or this is a probe. The answer
		// is the same for a connection that is someone else's, which reveals nothing.
		sender, receiver := d.MAD.IDs()
		var msg mad.MAD
		(&mad.DREP{IDPair: mad.IDPair{LocalID: receiver, RemoteID: sender}}).Encode(&msg)
		m.replyTo(d, &msg)
		if receiver != 0 {
			p.counters.Drops[why]++
		}
	default:
		p.counters.Drops[why]++
	}
}

// addressee finds the endpoint that a message may act on: the one whose port,
// peer and both IDs it has.
func (m *Manager) addressee(in *arguments, kind input) (*endpoint, DropReason) {
	msg := &in.datagram.MAD
	sender, receiver := msg.IDs()
	slot := m.byID[receiver]
	// A request, and the REJ that withdraws it, do not know our ID yet.
	if receiver == 0 && (kind == msgREQ || kind == msgSIDRReq || kind == msgREJ) {
		slot = m.byRemoteID[peerKey{in.peer, uint32(sender)}]
	}
	if slot == 0 {
		return nil, DropUnknownID
	}
	e := m.slots.at(slot)
	switch {
	case !m.comesFromPeer(e, in) && (kind != msgDREQ || !hasMoved(e, in)):
		return nil, DropWrongSource
	case e.RemoteID != 0 && e.RemoteID != sender, e.version != msg.Version():
		return nil, DropUnknownID
	case kind == msgDREQ:
		var dreq mad.DREQ
		dreq.Decode(msg)
		if dreq.RemoteQPN != e.LocalQPN {
			return nil, DropWrongQP
		}
	}
	return e, 0
}

// comesFromPeer allows any of the connection's paths, since the two ends do not
// migrate at the same instant.
func (m *Manager) comesFromPeer(e *endpoint, in *arguments) bool {
	over := func(port PortID, r *cm.Route) bool {
		return port == in.port.ID && r.LocalGID == in.datagram.Path.LocalGID &&
			in.port.leadsTo(&r.Path, in.from)
	}
	if over(e.port, &e.Primary) || over(e.altPort, &e.Alternate) {
		return true
	}
	d := m.pathChanges[e.slot]
	return d != nil && (over(d.formerPort, &d.former) || over(d.offeredPort, &d.offered))
}

// hasMoved reports a message with the GID of the connection's peer, and another LID. Such a peer may only disconnect.
func hasMoved(e *endpoint, in *arguments) bool {
	return e.port == in.port.ID && !in.port.Ethernet && !in.from.gid.IsZero() &&
		in.from.gid == e.Primary.RemoteGID && in.from.lid != e.Primary.RemoteLID
}

func messageInput(msg *mad.MAD) (input, bool) {
	switch KindOf(msg) {
	case KindREQ:
		return msgREQ, true
	case KindREP:
		return msgREP, true
	case KindRTU:
		return msgRTU, true
	case KindMRAOfREQ:
		return msgMRAREQ, true
	case KindMRAOfREP:
		return msgMRAREP, true
	case KindMRAOfLAP:
		return msgMRALAP, true
	case KindREJOfREQ, KindREJOfREP, KindREJOther:
		return msgREJ, true
	case KindDREQ, KindInquiry:
		return msgDREQ, true
	case KindDREP, KindReceipt:
		return msgDREP, true
	case KindLAP:
		return msgLAP, true
	case KindAPRAccepted, KindAPRRejected:
		return msgAPR, true
	case KindSIDRReq:
		return msgSIDRReq, true
	case KindSIDRRep:
		return msgSIDRRep, true
	default:
		return 0, false
	}
}

// duplicate ignores a message that has been dealt with.
func duplicate(_ *Manager, _ *endpoint, in *arguments) error {
	in.port.counters.Duplicates++
	return nil
}

// answerAgain repeats the last answer, if it was to this message.
func answerAgain(m *Manager, e *endpoint, in *arguments) error {
	in.port.counters.Duplicates++
	if e.answer != 0 && answers(m.messages.at(e.answer).Attr(), in.datagram.MAD.Attr()) {
		m.send(e, m.messages.at(e.answer))
	}
	return nil
}

func answers(answer, request mad.Attr) bool {
	switch answer {
	case mad.AttrREJ:
		return request == mad.AttrREQ || request == mad.AttrREP
	case mad.AttrSIDRRep:
		return request == mad.AttrSIDRReq
	case mad.AttrMRA:
		return true
	default:
		return answer == mad.AttrAPR && request == mad.AttrLAP
	}
}

// Awaits reports whether a REJ or SIDR_REP would end a request of ours.
func (m *Manager) Awaits(d *Datagram) bool {
	p := m.port(d.Port)
	if p == nil {
		return false
	}
	in := arguments{datagram: *d, port: p, from: p.peerAddress(&d.Path)}
	e, _ := m.addressee(&in, msgREP)
	return e != nil && (e.state == cm.REQSent || e.state == cm.SIDRReqSent)
}

// Reissue sends the request that d refuses again, under another class version.
func (m *Manager) Reissue(d *Datagram, v mad.Version) {
	if !m.Awaits(d) {
		return
	}
	_, id := d.MAD.IDs()
	e := m.slots.at(m.byID[id])
	// A delegated request has no timer, so a restart does not keep its deadline.
	if e.giveUp == 0 {
		e.giveUp = m.now.add(e.responseTimeout * time.Duration(e.retries+1))
	}
	e.tries = 0
	setMark(m.messages.at(e.request), refusedByKernel, mayBeConsumers(&d.MAD))
	m.restamp(e, v)
	m.transmit(e)
}
