package dat

import (
	"cmp"
	"context"
	"errors"
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// ServicePoint listens on a qualifier.
type ServicePoint struct {
	adapter    *Adapter
	qualifier  Qualifier
	dispatcher *Dispatcher
	listener   *client.Endpoint
	// provide is set if the provider makes each request's endpoint.
	provide *EndpointConfig
	// reserved is set on a reserved service point.
	reserved *Endpoint
	requests int
	closed   bool
	freed    chan struct{}
}

// NewPublicServicePoint yields a request on d for each caller. If provide is
// not nil, each request comes with an endpoint made from it.
func (a *Adapter) NewPublicServicePoint(ctx context.Context, q Qualifier, d *Dispatcher, provide *EndpointConfig) (*ServicePoint, error) {
	if provide != nil {
		if _, err := a.NewEndpoint(*provide); err != nil {
			return nil, err
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.listen(ctx, &ServicePoint{qualifier: q, dispatcher: d, provide: provide})
}

// NewReservedServicePoint admits one caller, for an unconnected endpoint.
func (a *Adapter) NewReservedServicePoint(ctx context.Context, q Qualifier, d *Dispatcher, e *Endpoint) (*ServicePoint, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := e.require("reserve", Unconnected); err != nil {
		return nil, err
	}
	sp, err := a.listen(ctx, &ServicePoint{qualifier: q, dispatcher: d, reserved: e})
	if err == nil {
		e.state = Reserved
	}
	return sp, err
}

func (a *Adapter) listen(ctx context.Context, sp *ServicePoint) (_ *ServicePoint, err error) {
	if sp.dispatcher == nil {
		return nil, cm.ErrInvalid.With("a service point needs a dispatcher")
	}
	sp.listener, err = a.queue.Create(ctx, cm.Options{NoFailover: true})
	if err != nil {
		return nil, err
	}
	if err := sp.listener.Listen(ctx, cm.Listening{ServiceID: mad.SpaceTCP.Service(uint16(sp.qualifier))}); err != nil {
		sp.listener.Destroy()
		return nil, err
	}
	sp.adapter, sp.freed, a.handlers[sp.listener] = a, make(chan struct{}), sp.handle
	return sp, nil
}

// Close makes the service point reject new callers. Its open requests stay valid.
func (sp *ServicePoint) Close() error {
	sp.adapter.mu.Lock()
	defer sp.adapter.mu.Unlock()
	sp.close()
	return nil
}

// Freed is closed when the service point is closed or used up, and its last request is gone.
func (sp *ServicePoint) Freed() <-chan struct{} { return sp.freed }

func (sp *ServicePoint) close() {
	sp.closed = true
	if sp.reserved != nil && sp.reserved.state == Reserved {
		sp.reserved.state = Unconnected
	}
	// Ending the listener sooner would reject the requests that are still open.
	if sp.requests == 0 && sp.listener != nil {
		sp.adapter.drop(sp.listener)
		sp.listener = nil
		close(sp.freed)
	}
}

func (sp *ServicePoint) handle(ev *client.Event) {
	if ev.Kind != cm.EventRequest {
		sp.close()
		return
	}
	r := &Request{Remote: ev.Info.Remote, Qualifier: sp.qualifier, PrivateData: ev.PrivateData()[mad.IPHeaderSize:],
		point: sp, cm: ev.Endpoint, terms: ev.Info.Connection, Endpoint: sp.reserved}
	if sp.provide != nil {
		r.Endpoint, _ = sp.adapter.NewEndpoint(*sp.provide) // checked when the service point was made
		r.Endpoint.state = TentativePending
	}
	if sp.closed || !sp.dispatcher.post(Event{Kind: ConnectionRequested, Request: r}) {
		_ = ev.Endpoint.Reject(sp.adapter.ctx, cm.Rejection{Reason: mad.RejectNoResources}) // Destroy rejects it otherwise
		ev.Endpoint.Destroy()
		return
	}
	sp.requests++
	sp.adapter.handlers[r.cm] = func(*client.Event) {} // Accept finds out if the caller has left
	if sp.reserved != nil {
		sp.reserved.state, sp.closed = PassivePending, true
	}
}

// Request is a caller that awaits an answer. Its fields are the query.
type Request struct {
	Remote      netip.AddrPort
	Qualifier   Qualifier
	PrivateData []byte
	// Endpoint is the reserved or provided one, or nil.
	Endpoint *Endpoint

	point *ServicePoint
	cm    *client.Endpoint
	terms cm.Connection
}

// answer runs a verb that uses the request up if it succeeds.
func (r *Request) answer(verb func() error) error {
	sp := r.point
	sp.adapter.mu.Lock()
	defer sp.adapter.mu.Unlock()
	if r.cm == nil {
		return cm.ErrStaleHandle.With("the request has been answered")
	}
	if err := verb(); err != nil {
		return err
	}
	r.cm = nil
	sp.requests--
	if sp.closed {
		sp.close()
	}
	return nil
}

// dismiss follows a reject or a hand-off.
func (r *Request) dismiss() {
	r.point.adapter.drop(r.cm)
	if r.point.provide != nil {
		r.Endpoint.state = Freed
	} else if r.Endpoint != nil {
		r.Endpoint.state = Unconnected
	}
}

// Accept connects the caller to an unconnected endpoint, or with nil to the
// request's own. Established or AcceptCompletionError follows.
func (r *Request) Accept(ctx context.Context, e *Endpoint, private []byte) error {
	return r.answer(func() error {
		e = cmp.Or(e, r.Endpoint)
		if e == nil || r.Endpoint != nil && e != r.Endpoint {
			return cm.ErrInvalid.With("accept onto the request's own endpoint if it has one, and else name one")
		}
		if room := mad.AttrREP.PrivateDataSize(); len(private) > room {
			return cm.ErrPrivateData.With("%d bytes given, and an accept holds %d", len(private), room)
		}
		offer := cm.Offer{ResponderResources: r.terms.ResponderResources, InitiatorDepth: r.terms.InitiatorDepth,
			RNRRetryCount: 7, FlowControl: true, PrivateData: private}
		if err := e.require("accept onto", Unconnected); err != nil && e != r.Endpoint {
			return err
		}
		if err := e.offer(r.terms.LocalGUID, &offer); err != nil {
			return err
		}
		terms := r.terms
		terms.ResponderResources, terms.InitiatorDepth = offer.ResponderResources, offer.InitiatorDepth
		e.adopt(r.cm, PassivePending)
		e.accepted = true
		if e.qp != nil && e.qp.Ready(&terms) != nil || r.cm.Accept(ctx, offer) != nil {
			_ = r.cm.Reject(ctx, cm.Rejection{Reason: mad.RejectNoQP}) // the caller may have left
			e.finish(AcceptCompletionError, nil)
		}
		return nil
	})
}

// Reject refuses the caller.
func (r *Request) Reject(ctx context.Context, private []byte) error {
	return r.answer(func() error {
		// A wrong state is a caller that has left by itself.
		if err := r.cm.Reject(ctx, cm.Rejection{PrivateData: private}); err != nil && !errors.Is(err, cm.ErrState) {
			return err
		}
		r.dismiss()
		return nil
	})
}

// HandOff passes the request to the service point of another qualifier.
func (r *Request) HandOff(ctx context.Context, to Qualifier) error {
	return r.answer(func() error {
		err := r.cm.HandOff(ctx, mad.SpaceTCP.Service(uint16(to)))
		if err == nil {
			r.dismiss()
		}
		return err
	})
}
