package worker

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
)

// meter is a token bucket for the settings pod-rate and shared-pod-rate. Pods are kept
// apart by their goroutines; this only caps the processor time that one may use.
type meter struct {
	node   *Node
	budget *budget.Account
	poller *poller
	mail   *mailbox
	log    *zap.Logger

	// paidUntil runs ahead of the clock by what the pod has used.
	paidUntil cep.Time
	// paused are not read until the pod is under its rate again.
	paused []*client
	// quietUntil spaces out the log lines about the pod's waiting.
	quietUntil cep.Time
}

// burst is how far ahead of its rate a pod may get.
const burst = cep.Time(20 * time.Millisecond)

func (m *meter) rate() int {
	if m.node.SharedRate > 0 && m.budget.HasBusyNeighbour() {
		return min(m.node.Rate, m.node.SharedRate)
	}
	return m.node.Rate
}

func (m *meter) charge(now cep.Time, requests int) {
	m.paidUntil = max(m.paidUntil, now) + cep.Time(requests)*cep.Time(time.Second)/cep.Time(m.rate())
}

func (m *meter) isOverRate(now cep.Time) bool { return m.paidUntil > now+burst }

func (m *meter) pause(now cep.Time, c *client) {
	if c.paused {
		return
	}
	if now >= m.quietUntil {
		m.quietUntil = now + cep.Time(time.Minute)
		m.log.Info("the pod is over its request rate, and waits (settings pod-rate and shared-pod-rate)", zap.Int("rate", m.rate()))
	}
	c.paused = true
	m.poller.change(c.fd, c.events())
	m.paused = append(m.paused, c)
	if len(m.paused) == 1 {
		m.mail.after(time.Duration(m.paidUntil-now-burst), m.resume)
	}
}

func (m *meter) resume() {
	for _, c := range m.paused {
		c.paused = false
		if c.fd >= 0 {
			m.poller.change(c.fd, c.events())
		}
	}
	m.paused = nil
}
