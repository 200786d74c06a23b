// Package standin tells a pod's peers of its deletion while no agent can. The CNI plugin runs
// it, since the interface must be gone when DEL returns, and a later agent could then send nothing.
package standin

import (
	"fmt"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// Disconnect ends the connections that the journal has for an attachment. Unless the agent has
// said that it does not serve it, a running agent is the error record.ErrAgentRuns.
func Disconnect(store record.Store, rec *record.Record, agentDeclined bool, log *zap.Logger) error {
	journals, err := journal.Visit(string(store), record.BootID())
	if err != nil {
		return err
	}
	defer journals.Unlock()
	if !agentDeclined && journals.HasAgent() {
		return record.ErrAgentRuns
	}
	at, name := &rec.Attachment, journal.Name(rec.NetnsID)
	shared, _ := journals.ReadShared() // a later release's has nothing of a pod whose record we can read
	saved, err := worker.ReadSaved(journals.Journal(name), []*record.Attachment{at}, shared.Pods[name])
	if err != nil || len(saved.Records[journal.Endpoint]) == 0 {
		return err
	}
	node, err := newNode(journals, pod.FindScope(saved.Records, at), log)
	if err != nil {
		return err
	}
	expectOthers(node.Fabric, store, rec.Key)
	ns, err := rec.OpenNetns()
	if err != nil {
		return fmt.Errorf("the pod's network namespace: %w", err)
	}
	w, err := worker.New(node, ns, nodeapi.IdentityOf(at), pod.Policies{Agent: policy.NewJudge(&policy.Policy{Default: policy.Deny})})
	if err != nil {
		return err
	}
	// With the network's "disconnect", the policy that denies everything would end the connections before their port is open.
	withoutPolicy := *at
	withoutPolicy.Policy = nil
	return w.StandIn(&withoutPolicy, saved)
}

// newNode has limits that no pod has reached, since the agent's settings are not known here.
func newNode(journals *journal.Dir, scope *pod.StoredScope, log *zap.Logger) (*worker.Node, error) {
	const unlimited = 1 << 30
	clock, err := worker.NewClock()
	if err != nil {
		return nil, err
	}
	pool := gsi.NewPool(gsi.PoolConfig{Preallocated: 256, LowWater: 32, Increment: 256, Maximum: 1 << 16})
	return &worker.Node{
		Settings: pod.Settings{CM: cep.DefaultConfig(), MaxClients: 1, MaxUnread: unlimited, Slice: 512},
		Rate:     unlimited,
		Clock:    clock,
		Budget:   budget.New(budget.Limits{Pods: 1, Endpoints: unlimited, Memory: 1 << 40, Descriptors: unlimited}),
		Fabric:   fabric.New(fabric.Config{Pool: pool, WantStandard: scope == nil || scope.IsStandard()}),
		Journals: journals,
		Evidence: evidence.NewStore("", 0), Flows: flows.NewStore("", 0, zap.NewNop()),
		Log:   log,
		Ended: func(*worker.Worker, *cep.Counters) {},
	}, nil
}

// expectOthers keeps the stand-in from answering for the pods that share the device.
func expectOthers(f *fabric.Fabric, store record.Store, own record.Key) {
	records, _ := store.Readable() // an unreadable record names no device
	for _, other := range records {
		if other.Key != own && other.Served {
			f.Expect(other.RDMADevice)
		}
	}
}
