package worker

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
)

// meter is a token bucket for the settings pod-rate and shared-pod-rate. Pods are kept
// apart by their goroutines; this only caps the processor time that one may use.
type meter struct {
	// paidUntil runs ahead of the clock by what the pod has used.
	paidUntil cep.Time
	// paused are not read until the pod is under its rate again.
	paused []*client
	// quietUntil spaces out the log lines about the pod's waiting.
	quietUntil cep.Time
}

// burst is how far ahead of its rate a pod may get.
const burst = cep.Time(20 * time.Millisecond)

func (w *Worker) rate() int {
	if w.node.SharedRate > 0 && w.config.Budget.HasBusyNeighbour() {
		return min(w.node.Rate, w.node.SharedRate)
	}
	return w.node.Rate
}

func (w *Worker) charge(requests int) {
	w.meter.paidUntil = max(w.meter.paidUntil, w.now) + cep.Time(requests)*cep.Time(time.Second)/cep.Time(w.rate())
}

func (w *Worker) isOverRate() bool { return w.meter.paidUntil > w.now+burst }

func (w *Worker) pause(c *client) {
	m := &w.meter
	if c.paused {
		return
	}
	if w.now >= m.quietUntil {
		m.quietUntil = w.now + cep.Time(time.Minute)
		w.log.Info("the pod is over its request rate, and waits (settings pod-rate and shared-pod-rate)", zap.Int("rate", w.rate()))
	}
	c.paused = true
	w.poller.change(c.fd, c.events())
	m.paused = append(m.paused, c)
	if len(m.paused) == 1 {
		w.after(time.Duration(m.paidUntil-w.now-burst), w.resume)
	}
}

func (w *Worker) resume() {
	for _, c := range w.meter.paused {
		c.paused = false
		if c.fd >= 0 {
			w.poller.change(c.fd, c.events())
		}
	}
	w.meter.paused = nil
}
