package gate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

const (
	// pollInterval is how often a pod's QPs are looked at while the kernel cannot refuse them.
	pollInterval = time.Second
	// tidyInterval is how often the address handles of processes that have ended are forgotten.
	tidyInterval = time.Minute
)

// enforcer is a pod's goroutine. It turns each plan into the kernel's maps, and has the sweeper stop what that leaves running.
type enforcer struct {
	*Pod
	interfaces interfaces
	tables     tables
	sweeper    sweeper

	isQuarantined bool
	// isRestricted means that the pod's QPs have been looked at since it came to be restricted.
	isRestricted bool
	// hasAllApprovals means that the pod's core tells of every connection.
	hasAllApprovals bool
	// hasStarted means that what the pod had before this agent has been looked for. isCounting means that the kernel counts the rest.
	hasStarted, isCounting bool
	// problem says why the kernel does not hold the pod to the plan, or is nil.
	problem error
	tidied  time.Time
}

func newEnforcer(p *Pod) *enforcer {
	e := &enforcer{Pod: p, tidied: time.Now()}
	e.interfaces = interfaces{host: p.host, changed: func() { p.post(func(w *work) { w.hasNewPeers = true }) }}
	e.sweeper = sweeper{host: p.host, approvals: &p.approvals, tables: &e.tables}
	return e
}

// resume takes up a pod that an earlier agent has left in the kernel's maps.
func (e *enforcer) resume(pinned *bpf.Maps) {
	e.isRestricted, e.sweeper.mayHaveLeftovers = e.wasRestricted, e.wasRestricted
	e.problem = e.openTables(pinned)
}

func (e *enforcer) openTables(in *bpf.Maps) error {
	opened, err := in.OpenPod(e.id)
	if err == nil {
		e.tables.kernel = opened
		e.approvals.useTables(opened)
	}
	return err
}

func (e *enforcer) run(ctx context.Context) {
	defer e.close()
	timer := time.NewTimer(tidyInterval)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			// Else the counts stay in the kernel, for the next agent.
			if e.isGone.Load() {
				e.takeCounts(ctx)
			}
			return
		case <-e.wake:
		case <-timer.C:
		}
		if w, hasPlan := e.takeWork(); hasPlan {
			e.work(ctx, &w)
		}
		timer.Reset(e.untilNextTurn())
	}
}

func (e *enforcer) close() {
	e.interfaces.close()
	e.approvals.useTables(nil)
	if e.tables.kernel != nil {
		e.tables.kernel.Close()
	}
}

func (e *enforcer) untilNextTurn() time.Duration {
	switch {
	case e.isPolled():
		return pollInterval
	case !e.sweeper.due.IsZero():
		return time.Until(e.sweeper.due)
	case e.problem != nil && e.isRestricted:
		return retryAfter
	}
	return tidyInterval
}

func (e *enforcer) work(ctx context.Context, w *work) {
	before := e.interfaces.layout
	// What was counted under the last plan is judged by that one.
	if w.plan != nil || w.hasCounts {
		e.takeCounts(ctx)
	}
	e.tellUncounted(w.uncounted)
	if w.plan != nil {
		e.isQuarantined = w.plan.IsQuarantined
		e.interfaces.follow(ctx, w.plan.Interfaces, &e.tables)
	}
	restricts := e.isQuarantined || e.interfaces.layout.isRestricted()
	// The first pod of a node does not wait for the gate to load, unless it needs it.
	if !restricts && e.tables.kernel == nil {
		e.publishStates()
		settle(w, nil)
	}
	isNewlyRestricted := restricts && !e.isRestricted
	if isNewlyRestricted {
		e.interfaces.awaitSearches(ctx)
	}
	if w.plan != nil || w.hasNewPeers || e.problem != nil {
		e.interfaces.takePeers()
		e.problem = e.enforce(ctx, restricts)
	}
	if ctx.Err() != nil {
		return
	}
	e.isRestricted = restricts
	e.layout.Store(new(e.interfaces.layout))
	e.startCounting()
	e.tell(ctx, w)
	stopErr := e.sweeper.work(ctx, e.situation(w, before, isNewlyRestricted))
	e.publishStates()
	for _, stopped := range w.stopped {
		stopped(stopErr.ofConnections)
	}
	if e.isQuarantined {
		settle(w, errors.Join(e.problem, stopErr.ofPod))
	}
	settle(w, e.failure())
	if time.Since(e.tidied) >= tidyInterval {
		e.tidied = time.Now()
		e.tables.forgetEndedProcesses()
	}
}

func settle(w *work, err error) {
	for _, settled := range w.settled {
		settled <- err
	}
	w.settled = nil
}

