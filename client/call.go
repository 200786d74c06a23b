package client

import (
	"bytes"
	"cmp"
	"context"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// outbox holds every request that the agent may not have stored, to be sent
// again after a restart. A reply proves that all before it are stored.
type outbox struct {
	log []byte
	// firstSeq is that of log's first request; written is -1 while there is no socket.
	firstSeq, seq   uint32
	written         int
	received, acked uint32
	quietRun        int
	ackDue          bool
	// writing is set while the writer is at the socket; burst is how many frames the last read brought.
	writing bool
	burst   int
}

// call is a request that awaits its reply.
type call struct {
	done  chan struct{}
	reply podproto.Frame
	// creates is the endpoint that the reply names, if the request makes one.
	creates *Endpoint
	// lookUp is a resolve as sent, which later replies do not vouch for.
	lookUp    []byte
	abandoned bool
}

// A call is large, and there are several for each connection.
var calls = sync.Pool{New: func() any { return &call{done: make(chan struct{}, 1)} }}

// enqueue needs c.mu.
func (c *Client) enqueue(r *podproto.Request) (frame []byte) {
	// Now and then a quiet request asks for a reply after all, to trim the log.
	c.quietRun++
	if !r.Quiet || c.quietRun > 64 {
		r.Quiet, c.quietRun = false, 0
	}
	c.seq++
	if len(c.log) == 0 {
		c.firstSeq = c.seq
	}
	r.Seq, r.Ack, c.acked = c.seq, c.received, c.received
	w, at := podproto.Begin(c.log)
	r.Walk(&w)
	c.log = podproto.End(&w, at)
	if !c.writeNow(at) {
		signal(c.wake)
	}
	return c.log[at:]
}

// writeNow spares a quiet client the trip through the writer, which only pays
// when there is something to batch with. It never blocks.
func (c *Client) writeNow(from int) bool {
	if c.writing || c.written != from || len(c.calls) > 0 || c.burst > 2 {
		return false
	}
	_ = c.raw.Write(func(fd uintptr) bool { // on a failure the writer tries, and the reader finds out
		n, _ := unix.SendmsgN(int(fd), c.log[from:], nil, nil, unix.MSG_NOSIGNAL)
		c.written += max(n, 0)
		return true
	})
	return c.written == len(c.log)
}

// tell sends a request whose outcome does not matter, or shows as an event.
func (c *Client) tell(r *podproto.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r.Quiet = true
	if c.err == nil {
		c.enqueue(r)
	}
}

// checkSize refuses what would not fit a frame; the agent gives the exact limits.
func checkSize(r *podproto.Request) error {
	if n := max(len(r.PrivateData), len(r.Info), len(r.Listening.Discriminator)); n > mad.Size {
		return cm.ErrPrivateData.With("%d bytes given, and no message holds more than %d", n, mad.AttrRTU.PrivateDataSize())
	}
	return nil
}

// do makes a request and passes a successful reply to use, which may be nil. If
// ctx ends first, the request may still take effect.
func (c *Client) do(ctx context.Context, r *podproto.Request, creates *Endpoint, use func(*podproto.Frame)) error {
	if err := cmp.Or(checkSize(r), c.Err(), ctx.Err()); err != nil {
		return err
	}
	select {
	case c.slots <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	case <-c.done:
		return c.err
	}
	cl := calls.Get().(*call)
	cl.creates, cl.lookUp = creates, nil
	c.mu.Lock()
	if frame := c.enqueue(r); r.Op == podproto.OpResolve || r.Op == podproto.OpResolveGID {
		cl.lookUp = bytes.Clone(frame)
	}
	c.calls[r.Seq] = cl
	c.mu.Unlock()

	select {
	case <-cl.done:
	case <-c.done:
		return c.err
	case <-ctx.Done():
		c.mu.Lock()
		cl.abandoned = c.calls[r.Seq] == cl
		c.mu.Unlock()
		if cl.abandoned {
			return ctx.Err()
		}
		<-cl.done
	}
	defer calls.Put(cl)
	cl.creates = nil
	if cl.reply.Code == 0 && use != nil {
		use(&cl.reply)
	}
	return cl.reply.Err()
}

// replied needs c.mu. It names a new endpoint before its first event can be read.
func (c *Client) replied(f *podproto.Frame) {
	rest := c.log
	for ; len(rest) > 0 && int32(f.Seq-c.firstSeq) >= 0; c.firstSeq++ {
		_, rest, _ = podproto.Next(rest)
	}
	c.written = max(c.written-(len(c.log)-len(rest)), 0)
	if len(rest) == 0 {
		rest = c.log[:0]
	}
	c.log = rest

	cl := c.calls[f.Seq]
	if cl == nil {
		return
	}
	delete(c.calls, f.Seq)
	<-c.slots
	switch h := f.Event.Endpoint; {
	case cl.creates == nil || f.Code != 0:
	case cl.abandoned:
		c.enqueue(&podproto.Request{Op: podproto.OpDestroy, Handle: h, Quiet: true})
	default:
		cl.creates.handle, c.endpoints[h] = h, cl.creates
	}
	cl.reply = *f
	cl.done <- struct{}{}
}

// acknowledge lets the agent forget frames, if no request has told it lately.
func (c *Client) acknowledge(frames int) {
	const every = 16
	c.mu.Lock()
	defer c.mu.Unlock()
	c.burst = frames
	if c.received-c.acked >= every {
		c.ackDue = true
		signal(c.wake)
	}
}

// resend starts a new socket off with all that the last one may have lost.
func (c *Client) resend() {
	c.mu.Lock()
	var lookUps []byte
	for seq, cl := range c.calls {
		if len(c.log) == 0 || int32(seq-c.firstSeq) < 0 {
			lookUps = append(lookUps, cl.lookUp...)
		}
	}
	socket := c.socket
	c.mu.Unlock()
	if len(lookUps) > 0 {
		_, _ = socket.Write(lookUps) // a failure shows at the next read
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.written = 0
	signal(c.wake)
}

// write sends whatever has gathered, so that busy callers share system calls.
func (c *Client) write() {
	var batch []byte
	for {
		select {
		case <-c.wake:
		case <-c.done:
			return
		}
		runtime.Gosched() // callers that are ready to run join this batch
		c.mu.Lock()
		socket := c.socket
		batch = batch[:0]
		if c.written >= 0 {
			batch, c.written = append(batch, c.log[c.written:]...), len(c.log)
			if c.ackDue && c.acked != c.received {
				w, at := podproto.Begin(batch)
				(&podproto.Request{Op: podproto.OpAck, Ack: c.received}).Walk(&w)
				batch, c.acked = podproto.End(&w, at), c.received
			}
			c.ackDue = false
		}
		c.writing = len(batch) > 0
		c.mu.Unlock()
		if len(batch) > 0 {
			_, _ = socket.Write(batch) // a failure shows at the next read
			c.mu.Lock()
			c.writing = false
			c.mu.Unlock()
		}
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
