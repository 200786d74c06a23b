package worker

import (
	"context"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Flows are the pod's. Reading them does not hold the pod up.
func (w *Worker) Flows() *flows.Pod { return w.flows }

// addCMFlows takes the core's. Connections have lines of their own in the audit log.
func (w *Worker) addCMFlows(news []nodeapi.Flow) {
	if len(news) > 0 {
		w.flows.Add(news)
		w.auditFlows(news, func(f *nodeapi.Flow) bool { return f.HasPassed() && f.Kind != nodeapi.Connected })
	}
}

// addRestoredFlows is for the connections that an earlier agent has not stored as flows: it was killed, or it kept none.
func (w *Worker) addRestoredFlows() {
	var existing []nodeapi.Flow
	for next := cep.Slot(1); next != 0; {
		if w.Inspect(w.ctx, func(core *pod.Pod) { existing, next = core.Flows(existing, next) }) != nil {
			return
		}
	}
	w.flows.AddExisting(existing)
}

// auditFlows is safe for concurrent use.
func (w *Worker) auditFlows(news []nodeapi.Flow, needsLine func(*nodeapi.Flow) bool) {
	if w.node.AuditLog == nil {
		return
	}
	var lines []nodeapi.AuditEntry
	for i := range news {
		if needsLine(&news[i]) {
			lines = append(lines, history.AuditLineOf(&news[i]))
		}
	}
	if len(lines) > 0 {
		w.node.AuditLog.Add(w.identity, lines)
	}
}

// limitFlows keeps flows from taking the memory that connections need.
func (w *Worker) limitFlows() {
	const small = 64 << 10
	if w.flows.Footprint() > small && w.core.CheckMemory() != nil {
		w.flows.Halve()
	}
}

// isNotDenied leaves out what the gate has refused, which has lines of its own in the audit log.
func isNotDenied(f *nodeapi.Flow) bool { return f.Verdict != nodeapi.Denied }

// AddFlows implements gate.Host.
func (h GateHost) AddFlows(news []nodeapi.Flow) {
	h.worker.flows.Add(news)
	h.worker.auditFlows(news, isNotDenied)
}

// AddExistingFlows implements gate.Host.
func (h GateHost) AddExistingFlows(existing []nodeapi.Flow) {
	h.worker.auditFlows(h.worker.flows.AddExisting(existing), isNotDenied)
}

// RemoteQPs implements gate.Host. Handshakes go on between two slices.
func (h GateHost) RemoteQPs(ctx context.Context) (map[access.RemoteQP]bool, error) {
	all := map[access.RemoteQP]bool{}
	for next := cep.Slot(1); next != 0; {
		if err := h.worker.Inspect(ctx, func(core *pod.Pod) { next = core.RemoteQPs(all, next) }); err != nil {
			return nil, err
		}
	}
	return all, nil
}
