package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// QP is a queue pair that a Conn drives. Package client/verbs has the real one.
type QP interface {
	// Offer readies the QP on an adapter, and puts its number and limits in o.
	Offer(adapter mad.GUID, o *cm.Offer) error
	// Ready takes the QP through INIT, RTR and RTS.
	Ready(*cm.Connection) error
	// Fail moves the QP to the error state, which flushes its work requests.
	Fail()
	// Reset makes the QP usable for another connection.
	Reset()
}

// Conn is an established connection.
type Conn struct {
	endpoint *Endpoint
	qp       QP
	// listener is set until the listener has handed the connection over.
	listener *Listener
	// progress is signalled at each step of the handshake.
	progress chan struct{}
	done     chan struct{}

	mu      sync.Mutex
	stage   cm.EventKind
	info    cm.Info
	private []byte
	err     error
	// closing means that we have sent the DREQ; engaged, that the QP may have seen packets.
	closing, engaged, failed bool
}

func newConn(e *Endpoint, qp QP) *Conn {
	c := &Conn{endpoint: e, qp: qp, progress: make(chan struct{}, 1), done: make(chan struct{})}
	e.sink = c
	return c
}

// Info has the negotiated attributes.
func (c *Conn) Info() cm.Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.info
}

// LocalAddr is this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.Info().Local }

// RemoteAddr is the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.Info().Remote }

// PrivateData is what came with the peer's REQ or REP, zero-padded.
func (c *Conn) PrivateData() []byte { return c.private }

// QP is the connection's queue pair, or nil.
func (c *Conn) QP() QP { return c.qp }

// Done is closed when the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err says why the connection has ended: ErrDisconnected if in order. It is nil until then.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Close starts to disconnect, and does not wait.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil && !c.closing {
		c.closing = true
		c.failQP()
		c.endpoint.tell(podproto.OpDisconnect, podproto.Request{})
	}
	return nil
}

// Disconnect is Close, and waits for the peer's answer.
func (c *Conn) Disconnect(ctx context.Context) error {
	_ = c.Close()
	select {
	case <-c.done:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := c.Err(); !errors.Is(err, ErrDisconnected) {
		return err
	}
	return nil
}

func (c *Conn) take(ev *Event) {
	c.mu.Lock()
	listener := c.listener
	switch ev.Kind {
	case cm.EventReply:
		c.private, c.engaged = bytes.Clone(ev.PrivateData()), true
		c.stage, c.info = ev.Kind, ev.Info
		// Without a QP there is nothing to do first, so save a trip to the dialler.
		if c.qp == nil {
			c.endpoint.tell(podproto.OpAccept, podproto.Request{})
		} else {
			signal(c.progress)
		}
	case cm.EventEstablished:
		c.stage, c.info, c.listener = ev.Kind, ev.Info, nil
		signal(c.progress)
	case cm.EventAltPathRequest:
		c.endpoint.tell(podproto.OpAnswerAlternate, podproto.Request{Code: uint16(mad.APUnsupported)})
	case cm.EventTimeWaitOver:
		c.release()
	case cm.EventMRA:
	default:
		if ev.Kind == cm.EventDisconnectRequest && c.qp != nil {
			c.failQP()
			c.endpoint.tell(podproto.OpDisconnect, podproto.Request{})
		}
		// No time-wait follows the loss of a port or of the session.
		c.engaged = c.engaged && ev.Kind != cm.EventPortGone && ev.lost == nil
		c.end(ev.Err())
	}
	c.mu.Unlock()
	if listener != nil && ev.Kind != cm.EventMRA {
		listener.settled(c, ev.Kind == cm.EventEstablished)
	}
}

// failQP needs c.mu. A QP's change of state is a firmware command, so it is made once.
func (c *Conn) failQP() {
	if c.qp != nil && !c.failed {
		c.failed = true
		c.qp.Fail()
	}
}

// end needs c.mu. A QP that was engaged stays in error until time-wait is over.
func (c *Conn) end(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	c.failQP()
	if c.qp == nil || !c.engaged {
		c.release()
	}
	close(c.done)
}

// release also sends the DREP or REJ, if one is owed.
func (c *Conn) release() {
	c.endpoint.Destroy()
	if c.qp != nil {
		c.qp.Reset()
	}
}

// abort gives up a handshake, and tells the peer why.
func (c *Conn) abort(reason mad.RejectReason, err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil && c.stage != 0 {
		// Whichever of the two fits the state takes effect.
		c.endpoint.tell(podproto.OpReject, rejectRequest(cm.Rejection{Reason: reason}))
		c.endpoint.tell(podproto.OpDisconnect, podproto.Request{})
	}
	c.end(err)
	return c.err
}

// await waits for the handshake to reach a stage.
func (c *Conn) await(ctx context.Context, stage cm.EventKind) error {
	for {
		c.mu.Lock()
		reached, err := c.stage >= stage, c.err
		c.mu.Unlock()
		if reached {
			return nil
		} else if err != nil {
			return err
		}
		select {
		case <-c.progress:
		case <-c.done:
		case <-ctx.Done():
			return c.abort(mad.RejectConsumer, ctx.Err())
		}
	}
}

// ready applies the negotiated attributes to the QP.
func (c *Conn) ready(attributes cm.Connection) error {
	if err := c.qp.Ready(&attributes); err != nil {
		return c.abort(mad.RejectNoQP, fmt.Errorf("readying the QP: %w", err))
	}
	return nil
}

// settled hears how a handshake that is still the listener's has ended.
func (l *Listener) settled(c *Conn, established bool) {
	if established {
		l.add(&l.connected, c)
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.asking = slices.DeleteFunc(l.asking, func(o *Conn) bool { return o == c })
}

func (l *Listener) add(list *[]*Conn, c *Conn) {
	l.mu.Lock()
	err := l.err
	if err == nil {
		*list = append(*list, c)
		signal(l.news)
	}
	l.mu.Unlock()
	if err != nil {
		_ = c.abort(mad.RejectConsumer, err)
	}
}
