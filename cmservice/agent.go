// Package cmservice is the node agent: it serves each pod's scopes and clients,
// applies policy, keeps the journal, and answers inspection. It knows nothing
// of how a pod got its device.
//
// One goroutine, the loop, owns all state and never blocks, so there are no
// locks. Whatever may block runs elsewhere and posts its result to the loop.
package cmservice

import (
	"context"
	cryptorand "crypto/rand"
	"math/rand/v2"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

type agent struct {
	*loop
	cfg     *Config
	log     *zap.Logger
	rand    *rand.ChaCha8
	pool    *gsi.Pool
	journal *journal.Journal
	rewrite rewrite
	budget  cep.Node
	policy  policyFile

	pods            []*pod
	podsWithClients int
	wires           map[wireKey]*wire
	// The turn's work, for flush.
	touched []*pod
	sending []*wire
	// retired has the counts of scopes that are gone, and of MADs that had none.
	retired  cep.Counters
	watchers []*watcher
	sweeps   int

	podAPI   *connQueue
	received [gsi.Batch]gsi.Datagram
	input    [readSize + podproto.MaxFrame + 2]byte
	scratch  []byte
	result   ucma.Result
}

// Run serves the node until ctx ends. Connections survive its return: the next
// agent on the same state directory carries on with them.
func Run(ctx context.Context, cfg *Config, log *zap.Logger) error {
	if err := cfg.Validate(); err != nil {
		return err
	}
	var seed [32]byte
	_, _ = cryptorand.Read(seed[:]) // it cannot fail
	l, err := newLoop()
	if err != nil {
		return err
	}
	a := &agent{loop: l, cfg: cfg, log: log, rand: rand.NewChaCha8(seed), pool: gsi.NewPool(cfg.pool),
		budget: cep.Node{Max: cfg.maxEndpoints, Share: cfg.maxEndpoints / cfg.maxPods}, wires: map[wireKey]*wire{}, podAPI: newConnQueue()}
	defer a.close()
	if err := a.loadPolicy(); err != nil {
		return err
	}
	if a.journal, err = journal.Open(cfg.stateDir, record.BootID(), a.restore); err != nil {
		return err
	}
	stopServing, err := a.serveHTTP()
	if err != nil {
		return err
	}
	defer stopServing()

	a.every(sweepInterval, a.sweep)
	if cfg.policyFile != "" {
		a.every(time.Second, a.reloadPolicy)
	}
	if cfg.peerTimeout > 0 {
		a.every(cfg.peerTimeout/16, a.watchPeers)
	}
	log.Info("serving", zap.String("socket", cfg.socket), zap.String("version", cfg.Version),
		zap.Int("pods", len(a.pods)), zap.Int("endpoints", a.budget.Used))
	if cfg.OnServing != nil {
		cfg.OnServing()
	}
	stopping := false
	defer context.AfterFunc(ctx, func() { a.post(func() { stopping = true }) })()
	for a.flush(); !stopping; a.flush() {
		if err := a.turn(a.deadline()); err != nil {
			return err
		}
		a.expire()
	}
	a.cancel()
	log.Info("stopping", zap.Int("endpoints", a.budget.Used))
	return nil
}

// close lets go of everything without telling any peer or client.
func (a *agent) close() {
	a.cancel()
	a.rewrite.stop()
	for _, p := range a.pods {
		p.closeFiles()
	}
	for _, w := range a.wires {
		w.port.Close()
	}
	a.loop.close()
	if a.journal != nil {
		a.journal.Close()
	}
}

func (a *agent) deadline() cep.Time {
	if a.journal.Rewriting() {
		return a.now
	}
	next := cep.Never
	for _, p := range a.pods {
		next = min(next, p.deadline())
	}
	return next
}

func (a *agent) expire() {
	for _, p := range a.pods {
		if p.deadline() <= a.now {
			p.expire()
		}
	}
}

// flush ends a turn. The journal goes first: a peer or client must never learn
// something that a restart would take back.
func (a *agent) flush() {
	for len(a.touched) > 0 {
		a.commit()
		touched := a.touched
		for _, w := range a.sending {
			w.send()
		}
		a.sending, a.touched = a.sending[:0], nil
		for _, p := range touched {
			p.isTouched = false
			p.kernel.submit()
			p.writeClients()
			p.retireIfEmpty()
		}
		if a.touched == nil {
			a.touched = touched[:0]
		}
	}
	a.continueRewrite()
}

func (a *agent) watchPeers() {
	for _, p := range a.pods {
		if p.cm.Census()[cm.Established] > 0 {
			p.touch().Watch(a.cfg.peerTimeout/4, a.cfg.peerTimeout)
		}
	}
}
