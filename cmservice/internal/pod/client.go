package pod

import (
	"cmp"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/retired"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// client is a session, and what the pod keeps about it whatever its protocol.
type client struct {
	// owner is its name in cep and ucma.
	owner   cep.Owner
	token   podproto.Token
	dialect podproto.Dialect
	process nodeapi.Process
	// keeper is zero if a later agent could not take the kernel's IDs back from it.
	keeper kernelcm.Keeper
	// session is nil once the client has closed.
	session session.Session
	conns   []*conn

	// isDirty and isAbsent mean that Pod.dirty and Pod.absent have it.
	isDirty, isAbsent bool
	// An absent client is next looked for at nextCheck, checkPause after the last time.
	nextCheck  cep.Time
	checkPause time.Duration
}

var (
	errNoRecord     = cm.ErrStaleHandle.With("the agent has no record of this client; its journal was lost")
	errNoAttachment = cm.ErrNoPort.With("the pod has no RDMA attachment any more")
)

func (p *Pod) clientFor(h *podproto.Hello, process nodeapi.Process) (*client, error) {
	switch c := p.byToken[h.Token]; {
	case c != nil && c.dialect == h.Dialect:
		return c, nil
	case h.Resume || c != nil:
		return nil, cmp.Or(p.evictionOf(h.Token), errNoRecord)
	}
	return p.newClient(session.Record{Token: h.Token, Dialect: h.Dialect, Keeper: h.Keeper, Process: process})
}

func (p *Pod) newClient(record session.Record) (*client, error) {
	switch {
	case len(p.scopes) == 0:
		return nil, errNoAttachment
	case len(p.clients) >= p.cfg.MaxClients:
		return nil, p.tooManyClients()
	}
	p.lastOwner++
	for p.lastOwner == 0 || p.clients[p.lastOwner] != nil {
		p.lastOwner++
	}
	return p.addClient(p.lastOwner, record), nil
}

func (p *Pod) addClient(owner cep.Owner, record session.Record) *client {
	c := &client{owner: owner, token: record.Token, dialect: record.Dialect, process: record.Process}
	switch c.dialect {
	case podproto.Verbs:
		c.session, c.keeper = p.native.Open(owner, record), record.Token // a Go client never reads its event socket
	case podproto.Retired:
		c.session, c.keeper = retired.Open(p.cm, host{p}, owner, record), record.Keeper
	case podproto.Queued:
		c.session, c.keeper = p.queued.Open(owner, record), record.Keeper
	}
	if c.process.PID == 0 {
		c.keeper = 0
	}
	p.clients[owner], p.byToken[c.token] = c, c
	p.kernel.keepers[c.keeper]++
	return c
}

func (p *Pod) markDirty(owner cep.Owner) {
	if c := p.clients[owner]; c != nil && !c.isDirty {
		c.isDirty = true
		p.dirty = append(p.dirty, c)
	}
}

func (c *client) flush() {
	c.isDirty = false
	if c.session != nil {
		c.session.Flush()
	}
}

// markAbsent keeps a client without a socket for as long as it has its event socket.
// Until then someone may come back for it: a forked child, or after a restart the client.
func (p *Pod) markAbsent(c *client) {
	if !c.isAbsent {
		c.isAbsent = true
		p.absent = append(p.absent, c)
	}
	c.checkPause = time.Millisecond
	p.check(c)
}

func (p *Pod) check(c *client) {
	p.ready.Checks = append(p.ready.Checks, c.token)
	c.nextCheck = p.now + cep.Time(c.checkPause)
	p.arm(absentTimer, c.checkPause)
	c.checkPause = min(2*c.checkPause, time.Second)
}

func (p *Pod) checkAbsent() {
	var still []*client
	for _, c := range p.absent {
		c.isAbsent = c.session != nil && !c.session.InUse()
		if !c.isAbsent {
			continue
		}
		still = append(still, c)
		if c.nextCheck <= p.now {
			p.check(c)
		} else {
			p.arm(absentTimer, time.Duration(c.nextCheck-p.now))
		}
	}
	p.absent = still
	p.queued.Poll()
}

// FreePort takes a port from the programs that have exited. The rest of what they held goes
// a slice at a time, or at the next look, but a successor may bind at once.
func (h host) FreePort(service mad.ServiceID) {
	p := h.pod
	exited := slices.Clone(p.closing)
	for _, c := range p.absent {
		if c.session != nil && !c.session.InUse() && !p.cfg.HasEventSocket(c.token) {
			exited = append(exited, c)
		}
	}
	for _, c := range exited {
		p.ids.FreePort(c.owner, service)
		p.native.FreePort(c.owner, service)
	}
}

// EventSocketGone answers one of Ready.Checks.
type EventSocketGone podproto.Token

func (in EventSocketGone) apply(p *Pod) {
	if c := p.byToken[podproto.Token(in)]; c != nil && !c.session.InUse() {
		p.closeClient(c)
	}
}

// closeClient ends a session, and starts to end its connections.
func (p *Pod) closeClient(c *client) {
	if p.debug != nil {
		p.debug.Debug("client closed", zap.Uint32("client", uint32(c.owner)), zap.Int32("pid", c.process.PID))
	}
	for _, socket := range slices.Clone(c.conns) {
		p.closeConn(socket)
	}
	c.session.Close()
	c.session = nil
	delete(p.clients, c.owner)
	delete(p.byToken, c.token)
	p.startClosing(c)
	p.retryHeldBack(c.owner)
	p.kernel.releaseKeeper(c.keeper)
}

func (p *Pod) startClosing(c *client) {
	if !p.destroySlice(c) {
		p.closing = append(p.closing, c)
		p.arm(closingTimer, slicePause)
	}
}

func (p *Pod) continueClosing() {
	if p.destroySlice(p.closing[0]) {
		p.closing = slices.Delete(p.closing, 0, 1)
	}
	if len(p.closing) > 0 {
		p.arm(closingTimer, slicePause)
	}
}

// destroySlice destroys some of what a closed client held, and reports whether that was
// all. At once, a large client's last messages would take more memory than it did.
func (p *Pod) destroySlice(c *client) (done bool) {
	p.history.lastClosed = c
	done = p.ids.CloseChannel(c.owner, p.cfg.Slice) && p.cm.DestroySome(c.owner, p.cfg.Slice)
	p.kernel.bridge.Listeners.ClientClosed()
	return done
}
