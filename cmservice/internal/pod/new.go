package pod

import (
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/native"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/queued"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// New makes a core without scopes.
func New(cfg Config) *Pod {
	if cfg.Log.Level() == zap.DebugLevel {
		cfg.debug = cfg.Log
	}
	// cep and the sessions call these parts, which in turn need them. So they are made empty, and filled in last.
	p := &Pod{cfg: &cfg, turn: newTurn(), routes: resolver.NewCache(),
		quotas: &quotas{}, router: &router{}, admissions: &admissions{}, sessions: &sessions{}}
	p.makeMachines()
	p.makeTables()
	p.connectParts()
	// Only the policies keep these, so that one which is replaced is freed.
	cfg.Policies = Policies{}
	return p
}

// makeMachines makes the parts that are packages of their own, but for the sessions.
func (p *Pod) makeMachines() {
	cfg := p.cfg
	limits := cfg.CM
	limits.Admit, limits.Room = p.admissions.admit, p.quotas.checkRoom
	limits.HearsDefault = p.admissions.hearsDefault
	limits.KernelHears = func(port cep.PortID, service mad.ServiceID, peer mad.GID) bool {
		return p.carrier.KernelHears(port, service, p.admissions.hearsDefault(port, peer))
	}
	limits.OthersQueueTime = cfg.Budget.OthersQueueTime
	p.cm = cep.New(limits, cfg.Rand)
	p.carrier = carrier.New(carrier.Config{Discovery: cfg.Discovery, Rand: cfg.Rand, Store: p.turn.Store, Debug: cfg.debug,
		IsPod:           p.admissions.isPod,
		ExpectsListener: func(service mad.ServiceID) bool { return p.ids.ExpectsListener(service) }}, p.cm)
	p.history = history.New(history.Config{Identity: cfg.Identity, Epoch: cfg.Epoch, PeerTimeout: cfg.PeerTimeout,
		Audit: cfg.Audit, Debug: cfg.debug})
}

func (p *Pod) makeTables() {
	p.scopes = &scopeTable{turn: p.turn, cm: p.cm}
	p.conns = &connTable{cfg: p.cfg, turn: p.turn, all: map[ConnID]*conn{}}
	p.clients = &clientTable{byOwner: map[cep.Owner]*client{}, byToken: map[podproto.Token]*client{}}
	p.published = &publishedIDs{turn: p.turn, cm: p.cm}
	p.revocations = &revocations{turn: p.turn, cm: p.cm, scopes: p.scopes, bySlot: map[cep.Slot]revocation{}}
	p.approvals = &approvals{turn: p.turn, cm: p.cm, scopes: p.scopes, revocations: p.revocations}
	p.policies = new(p.cfg.Policies)
}

func (p *Pod) connectParts() {
	cfg, table := p.cfg, &ports.Table{}
	h := &host{turn: p.turn, cfg: cfg, carrier: p.carrier, scopes: p.scopes, clients: p.clients,
		quotas: p.quotas, router: p.router, admissions: p.admissions, sessions: p.sessions}
	p.native = native.NewServer(p.cm, table, h)
	limits := ucma.Config{MaxIDs: cfg.CM.MaxEndpoints, MaxOwnEvents: cfg.MaxUnread / 2, V6Only: cfg.V6Only}
	p.queued = queued.NewServer(limits, p.cm, table, h, cfg.Rand)
	p.ids = p.queued.IDs()

	p.reporter = &reporter{cfg: cfg, turn: p.turn, cm: p.cm, history: p.history, scopes: p.scopes, clients: p.clients, policies: p.policies,
		flows: &flowNotes{turn: p.turn, history: p.history, clients: p.clients}}
	*p.quotas = quotas{cfg: cfg, turn: p.turn, cm: p.cm, carrier: p.carrier, ports: table, routes: p.routes,
		native: p.native, queued: p.queued, ids: p.ids, conns: p.conns, clients: p.clients, published: p.published, approvals: p.approvals}
	*p.router = router{cfg: cfg, turn: p.turn, routes: p.routes, queued: p.queued,
		scopes: p.scopes, policies: p.policies, quotas: p.quotas, reporter: p.reporter}
	*p.admissions = admissions{cfg: cfg, turn: p.turn, cm: p.cm, carrier: p.carrier, ids: p.ids,
		scopes: p.scopes, clients: p.clients, policies: p.policies, reporter: p.reporter, revocations: p.revocations, approvals: p.approvals}
	*p.sessions = sessions{cfg: cfg, turn: p.turn, cm: p.cm, carrier: p.carrier, native: p.native, queued: p.queued, ids: p.ids,
		host: h, scopes: p.scopes, conns: p.conns, clients: p.clients, quotas: p.quotas, reporter: p.reporter}
	p.wire = &wire{cfg: cfg, turn: p.turn, cm: p.cm, carrier: p.carrier, history: p.history, scopes: p.scopes, router: p.router}
}
