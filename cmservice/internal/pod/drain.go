package pod

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
)

// A scope that is detached disconnects for as long as its peers keep answering. Those
// that have gone silent are then sent the DREQs that still wait for a window, once.
const (
	drainInterval = 2 * time.Millisecond
	drainSilence  = cep.Time(time.Second)
	// unansweredPerInterval paces that last round.
	unansweredPerInterval = 32
	// MaxDrain ends a drain, however it is going.
	MaxDrain = 45 * time.Second
)

// drain is a draining scope's progress.
type drain struct {
	began cep.Time
	// left is the fewest DREQs that have been unanswered, first at progressed.
	left       int
	progressed cep.Time
}

// Detach disconnects a scope's connections. A LinkChange says when the scope is removed.
type Detach cep.PortID

func (in Detach) apply(p *Pod) {
	s := p.scope(cep.PortID(in))
	if s == nil || s.state == draining {
		return
	}
	if s.state == down {
		p.removeScope(s)
		return
	}
	s.state = draining
	p.followDevices()
	p.cm.ClosePort(s.id)
	s.drain = drain{began: p.now, left: p.cm.Disconnecting(s.id), progressed: p.now}
	p.continueDraining()
}

func (p *Pod) continueDraining() {
	for _, s := range p.scopes {
		switch {
		case s.state != draining:
		case p.advanceDrain(s):
			p.removeScope(s)
		default:
			p.arm(drainTimer, drainInterval)
		}
	}
}

func (p *Pod) advanceDrain(s *scope) (done bool) {
	d, left := &s.drain, p.cm.Disconnecting(s.id)
	if left < d.left {
		d.left, d.progressed = left, p.now
	}
	if left == 0 || p.now-d.began > cep.Time(MaxDrain) {
		return true
	}
	if p.now-d.progressed < drainSilence {
		return false
	}
	return p.cm.SendQueued(s.id, unansweredPerInterval) == 0
}
