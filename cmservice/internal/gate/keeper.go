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

// keeper is a pod's goroutine. It turns each plan into the kernel's maps, and has the sweeper stop what that leaves running.
type keeper struct {
	*Pod
	interfaces interfaces
	tables     tables
	sweeper    sweeper

	isQuarantined bool
	// isRestricted means that the pod's QPs have been looked at since it came to be restricted.
	isRestricted bool
	// hasAllApprovals means that the pod's core tells of every connection.
	hasAllApprovals bool
	// problem says why the kernel does not hold the pod to the plan, or is nil.
	problem error
	tidied  time.Time
}

func newKeeper(p *Pod) *keeper {
	k := &keeper{Pod: p, tidied: time.Now()}
	k.interfaces = interfaces{host: p.host, changed: func() { p.post(func(w *work) { w.hasNewPeers = true }) }}
	k.sweeper = sweeper{host: p.host, approvals: &p.approvals, tables: &k.tables}
	return k
}

// resume takes up a pod that an earlier agent has left restricted.
func (k *keeper) resume(pinned *bpf.Maps) {
	k.isRestricted, k.sweeper.mayHaveLeftovers = true, true
	k.problem = k.openTables(pinned)
}

func (k *keeper) openTables(in *bpf.Maps) error {
	opened, err := in.OpenPod(k.id)
	if err == nil {
		k.tables.kernel = opened
		k.approvals.useTables(opened)
	}
	return err
}

func (k *keeper) run(ctx context.Context) {
	defer k.close()
	timer := time.NewTimer(tidyInterval)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.wake:
		case <-timer.C:
		}
		if w, hasPlan := k.takeWork(); hasPlan {
			k.work(ctx, &w)
		}
		timer.Reset(k.untilNextTurn())
	}
}

func (k *keeper) close() {
	k.interfaces.close()
	k.approvals.useTables(nil)
	if k.tables.kernel != nil {
		k.tables.kernel.Close()
	}
}

func (k *keeper) untilNextTurn() time.Duration {
	switch {
	case k.isPolled():
		return pollInterval
	case !k.sweeper.due.IsZero():
		return time.Until(k.sweeper.due)
	case k.problem != nil && k.isRestricted:
		return retryAfter
	}
	return tidyInterval
}

