// Package worker runs one pod's core on a goroutine of its own: its sockets, its timers
// and its journal. So a slow step costs only that pod. Whatever may wait for long runs
// on yet another goroutine, and posts its result.
package worker

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/audit"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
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
	Flows    *flows.Store
	// NewGate is nil in a process that is not the agent.
	NewGate func(GateHost) Gate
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

	mail  *mailbox
	flows *flows.Pod

	// The rest is the pod's goroutine's.
	now      cep.Time
	config   pod.Config
	core     *pod.Pod
	poller   *poller
	sockets  *sockets
	meter    meter
	pace     pace
	inbox    *fabric.Inbox
	links    map[cep.PortID]*link
	resolver *resolver.Resolver
	driver   *kernelcm.Driver
	// gate is nil until the pod has had an RDMA device.
	gate Gate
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

// Identity names the pod.
func (w *Worker) Identity() nodeapi.Identity { return w.identity }

// NS is the pod's namespace. It is closed when the worker ends.
func (w *Worker) NS() *netns.NS { return w.ns }

// Done is closed when the worker has ended.
func (w *Worker) Done() <-chan struct{} { return w.done }

func (w *Worker) isFinished() bool { return w.attached && w.core.IsFinished() }

func (w *Worker) step(in pod.Input) { w.core.Step(w.now, in) }

func (w *Worker) flush() {
	Flush(w.core, w.now, world{w})
	w.limitFlows()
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
	o := pod.Overhead{Descriptors: ownDescriptors + w.sockets.apiConns, Memory: ownMemory + w.sockets.apiMemory + w.flows.Footprint(),
		Watched: len(w.observers.watchers) > 0, Captured: len(w.observers.captures) > 0}
	for _, l := range w.links {
		o.Descriptors += l.ports.Descriptors()
	}
	if w.driver != nil {
		o.Descriptors += driverDescriptors
	}
	return o
}

// EvidenceOwner finds what earlier agents have stored of the pod.
func (w *Worker) EvidenceOwner() evidence.Owner { return evidence.OwnerOf(w.identity, w.ns.ID()) }

// Journal is the size of the pod's, why it is behind, and what of it was found damaged.
func (w *Worker) Journal() (size int64, failure, damage error) {
	if err := w.store.health.failure.Load(); err != nil {
		failure = *err
	}
	if err := w.store.health.damage.Load(); err != nil {
		damage = *err
	}
	return w.store.health.size.Load(), failure, damage
}

// SocketProblem says why the pod's programs cannot reach the agent, or is empty.
func (w *Worker) SocketProblem() string {
	return w.sockets.whyUnreachable()
}
