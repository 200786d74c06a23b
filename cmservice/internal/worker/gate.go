package worker

import (
	"context"
	"errors"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Gate is a gate.Pod, which has the methods' meanings. The worker does not import that package,
// since the CNI plugin links the worker, and would start more slowly with a BPF loader.
type Gate interface {
	WasRestricted() bool
	Follow(access.Plan)
	Approve([]access.Approval, []access.DatagramApproval)
	Stop(remote []access.RemoteQP, stopped func(error))
	Settle(context.Context) error
	State(ifName string) nodeapi.Gate
	PeerOf(device rdmadev.Index, qp *nodeapi.QP) string
	Close(isGone bool)
}

// makeGate comes before each attachment with an RDMA device.
func (w *Worker) makeGate() {
	if w.node.NewGate == nil {
		return
	}
	if w.gate == nil {
		w.gate = w.node.NewGate(GateHost{w})
	}
	// The core must tell of new connections from its first turn on.
	w.step(pod.Gated{})
	if w.gate.WasRestricted() {
		w.step(&pod.ListApprovals{Next: 1})
	}
}

// followPlan waits while a pod is being restored, since a plan with only some of its interfaces would open the others.
func (w *Worker) followPlan() {
	if w.gate != nil && w.started.Load() != 0 {
		w.gate.Follow(w.core.Plan())
	}
}

func (w *Worker) stopQPs(stops []pod.Stop) []pod.Input {
	if w.gate == nil {
		return []pod.Input{pod.Stopped{Stops: stops}}
	}
	var remote []access.RemoteQP
	for _, stop := range stops {
		remote = append(remote, stop.RemoteQPs...)
	}
	w.gate.Stop(remote, func(err error) { w.Post(pod.Stopped{Stops: stops, Err: err}) })
	return nil
}

// currentGate is nil for a pod without an RDMA device.
func (w *Worker) currentGate(ctx context.Context) (g Gate, err error) {
	err = w.Inspect(ctx, func(*pod.Pod) { g = w.gate })
	return g, err
}

// SettleGate returns once the pod's programs are held to all that the worker has been given. Its error says why they are not.
func (w *Worker) SettleGate(ctx context.Context) error {
	g, err := w.currentGate(ctx)
	if g == nil {
		return err
	}
	return g.Settle(ctx)
}

// AddGates completes some of the pod's scopes.
func (w *Worker) AddGates(ctx context.Context, scopes []nodeapi.Scope) {
	g, _ := w.currentGate(ctx) // a pod that has gone has none
	if g == nil {
		return
	}
	for i := range scopes {
		scopes[i].Gate = g.State(scopes[i].Interface)
	}
}

// GateHost is the worker as a gate.Host.
type GateHost struct{ worker *Worker }

// Identity implements gate.Host.
func (h GateHost) Identity() nodeapi.Identity { return h.worker.identity }

// NS implements gate.Host.
func (h GateHost) NS() *netns.NS { return h.worker.ns }

// Log implements gate.Host.
func (h GateHost) Log() *zap.Logger { return h.worker.log }

// ListApprovals implements gate.Host. Handshakes go on between two slices.
func (h GateHost) ListApprovals(ctx context.Context) error {
	for slice := (&pod.ListApprovals{Next: 1}); slice.Next != 0; {
		if err := h.worker.do(ctx, func() { h.worker.step(slice) }); err != nil {
			return err
		}
	}
	return nil
}

// Isolation implements gate.Host.
func (h GateHost) Isolation(ctx context.Context, rules *access.Rules) (nodeapi.Isolation, error) {
	var meter *datapath.Meter
	err := h.worker.do(ctx, func() {
		if l := h.worker.links[rules.Port]; l != nil {
			meter = l.meter
		}
	})
	if meter == nil {
		return nodeapi.Isolation{}, errors.Join(err, gsi.ErrGone)
	}
	return meter.Isolation(rules.Link)
}

// Administrator implements gate.Host.
func (h GateHost) Administrator(ctx context.Context, port cep.PortID) (sa *gsi.SA) {
	_ = h.worker.do(ctx, func() { sa = h.worker.administratorOf(port) }) // a pod that has gone has none
	return sa
}

// Refused implements gate.Host.
func (h GateHost) Refused(r access.Refusal) { h.worker.Post(pod.Refused(r)) }

// Failed implements gate.Host.
func (h GateHost) Failed(f nodeapi.Failure) { h.worker.Post(pod.GateFailure(f)) }
