// Package pod is one pod's core: its scopes, sessions, ports, quotas and policy, around
// its cep.Manager. Like cep it is a value, without a socket, goroutine or clock. Step
// takes an input and the time; Ready lists the work that the inputs have left.
//
// It has three ways out that answer at once, and change nothing: the pod's routing table and
// its event sockets, which librdmacm's errno values depend on, and the node's budget.
package pod

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/native"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/queued"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// Settings are the same for every pod of a node.
type Settings struct {
	CM        cep.Config
	Discovery discovery.Config
	// MaxClients bounds a pod's sockets and its sessions, and MaxUnread what those keep for their clients.
	MaxClients, MaxUnread int
	// PeerTimeout is zero if silent peers are left alone.
	PeerTimeout time.Duration
	// Slice is how many endpoints or IDs a long job takes in one turn.
	Slice int
	// Audit asks for Ready.Audit.
	Audit bool
}

// Config is all that a core is given.
type Config struct {
	Settings
	Identity nodeapi.Identity
	// V6Only is the namespace's net.ipv6.bindv6only.
	V6Only bool
	Policy *policy.Judge
	// Labels is nil if policy by label is off.
	Labels *labelpolicy.Judge
	Routes Routes
	// HasEventSocket reports whether any process still has a client's.
	HasEventSocket func(podproto.Token) bool
	Budget         *budget.Account
	Rand           cep.Rand
	Log            *zap.Logger
	// Epoch is the wall clock's reading at cep.Time zero.
	Epoch time.Time
}

// Pod is one network namespace's core.
type Pod struct {
	cfg Config
	// debug is nil unless each message is to be logged.
	debug *zap.Logger
	now   cep.Time
	ready Ready
	// records is where Store puts them: Ready's batch, or that of a Snapshot while it runs.
	records *journal.Batch
	// stepped means that there has been an input since Advance.
	stepped bool

	cm     *cep.Manager
	ports  ports.Table
	ids    *ucma.Space
	kernel *kernelCM
	native *native.Server
	queued *queued.Server
	// delivered and dispatched count those of cep's events and datagrams that have been passed on.
	delivered, dispatched int

	scopes []*scope
	// devices has the scopes that take new connections, as ucma sees them.
	devices []ucma.Device
	routes  *resolver.Cache
	// publishedIDs has, by slot, the communication IDs that Ready has told of. It is
	// nil until the pod has an InfiniBand scope.
	publishedIDs []mad.CommID

	conns   map[ConnID]*conn
	clients map[cep.Owner]*client
	byToken map[podproto.Token]*client
	// heldBack have a reply that waits for the kernel's CM to listen.
	heldBack []*conn
	// evicted has why the last few clients were closed, for when they come back.
	evicted   []eviction
	lastOwner cep.Owner
	// dirty have changed in this turn, absent have no socket, and closing have endpoints left.
	dirty, absent, closing []*client

	// early has the requests that wait for an expected listener.
	early   []cep.Datagram
	history history
	// retired has the counts of scopes that are gone.
	retired cep.Counters
	// clearedTotal is what the pod had counted when the node's totals were last cleared.
	clearedTotal cep.Counters
	// removed has the scopes that have gone in this turn, whose endings have yet to be remembered.
	removed []*scope
	// policyCursor is the next slot to hold against a new policy, or zero.
	policyCursor cep.Slot
	// shrinkDue has the end of the turn give back unused memory.
	shrinkDue bool
	// mostHeld is the most endpoints and IDs that the pod has had since it last shrank.
	mostHeld int
	// hasPlenty means that the quotas were far away at the end of the last turn.
	hasPlenty bool
	overhead  Overhead
	timers    [numTimers]cep.Time
	scratch   []byte
}

// New makes a core without scopes.
func New(cfg Config) *Pod {
	p := &Pod{cfg: cfg, routes: resolver.NewCache(),
		conns: map[ConnID]*conn{}, clients: map[cep.Owner]*client{}, byToken: map[podproto.Token]*client{}}
	if cfg.Log.Level() == zap.DebugLevel {
		p.debug = cfg.Log
	}
	p.records = &p.ready.Records
	for i := range p.timers {
		p.timers[i] = cep.Never
	}
	limits := cfg.CM
	limits.Admit, limits.Room = p.admit, p.checkRoom
	limits.KernelHears = p.kernelHears
	limits.OthersQueueTime = cfg.Budget.OthersQueueTime
	p.cm = cep.New(limits, cfg.Rand)
	p.kernel = newKernelCM(p)
	p.native = native.NewServer(p.cm, &p.ports, host{p})
	p.queued = queued.NewServer(ucma.Config{MaxIDs: limits.MaxEndpoints, MaxOwnEvents: cfg.MaxUnread / 2, V6Only: cfg.V6Only}, p.cm, &p.ports, host{p}, cfg.Rand)
	p.ids = p.queued.IDs()
	return p
}

// Input is something that has happened. The types that are one say what.
type Input interface{ apply(*Pod) }

// Step takes one input, and keeps no reference to it.
func (p *Pod) Step(now cep.Time, in Input) {
	p.setTime(now)
	in.apply(p)
	p.deliverEvents()
}

func (p *Pod) setTime(now cep.Time) {
	p.now, p.stepped = now, true
	p.cm.SetTime(now)
	p.kernel.bridge.SetTime(now)
}

// IsFinished reports that the pod has no attachment, and no client that has yet to hear so.
func (p *Pod) IsFinished() bool { return len(p.scopes)+len(p.clients)+len(p.closing) == 0 }

// Backlog counts the handshakes that are under way, and the events that librdmacm programs have yet to take.
func (p *Pod) Backlog() int {
	census := p.cm.Census()
	settled := census[cm.Idle] + census[cm.Listen] + census[cm.Registered] + census[cm.Established] + census[cm.TimeWait]
	_, events := p.ids.Usage()
	return p.cm.Usage().Endpoints - settled + events
}

// ClockSet has Config.Epoch after the wall clock has been stepped.
type ClockSet struct{ Epoch time.Time }

func (in ClockSet) apply(p *Pod) { p.cfg.Epoch = in.Epoch }

func (p *Pod) wallClock(t cep.Time) time.Time { return p.cfg.wallClock(t) }

func (c *Config) wallClock(t cep.Time) time.Time { return c.Epoch.Add(time.Duration(t)) }
