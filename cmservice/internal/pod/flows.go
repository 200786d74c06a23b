package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// flowNotes fills Ready.Flows with what the pod's CM has seen.
type flowNotes struct {
	turn    *turn
	history *history.History
	clients *clientTable
	// last is what the last of Ready.Flows was made from. A storm repeats it, and is then only counted.
	last flowSource
}

type flowSource struct {
	rules     access.Rules
	admission cep.Admission
	owner     cep.Owner
	// denial is empty for what has passed.
	denial string
}

// passed returns the flow, which is valid until the next call.
func (fn *flowNotes) passed(rules *access.Rules, a cep.Admission, owner cep.Owner) *nodeapi.Flow {
	return fn.note(flowSource{*rules, a, owner, ""})
}

// denied is passed for what a rule has refused.
func (fn *flowNotes) denied(rules *access.Rules, a cep.Admission, owner cep.Owner, rule string) *nodeapi.Flow {
	return fn.note(flowSource{*rules, a, owner, rule})
}

func (fn *flowNotes) note(source flowSource) *nodeapi.Flow {
	ready := &fn.turn.ready
	if len(ready.Flows) == 0 || source != fn.last {
		fn.last = source
		ready.Flows = append(ready.Flows, fn.flowOf(&source, fn.turn.now))
	}
	flow := &ready.Flows[len(ready.Flows)-1]
	flow.QPs++
	return flow
}

// flowOf has no QPs yet.
func (fn *flowNotes) flowOf(source *flowSource, at cep.Time) nodeapi.Flow {
	flow := source.rules.FlowOf(source.admission)
	if source.denial != "" {
		flow.Verdict, flow.Rule = nodeapi.Denied, source.denial
	}
	flow.Process = fn.clients.processOf(source.owner)
	flow.First = fn.history.WallClock(at)
	flow.Last = flow.First
	return flow
}

// endTurn lets go of the last rules, so that a policy which is replaced is freed.
func (fn *flowNotes) endTurn() { fn.last = flowSource{} }

// Flows appends those of the established connections in some slots, from the first. next is zero after the last slot.
func (p *Pod) Flows(into []nodeapi.Flow, first cep.Slot) (_ []nodeapi.Flow, next cep.Slot) {
	var last flowSource
	next = p.eachInSlice(first, func(s *scope, snap *cep.Snapshot) {
		if !snap.Info.State.Connected() {
			return
		}
		rules := p.policies.rulesOf(s)
		source := flowSource{rules: rules, admission: rules.AdmissionOf(&snap.Info), owner: snap.Owner}
		if source != last {
			last = source
			into = append(into, p.reporter.flows.flowOf(&source, snap.Born))
		}
		into[len(into)-1].QPs++
	})
	return into, next
}

// RemoteQPs is Flows for what the connections' QPs send to.
func (p *Pod) RemoteQPs(into map[access.RemoteQP]bool, first cep.Slot) (next cep.Slot) {
	return p.eachInSlice(first, func(s *scope, snap *cep.Snapshot) {
		into[access.RemoteQP{Destination: access.DestinationOf(s.link, &snap.Info.Primary), QPN: snap.Info.RemoteQPN}] = true
	})
}

// eachInSlice visits the connections that have a remote QP.
func (p *Pod) eachInSlice(first cep.Slot, visit func(*scope, *cep.Snapshot)) (next cep.Slot) {
	for next = first; next < first+cep.Slot(p.cfg.Slice); next++ {
		if next > p.cm.Slots() {
			return 0
		}
		snap, _ := p.cm.Inspect(next)
		if s := p.scopes.linked(snap.Port); s != nil && hasRemoteQP(snap.Info.State) {
			visit(s, &snap)
		}
	}
	return next
}
