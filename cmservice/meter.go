package cmservice

import (
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
)

// meter shares the loop between pods: a token bucket, and a cap for each turn.
type meter struct {
	// paidUntil runs ahead of the clock by what the pod has used.
	paidUntil cep.Time
	turn      uint64
	inTurn    int
	// quietUntil spaces out the log lines about the pod's waiting.
	quietUntil cep.Time
}

const (
	burst         = cep.Time(20 * time.Millisecond)
	workPerTurn   = 64
	routeLookUp   = 16
	socketAccept  = 64
	apiConnection = 2048
)

// rate is lower on a shared node, where one pod's flood would make the others wait.
func (p *pod) rate() int {
	a := p.agent
	if others := a.podsWithClients - min(len(p.sessions), 1); others > 0 {
		return min(a.cfg.podRate, a.cfg.sharedPodRate)
	}
	return a.cfg.podRate
}

// helping is how many bytes to read from a client. A pod that presses against its
// rate gets few, or its requests would still come in bursts that others wait for.
func (p *pod) helping() int {
	const least = 128
	if p.meter.paidUntil > p.agent.now+burst/2 {
		return min(max(p.rate()/50, least), readSize)
	}
	return min(max(p.rate(), least), readSize)
}

func (p *pod) charge(requests int) {
	m, a := &p.meter, p.agent
	m.paidUntil = max(m.paidUntil, a.now) + cep.Time(requests)*cep.Time(time.Second)/cep.Time(p.rate())
	if m.turn != a.turns {
		m.turn, m.inTurn = a.turns, 0
	}
	m.inTurn += requests
}

// mustWait reports whether the pod has had its share. A descriptor of a pod
// that is over its rate is not watched until it is under it again.
func (p *pod) mustWait(fd *int, resume func()) bool {
	m, a := &p.meter, p.agent
	if debt := m.paidUntil - a.now - burst; debt > 0 {
		if a.now >= m.quietUntil {
			m.quietUntil = a.now + cep.Time(time.Minute)
			p.log.Info("the pod is over its request rate, and waits (settings pod-rate and shared-pod-rate)", zap.Int("rate", p.rate()))
		}
		a.interest(*fd, unix.EPOLLONESHOT)
		a.after(time.Duration(debt), func() {
			if *fd >= 0 {
				resume()
			}
		})
		return true
	}
	return m.turn == a.turns && m.inTurn >= workPerTurn
}
