package pod

import (
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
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
	// client and stream are nil before the hello, and after the end. Only a Go client's socket has one client.
	client *client
	stream session.Stream
	// partial is the start of a frame.
	partial []byte
	// greeting is the answer to the hello, as far as it has not been written.
	greeting []byte
	// isWritable and isClosed mean that Ready.Writable and Ready.Closed have it.
	isWritable, isClosed bool
	// isHeldBack means that connTable.heldBack has it.
	isHeldBack bool
}

// connTable has the sockets of a pod's clients.
type connTable struct {
	cfg  *Config
	turn *turn

	all map[ConnID]*conn
	// heldBack have a reply that waits for the kernel's CM to listen.
	heldBack []*conn
}

// greet answers the hello. A refusal ends the socket.
func (ct *connTable) greet(c *conn, refusal error) {
	if ct.cfg.debug != nil {
		ct.cfg.debug.Debug("hello", zap.Int32("pid", c.process.PID), zap.String("command", c.process.Command), zap.Error(refusal))
	}
	w, at := podproto.Begin(nil)
	failure := podproto.FailureOf(refusal)
	failure.Walk(&w)
	c.greeting = podproto.End(&w, at)
	ct.markWritable(c)
	if refusal != nil {
		ct.close(c)
	}
}

func (ct *connTable) markWritable(c *conn) {
	if !c.isWritable {
		c.isWritable = true
		ct.turn.ready.Writable = append(ct.turn.ready.Writable, c.id)
	}
}

func (ct *connTable) holdBack(c *conn) {
	if !c.isHeldBack {
		c.isHeldBack = true
		ct.heldBack = append(ct.heldBack, c)
	}
}

// retryHeldBack has Write look again at the replies about a client.
func (ct *connTable) retryHeldBack(owner cep.Owner) {
	ct.heldBack = slices.DeleteFunc(ct.heldBack, func(c *conn) bool {
		c.isHeldBack = !c.isClosed && c.stream.Owner() != owner
		if !c.isHeldBack && !c.isClosed {
			ct.markWritable(c)
		}
		return !c.isHeldBack
	})
}

func (ct *connTable) close(c *conn) {
	if c.isClosed {
		return
	}
	c.isClosed = true
	ct.turn.ready.Closed = append(ct.turn.ready.Closed, c.id)
	ct.releaseOffer(c)
	if c.stream != nil {
		c.stream.Close()
	}
	if c.client != nil {
		c.client.conn = nil
	}
	c.client, c.stream = nil, nil
}

// releaseOffer follows the hello, or the end of a socket that has had none.
func (ct *connTable) releaseOffer(c *conn) {
	if c.offered != nil {
		ct.turn.Release(c.offered)
		c.offered = nil
	}
}
