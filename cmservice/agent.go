// Package cmservice is the node agent. It wires the agent's parts together, and starts
// and stops them: a worker for each pod, the fabric that they share, and the API.
// docs/architecture.md has the picture. It knows nothing of how a pod got its device.
package cmservice

import (
	"context"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/api"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/audit"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/quarantine"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/gatedir"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// agent is the node's side of things. Whatever belongs to one pod is that pod's worker's.
type agent struct {
	cfg  *Config
	log  *zap.Logger
	pool *gsi.Pool
	// shared is what every worker is given.
	shared worker.Node
	pods   registry
	policy policyFile
	labels labelPolicy
	gate   *gate.Node
	// quarantining is held while quarantines changes. It comes before creating.
	quarantining sync.Mutex
	quarantines  quarantine.Store

	restoration restoration
	unserved    unserved
	// creating is held while a worker is made, and while a policy is handed out.
	creating sync.Mutex
	stopping atomic.Bool
	// detaching lets one pod at a time start to disconnect, which takes memory in proportion to its size.
	detaching sync.Mutex
}

// Run serves the node until ctx ends. Connections survive its return: the next
// agent on the same state directory carries on with them.
func Run(ctx context.Context, cfg *Config, log *zap.Logger) error {
	if err := cfg.Validate(); err != nil {
		return err
	}
	journals, err := journal.Lock(cfg.stateDir, record.BootID())
	if err != nil {
		return err
	}
	defer journals.Unlock()
	a, err := newAgent(cfg, log, journals)
	if err != nil {
		return err
	}
	if cfg.auditLog != "" {
		a.shared.AuditLog, err = audit.Open(cfg.auditLog)
		if err != nil {
			return err
		}
		defer a.shared.AuditLog.Close()
	}
	server := api.NewServer(api.Config{Node: a, Evidence: a.shared.Evidence, Flows: a.shared.Flows, Socket: cfg.socket, TCP: cfg.httpAddress,
		MetricsToken: cfg.metricsToken, Pprof: cfg.pprof, Devices: cfg.Devices,
		MoreRoutes: a.routes, MaxEndpoints: cfg.maxEndpoints, MaxMemory: cfg.memoryLimit(), Log: log})
	a.shared.ServeAPI = func(w *worker.Worker, conn net.Conn, short bool) { server.ServePod(w, conn, short) }

	a.loadPolicy()
	a.loadLabelPolicy()
	// A DEL that finds no socket counts on the records being read only afterwards.
	if err := server.Listen(); err != nil {
		return err
	}
	a.gate = gate.Open(gatedir.Of(cfg.bpfDir, cfg.stateDir), log)
	defer a.gate.Close()
	a.handBackLinks()
	a.followRecords()
	defer a.stop()
	defer server.Close()
	server.Start()
	log.Info("serving", zap.String("socket", cfg.socket), zap.String("version", cfg.Version), zap.Int("pods", a.pods.count()))
	if cfg.OnServing != nil {
		cfg.OnServing()
	}
	var chores sync.WaitGroup
	chores.Go(func() { every(ctx, sweepInterval, a.sweep) })
	chores.Go(func() { every(ctx, time.Minute, a.tidy) })
	chores.Go(func() { every(ctx, gate.TickInterval, a.watchGate) })
	chores.Go(func() { every(ctx, flows.SaveInterval, a.shared.Flows.Save) })
	if cfg.policyFile != "" {
		chores.Go(func() { every(ctx, time.Second, a.reloadPolicy) })
	}
	chores.Wait()
	log.Info("stopping", zap.Int("endpoints", a.shared.Budget.Usage().Endpoints))
	return nil
}

func newAgent(cfg *Config, log *zap.Logger, journals *journal.Dir) (*agent, error) {
	// A slice takes about a millisecond.
	const slice = 512
	clock, err := worker.NewClock()
	if err != nil {
		return nil, err
	}
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return nil, err
	}
	a := &agent{cfg: cfg, log: log, pool: gsi.NewPool(cfg.pool), quarantines: quarantine.NewStore(cfg.stateDir)}
	a.restoration.room = semaphore.NewWeighted(restoreAtOnce)
	a.shared = worker.Node{
		Settings: pod.Settings{CM: cfg.cm, Discovery: discovery.Config{FirstWait: cfg.agentProbe, RefusalWait: cfg.modeProbe},
			MaxClients: cfg.podClients, MaxUnread: cfg.podEvents, PeerTimeout: cfg.peerTimeout, Slice: slice, Audit: cfg.auditLog != ""},
		Rate: cfg.podRate, SharedRate: cfg.sharedPodRate,
		DataPath: datapath.NewNode(cfg.stateDir), Evidence: evidence.NewStore(cfg.stateDir, cfg.evidenceRetention),
		Flows:   flows.NewStore(cfg.stateDir, cfg.evidenceRetention, log),
		NewGate: func(host worker.GateHost) worker.Gate { return a.gate.NewPod(host) },
		Clock:   clock, Journals: journals, Log: log, Ended: a.pods.remove,
		Budget: budget.New(budget.Limits{Pods: cfg.maxPods, Endpoints: cfg.maxEndpoints, Memory: cfg.memoryLimit(), Descriptors: int(min(files.Cur, 1<<30))}),
		Fabric: fabric.New(fabric.Config{Pool: a.pool, WantStandard: cfg.wireMode == "auto", KernelCM: cfg.kernelCM, Tunnels: cfg.udpTunnels}),
	}
	return a, nil
}

// routes adds the controller's, and the caller's own.
func (a *agent) routes(mux *http.ServeMux) {
	mux.Handle("GET /v1/attachments", nodeapi.ListAfter(&a.pods.changes, a.listAttachments))
	mux.Handle("PUT /v1/label-policy", nodeapi.Handler(a.putLabelPolicy))
	mux.Handle("GET /v1/gate", nodeapi.Handler(a.probeGate))
	if a.cfg.Routes != nil {
		a.cfg.Routes(mux)
	}
}

// tidy lets go of what is no longer needed.
func (a *agent) tidy() {
	a.tidyQuarantines()
	a.shared.Evidence.Prune()
	a.shared.Flows.Prune()
	a.shared.DataPath.DropListings()
}

func every(ctx context.Context, interval time.Duration, f func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			f()
		case <-ctx.Done():
			return
		}
	}
}

// stop lets go of every pod without telling any peer or client.
func (a *agent) stop() {
	a.creating.Lock()
	a.stopping.Store(true)
	a.creating.Unlock()
	a.restoration.running.Wait()
	workers := a.pods.all()
	for _, w := range workers {
		w.Stop()
	}
	for _, w := range workers {
		<-w.Done()
	}
}