// enforce brings the kernel's maps into line with the plan. What opens the gate goes in
// before the entry that restricts the pod, so that no allowed call is refused on the way.
func (e *enforcer) enforce(ctx context.Context, restricts bool) error {
	problem := e.loadTables()
	if restricts && !e.hasAllApprovals {
		if err := e.listApprovals(ctx); err != nil {
			return cmp.Or(problem, err)
		}
	}
	e.approvals.keepDatagrams(e.allowsDatagrams)
	if e.tables.kernel == nil {
		return problem
	}
	current := e.interfaces.layout
	entry := &bpf.Entry{Namespace: e.host.NS().ID(), IsQuarantined: e.isQuarantined, Devices: current.devices()}
	ranges, isCut := current.openRanges()
	if isCut && !e.tables.isCut {
		e.host.Failed(nodeapi.Failure{Cause: nodeapi.CauseGate, Reason: explainCut})
	}
	e.tables.isCut = isCut
	if err := e.tables.write(entry, ranges); err != nil {
		return cmp.Or(problem, fmt.Errorf("the gate cannot be brought up to date: %w", err))
	}
	return problem
}

var explainCut = fmt.Sprintf("policy allows the pod more than %d ranges of peers, and its gate stays closed to the rest; "+
	"allow them by a CIDR, or select fewer pods", bpf.MaxOpen)

func (e *enforcer) loadTables() error {
	if e.idProblem != nil {
		return e.idProblem
	}
	loaded, err := e.node.load()
	if loaded != nil && e.tables.kernel == nil {
		err = errors.Join(err, e.openTables(loaded))
	}
	return err
}

func (e *enforcer) listApprovals(ctx context.Context) error {
	if err := e.host.ListApprovals(ctx); err != nil {
		return err
	}
	e.hasAllApprovals = true
	if e.tables.kernel == nil {
		return nil
	}
	// The pod's goroutine goes on meanwhile. What this misses, it has written or erased itself.
	stored, _ := e.tables.kernel.Approvals()
	e.approvals.adopt(stored)
	return nil
}

func (e *enforcer) allowsDatagrams(a cep.Admission) bool {
	at := slices.IndexFunc(e.interfaces.layout, func(n *nic) bool { return n.Port == a.Port })
	return at >= 0 && e.interfaces.layout[at].Certain().Judge(a) == nil
}

func (e *enforcer) stateOf(n *nic) nodeapi.Gate {
	switch {
	case !n.isRestricted():
		return nodeapi.Gate{State: nodeapi.GateOpen}
	case e.problem == nil && e.tables.isCut:
		return nodeapi.Gate{State: nodeapi.GateRestricted, Problem: explainCut}
	case e.problem == nil:
		return nodeapi.Gate{State: nodeapi.GateRestricted, Problem: e.interfaces.problemOf(n)}
	case n.AllowsCMOnly && !e.isQuarantined:
		return nodeapi.Gate{State: nodeapi.GateCMOnly, Problem: e.problem.Error()}
	}
	return nodeapi.Gate{State: nodeapi.GateFailing, Problem: e.problem.Error()}
}

// publishStates tells the pod of each problem when it begins.
func (e *enforcer) publishStates() {
	states := map[string]nodeapi.Gate{}
	var failing error
	for _, n := range e.interfaces.layout {
		state := e.stateOf(n)
		states[n.IfName] = state
		if state.State != nodeapi.GateFailing {
			continue
		}
		failing = fmt.Errorf("a policy or a partition restricts %s, and %w; or have the network accept that policy holds only "+
			`for programs that use a connection manager, with "allowCMOnly": true`, n.IfName, e.problem)
		if e.State(n.IfName) != state {
			e.host.Failed(nodeapi.Failure{Cause: nodeapi.CauseGate, Interface: n.IfName, PKey: n.PKey, Reason: failing.Error()})
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.states, e.failing = states, failing
}

// isPolled reports that only the sweeper holds the pod to its policy.
func (e *enforcer) isPolled() bool {
	return slices.ContainsFunc(e.interfaces.layout, func(n *nic) bool { return e.stateOf(n).State == nodeapi.GateFailing })
}

// enforced takes the interfaces whose networks make do with the CM for open.
func (e *enforcer) enforced() layout {
	all := slices.Clone(e.interfaces.layout)
	for i, n := range all {
		if e.stateOf(n).State == nodeapi.GateCMOnly {
			all[i] = &nic{Rules: access.Rules{Port: n.Port, IfName: n.IfName, Link: n.Link}, open: []netip.Prefix{access.Everything}}
		}
	}
	return all
}

func (e *enforcer) situation(w *work, before layout, isNewlyRestricted bool) *situation {
	s := &situation{layout: e.enforced(), before: before, orders: w.stops,
		isQuarantined: e.isQuarantined, hasNewPlan: w.plan != nil, isFirst: isNewlyRestricted}
	s.hasCheated = w.unreported[bpf.Killed] > 0
	hasSlipped := w.mayHaveSlipped || w.unreported[bpf.Overtaken] > 0
	for _, report := range w.reports {
		s.hasCheated = s.hasCheated || report.Outcome == bpf.Killed
		hasSlipped = hasSlipped || report.Outcome == bpf.Overtaken
	}
	confirmsQuarantine := e.isQuarantined && (len(w.settled) > 0 || !before.isQuarantined())
	s.mustLook = s.isFirst || s.hasCheated || hasSlipped || confirmsQuarantine || e.isPolled()
	return s
}
