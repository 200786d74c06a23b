package pod

import (
	"cmp"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/native"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/retired"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// ConnID is the caller's name for a client's socket. It may be used again once Ready.Closed has had it.
type ConnID int32

// conn is a client's socket.
type conn struct {
	id      ConnID
	process nodeapi.Process
	// offered is what came with the hello, until that has been read.
	offered *podqueue.Shared
	// client and stream are nil before the hello, and after the end. A queue's socket has no one client.
	client *client
	stream session.Stream
	// partial is the start of a frame.
	partial []byte
	// greeting is the answer to the hello, as far as it has not been written.
	greeting []byte
	// isWritable and isClosed mean that Ready.Writable and Ready.Closed have it.
	isWritable, isClosed bool
	// isHeldBack means that Pod.heldBack has it.
	isHeldBack bool
}

// Connected is a new socket.
type Connected struct {
	Conn    ConnID
	Process nodeapi.Process
}

func (in Connected) apply(p *Pod) {
	refusal := cmp.Or(p.CheckDescriptors(), p.CheckMemory())
	if len(p.conns) >= p.cfg.MaxClients {
		refusal = p.tooManyClients()
	}
	c := &conn{id: in.Conn, process: in.Process}
	p.conns[c.id] = c
	if refusal != nil {
		p.greet(c, refusal)
	}
}

// Received is bytes from a socket.
type Received struct {
	Conn  ConnID
	Bytes []byte
}

func (in *Received) apply(p *Pod) {
	c, stream := p.conns[in.Conn], in.Bytes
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
			err = p.handle(c, frame)
		}
		if err != nil {
			p.cfg.Log.Warn("a client does not speak the protocol", zap.Int32("pid", c.process.PID))
			p.dropConn(c)
		}
		stream = rest
	}
}

func (p *Pod) handle(c *conn, frame []byte) error {
	p.ready.Requests++
	if c.stream == nil {
		defer p.releaseOffer(c)
		return p.hello(c, frame)
	}
	err := c.stream.Handle(frame)
	p.followRequest()
	return err
}

// followRequest sees that the next request finds its session up to date.
func (p *Pod) followRequest() {
	p.releaseEarly(false)
	p.deliverEvents()
}

func (p *Pod) hello(c *conn, frame []byte) error {
	var h podproto.Hello
	r := codec.Reader(frame)
	h.Walk(&r)
	if h.Version != podproto.Version {
		p.greet(c, cm.ErrInvalid.With("the client speaks protocol version %d, and the agent %d", h.Version, podproto.Version))
		return nil
	}
	if r.Err() != nil || !h.Dialect.IsKnown() {
		return podproto.ErrFrame
	}
	if h.Dialect == podproto.Retired {
		why := retired.Explain(c.process)
		p.noteFailure(nodeapi.Failure{Cause: nodeapi.CauseOldLibrary, Reason: why})
		p.greet(c, cm.ErrUnsupported.With("%s", why))
		return nil
	}
	if h.Dialect == podproto.Queued {
		p.greet(c, p.connectQueue(c, &h))
		return nil
	}
	owner, err := p.clientFor(&h, c.process)
	if err == nil {
		c.stream, err = owner.session.(*native.Session).Connect(h.Position, func() { p.markWritable(c) })
	}
	if err == nil {
		c.client = owner
		owner.conns = append(owner.conns, c)
	}
	p.greet(c, err)
	return nil
}

// greet answers the hello. A refusal ends the socket.
func (p *Pod) greet(c *conn, refusal error) {
	if p.debug != nil {
		p.debug.Debug("hello", zap.Int32("pid", c.process.PID), zap.String("command", c.process.Command), zap.Error(refusal))
	}
	w, at := podproto.Begin(nil)
	failure := podproto.FailureOf(refusal)
	failure.Walk(&w)
	c.greeting = podproto.End(&w, at)
	p.markWritable(c)
	if refusal != nil {
		p.closeConn(c)
	}
}

// Writable says that a socket which had been full has room again.
type Writable ConnID

func (in Writable) apply(p *Pod) { p.markWritable(p.conns[ConnID(in)]) }

func (p *Pod) markWritable(c *conn) {
	if !c.isWritable {
		c.isWritable = true
		p.ready.Writable = append(p.ready.Writable, c.id)
	}
}

// Write gives the output of a socket in Ready.Writable to write, which returns how much
// it has taken. If that is not all, Writable must follow once there is room.
func (p *Pod) Write(id ConnID, write func(ConnID, []byte) int) {
	c := p.conns[id]
	c.isWritable = false
	if len(c.greeting) > 0 {
		c.greeting = c.greeting[write(id, c.greeting):]
	}
	if len(c.greeting) > 0 || c.stream == nil {
		return
	}
	// Listening is not done until the kernel's CM listens too.
	if p.kernel.bridge.Listeners.Starting(c.stream.Owner()) {
		p.holdBack(c)
		return
	}
	if output := c.stream.Output(); len(output) > 0 {
		c.stream.Wrote(write(id, output))
	}
}

func (p *Pod) holdBack(c *conn) {
	if !c.isHeldBack {
		c.isHeldBack = true
		p.heldBack = append(p.heldBack, c)
	}
}

// retryHeldBack has Write look again at the replies about a client.
func (p *Pod) retryHeldBack(owner cep.Owner) {
	p.heldBack = slices.DeleteFunc(p.heldBack, func(c *conn) bool {
		c.isHeldBack = !c.isClosed && c.stream.Owner() != owner
		if !c.isHeldBack && !c.isClosed {
			p.markWritable(c)
		}
		return !c.isHeldBack
	})
}

// Disconnected says that the client has closed a socket.
type Disconnected ConnID

func (in Disconnected) apply(p *Pod) { p.dropConn(p.conns[ConnID(in)]) }

// dropConn closes a socket, and with its last one perhaps its client.
func (p *Pod) dropConn(c *conn) {
	owner := c.client
	p.closeConn(c)
	switch {
	case owner == nil || len(owner.conns) > 0:
	default:
		p.closeClient(owner)
	}
}

func (p *Pod) closeConn(c *conn) {
	if c.isClosed {
		return
	}
	c.isClosed = true
	p.ready.Closed = append(p.ready.Closed, c.id)
	p.releaseOffer(c)
	if c.stream != nil {
		c.stream.Close()
	}
	if c.client != nil {
		c.client.conns = slices.DeleteFunc(c.client.conns, func(other *conn) bool { return other == c })
	}
	c.client, c.stream = nil, nil
}
