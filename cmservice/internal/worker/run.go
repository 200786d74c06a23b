package worker

import (
	"context"
	cryptorand "crypto/rand"
	"math/rand/v2"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// New takes over a namespace. Start follows, perhaps after Restore.
func New(node *Node, ns *netns.NS, identity nodeapi.Identity, policies pod.Policies) (*Worker, error) {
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
	w.config = pod.Config{Settings: node.Settings, Identity: identity, V6Only: v6Only, Policies: policies, Routes: w.resolver,
		HasEventSocket: w.sockets.hasEventSocket,
		Budget:         node.Budget.Open(), Rand: rand.NewChaCha8(seed), Log: w.log, Epoch: node.Clock.Epoch()}
	w.core = pod.New(w.config)
	w.inbox = fabric.NewInbox(w.poller)
	w.store = store{journal: node.Journals.Journal(journal.Name(ns.ID())), log: w.log}
	w.saver = evidenceSaver{file: node.Evidence.Open(identity, ns.ID()), mail: w.mail, background: &w.background, log: w.log,
		clock: node.Clock, past: func() *history.Past { return w.core.Past() }}
	w.flows = node.Flows.Open(identity, w.EvidenceOwner())
	w.meter = meter{node: node, budget: w.config.Budget, poller: w.poller, mail: w.mail, log: w.log}
	return w, nil
}

func (w *Worker) open() (v6Only bool, err error) {
	w.poller, err = newPoller()
	if err != nil {
		return false, err
	}
	w.mail = &mailbox{clock: w.node.Clock, poller: w.poller}
	w.resolver, err = resolver.New(resolver.Config{NS: w.ns, Log: w.log, QueryClasses: kernelcm.QueryClasses,
		Done: func(r *resolver.Result) { w.Post(pod.Resolved{Result: r}) }})
	if err != nil {
		w.poller.close()
		return false, err
	}
	w.sockets = &sockets{ns: w.ns, poller: w.poller, mail: w.mail, log: w.log, welcomeClient: w.welcomeClient, welcomeAPI: w.welcomeAPI}
	v6Only, err = w.sockets.open(w.node.MaxClients, w.readChanges)
	if err != nil {
		w.sockets.close()
		w.resolver.Close()
		w.poller.close()
	}
	return v6Only, err
}

// Start serves the pod until it has neither an attachment nor a client, or until Stop.
func (w *Worker) Start() {
	w.config.Policies = pod.Policies{} // or each pod would keep the table that it began with
	w.started.Store(int64(w.node.Clock.Now()))
	go func() {
		defer close(w.done)
		if !w.store.isOpen {
			w.store.clear()
		}
		w.followPlan()
		if w.core.Connections() > 0 {
			w.background.Go(w.addRestoredFlows)
		}
		for !w.stopping && !w.isFinished() {
			w.turn()
		}
		w.end()
	}()
}

func (w *Worker) turn() {
	ready := w.poller.wait(w.timeout())
	w.now = w.node.Clock.Now()
	w.turnBegan.Store(int64(w.now))
	w.followWallClock()
	// What was queued is older than anything that another process has sent since.
	if w.core.HasQueued() && !w.meter.isOverRate(w.now) {
		w.step(pod.ReadQueues{})
	}
	w.poller.dispatch(ready)
	w.runPosted()
	w.readInbox()
	if w.core.Deadline() <= w.now {
		w.step(pod.Tick{})
	}
	w.flush()
	w.store.maintain(w.core, w.node.Clock)
	w.turnBegan.Store(0)
	took := time.Duration(w.node.Clock.Now() - w.now)
	w.poller.gather(w.pace.endTurn(took, w.core.Backlog()))
}

func (w *Worker) runPosted() {
	for _, f := range w.mail.take() {
		// Once somebody may have seen the pod finished, nothing must bring it back.
		if w.isFinished() {
			return
		}
		f()
	}
}

// followWallClock tells the core when the wall clock has been set. Smaller differences come from
// reading two clocks one after the other.
func (w *Worker) followWallClock() {
	const leastStep = 50 * time.Millisecond
	epoch := w.node.Clock.Epoch()
	if epoch.Sub(w.config.Epoch).Abs() >= leastStep {
		w.config.Epoch = epoch
		w.step(pod.ClockSet{Epoch: epoch})
	}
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

func (w *Worker) end() {
	w.mail.close()
	w.cancel()
	w.sockets.close()
	if w.gate != nil {
		w.gate.Close(w.isFinished())
	}
	for _, l := range w.links {
		l.ports.Close()
		l.ports.Wait()
	}
	w.resolver.Close()
	if w.driver != nil {
		w.driver.Close()
	}
	w.background.Wait()
	w.saver.close()
	w.flows.Close()
	w.store.close(w.isFinished())
	w.poller.close()
	w.config.Budget.Close()
	counters := w.core.Total()
	w.node.Ended(w, &counters)
	w.ns.Close()
}
