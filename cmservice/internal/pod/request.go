package pod

import (
	"cmp"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/native"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/retired"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// Connected is a new socket.
type Connected struct {
	Conn    ConnID
	Process nodeapi.Process
}

func (in Connected) apply(p *Pod) {
	refusal := cmp.Or(p.quotas.checkDescriptors(), p.quotas.checkMemory())
	if len(p.conns.all) >= p.cfg.MaxClients {
		refusal = p.quotas.tooManyClients()
	}
	c := &conn{id: in.Conn, process: in.Process}
	p.conns.all[c.id] = c
	if refusal != nil {
		p.conns.greet(c, refusal)
	}
}

// Offered is what a socket has brought along, before its first bytes. It is the core's
// until Ready.Released has it.
type Offered struct {
	Conn   ConnID
	Shared *podqueue.Shared
}

func (in Offered) apply(p *Pod) { p.conns.all[in.Conn].offered = in.Shared }

// Received is bytes from a socket.
type Received struct {
	Conn  ConnID
	Bytes []byte
}

func (in *Received) apply(p *Pod) {
	c, stream := p.conns.all[in.Conn], in.Bytes
	if len(c.partial) > 0 {
		c.partial = append(c.partial, stream...)
		stream = c.partial
	}
	for !c.isClosed {
		frame, rest, err := podproto.Next(stream)
		if err == nil && frame == nil {
			c.partial = append(c.partial[:0], stream...)
			return
		}
		if err == nil {
			err = p.sessions.handle(c, frame)
		}
		if err != nil {
			p.cfg.Log.Warn("a client does not speak the protocol", zap.Int32("pid", c.process.PID))
			p.sessions.dropConn(c)
		}
		stream = rest
	}
}

func (ss *sessions) handle(c *conn, frame []byte) error {
	if c.stream == nil {
		ss.turn.ready.Requests++
		defer ss.conns.releaseOffer(c)
		return ss.hello(c, frame)
	}
	err := c.stream.Handle(frame)
	ss.followRequest()
	return err
}

func (ss *sessions) hello(c *conn, frame []byte) error {
	var h podproto.Hello
	r := codec.Reader(frame)
	h.Walk(&r)
	if h.Version != podproto.Version {
		ss.conns.greet(c, cm.ErrInvalid.With("the client speaks protocol version %d, and the agent %d", h.Version, podproto.Version))
		return nil
	}
	if r.Err() != nil || !h.Dialect.IsKnown() {
		return podproto.ErrFrame
	}
	switch h.Dialect {
	case podproto.Verbs:
		ss.conns.greet(c, ss.connectGoClient(c, &h))
	case podproto.Queued:
		ss.conns.greet(c, ss.connectQueue(c, &h))
	case podproto.Retired:
		why := retired.Explain(c.process)
		ss.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseOldLibrary, Reason: why})
		ss.conns.greet(c, cm.ErrUnsupported.With("%s", why))
	}
	return nil
}

func (ss *sessions) connectGoClient(c *conn, h *podproto.Hello) error {
	owner, err := ss.clientFor(h, c.process)
	if err != nil {
		return err
	}
	// clientFor has compared the dialects.
	c.stream, err = owner.session.(*native.Session).Connect(h.Position, func() { ss.conns.markWritable(c) })
	if err == nil {
		c.client, owner.conn = owner, c
	}
	return err
}

func (ss *sessions) connectQueue(c *conn, h *podproto.Hello) error {
	switch known := ss.queued.Knows(h.Token); {
	// A process may have closed its own copies.
	case c.offered == nil && !ss.queued.HasMemory(h.Token):
		return cm.ErrInvalid.With("the hello came without a datagram socket and a memfd of %d bytes that is sealed against shrinking", podqueue.Size)
	case !known && h.Resume:
		return errNoRecord
	case !known && len(ss.scopes.all) == 0:
		return errNoAttachment
	}
	if h.OutOfReach && c.offered != nil {
		c.offered.Recoverable, c.offered.EventsLost = false, true
	}
	c.stream = ss.queued.Connect(h, c.process, c.offered, func() { ss.conns.markWritable(c) })
	c.offered = nil
	return nil
}

// Writable says that a socket which had been full has room again.
type Writable ConnID

func (in Writable) apply(p *Pod) { p.conns.markWritable(p.conns.all[ConnID(in)]) }

// Disconnected says that the client has closed a socket.
type Disconnected ConnID

func (in Disconnected) apply(p *Pod) { p.sessions.dropConn(p.conns.all[ConnID(in)]) }

// dropConn closes a socket. A Go client closes its own only to end its session.
func (ss *sessions) dropConn(c *conn) {
	owner := c.client
	ss.conns.close(c)
	if owner != nil {
		ss.closeClient(owner)
	}
}

// HasQueued reports that ReadQueues has work, which no socket will announce.
func (p *Pod) HasQueued() bool { return p.queued.IsBusy() }

// ReadQueues runs the commands that have been queued while the agent was awake.
type ReadQueues struct{}

func (ReadQueues) apply(p *Pod) { p.queued.Read() }
