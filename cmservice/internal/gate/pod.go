package gate

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Host is what the gate needs of a pod's worker. Those that take a context wait for the pod's goroutine.
type Host interface {
	Identity() nodeapi.Identity
	NS() *netns.NS
	Log() *zap.Logger
	// ListApprovals returns once Pod.Approve has had every connection, and will have each new one.
	ListApprovals(context.Context) error
	Isolation(context.Context, *access.Rules) (nodeapi.Isolation, error)
	// Administrator is nil unless the interface has one just now.
	Administrator(context.Context, cep.PortID) *gsi.SA
	Refused(access.Refusal)
	Failed(nodeapi.Failure)

	// AddFlows takes those of new QPs, and AddExistingFlows those of QPs that may have been counted.
	AddFlows([]nodeapi.Flow)
	AddExistingFlows([]nodeapi.Flow)
	// RemoteQPs has those of the pod's connections.
	RemoteQPs(context.Context) (map[access.RemoteQP]bool, error)
}

// Pod is one pod's gate. It is safe for concurrent use. Only Approve works on its caller's
// goroutine; the rest is left for an enforcer, which has one of its own.
type Pod struct {
	node *Node
	host Host
	// id is zero, and idProblem says why, on a kernel without namespace cookies.
	id        bpf.PodID
	idProblem error
	// wasKnown means that an earlier agent has left the pod in the kernel's maps, and wasRestricted that it has left it restricted.
	wasKnown, wasRestricted bool
	approvals               approvals
	lister                  lister
	// layout is the enforcer's latest, for other goroutines. isGone is set before the enforcer is told to end.
	layout atomic.Pointer[layout]
	isGone atomic.Bool

	cancel context.CancelFunc
	// wake has a value while there may be work, and done is closed when the enforcer has ended.
	wake, done chan struct{}

	mu      sync.Mutex
	todo    work
	hasPlan bool
	// states has each interface's, by name. failing is set while any is nodeapi.GateFailing.
	states  map[string]nodeapi.Gate
	failing error
}

// work is what the enforcer has yet to do.
type work struct {
	// plan is nil unless it is new.
	plan *access.Plan
	// hasNewPeers means that an InfiniBand interface has found some, or lost some.
	hasNewPeers bool
	// stops are the remote QPs of connections that are to end, and stopped are told how that went.
	stops   []access.RemoteQP
	stopped []func(error)
	// settled are told once all of this is done.
	settled []chan<- error

	reports    []bpf.Report
	unreported bpf.Unreported
	// hasCounts and uncounted are as in bpf.Tally.
	hasCounts bool
	uncounted uint64
	// mayHaveSlipped means that a call on the node has gone unchecked.
	mayHaveSlipped bool
}

// NewPod leaves the pod as an earlier agent has, until the first Follow.
func (n *Node) NewPod(host Host) *Pod {
	p := &Pod{node: n, host: host, wake: make(chan struct{}, 1), done: make(chan struct{})}
	p.approvals.init(host)
	p.layout.Store(&layout{})
	var ctx context.Context
	ctx, p.cancel = context.WithCancel(context.Background())
	p.lister.init(ctx, p)
	cookie, err := host.NS().Cookie()
	if err != nil {
		p.idProblem = fmt.Errorf("the gate cannot load on this node: the kernel is older than Linux 6.1, and has no namespace cookies: %w", err)
	}
	p.id = bpf.PodID(cookie)
	e := newEnforcer(p)
	n.mu.Lock()
	n.pods[p] = true
	pinned := n.maps
	n.mu.Unlock()
	// New connections need their approvals at once, and not only when the programs have been looked at.
	if pinned != nil {
		p.wasKnown, p.wasRestricted = pinned.Find(p.id)
	}
	if p.wasKnown {
		e.resume(pinned)
	}
	go func() {
		defer close(p.done)
		defer p.lister.wait()
		e.run(ctx)
	}()
	return p
}

// WasRestricted reports that the gate already refuses what Approve has not been given.
func (p *Pod) WasRestricted() bool { return p.wasRestricted }

func (p *Pod) post(add func(*work)) {
	p.mu.Lock()
	add(&p.todo)
	p.mu.Unlock()
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// takeWork leaves it all until there has been a plan.
func (p *Pod) takeWork() (w work, hasPlan bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hasPlan = p.hasPlan || p.todo.plan != nil
	if p.hasPlan {
		w, p.todo = p.todo, work{}
	}
	return w, p.hasPlan
}

// Follow replaces the plan.
func (p *Pod) Follow(plan access.Plan) { p.post(func(w *work) { w.plan = &plan }) }

// Approve has changed the kernel's maps when it returns.
func (p *Pod) Approve(connections []access.Approval, datagrams []access.DatagramApproval) {
	p.approvals.apply(connections, datagrams)
}

// Stop stops the QPs that send to some remote ones, and then calls stopped, which must not wait. With an error they may still run.
func (p *Pod) Stop(remote []access.RemoteQP, stopped func(error)) {
	p.post(func(w *work) {
		w.stops = append(w.stops, remote...)
		w.stopped = append(w.stopped, stopped)
	})
}

// Settle returns once the last plan holds. For a quarantine it looks at the pod's QPs anew.
func (p *Pod) Settle(ctx context.Context) error {
	settled := make(chan error, 1)
	p.post(func(w *work) { w.settled = append(w.settled, settled) })
	select {
	case err := <-settled:
		return err
	case <-p.done:
		return errors.New("the pod is gone, or the agent is stopping")
	case <-ctx.Done():
		return ctx.Err()
	}
}

// State is an interface's, as the enforcer last left it.
func (p *Pod) State(ifName string) nodeapi.Gate {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.states[ifName]
}

// PeerOf is empty unless the gate has seen one of a device's QPs get its peer without a CM.
func (p *Pod) PeerOf(device rdmadev.Index, qp *nodeapi.QP) string {
	known := p.node.currentMaps()
	if known == nil || !qp.State.HasPeer() {
		return ""
	}
	target, found := known.PeerOf(device, qp.QPN, qp.RemoteQPN)
	if !found {
		return ""
	}
	return nameOf(target.Destination, p.layout.Load().carrying(target).peerAt(target.Destination))
}

func (p *Pod) failure() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failing
}

// Close leaves the kernel to hold the pod to its last plan, unless the pod is gone.
func (p *Pod) Close(isGone bool) {
	p.isGone.Store(isGone)
	p.cancel()
	<-p.done
	p.node.mu.Lock()
	delete(p.node.pods, p)
	p.node.mu.Unlock()
	if isGone {
		own := p.host.NS().ID()
		p.node.forget(func(namespace netns.ID) bool { return namespace == own })
	}
}
