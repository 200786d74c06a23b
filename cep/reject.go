package cep

import (
	"cmp"
	"encoding/binary"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// agentMark fills the last, unused bytes of a refusal's additional information.
// No CM reads past the stated length. It tells a requester that an agent
// refused, and not a kernel that has an agent behind it in private mode.
const agentMark = "\x00rcm"

// FromAgent reports whether an agent sent this REJ or SIDR_REP.
func FromAgent(msg *mad.MAD) bool {
	end := mad.Size - msg.Attr().PrivateDataSize()
	return string(msg[end-len(agentMark):end]) == agentMark
}

// Disown answers a request for an IP address that is on the port, and is not one of ours.
// Only another agent is told, which then asks the port's kernel.
func (m *Manager) Disown(request *Datagram) {
	if request.MAD.Version() != mad.VersionPrivate {
		return
	}
	sender, _ := request.MAD.IDs()
	var msg mad.MAD
	(&mad.REJ{IDPair: mad.IDPair{RemoteID: sender}, Subject: mad.SubjectOther, Reason: mad.RejectInvalidGID}).Encode(&msg)
	m.replyTo(request, &msg)
}

// IsDisowning reports what Disown sends. No consumer can, since its refusals have their endpoint's ID.
func IsDisowning(msg *mad.MAD) bool {
	if msg.Attr() != mad.AttrREJ || msg.Version() != mad.VersionPrivate {
		return false
	}
	var rej mad.REJ
	rej.Decode(msg)
	return rej.LocalID == 0 && rej.Subject == mad.SubjectOther && rej.Reason == mad.RejectInvalidGID
}

func (e *endpoint) rej(subject mad.Subject, r cm.Rejection) (msg mad.MAD) {
	rej := mad.REJ{IDPair: e.ids(), Subject: subject, Reason: r.Reason, InfoLength: uint8(len(r.Info))}
	copy(rej.Info[mad.InfoSize-len(agentMark):], agentMark)
	copy(rej.Info[:], r.Info)
	copy(rej.PrivateData[:], r.PrivateData)
	rej.Encode(&msg)
	e.stamp(&msg)
	return msg
}

func reject(m *Manager, e *endpoint, in *arguments) error {
	r := in.rejection
	if err := checkPrivate(mad.AttrREJ, r.PrivateData); err != nil {
		return err
	}
	if len(r.Info) > mad.InfoSize {
		return cm.ErrInvalid.With("%d bytes of reject information given, and a REJ holds %d", len(r.Info), mad.InfoSize)
	}
	r.Reason = cmp.Or(r.Reason, mad.RejectConsumer)
	if e.state != cm.REPSent && e.state != cm.MRAREPRcvd {
		m.sampleTurnaround(e)
	}
	m.sendREJ(e, r)
	return nil
}

// refuse rejects for a consumer that did not answer.
func refuse(m *Manager, e *endpoint, _ *arguments) error {
	m.sendREJ(e, cm.Rejection{Reason: mad.RejectConsumer})
	return nil
}

// withdrawREP tells a peer whose RTU never came that we have given up.
func withdrawREP(m *Manager, e *endpoint, _ *arguments) error {
	m.sendREJ(e, e.timeoutRejection())
	return nil
}

func (m *Manager) sendREJ(e *endpoint, r cm.Rejection) {
	subject := mad.SubjectOther
	switch e.state {
	case cm.REQRcvd, cm.MRAREQSent:
		subject = mad.SubjectREQ
	case cm.REPRcvd, cm.MRAREPSent:
		subject = mad.SubjectREP
	default:
	}
	msg := e.rej(subject, r)
	m.respond(e, &msg)
	m.end(e, Refused, &msg)
	if subject == mad.SubjectREQ {
		m.forget(e)
	} else {
		m.timeWait(e)
	}
}

// A REJ for a timeout names its sender's adapter, since it may lack our ID.
func (e *endpoint) timeoutRejection() cm.Rejection {
	return cm.Rejection{Reason: mad.RejectTimeout, Info: binary.BigEndian.AppendUint64(nil, uint64(e.LocalGUID))}
}

// withdrawREQ makes the peer forget a request that we no longer wait for.
func withdrawREQ(m *Manager, e *endpoint, _ *arguments) error {
	if e.tries > 0 {
		msg := e.rej(mad.SubjectOther, e.timeoutRejection())
		m.respond(e, &msg)
	}
	m.forget(e)
	return nil
}

func requestRejected(m *Manager, e *endpoint, in *arguments) error {
	var rej mad.REJ
	rej.Decode(&in.datagram.MAD)
	m.answered(e)
	// The other half of a peer-to-peer connect may simply not have started yet.
	if e.has(peerToPeer) && rej.Reason == mad.RejectInvalidServiceID {
		return nil
	}
	m.drop(&e.answer)
	m.end(e, Rejected, &in.datagram.MAD)
	m.emit(e, cm.EventRejected, &in.datagram.MAD)
	m.forget(e)
	return nil
}

func (m *Manager) takeREJ(e *endpoint, kind cm.EventKind) {
	m.drop(&e.answer)
	m.end(e, Rejected, &m.in.datagram.MAD)
	m.timeWait(e)
	m.emit(e, kind, &m.in.datagram.MAD)
}

func replyRejected(m *Manager, e *endpoint, _ *arguments) error {
	m.takeREJ(e, cm.EventRejected)
	return nil
}

// rejectedLate is a peer that gave up before our RTU reached it.
func rejectedLate(m *Manager, e *endpoint, _ *arguments) error {
	m.takeREJ(e, cm.EventBroken)
	return nil
}

func timedOut(m *Manager, e *endpoint, _ *arguments) error {
	m.end(e, Unanswered, nil)
	m.emit(e, cm.EventTimedOut, nil)
	return nil
}

func cancelled(m *Manager, e *endpoint, _ *arguments) error {
	m.end(e, Abandoned, nil)
	m.emit(e, cm.EventCancelled, nil)
	return nil
}
