package sim

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// nativeClient is package client, as docs/pod-protocol.md describes it.
type nativeClient struct {
	*program
	seq, received uint32
	// calls have had no reply, and are sent again on each new socket.
	calls []call
	// lookUps are the calls that can get a second reply.
	lookUps []uint32
}

type call struct {
	podproto.Request
	then func(*podproto.Frame)
}

func (c *nativeClient) hello() podproto.Hello {
	return podproto.Hello{Dialect: podproto.Verbs, Position: c.received}
}

func (*nativeClient) moves() []func() { return nil }

func (c *nativeClient) resume() {
	for i := range c.calls {
		if c.calls[i].Seq > 1 {
			c.world.reached["request repeated"]++
		}
		c.write(&c.calls[i].Request)
	}
}

func (c *nativeClient) write(r *podproto.Request) {
	r.Ack = c.received
	w, at := podproto.Begin(nil)
	r.Walk(&w)
	c.send(podproto.End(&w, at))
}

func (c *nativeClient) call(r podproto.Request, then func(*podproto.Frame)) {
	c.seq++
	r.Seq = c.seq
	c.calls = append(c.calls, call{r, then})
	c.write(&r)
}

func (c *nativeClient) take(frame []byte) {
	var f podproto.Frame
	r := codec.Reader(frame)
	f.Walk(&r)
	if r.Err() != nil {
		fail("replay: %v got a frame that is cut short", c.program)
	}
	c.received++
	if f.Kind == podproto.Event {
		c.event(&f.Event)
		return
	}
	i := slices.IndexFunc(c.calls, func(cl call) bool { return cl.Seq == f.Seq })
	if i < 0 {
		if !slices.Contains(c.lookUps, f.Seq) {
			fail("replay: %v got a second reply to request %d", c.program, f.Seq)
		}
		return
	}
	then := c.calls[i].then
	c.calls = slices.Delete(c.calls, i, i+1)
	if then != nil {
		then(&f)
	}
}

func (c *nativeClient) event(ev *cm.Event) {
	e := c.endNamed(uint64(ev.Endpoint))
	switch {
	case ev.Kind == cm.EventRequest:
		c.requested(uint64(ev.Endpoint), ev.PrivateData()[mad.IPHeaderSize:])
	case e == nil || ev.Kind == cm.EventMRA:
	case ev.Kind == cm.EventReply:
		c.replied(e)
	case ev.Kind == cm.EventEstablished:
		c.cameUp(e)
	default:
		c.ended(e, ev.Kind.String())
	}
}

// open makes a request that creates its endpoint.
func (c *nativeClient) open(e *end, r podproto.Request, becomes phase) {
	c.call(r, func(reply *podproto.Frame) {
		if reply.Err() != nil {
			c.drop(e)
			return
		}
		e.name, e.phase = uint64(reply.Event.Endpoint), becomes
	})
}

func (c *nativeClient) listen(e *end, port uint16) {
	c.open(e, podproto.Request{Op: podproto.OpListen, Listening: cm.Listening{ServiceID: mad.SpaceTCP.Service(port)}}, listening)
}

func (c *nativeClient) dial(e *end) {
	to := e.connection
	c.call(podproto.Request{Op: podproto.OpResolve, To: to.address()}, func(route *podproto.Frame) {
		if route.Err() != nil {
			c.drop(e)
			return
		}
		r := route.Request
		header := mad.IPHeader{Source: netip.AddrPortFrom(route.Source, 50000), Destination: to.address()}
		r.ServiceID, r.QPN, r.PrivateData = mad.SpaceTCP.Service(to.port), e.qpn(), le.AppendUint32(header.Append(nil), to.tag)
		c.open(e, podproto.Request{Op: podproto.OpConnect, Request: r}, asking)
	})
	c.lookUps = append(c.lookUps, c.seq)
}

func (c *nativeClient) accept(e *end) {
	r := podproto.Request{Op: podproto.OpAccept, Handle: cm.Handle(e.name)}
	r.QPN = e.qpn()
	c.call(r, nil)
}

func (c *nativeClient) disconnect(e *end) {
	c.call(podproto.Request{Op: podproto.OpDisconnect, Handle: cm.Handle(e.name)}, nil)
}

func (c *nativeClient) destroy(e *end) {
	c.call(podproto.Request{Op: podproto.OpDestroy, Handle: cm.Handle(e.name)}, func(reply *podproto.Frame) {
		if reply.Err() != nil {
			fail("replay: %v cannot destroy %x: %v", c.program, e.name, reply.Err())
		}
	})
}
