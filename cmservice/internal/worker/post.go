package worker

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
)

// do runs f on the pod's goroutine, and returns once its work is done. After an error f
// has not run, and never will.
func (w *Worker) do(ctx context.Context, f func()) error {
	var taken atomic.Bool
	done := make(chan struct{})
	w.mail.post(func() {
		if taken.CompareAndSwap(false, true) {
			f()
			w.flush()
			close(done)
		}
	})
	var err error
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-w.ctx.Done():
		err = ErrStopped
	}
	if taken.CompareAndSwap(false, true) {
		return err
	}
	<-done
	return nil
}

// Post gives the core an input, and does not wait.
func (w *Worker) Post(in pod.Input) { w.mail.post(func() { w.step(in) }) }

// Inspect lets read see the core between turns. It must be brief, and change nothing.
func (w *Worker) Inspect(ctx context.Context, read func(*pod.Pod)) error {
	return w.do(ctx, func() {
		w.flush()
		read(w.core)
	})
}

// Update gives the core the input that decide returns, if any, and waits until it is stored.
func (w *Worker) Update(ctx context.Context, decide func(*pod.Pod) pod.Input) error {
	return w.do(ctx, func() {
		w.flush()
		if in := decide(w.core); in != nil {
			w.step(in)
		}
	})
}

// StuckFor is how long the present turn has taken, or posted work has waited, whichever is longer.
func (w *Worker) StuckFor() time.Duration {
	now, started := w.node.Clock.Now(), cep.Time(w.started.Load())
	if started == 0 {
		return 0
	}
	since := now
	if began := cep.Time(w.turnBegan.Load()); began != 0 {
		since = began
	}
	since = min(since, max(w.mail.waitingSince(), started))
	return time.Duration(now - since)
}

// Wake ends the pod's sleep, should it have missed posted work.
func (w *Worker) Wake() { w.mail.wake() }

// Stop ends the worker without telling any peer or client, so that the next agent can carry on.
func (w *Worker) Stop() { w.mail.post(func() { w.stopping = true }) }
