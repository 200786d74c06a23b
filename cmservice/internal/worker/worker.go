// Package worker runs one pod's core on a goroutine of its own: its sockets, its timers
// and its journal. So a slow step costs only that pod. Whatever may wait for long runs
// on yet another goroutine, and posts its result.
package worker

import (
	"context"
	cryptorand "crypto/rand"
	"errors"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/audit"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// ErrStopped means that the worker has ended: its pod is gone, or the agent is stopping.
var ErrStopped = errors.New("the pod is gone, or the agent is stopping")

// Node is what a node's workers have in common.
type Node struct {
	pod.Settings
	// Rate is the requests a second of one pod, and SharedRate, unless zero, the same while another has a client.
	Rate, SharedRate int

	Clock    Clock
	Budget   *budget.Budget
	Fabric   *fabric.Fabric
	Journals *journal.Dir
	DataPath *datapath.Node
	Evidence *evidence.Store
	// AuditLog is set exactly if Settings.Audit is.
	AuditLog *audit.Log
	Log      *zap.Logger
	// ServeAPI takes an inspection connection from inside a pod. It must not wait.
	// short means that the agent is short of memory, so the connection must make do with little.
	ServeAPI func(w *Worker, conn net.Conn, short bool)
	// Ended is the last thing that a worker does while its namespace is still open. It gets the pod's counts.
	Ended func(*Worker, *cep.Counters)
}

// Worker serves one pod. Its exported methods are safe for concurrent use.
type Worker struct {
	node     *Node
	ns       *netns.NS
	identity nodeapi.Identity
	log      *zap.Logger
	// ctx ends with the pod's goroutine, and done once all that it had is closed.
	ctx        context.Context
	cancel     context.CancelFunc
	done       chan struct{}
	background sync.WaitGroup

	// turnBegan is zero between turns.
	turnBegan atomic.Int64
	// started is zero until Start.
	started atomic.Int64
	health  journalHealth

	mu     sync.Mutex
	posted []func()
	// firstPosted is when posted last ceased to be empty.
	firstPosted cep.Time

	// The rest is the pod's goroutine's.
	now      cep.Time
	config   pod.Config
	core     *pod.Pod
	poller   *poller
	sockets  sockets
	meter    meter
	pace     pace
	inbox    *fabric.Inbox
	links    map[cep.PortID]*link
	resolver *resolver.Resolver
	driver   *kernelcm.Driver
	// driverBusy is what the core was last told.
	driverBusy bool
	store      store
	saver      evidenceSaver
	observers  observers
	overhead   pod.Overhead
	// attached means that an attachment has been put, so that having none means the end.
	attached bool
	stopping bool
	// isStandIn means that this process is not the agent.
	isStandIn bool
}

// New takes over a namespace. Start follows, perhaps after Restore.
func New(node *Node, ns *netns.NS, identity nodeapi.Identity, judge *policy.Judge, labels *labelpolicy.Judge) (*Worker, error) {
	w := &Worker{node: node, ns: ns, identity: identity, log: node.Log.WithLazy(zap.String("pod", identity.String())),
		done: make(chan struct{}), links: map[cep.PortID]*link{}, now: node.Clock.Now()}
	w.ctx, w.cancel = context.WithCancel(context.Background())
	v6Only, err := w.open()
	if err != nil {
		w.cancel()
		ns.Close()
		return nil, err
	}
	var seed [32]byte
	_, _ = cryptorand.Read(seed[:]) // it cannot fail
	w.config = pod.Config{Settings: node.Settings, Identity: identity, V6Only: v6Only, Policy: judge, Labels: labels, Routes: w.resolver,
		HasEventSocket: w.hasEventSocket,
		Budget:         node.Budget.Open(), Rand: rand.NewChaCha8(seed), Log: w.log, Epoch: node.Clock.Epoch()}
	w.core = pod.New(w.config)
	w.inbox = fabric.NewInbox(w.poller)
	w.store.journal = node.Journals.Journal(journal.Name(ns.ID()))
	w.saver.file = node.Evidence.Open(identity, ns.ID())
	return w, nil
}

func (w *Worker) open() (v6Only bool, err error) {
	w.poller, err = newPoller()
	if err != nil {
		return false, err
	}
	w.resolver, err = resolver.New(resolver.Config{NS: w.ns, Log: w.log, QueryClasses: kernelcm.QueryClasses,
		Done: func(r *resolver.Result) { w.Post(pod.Resolved{Result: r}) }})
	if err != nil {
		w.poller.close()
		return false, err
	}
	v6Only, err = w.openSockets()
	if err != nil {
		w.closeSockets()
		w.resolver.Close()
		w.poller.close()
	}
	return v6Only, err
}

// Identity names the pod.
func (w *Worker) Identity() nodeapi.Identity { return w.identity }

// NS is the pod's namespace. It is closed when the worker ends.
func (w *Worker) NS() *netns.NS { return w.ns }

// Done is closed when the worker has ended.
func (w *Worker) Done() <-chan struct{} { return w.done }

// Start serves the pod until it has neither an attachment nor a client, or until Stop.
func (w *Worker) Start() {
	w.config.Labels = nil // or each pod would keep the table that it began with
	w.started.Store(int64(w.node.Clock.Now()))
	go func() {
		defer close(w.done)
		if !w.store.isOpen {
			w.store.clear()
		}
		for !w.stopping && !w.isFinished() {
			w.turn()
		}
		w.end()
	}()
}

// Stop ends the worker without telling any peer or client, so that the next agent can carry on.
func (w *Worker) Stop() { w.post(func() { w.stopping = true }) }

func (w *Worker) isFinished() bool { return w.attached && w.core.IsFinished() }

func (w *Worker) turn() {
	ready := w.poller.wait(w.timeout())
	w.now = w.node.Clock.Now()
	w.turnBegan.Store(int64(w.now))
	w.followWallClock()
	// What was queued is older than anything that another process has sent since.
	if w.core.HasQueued() && !w.isOverRate() {
		w.step(pod.ReadQueues{})
	}
	w.poller.dispatch(ready)
	w.runPosted()
	w.readInbox()
	if w.core.Deadline() <= w.now {
		w.step(pod.Tick{})
	}
	w.flush()
	w.maintainJournal()
	w.turnBegan.Store(0)
	took := time.Duration(w.node.Clock.Now() - w.now)
	w.poller.gather(w.pace.endTurn(took, w.core.Backlog()))
}

func (w *Worker) timeout() time.Duration {
	deadline := min(w.core.Deadline(), w.store.deadline())
	if w.core.HasQueued() {
		deadline = min(deadline, w.meter.paidUntil-burst)
	}
	if deadline == cep.Never {
		return forever
	}
	return time.Duration(deadline - w.node.Clock.Now())
}

func (w *Worker) step(in pod.Input) { w.core.Step(w.now, in) }

func (w *Worker) flush() {
	Flush(w.core, w.now, world{w})
	if overhead := w.currentOverhead(); overhead != w.overhead {
		w.overhead = overhead
		w.step(overhead)
		Flush(w.core, w.now, world{w})
	}
}

func (w *Worker) currentOverhead() pod.Overhead {
	// The namespace, three for polling, four sockets, two for look-ups and two for the journal.
	const ownDescriptors, driverDescriptors = 12, 4
	// The goroutine, the core's tables and history, and buffers of a usual size.
	const ownMemory = 64 << 10
	o := pod.Overhead{Descriptors: ownDescriptors + w.sockets.apiConns, Memory: ownMemory + w.sockets.apiMemory,
		Watched: len(w.observers.watchers) > 0, Captured: len(w.observers.captures) > 0}
	for _, l := range w.links {
		o.Descriptors += l.ports.Descriptors()
	}
	if w.driver != nil {
		o.Descriptors += driverDescriptors
	}
	return o
}

func (w *Worker) end() {
	w.mu.Lock()
	w.cancel()
	w.mu.Unlock()
	w.closeSockets()
	for _, l := range w.links {
		l.ports.Close()
		l.ports.Wait()
	}
	w.resolver.Close()
	if w.driver != nil {
		w.driver.Close()
	}
	w.background.Wait()
	w.closeEvidence()
	w.store.close(w.isFinished())
	w.poller.close()
	w.config.Budget.Close()
	counters := w.core.Total()
	w.node.Ended(w, &counters)
	w.ns.Close()
}
