package cmservice

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/metrics"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/api"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// This is the agent as package api sees it. Nothing here waits for a pod.

// stuckAfter is far longer than any turn within the largest quotas.
const stuckAfter = time.Minute

// Pods implements api.Node.
func (a *agent) Pods() (pods []api.Pod) {
	for _, w := range a.pods.all() {
		pods = append(pods, w)
	}
	return pods
}

// EachPod implements api.Node.
func (a *agent) EachPod(ctx context.Context, visit func(api.Pod)) {
	for _, w := range a.pods.addVisitor(ctx, visit) {
		visit(w)
	}
}

// PodOf implements api.Node.
func (a *agent) PodOf(k record.Key) api.Pod {
	if w := a.pods.workerOf(k); w != nil {
		return w
	}
	return nil
}

// Status implements api.Node.
func (a *agent) Status() nodeapi.Status {
	heap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(heap)
	usage, workers := a.shared.Budget.Usage(), a.pods.all()
	s := nodeapi.Status{Version: a.cfg.Version, Pods: len(workers), Endpoints: usage.Endpoints, MemoryBytes: int64(usage.Memory),
		Goroutines: runtime.NumGoroutine(), HeapBytes: heap[0].Value.Uint64(), AgentsOnly: a.shared.Fabric.WhyAgentsOnly()}
	_, s.Datagrams = a.pool.Usage()
	s.Restoring = int(a.restoration.pending.Load())
	s.Unserved = a.unserved.problems()
	s.AwaitingPolicy = a.countAwaitingPolicy()
	s.Tunnelled = a.shared.Fabric.Tunnelled.Load()
	for _, w := range workers {
		size, failure, _ := w.Journal()
		s.JournalBytes += size
		if failure != nil {
			s.JournalError = failure.Error()
		}
	}
	if problem := a.policy.problem.Load(); problem != nil {
		s.PolicyError = *problem
	}
	s.PolicyAudited = a.policy.isAudited.Load()
	if log := a.shared.AuditLog; log != nil {
		var failure error
		s.AuditLost, failure = log.Health()
		if failure != nil {
			s.AuditError = failure.Error()
		}
	}
	if err := a.gate.Failing(); err != nil {
		s.GateError = err.Error()
	}
	if err := a.checkRoom(); err != nil {
		s.Full = err.Error()
	}
	return s
}

// Unchecked implements api.Node.
func (a *agent) Unchecked() nodeapi.Flow { return a.gate.Unchecked() }

// Storage implements api.Node.
func (a *agent) Storage() (s nodeapi.Storage) {
	store := record.Store(a.cfg.stateDir)
	if err := store.CheckWritable(); err != nil {
		s.WriteError = err.Error()
	}
	for _, err := range store.Damaged() {
		s.Records = append(s.Records, err.Error())
	}
	s.Evidence = a.shared.Evidence.Damaged()
	if problem := a.restoration.sharedProblem.Load(); problem != nil {
		s.Journals = append(s.Journals, (*problem).Error())
	}
	for _, w := range a.pods.all() {
		if _, _, damage := w.Journal(); damage != nil {
			s.Journals = append(s.Journals, fmt.Sprintf("pod %v: %v", w.Identity(), damage))
		}
	}
	return s
}

// CheckAlive fails if a pod's goroutine is stuck. A restart mends that, and no pod notices one.
func (a *agent) CheckAlive() error {
	for _, w := range a.pods.all() {
		if stuck := w.StuckFor(); stuck > stuckAfter {
			summary := fmt.Sprintf("a pod's work has not moved for %v", stuck.Round(time.Second))
			return &api.PodError{Summary: summary, Detail: w.Identity().String()}
		}
	}
	return nil
}

// CheckReady fails while this agent serves pods worse than the last may have, so that a rolling update stops here.
func (a *agent) CheckReady() error {
	if err := a.checkPodsSafe(); err != nil {
		return err
	}
	if a.cfg.networkPolicy && !a.labels.hasTable.Load() {
		return errors.New("every new connection is denied, since the controller has sent no policy by label; " +
			"check that it runs, and reaches the API server")
	}
	if err := a.gate.Failing(); err != nil {
		return &api.PodError{Summary: "a pod that policy restricts has no gate", Detail: err.Error()}
	}
	if a.policy.isFallback.Load() {
		return errors.New("every new connection is denied, since the policy file cannot be read; rdma-cm-plugin doctor says why")
	}
	return nil
}

// Counters implements api.Node.
func (a *agent) Counters(reset bool) cep.Counters {
	counters, f := a.pods.retiredCounters(reset), a.shared.Fabric
	unaddressed, unsent := f.Unaddressed.Load(), f.Unsent.Load()
	if reset {
		unaddressed, unsent = f.Unaddressed.Swap(0), f.Unsent.Swap(0)
	}
	counters.Drops[cep.DropNoScope] += unaddressed
	counters.Sent[cep.KindFailed] += unsent
	return counters
}
