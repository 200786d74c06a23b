package pod

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
)

// timer is one of the core's own. cep, the bridge and discovery keep theirs.
type timer int

const (
	releaseEarlyTimer timer = iota
	absentTimer
	closingTimer
	policyTimer
	drainTimer
	peerTimer
	shrinkTimer
	queueTimer

	numTimers
)

// slicePause lies between the slices of a long job, so that it leaves the pod's clients,
// and the node's processors, time for other work.
const slicePause = time.Millisecond

// arm sets a timer, unless it is set to fire sooner.
func (p *Pod) arm(t timer, after time.Duration) {
	p.timers[t] = min(p.timers[t], p.now+cep.Time(after))
}

// Deadline is when the core next needs a Tick.
func (p *Pod) Deadline() cep.Time {
	next := min(p.cm.Deadline(), p.kernel.bridge.Deadline())
	for _, s := range p.scopes {
		next = min(next, s.peers.Deadline())
	}
	for _, due := range p.timers {
		next = min(next, due)
	}
	return next
}

// Tick does what is due. An early one is harmless.
type Tick struct{}

func (Tick) apply(p *Pod) {
	const timersPerTurn = 256
	p.cm.Expire(timersPerTurn)
	if p.kernel.bridge.Deadline() <= p.now {
		p.kernel.bridge.Expire()
	}
	for _, s := range p.scopes {
		if s.peers.Deadline() <= p.now {
			s.peers.Expire(p.now)
		}
	}
	for t := range numTimers {
		if p.timers[t] <= p.now {
			p.timers[t] = cep.Never
			p.deliverEvents()
			p.fire(t)
		}
	}
}

func (p *Pod) fire(t timer) {
	switch t {
	case releaseEarlyTimer:
		p.releaseEarly(true)
	case absentTimer:
		p.checkAbsent()
	case closingTimer:
		p.continueClosing()
	case policyTimer:
		p.continuePolicyPass()
	case drainTimer:
		p.continueDraining()
	case peerTimer:
		p.cm.Watch(p.cfg.PeerTimeout/4, p.cfg.PeerTimeout)
	case shrinkTimer:
		p.shrinkDue = true
	case queueTimer:
		p.queued.Poll()
	}
}

// armPeerTimer leaves a pod without connections asleep.
func (p *Pod) armPeerTimer() {
	if p.cfg.PeerTimeout > 0 && p.cm.Census()[cm.Established] > 0 {
		p.arm(peerTimer, p.cfg.PeerTimeout/16)
	}
}