func (k *keeper) work(ctx context.Context, w *work) {
	before := k.interfaces.layout
	if w.plan != nil {
		k.isQuarantined = w.plan.IsQuarantined
		k.interfaces.follow(ctx, w.plan.Interfaces, &k.tables)
	}
	restricts := k.isQuarantined || k.interfaces.layout.isRestricted()
	// The first pod of a node does not wait for the gate to load, unless it needs it.
	if !restricts && k.tables.kernel == nil {
		k.publishStates()
		settle(w, nil)
	}
	isNewlyRestricted := restricts && !k.isRestricted
	if isNewlyRestricted {
		k.interfaces.awaitSearches(ctx)
	}
	if w.plan != nil || w.hasNewPeers || k.problem != nil {
		k.interfaces.takePeers()
		k.problem = k.enforce(ctx, restricts)
	}
	if ctx.Err() != nil {
		return
	}
	k.isRestricted = restricts
	k.tell(ctx, w)
	stopErr := k.sweeper.work(ctx, k.situation(w, before, isNewlyRestricted))
	k.publishStates()
	for _, stopped := range w.stopped {
		stopped(stopErr.ofConnections)
	}
	if k.isQuarantined {
		settle(w, errors.Join(k.problem, stopErr.ofPod))
	}
	settle(w, k.failure())
	if time.Since(k.tidied) >= tidyInterval {
		k.tidied = time.Now()
		k.tables.forgetEndedProcesses()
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
func (k *keeper) enforce(ctx context.Context, restricts bool) error {
	problem := k.loadTables()
	if restricts && !k.hasAllApprovals {
		if err := k.listApprovals(ctx); err != nil {
			return cmp.Or(problem, err)
		}
	}
	k.approvals.keepDatagrams(k.allowsDatagrams)
	if k.tables.kernel == nil {
		return problem
	}
	current := k.interfaces.layout
	entry := &bpf.Entry{Namespace: k.host.NS().ID(), IsQuarantined: k.isQuarantined, Devices: current.devices()}
	ranges, isCut := current.openRanges()
	if isCut && !k.tables.isCut {
		k.host.Failed(nodeapi.Failure{Cause: nodeapi.CauseGate, Reason: explainCut})
	}
	k.tables.isCut = isCut
	if err := k.tables.write(entry, ranges); err != nil {
		return cmp.Or(problem, fmt.Errorf("the gate cannot be brought up to date: %w", err))
	}
	return problem
}

var explainCut = fmt.Sprintf("policy allows the pod more than %d ranges of peers, and its gate stays closed to the rest; "+
	"allow them by a CIDR, or select fewer pods", bpf.MaxOpen)

func (k *keeper) loadTables() error {
	if k.idProblem != nil {
		return k.idProblem
	}
	loaded, err := k.node.load()
	if loaded != nil && k.tables.kernel == nil {
		err = errors.Join(err, k.openTables(loaded))
	}
	return err
}

func (k *keeper) listApprovals(ctx context.Context) error {
	if err := k.host.ListApprovals(ctx); err != nil {
		return err
	}
	k.hasAllApprovals = true
	if k.tables.kernel == nil {
		return nil
	}
	// The pod's goroutine goes on meanwhile. What this misses, it has written or erased itself.
	stored, _ := k.tables.kernel.Approvals()
	k.approvals.adopt(stored)
	return nil
}

func (k *keeper) allowsDatagrams(a cep.Admission) bool {
	at := slices.IndexFunc(k.interfaces.layout, func(n *nic) bool { return n.Port == a.Port })
	return at >= 0 && k.interfaces.layout[at].Certain().Judge(a) == nil
}

func (k *keeper) stateOf(n *nic) nodeapi.Gate {
	switch {
	case !n.isRestricted():
		return nodeapi.Gate{State: nodeapi.GateOpen}
	case k.problem == nil && k.tables.isCut:
		return nodeapi.Gate{State: nodeapi.GateRestricted, Problem: explainCut}
	case k.problem == nil:
		return nodeapi.Gate{State: nodeapi.GateRestricted, Problem: k.interfaces.problemOf(n)}
	case n.AllowsCMOnly && !k.isQuarantined:
		return nodeapi.Gate{State: nodeapi.GateCMOnly, Problem: k.problem.Error()}
	}
	return nodeapi.Gate{State: nodeapi.GateFailing, Problem: k.problem.Error()}
}

// publishStates tells the pod of each problem when it begins.
func (k *keeper) publishStates() {
	states := map[string]nodeapi.Gate{}
	var failing error
	for _, n := range k.interfaces.layout {
		state := k.stateOf(n)
		states[n.IfName] = state
		if state.State != nodeapi.GateFailing {
			continue
		}
		failing = fmt.Errorf("a policy or a partition restricts %s, and %w; or have the network accept that policy holds only "+
			`for programs that use a connection manager, with "allowCMOnly": true`, n.IfName, k.problem)
		if k.State(n.IfName) != state {
			k.host.Failed(nodeapi.Failure{Cause: nodeapi.CauseGate, Interface: n.IfName, PKey: n.PKey, Reason: failing.Error()})
		}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.states, k.failing = states, failing
}

// isPolled reports that only the sweeper holds the pod to its policy.
func (k *keeper) isPolled() bool {
	return slices.ContainsFunc(k.interfaces.layout, func(n *nic) bool { return k.stateOf(n).State == nodeapi.GateFailing })
}

// enforced takes the interfaces whose networks make do with the CM for open.
func (k *keeper) enforced() layout {
	all := slices.Clone(k.interfaces.layout)
	for i, n := range all {
		if k.stateOf(n).State == nodeapi.GateCMOnly {
			all[i] = &nic{Rules: access.Rules{Port: n.Port, IfName: n.IfName, Link: n.Link}, open: []netip.Prefix{access.Everything}}
		}
	}
	return all
}

func (k *keeper) situation(w *work, before layout, isNewlyRestricted bool) *situation {
	s := &situation{layout: k.enforced(), before: before, orders: w.stops,
		isQuarantined: k.isQuarantined, hasNewPlan: w.plan != nil, isFirst: isNewlyRestricted}
	s.hasCheated = w.unreported[bpf.Killed] > 0
	hasSlipped := w.mayHaveSlipped || w.unreported[bpf.Overtaken] > 0
	for _, report := range w.reports {
		s.hasCheated = s.hasCheated || report.Outcome == bpf.Killed
		hasSlipped = hasSlipped || report.Outcome == bpf.Overtaken
	}
	confirmsQuarantine := k.isQuarantined && (len(w.settled) > 0 || !before.isQuarantined())
	s.mustLook = s.isFirst || s.hasCheated || hasSlipped || confirmsQuarantine || k.isPolled()
	return s
}
