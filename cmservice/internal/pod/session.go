package pod

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/native"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/queued"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/retired"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// sessions takes each client through its life: it opens the session, gives it cep's
// events, waits for it while it has no socket, and in the end destroys what it held.
type sessions struct {
	cfg      *Config
	turn     *turn
	cm       *cep.Manager
	carrier  *carrier.Carrier
	native   *native.Server
	queued   *queued.Server
	ids      *ucma.Space
	host     session.Host
	scopes   *scopeTable
	conns    *connTable
	clients  *clientTable
	quotas   *quotas
	reporter *reporter

	lastOwner cep.Owner
	// delivered counts those of cep's events of this turn that have been passed on.
	delivered int
	// absent have no socket, and closing have endpoints left.
	absent, closing []*client
	// evicted has why the last few clients were closed, for when they come back.
	evicted []eviction
}

var (
	errNoRecord     = cm.ErrStaleHandle.With("the agent has no record of this client; its journal was lost")
	errNoAttachment = cm.ErrNoPort.With("the pod has no RDMA attachment any more")
)

func (ss *sessions) clientFor(h *podproto.Hello, process nodeapi.Process) (*client, error) {
	switch c := ss.clients.byToken[h.Token]; {
	case c != nil && c.dialect == h.Dialect:
		return c, nil
	case h.Resume || c != nil:
		return nil, cmp.Or(ss.evictionOf(h.Token), errNoRecord)
	}
	return ss.newClient(session.Record{Token: h.Token, Dialect: h.Dialect, Keeper: h.Keeper, Process: process})
}

// openChannel makes a client of a librdmacm program's new event channel.
func (ss *sessions) openChannel(record session.Record) error {
	if ss.clients.byToken[record.Token] != nil {
		return cm.ErrInvalid.With("another client has the token")
	}
	if err := ss.queued.Check(&record); err != nil {
		return err
	}
	if err := ss.quotas.checkMemory(); err != nil {
		return err
	}
	_, err := ss.newClient(record)
	return err
}

func (ss *sessions) newClient(record session.Record) (*client, error) {
	switch {
	case len(ss.scopes.all) == 0:
		return nil, errNoAttachment
	case len(ss.clients.byOwner) >= ss.cfg.MaxClients:
		return nil, ss.quotas.tooManyClients()
	}
	ss.lastOwner++
	for ss.lastOwner == 0 || ss.clients.byOwner[ss.lastOwner] != nil {
		ss.lastOwner++
	}
	return ss.addClient(ss.lastOwner, record), nil
}

func (ss *sessions) addClient(owner cep.Owner, record session.Record) *client {
	c := &client{owner: owner, token: record.Token, dialect: record.Dialect, process: record.Process}
	keeper := record.Keeper
	switch c.dialect {
	case podproto.Verbs:
		c.session = ss.native.Open(owner, record)
		keeper = record.Token // a Go client never reads its event socket
	case podproto.Queued:
		c.session = ss.queued.Open(owner, record)
	case podproto.Retired:
		c.session = retired.Open(ss.cm, ss.host, owner, record)
	}
	// No agent could find the keeper of a process that it cannot see.
	if c.process.PID == 0 {
		keeper = 0
	}
	ss.clients.byOwner[owner], ss.clients.byToken[c.token] = c, c
	ss.carrier.AddClient(owner, carrier.Client{Keeper: keeper, PID: c.process.PID})
	return c
}

// followRequest sees that a client's next request finds every session up to date.
func (ss *sessions) followRequest() {
	ss.turn.ready.Requests++
	ss.carrier.ReviewEarly()
	ss.deliverEvents()
}

// deliverEvents gives the sessions the events that cep has made since the last call.
func (ss *sessions) deliverEvents() {
	for ss.delivered < len(ss.cm.Ready.Events) {
		d := &ss.cm.Ready.Events[ss.delivered]
		ss.delivered++
		if d.Kind == cm.EventEstablished {
			ss.reporter.opened(d)
		}
		c := ss.clients.byOwner[d.Owner]
		if c == nil {
			continue
		}
		if ss.cfg.debug != nil {
			ss.cfg.debug.Debug("event", zap.Uint32("client", uint32(d.Owner)), zap.Stringer("kind", d.Kind), zap.String("id", nodeapi.ConnID(d.Info.LocalID)))
		}
		var detail string
		if d.Kind == cm.EventTimedOut {
			detail = ss.reporter.explainTimeout(d.Endpoint)
		}
		c.session.Deliver(&d.Event, detail)
	}
}

// markAbsent keeps a client without a socket for as long as it has its event socket.
// Until then someone may come back for it: a forked child, or after a restart the client.
func (ss *sessions) markAbsent(c *client) {
	if !c.isAbsent {
		c.isAbsent = true
		ss.absent = append(ss.absent, c)
	}
	c.checkPause = time.Millisecond
	ss.check(c)
}

