package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// ListenConfig has the options of Listen. Its zero value works.
type ListenConfig struct {
	// Client is the session to use; nil is the process's own.
	Client *Client
	// Backlog bounds the requests that await an answer; zero is the agent's maximum.
	Backlog int
	// NewQP, if set, gives Accept a queue pair for each request.
	NewQP func() (QP, error)
}

// Listener waits for connections.
type Listener struct {
	cfg      ListenConfig
	endpoint *Endpoint
	addr     netip.AddrPort
	news     chan struct{}
	done     chan struct{}

	mu sync.Mutex
	// asking have not been answered; connected have not been handed over.
	asking, connected []*Conn
	err               error
	// replyErr is the last failure of a reply, until Accept has returned it.
	replyErr error
}

// Listen listens on "host:port" in librdmacm's TCP port space. Without a host
// it hears all the pod's RDMA addresses, and with port 0 it picks one.
func Listen(ctx context.Context, address string) (*Listener, error) {
	return new(ListenConfig).Listen(ctx, address)
}

// Listen is the function of that name, with options.
func (cfg *ListenConfig) Listen(ctx context.Context, address string) (*Listener, error) {
	l := &Listener{cfg: *cfg, news: make(chan struct{}, 1), done: make(chan struct{})}
	client, err := orShared(ctx, cfg.Client)
	if err == nil {
		l.addr, err = parseAddress(ctx, address)
	}
	if err == nil {
		err = l.start(ctx, client)
	}
	if err != nil {
		return nil, fmt.Errorf("listen %s: %w", address, err)
	}
	return l, nil
}

func (l *Listener) start(ctx context.Context, client *Client) (err error) {
	l.endpoint = &Endpoint{client: client, sink: l}
	for tries, pick := 0, l.addr.Port() == 0; tries == 0 || pick && tries < 64 && errors.Is(err, cm.ErrServiceInUse); tries++ {
		if pick {
			l.addr = netip.AddrPortFrom(l.addr.Addr(), 61000+rand.N[uint16](4500))
		}
		err = client.do(ctx, &podproto.Request{Op: podproto.OpListen, Options: cm.Options{TimeWaitEvent: true, NoFailover: true},
			Listening: cm.Listening{ServiceID: mad.SpaceTCP.Service(l.addr.Port()), Backlog: uint32(max(l.cfg.Backlog, 0)),
				Filter: cm.Filter{LocalIP: l.addr.Addr().Unmap()}}}, l.endpoint, nil)
	}
	return err
}

// Addr is the address listened on.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Close stops listening and rejects what is pending. Accepted connections stay.
func (l *Listener) Close() error {
	l.stop(net.ErrClosed)
	return nil
}

func (l *Listener) stop(err error) {
	l.endpoint.Destroy()
	l.mu.Lock()
	unclaimed := slices.Concat(l.asking, l.connected)
	l.asking, l.connected = nil, nil
	if l.err == nil {
		l.err = err
		close(l.done)
	}
	l.mu.Unlock()
	for _, c := range unclaimed {
		_ = c.abort(mad.RejectConsumer, err)
	}
}

func (l *Listener) take(ev *Event) {
	if ev.Kind != cm.EventRequest {
		l.stop(ev.Err())
		return
	}
	c := newConn(ev.Endpoint, nil)
	c.listener, c.stage, c.info, c.private = l, ev.Kind, ev.Info, ev.PrivateData()
	if ev.Info.Local.IsValid() {
		c.private = c.private[mad.IPHeaderSize:]
	}
	c.private = bytes.Clone(c.private)
	l.add(&l.asking, c)
}

// next takes the first connection of the first list that has one.
func (l *Listener) next(ctx context.Context, lists ...*[]*Conn) (*Conn, *[]*Conn, error) {
	for {
		l.mu.Lock()
		if err := l.replyErr; err != nil {
			l.replyErr = nil
			signal(l.news)
			l.mu.Unlock()
			return nil, nil, err
		}
		for _, list := range lists {
			if len(*list) > 0 {
				c := (*list)[0]
				(*list)[0], *list = nil, (*list)[1:]
				signal(l.news) // for the next waiter
				l.mu.Unlock()
				return c, list, nil
			}
		}
		l.mu.Unlock()
		select {
		case <-l.news:
		case <-l.done:
			return nil, nil, l.err
		case <-ctx.Done():
			return nil, nil, ctx.Err()
		}
	}
}

