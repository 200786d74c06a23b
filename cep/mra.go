package cep

import (
	"cmp"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func (m *Manager) sampleTurnaround(e *endpoint) {
	average := (103*m.turnaround + 25*time.Duration(m.now-e.since)) / 128
	m.turnaround = min(max(average, m.cfg.TurnaroundMin), m.cfg.TurnaroundMax)
}

func (m *Manager) mra(e *endpoint, service mad.Timeout, private []byte) {
	mra, next := mad.MRA{IDPair: e.ids(), ServiceTimeout: service, Subject: mad.SubjectLAP}, cm.MRALAPSent
	switch e.state {
	case cm.REQRcvd, cm.MRAREQSent:
		mra.Subject, next = mad.SubjectREQ, cm.MRAREQSent
	case cm.REPRcvd, cm.MRAREPSent:
		mra.Subject, next = mad.SubjectREP, cm.MRAREPSent
	default:
	}
	copy(mra.PrivateData[:], private)
	var msg mad.MAD
	mra.Encode(&msg)
	m.respond(e, e.stamp(&msg))
	m.enter(e, next)
}

func sendMRA(m *Manager, e *endpoint, in *arguments) error {
	if err := checkPrivate(mad.AttrMRA, in.private); err != nil {
		return err
	}
	if in.service > mad.MaxTimeout {
		return cm.ErrInvalid.With("service timeout %d is over %d", in.service, mad.MaxTimeout)
	}
	m.mra(e, in.service, in.private)
	return nil
}

// answerWithMRA answers a duplicate that arrives while the consumer is still thinking.
func answerWithMRA(m *Manager, e *endpoint, in *arguments) error {
	in.port.counters.Duplicates++
	m.mra(e, cmp.Or(e.turnaround, mad.TimeoutFor(8*m.turnaround)), nil)
	return nil
}

// extendWait takes an MRA. Only a longer service time than the last one counts,
// or a peer could keep us waiting for ever by repeating itself.
func extendWait(m *Manager, e *endpoint, in *arguments) error {
	var mra mad.MRA
	mra.Decode(&in.datagram.MAD)
	service := min(max(mra.ServiceTimeout, 1), maxServiceTimeout)
	if service <= e.service || mra.Subject == mad.SubjectLAP && !e.echoed(&in.datagram.MAD) {
		return duplicate(m, e, in)
	}
	m.answered(e)
	e.giveUp = e.giveUp.add(service.Duration())
	if e.service != 0 {
		e.giveUp = e.giveUp.add(-e.service.Duration())
	}
	e.service = service
	// We still ask again at the spec's interval, since the answer may be a REJ,
	// which nobody retries.
	m.arm(e, min(m.now.add(e.responseTimeout), e.giveUp))
	m.enter(e, [...]cm.State{cm.REPWait, cm.MRAREPRcvd, cm.MRALAPRcvd}[mra.Subject])
	m.emit(e, cm.EventMRA, &in.datagram.MAD)
	return nil
}