func (ss *sessions) check(c *client) {
	ss.turn.ready.Checks = append(ss.turn.ready.Checks, c.token)
	c.nextCheck = ss.turn.now + cep.Time(c.checkPause)
	ss.turn.arm(absentTimer, c.checkPause)
	c.checkPause = min(2*c.checkPause, time.Second)
}

func (ss *sessions) checkAbsent() {
	var still []*client
	for _, c := range ss.absent {
		c.isAbsent = c.session != nil && !c.session.InUse()
		if !c.isAbsent {
			continue
		}
		still = append(still, c)
		if c.nextCheck <= ss.turn.now {
			ss.check(c)
		} else {
			ss.turn.arm(absentTimer, time.Duration(c.nextCheck-ss.turn.now))
		}
	}
	ss.absent = still
	ss.queued.Poll()
}

// freePort takes a port from the programs that have exited. The rest of what they held goes
// a slice at a time, or at the next look, but a successor may bind at once.
func (ss *sessions) freePort(service mad.ServiceID) {
	exited := slices.Clone(ss.closing)
	for _, c := range ss.absent {
		if c.session != nil && !c.session.InUse() && !ss.cfg.HasEventSocket(c.token) {
			exited = append(exited, c)
		}
	}
	for _, c := range exited {
		ss.ids.FreePort(c.owner, service)
		ss.native.FreePort(c.owner, service)
	}
}

// closeClient ends a session, and starts to end its connections.
func (ss *sessions) closeClient(c *client) {
	if ss.cfg.debug != nil {
		ss.cfg.debug.Debug("client closed", zap.Uint32("client", uint32(c.owner)), zap.Int32("pid", c.process.PID))
	}
	if c.conn != nil {
		ss.conns.close(c.conn)
	}
	c.session.Close()
	c.session = nil
	delete(ss.clients.byOwner, c.owner)
	delete(ss.clients.byToken, c.token)
	ss.carrier.RemoveClient(c.owner)
	ss.startClosing(c)
	ss.conns.retryHeldBack(c.owner)
}

func (ss *sessions) startClosing(c *client) {
	if !ss.destroySlice(c) {
		ss.closing = append(ss.closing, c)
		ss.turn.arm(closingTimer, slicePause)
	}
}

func (ss *sessions) continueClosing() {
	if ss.destroySlice(ss.closing[0]) {
		ss.closing = slices.Delete(ss.closing, 0, 1)
	}
	if len(ss.closing) > 0 {
		ss.turn.arm(closingTimer, slicePause)
	}
}

// destroySlice destroys some of what a closed client held, and reports whether that was
// all. At once, a large client's last messages would take more memory than it did.
func (ss *sessions) destroySlice(c *client) (done bool) {
	ss.clients.lastClosed = c
	done = ss.ids.CloseChannel(c.owner, ss.cfg.Slice) && ss.cm.DestroySome(c.owner, ss.cfg.Slice)
	ss.carrier.ReviewListeners()
	return done
}

// eviction is why a client was closed.
type eviction struct {
	token podproto.Token
	err   error
}

func (ss *sessions) evictionOf(token podproto.Token) error {
	if i := slices.IndexFunc(ss.evicted, func(e eviction) bool { return e.token == token }); i >= 0 {
		return ss.evicted[i].err
	}
	return nil
}

// evictSlowestClient closes the client that is furthest behind, if the pod keeps too much for them.
func (ss *sessions) evictSlowestClient() bool {
	if ss.quotas.checkUnread() == nil {
		return false
	}
	ss.queued.CollectTaken()
	err := ss.quotas.checkUnread()
	if err == nil || len(ss.clients.byOwner) == 0 {
		return false
	}
	owners := slices.Sorted(maps.Keys(ss.clients.byOwner))
	slowest := ss.clients.byOwner[slices.MaxFunc(owners, func(a, b cep.Owner) int {
		return ss.clients.byOwner[a].session.Unread() - ss.clients.byOwner[b].session.Unread()
	})]
	if slowest.session.Unread() == 0 {
		return false // they are a closing channel's, and go with it
	}
	const remembered = 64
	ss.evicted = append(ss.evicted[max(len(ss.evicted)+1-remembered, 0):], eviction{slowest.token, err})
	ss.cfg.Log.Warn("closed a client that does not read its events", zap.Int32("pid", slowest.process.PID))
	ss.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseQuota, Reason: err.Error()})
	ss.closeClient(slowest)
	return true
}

// EventSocketGone answers one of Ready.Checks.
type EventSocketGone podproto.Token

func (in EventSocketGone) apply(p *Pod) {
	if c := p.clients.byToken[podproto.Token(in)]; c != nil && !c.session.InUse() {
		p.sessions.closeClient(c)
	}
}
