package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
)

// Deadline is when the core next needs a Tick.
func (p *Pod) Deadline() cep.Time {
	next := min(p.cm.Deadline(), p.carrier.Deadline())
	for _, due := range p.turn.timers {
		next = min(next, due)
	}
	return next
}

// Tick does what is due. An early one is harmless.
type Tick struct{}

func (Tick) apply(p *Pod) {
	const timersPerTurn = 256
	p.cm.Expire(timersPerTurn)
	p.carrier.Expire()
	for t := range numTimers {
		if p.turn.timers[t] <= p.turn.now {
			p.turn.timers[t] = cep.Never
			p.sessions.deliverEvents()
			p.fire(t)
		}
	}
}

func (p *Pod) fire(t timer) {
	switch t {
	case absentTimer:
		p.sessions.checkAbsent()
	case closingTimer:
		p.sessions.continueClosing()
	case policyTimer:
		p.admissions.continuePass()
	case drainTimer:
		p.continueDraining()
	case peerTimer:
		p.cm.Watch(p.cfg.PeerTimeout/4, p.cfg.PeerTimeout)
	case shrinkTimer:
		p.quotas.shrinkDue = true
	case queueTimer:
		p.queued.Poll()
	case buffersTimer:
		p.queued.DropBuffers()
	case reservationTimer:
		p.queued.AgeReservations()
	}
}