// Accept returns the next established connection. It accepts every request,
// and their handshakes overlap, so a slow peer holds nobody up.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	for {
		c, from, err := l.next(ctx, &l.connected, &l.asking)
		if err != nil || from == &l.connected {
			return c, err
		}
		if l.cfg.NewQP == nil {
			c.endpoint.tell(podproto.OpAccept, podproto.Request{Request: cm.Request{Offer: c.defaultOffer()}})
			continue
		}
		qp, err := l.cfg.NewQP()
		if err != nil {
			return nil, c.abort(mad.RejectNoQP, err)
		}
		offer, err := c.prepareReply(qp)
		if err == nil {
			go l.sendReply(c, offer)
		} else if !isPeersDoing(err) {
			return nil, err
		}
	}
}

// isPeersDoing picks the failures that Accept passes over. One on this side would repeat.
func isPeersDoing(err error) bool {
	return errors.As(err, new(*RejectError)) || errors.Is(err, cm.ErrState)
}

// sendReply runs beside Accept, which meanwhile readies the next QP. It ends with the session at the latest.
func (l *Listener) sendReply(c *Conn, offer cm.Offer) {
	err := c.sendReply(context.Background(), offer)
	if err == nil || isPeersDoing(err) {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.replyErr = err
	signal(l.news)
}

// Request is a caller that awaits an answer.
type Request struct{ conn *Conn }

// Next returns the next request, for a program that decides on each. Use either it or Accept.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	c, _, err := l.next(ctx, &l.asking)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listener = nil
	return &Request{c}, nil
}

// Info has the caller's address and terms.
func (r *Request) Info() cm.Info { return r.conn.Info() }

// PrivateData is the caller's, zero-padded.
func (r *Request) PrivateData() []byte { return r.conn.private }

// Accept replies, and waits until the connection is established. qp may be nil.
// If the private data is over 196 bytes, the request is still open.
func (r *Request) Accept(ctx context.Context, qp QP, private []byte) (*Conn, error) {
	if room := mad.AttrREP.PrivateDataSize(); len(private) > room {
		return nil, cm.ErrPrivateData.With("%d bytes given, and a REP holds %d", len(private), room)
	}
	offer, err := r.conn.prepareReply(qp)
	if err == nil {
		offer.PrivateData = private
		err = r.conn.sendReply(ctx, offer)
	}
	if err == nil {
		err = r.conn.await(ctx, cm.EventEstablished)
	}
	if err != nil {
		return nil, err
	}
	return r.conn, nil
}

// Reject refuses the caller, with up to 148 bytes of private data.
func (r *Request) Reject(ctx context.Context, private []byte) error {
	err := r.conn.endpoint.Reject(ctx, cm.Rejection{PrivateData: private})
	if err == nil {
		r.conn.endpoint.Destroy()
	}
	return err
}

func (c *Conn) defaultOffer() cm.Offer {
	i := c.Info()
	return cm.Offer{ResponderResources: i.ResponderResources, InitiatorDepth: i.InitiatorDepth, RNRRetryCount: 7, FlowControl: i.Transport.Reliable()}
}

// prepareReply readies the QP, which may be nil.
func (c *Conn) prepareReply(qp QP) (cm.Offer, error) {
	offer, attributes := c.defaultOffer(), c.Info().Connection
	if qp == nil {
		return offer, nil
	}
	if err := qp.Offer(attributes.LocalGUID, &offer); err != nil {
		return offer, c.abort(mad.RejectNoQP, err)
	}
	c.mu.Lock()
	c.qp = qp
	c.mu.Unlock()
	attributes.ResponderResources = min(attributes.ResponderResources, offer.ResponderResources)
	attributes.InitiatorDepth = min(attributes.InitiatorDepth, offer.InitiatorDepth)
	return offer, c.ready(attributes)
}

func (c *Conn) sendReply(ctx context.Context, offer cm.Offer) error {
	c.engage(true)
	err := c.endpoint.Accept(ctx, offer)
	if err == nil {
		return nil
	}
	c.engage(false)
	err = c.abort(mad.RejectNoQP, err)
	if c.qp != nil {
		c.qp.Reset() // the request may have ended before it had the QP
	}
	return err
}

func (c *Conn) engage(on bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.engaged = on
}
