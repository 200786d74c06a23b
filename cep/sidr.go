package cep

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// A query is sent at least this often before its time is up.
const sidrTries = 4

// Query is a SIDR query after which datagrams may follow.
type Query struct {
	// Admission is what [Config.Admit] has allowed it as.
	Admission Admission
	// Route leads to the peer.
	Route cm.Route
	// Owner is the consumer that has asked, or that listens.
	Owner Owner
}

func (m *Manager) noteAnswered(e *endpoint, p *port) {
	a := Admission{Port: p.ID, ServiceID: e.ServiceID, PeerGID: e.Primary.RemoteGID, PeerIP: e.info().Remote.Addr(),
		PKey: e.Primary.PKey, Foreign: e.Primary.PKey.Partition() != p.PKey.Partition()}
	m.Ready.Queries = append(m.Ready.Queries, Query{a, e.Primary, e.owner})
}

func sendQuery(m *Manager, e *endpoint, in *arguments) error {
	r := &in.request
	p, err := m.checkPath(&r.Path)
	if err != nil {
		return err
	}
	if err := checkPrivate(mad.AttrSIDRReq, r.PrivateData); err != nil {
		return err
	}
	r.Transport = mad.UD
	if err := m.depart(e, p, r, in.terms); err != nil {
		return err
	}
	q := mad.SIDRReq{RequestID: e.LocalID, PKey: e.Primary.PKey, ServiceID: e.ServiceID}
	copy(q.PrivateData[:], r.PrivateData)
	var msg mad.MAD
	q.Encode(&msg)
	e.responseTimeout = (m.cfg.SIDRTimeout + 2*r.Path.PacketLife.Duration()) / sidrTries
	m.enter(e, cm.SIDRReqSent)
	m.sendRequest(e, e.stamp(&msg), sidrTries-1)
	return nil
}

func takeResolution(m *Manager, e *endpoint, in *arguments) error {
	var rep mad.SIDRRep
	rep.Decode(&in.datagram.MAD)
	if rep.Status == mad.SIDRSuccess {
		e.RemoteQPN = rep.QPN
		m.takeAgreed(e)
		m.noteAnswered(e, in.port)
		m.end(e, Closed, nil)
	}
	m.end(e, Rejected, &in.datagram.MAD)
	m.emit(e, cm.EventSIDRReply, &in.datagram.MAD)
	e.RemoteQPN = 0
	m.forget(e)
	return nil
}

func takeQuery(m *Manager, e *endpoint, in *arguments) error {
	a := &in.arrival
	e.Connection = cm.Connection{ServiceID: a.req.ServiceID, LocalGUID: in.port.Adapter, RemoteID: a.req.LocalID,
		Transport: mad.UD, Primary: in.port.route(a.path, 0)}
	// A SIDR_REQ does not say when it will be retried, so assume a peer like us.
	e.responseTimeout = responseTimeout(m.cfg.ResponseTimeout, 0)
	m.arrive(e, in, cm.SIDRReqRcvd)
	return nil
}

func (e *endpoint) sidrRep(r cm.Resolution) (msg mad.MAD) {
	rep := mad.SIDRRep{RequestID: e.RemoteID, Status: r.Status, ServiceID: e.ServiceID,
		QPN: r.QPN, QKey: r.QKey, VendorID: r.ECE.VendorID}
	if r.Status != mad.SIDRSuccess {
		copy(rep.Info[mad.InfoSize-len(agentMark):], agentMark)
	}
	copy(rep.PrivateData[:], r.PrivateData)
	rep.Encode(&msg)
	msg.Stamp(e.version, e.tid, r.ECE.Options)
	return msg
}

func (m *Manager) answerQuery(e *endpoint, r cm.Resolution) {
	msg := e.sidrRep(r)
	m.respond(e, &msg)
	if r.Status == mad.SIDRSuccess {
		m.end(e, Closed, nil)
	}
	m.end(e, Refused, &msg)
	m.forget(e)
}

func resolve(m *Manager, e *endpoint, in *arguments) error {
	if err := checkPrivate(mad.AttrSIDRRep, in.resolution.PrivateData); err != nil {
		return err
	}
	if in.resolution.QPN > mad.MaxQPN {
		return cm.ErrInvalid.With("a QP number has 24 bits")
	}
	m.answerQuery(e, in.resolution)
	return nil
}

func refuseQuery(m *Manager, e *endpoint, _ *arguments) error {
	m.answerQuery(e, cm.Resolution{Status: mad.SIDRRejected})
	return nil
}
