package cep

import (
	"encoding/binary"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// One connect must reach a consumer once at most. The passive side knows a copy of a request
// while it has the endpoint, and then for standInLife. These rules cover the copies that come later.

// marks say what has happened to a request before this copy. They are in the header's class-specific
// field, which the CM class leaves unused, and so are stored with the request.
type marks uint16

const (
	// late follows a pause of the sender's so long that the peer may have answered, and forgotten.
	late marks = 1 << iota
	// refusedByKernel follows a refusal of the peer's kernel that may have been its consumer's.
	refusedByKernel
	// withheld is never on the wire. It means that no copy has left yet.
	withheld
)

const marksAt = 6

func marksOf(msg *mad.MAD) marks { return marks(binary.BigEndian.Uint16(msg[marksAt:])) }

func setMark(msg *mad.MAD, mark marks, on bool) {
	all := marksOf(msg) &^ mark
	if on {
		all |= mark
	}
	binary.BigEndian.PutUint16(msg[marksAt:], uint16(all))
}

// HasLeft reports whether a request that is about to be sent has been on the wire before, in its present class version.
func (m *Manager) HasLeft(request *Datagram) bool {
	id, _ := request.MAD.IDs()
	e := m.asking(id)
	// One that has had an MRA is repeated too.
	return e == nil || (e.tries > 1 && marksOf(m.messages.at(e.request))&withheld == 0)
}

// IsWithheld reports a request of which no copy has left since Withhold.
func (m *Manager) IsWithheld(id mad.CommID) bool {
	e := m.asking(id)
	return e != nil && m.isWithheld(e)
}

func (m *Manager) isWithheld(e *endpoint) bool {
	return marksOf(m.messages.at(e.request))&withheld != 0
}

// Withhold says that the caller keeps back the first copy of a request, or that it now sends that.
func (m *Manager) Withhold(request *Datagram, on bool) {
	setMark(&request.MAD, withheld, false)
	id, _ := request.MAD.IDs()
	if e := m.asking(id); e != nil {
		setMark(m.messages.at(e.request), withheld, on)
		m.markChanged(e)
	}
}

// turnAwayRepeat refuses a request without an endpoint whose first copy may have reached a
// consumer, and reports whether it has. That is no failure of this side's, so nothing is recorded.
func (m *Manager) turnAwayRepeat(in *arguments) bool {
	a, marked := &in.arrival, marksOf(&in.datagram.MAD)
	reason := mad.RejectTimeout
	switch {
	case marked&late != 0:
	case marked&refusedByKernel != 0 && m.cfg.KernelHears != nil && m.cfg.KernelHears(in.port.ID, a.req.ServiceID, a.path.RemoteGID):
		reason = mad.RejectConsumer
	default:
		return false
	}
	in.port.counters.Duplicates++
	e := endpoint{Connection: cm.Connection{ServiceID: a.req.ServiceID, RemoteID: a.req.LocalID}}
	msg := e.rej(mad.SubjectREQ, cm.Rejection{Reason: reason})
	if a.sidr {
		msg = e.sidrRep(cm.Resolution{Status: mad.SIDRRejected})
	}
	m.replyTo(&in.datagram, &msg)
	return true
}

// mayBeConsumers reports a kernel's refusal that it also gives for a consumer who has seen the request.
func mayBeConsumers(refusal *mad.MAD) bool {
	if refusal.Attr() == mad.AttrSIDRRep {
		var rep mad.SIDRRep
		rep.Decode(refusal)
		return rep.Status == mad.SIDRRejected
	}
	var rej mad.REJ
	rej.Decode(refusal)
	return rej.Reason == mad.RejectConsumer
}

// isAnsweringStandIn reports an endpoint that is only there to repeat a refusal. A stand-in has no retries of its own.
func (e *endpoint) isAnsweringStandIn() bool {
	return e.state == cm.TimeWait && e.owner == 0 && !e.Active && e.answer != 0 && e.retries == 0
}

// mayStillBeAsked reports a passive end in time-wait whose peer may have missed both its REP and its REJ.
func (m *Manager) mayStillBeAsked(e *endpoint) bool {
	canRepeat := !e.Active && !e.delegated() && e.retries > 0
	return canRepeat && e.answer != 0 && m.messages.at(e.answer).Attr() == mad.AttrREJ
}

// ownStall is how late a timer must be to show that this manager was not running.
const ownStall = 250 * time.Millisecond

// allowForStall keeps a time in which we did not run from counting as the peer's silence. It reports whether the timer is set anew.
func (m *Manager) allowForStall(e *endpoint, stall time.Duration) (rearmed bool) {
	switch {
	case e.isAnsweringStandIn():
		// The peer's next copy may be among what we have yet to read.
		m.expireAfter(e, e.standInLife())
		m.markChanged(e)
		return true
	case table[e.state][timerRetry] == nil || e.delegated():
		return false
	}
	e.giveUp = max(e.giveUp.add(stall), m.now.add(e.responseTimeout))
	if e.state != cm.REQSent && e.state != cm.REPWait {
		return false
	}
	request := m.messages.at(e.request)
	hasLeft := e.tries > 0 && marksOf(request)&withheld == 0
	// The peer remembers for two response timeouts, of which the wait for this timer took up to one.
	mayBeForgotten := stall > e.responseTimeout-e.responseTimeout/8
	if hasLeft && mayBeForgotten && !e.has(peerToPeer) {
		setMark(request, late, true)
	}
	return false
}
