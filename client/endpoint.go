package client

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Endpoint is a connection endpoint, with every verb of the connection manager.
// A verb that fails changes nothing, and returns one of package cm's codes.
type Endpoint struct {
	client *Client
	handle cm.Handle
	// sink is set before the first event, or by the reading goroutine.
	sink      sink
	destroyed atomic.Bool
	// waiter takes the outcome of a synchronous accept.
	waiter atomic.Pointer[chan Event]
}

func (e *Endpoint) deliver(ev *Event) {
	if w := e.waiter.Load(); w != nil && ev.Kind != cm.EventMRA && e.waiter.CompareAndSwap(w, nil) {
		*w <- *ev
	} else {
		e.sink.take(ev)
	}
}

func (e *Endpoint) do(ctx context.Context, op podproto.Op, r podproto.Request) error {
	r.Op, r.Handle = op, e.handle
	return e.client.do(ctx, &r, nil, nil)
}

func (e *Endpoint) tell(op podproto.Op, r podproto.Request) {
	r.Op, r.Handle = op, e.handle
	e.client.tell(&r)
}

func withData(private []byte) (r podproto.Request) {
	r.PrivateData = private
	return r
}

func (e *Endpoint) forget() bool {
	if e.destroyed.Swap(true) {
		return false
	}
	e.client.mu.Lock()
	defer e.client.mu.Unlock()
	delete(e.client.endpoints, e.handle)
	return true
}

// Destroy is legal in every state, and ends whatever the endpoint is doing. It
// does not wait, and no event of the endpoint is seen after it.
func (e *Endpoint) Destroy() {
	if e.forget() {
		e.tell(podproto.OpDestroy, podproto.Request{})
	}
}

// SetOptions replaces the endpoint's options.
func (e *Endpoint) SetOptions(ctx context.Context, opts cm.Options) error {
	return e.do(ctx, podproto.OpOptions, podproto.Request{Options: opts})
}

// Info reads the state and attributes. Its Init, RTR and RTS give the QP's.
func (e *Endpoint) Info(ctx context.Context) (info cm.Info, err error) {
	err = e.client.do(ctx, &podproto.Request{Op: podproto.OpInfo, Handle: e.handle}, nil, func(f *podproto.Frame) { info = f.Event.Info })
	return info, err
}

// Listen listens on a service ID, or with l.Datagram registers it for SIDR.
func (e *Endpoint) Listen(ctx context.Context, l cm.Listening) error {
	return e.do(ctx, podproto.OpListen, podproto.Request{Listening: l})
}

// Connect sends a REQ. With r.QPN zero, the agent picks a number that stands in for a QP.
func (e *Endpoint) Connect(ctx context.Context, r cm.Request) error {
	return e.do(ctx, podproto.OpConnect, podproto.Request{Request: r})
}

// Accept sends a REP for a request, or for a reply an RTU, which takes only the
// private data. The offer's read depths are cut down to the request's.
func (e *Endpoint) Accept(ctx context.Context, o cm.Offer) error {
	return e.do(ctx, podproto.OpAccept, podproto.Request{Request: cm.Request{Offer: o}})
}

// AcceptAndWait is a synchronous Accept. It returns the event that ends the
// handshake, which does not go to the queue, and that event's Err.
func (e *Endpoint) AcceptAndWait(ctx context.Context, o cm.Offer) (ev Event, err error) {
	outcome := make(chan Event, 1)
	e.waiter.Store(&outcome)
	err = e.Accept(ctx, o)
	if err == nil {
		select {
		case ev = <-outcome:
			return ev, ev.Err()
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if !e.waiter.CompareAndSwap(&outcome, nil) {
		ev = <-outcome
		return ev, ev.Err()
	}
	return ev, err
}

// Establish says that data has arrived before the RTU.
func (e *Endpoint) Establish(ctx context.Context) error {
	return e.do(ctx, podproto.OpEstablish, podproto.Request{})
}

func rejectRequest(r cm.Rejection) podproto.Request {
	request := withData(r.PrivateData)
	request.Code, request.Info = uint16(r.Reason), r.Info
	return request
}

// Reject refuses a request or a reply. Reason zero is mad.RejectConsumer.
func (e *Endpoint) Reject(ctx context.Context, r cm.Rejection) error {
	return e.do(ctx, podproto.OpReject, rejectRequest(r))
}

// MRA asks the peer for more time to answer its REQ, REP or LAP.
func (e *Endpoint) MRA(ctx context.Context, service time.Duration, private []byte) error {
	r := withData(private)
	r.Code = uint16(mad.TimeoutFor(service))
	return e.do(ctx, podproto.OpMRA, r)
}

// HandOff passes a pending request to the listener of another service ID. If
// it succeeds, this endpoint is gone.
func (e *Endpoint) HandOff(ctx context.Context, to mad.ServiceID) error {
	err := e.do(ctx, podproto.OpHandOff, podproto.Request{Request: cm.Request{ServiceID: to}})
	if err == nil {
		e.forget()
	}
	return err
}

// Cancel stops a connect, a query or a listen.
func (e *Endpoint) Cancel(ctx context.Context) error {
	return e.do(ctx, podproto.OpCancel, podproto.Request{})
}

// LoadAlternate offers an alternate path, from the active side.
func (e *Endpoint) LoadAlternate(ctx context.Context, path cm.Path, private []byte) error {
	r := withData(private)
	r.Alternate = path
	return e.do(ctx, podproto.OpLoadAlternate, r)
}

// AnswerAlternate accepts an alternate path with mad.APLoaded, or refuses it.
func (e *Endpoint) AnswerAlternate(ctx context.Context, status mad.APStatus, private []byte) error {
	r := withData(private)
	r.Code = uint16(status)
	return e.do(ctx, podproto.OpAnswerAlternate, r)
}

// Migrated says that the QP has switched to its alternate path. It returns the
// old primary: pass that to LoadAlternate to reload it as the new alternate.
func (e *Endpoint) Migrated(ctx context.Context) (former cm.Path, err error) {
	info, err := e.Info(ctx)
	if err != nil {
		return former, err
	}
	return info.Primary.Path, e.do(ctx, podproto.OpMigrated, podproto.Request{})
}

// ForceMigration makes a QP switch to its alternate path now; see Migrated.
func (e *Endpoint) ForceMigration(ctx context.Context, qp interface{ Migrate() error }) (former cm.Path, err error) {
	info, err := e.Info(ctx)
	if err == nil && (info.State != cm.Established || info.Alternate.IsZero()) {
		err = cm.ErrState.With("migration needs ESTABLISHED and an alternate path")
	}
	if err == nil {
		err = qp.Migrate()
	}
	if err != nil {
		return former, err
	}
	return e.Migrated(ctx)
}

// Disconnect sends a DREQ, or after cm.EventDisconnectRequest the DREP.
func (e *Endpoint) Disconnect(ctx context.Context, private []byte) error {
	return e.do(ctx, podproto.OpDisconnect, withData(private))
}

// Query asks which datagram QP serves a service ID.
func (e *Endpoint) Query(ctx context.Context, q cm.Query) error {
	r := withData(q.PrivateData)
	r.ServiceID, r.Path = q.ServiceID, q.Path
	return e.do(ctx, podproto.OpQuery, r)
}

// Respond answers a cm.EventSIDRRequest.
func (e *Endpoint) Respond(ctx context.Context, answer cm.Resolution) error {
	r := withData(answer.PrivateData)
	r.Code, r.QPN, r.QKey, r.ECE = uint16(answer.Status), answer.QPN, answer.QKey, answer.ECE
	return e.do(ctx, podproto.OpRespond, r)
}
