package cmservice

import (
	"context"
	"net/http"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// awaitGate ends an ADD. When it returns without an error, the pod's first process is held to its policy.
func (a *agent) awaitGate(ctx context.Context, at *record.Attachment) error {
	w := a.pods.workerOf(at.Key)
	if w == nil {
		return nil // a DEL has overtaken the ADD
	}
	if err := w.SettleGate(ctx); err != nil {
		return nodeapi.Errorf(http.StatusConflict, "%v", err)
	}
	a.resumeQuarantine(nodeapi.IdentityOf(at))
	return nil
}

// watchGate waits until every pod is back, since what the gate has reported meanwhile may be for any.
func (a *agent) watchGate() {
	if a.restoration.pending.Load() == 0 {
		a.gate.Tick()
	}
}

func (a *agent) probeGate(*http.Request) (g nodeapi.NodeGate, _ error) {
	if err := a.gate.Probe(); err != nil {
		g.Problem = err.Error()
	}
	return g, nil
}
