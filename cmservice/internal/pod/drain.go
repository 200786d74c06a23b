package pod

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
)

// A scope that is detached disconnects for as long as its peers keep answering. Those that
// have gone silent are then sent the DREQs that still wait for a window, and all are retried
// for as long as a peer's agent may take to restart.
const (
	drainInterval = 2 * time.Millisecond
	// After so much silence the window is ignored, and then the peers are given up.
	drainIgnoresWindow, drainSilence = time.Second, 20 * time.Second
	// unansweredPerInterval paces what is sent despite the window.
	unansweredPerInterval = 32
	// MaxDrain ends a drain, however it is going.
	MaxDrain = 45 * time.Second
	// longestDrainStep is the most that one look counts for. More is our own stall, and no peer's silence.
	longestDrainStep = 100 * time.Millisecond
)

// drain is a draining scope's progress.
type drain struct {
	// looked is when took and silence were last brought up to date.
	looked        cep.Time
	took, silence time.Duration
	// left is the fewest DREQs that have been unanswered. silence began when that last fell.
	left int
}

// Detach disconnects a scope's connections. A LinkChange says when the scope is removed.
type Detach cep.PortID

func (in Detach) apply(p *Pod) {
	s := p.scopes.find(cep.PortID(in))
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
	s.drain = drain{looked: p.turn.now, left: p.cm.Disconnecting(s.id)}
	p.continueDraining()
}

func (p *Pod) continueDraining() {
	for _, s := range p.scopes.all {
		switch {
		case s.state != draining:
		case p.advanceDrain(s):
			p.removeScope(s)
		default:
			p.turn.arm(drainTimer, drainInterval)
		}
	}
}

func (p *Pod) advanceDrain(s *scope) (done bool) {
	d, left := &s.drain, p.cm.Disconnecting(s.id)
	step := min(time.Duration(p.turn.now-d.looked), longestDrainStep)
	d.looked = p.turn.now
	d.took += step
	d.silence += step
	if left < d.left {
		d.left, d.silence = left, 0
	}
	if left == 0 || d.took > MaxDrain {
		return true
	}
	if d.silence < drainIgnoresWindow {
		return false
	}
	sent := p.cm.SendQueued(s.id, unansweredPerInterval)
	return sent == 0 && d.silence >= drainSilence
}
