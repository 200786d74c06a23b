package dat

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// State is an endpoint's.
type State string

// The states.
const (
	Unconnected       State = "unconnected"
	Reserved          State = "reserved"
	ActivePending     State = "active connection pending"
	PassivePending    State = "passive connection pending"
	TentativePending  State = "tentative connection pending"
	Connected         State = "connected"
	DisconnectPending State = "disconnect pending"
	Ended             State = "disconnected"
	Freed             State = "freed"
)

// maxHeld bounds the completions that wait for "established".
const maxHeld = 1 << 16

// EndpointConfig describes an endpoint.
type EndpointConfig struct {
	// Connection gets the connection events. Completions may be the same one.
	Connection, Completions *Dispatcher
	// NewQP, if set, is called when the endpoint first needs its QP.
	NewQP func() (client.QP, error)
}

// Endpoint is one end of a connection.
type Endpoint struct {
	adapter *Adapter
	cfg     EndpointConfig
	state   State
	cm      *client.Endpoint
	qp      client.QP
	timer   *time.Timer
	reply   []byte
	held    []uint64
	// accepted means that the REP is out; heard, that the peer has sent an MRA.
	accepted, heard bool
}

// NewEndpoint makes an unconnected endpoint.
func (a *Adapter) NewEndpoint(cfg EndpointConfig) (*Endpoint, error) {
	if cfg.Connection == nil {
		return nil, cm.ErrInvalid.With("an endpoint needs a Connection dispatcher")
	}
	cfg.Completions = cmp.Or(cfg.Completions, cfg.Connection)
	return &Endpoint{adapter: a, cfg: cfg, state: Unconnected}, nil
}

func (e *Endpoint) lock() (unlock func()) {
	e.adapter.mu.Lock()
	return e.adapter.mu.Unlock
}

// State reads the state.
func (e *Endpoint) State() State {
	defer e.lock()()
	return e.state
}

// QP is nil until the endpoint has needed one.
func (e *Endpoint) QP() client.QP {
	defer e.lock()()
	return e.qp
}

func (e *Endpoint) require(verb string, allowed ...State) error {
	if !slices.Contains(allowed, e.state) {
		return cm.ErrState.With("cannot %s an endpoint that is %s", verb, e.state)
	}
	return nil
}

func (e *Endpoint) offer(adapter mad.GUID, o *cm.Offer) (err error) {
	if e.qp == nil && e.cfg.NewQP != nil {
		e.qp, err = e.cfg.NewQP()
		if err != nil {
			e.qp = nil
			return err
		}
	}
	if e.qp == nil {
		return nil
	}
	return e.qp.Offer(adapter, o)
}

// Connect starts to connect an unconnected endpoint. If it returns an error,
// the endpoint is still unconnected; else the outcome comes as an event.
func (e *Endpoint) Connect(ctx context.Context, to netip.Addr, q Qualifier, timeout time.Duration, private []byte) error {
	if timeout <= 0 {
		return cm.ErrInvalid.With("the timeout must be positive, or Infinite")
	}
	began := time.Now()
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	route, unresolved := e.adapter.client.Resolve(limited, netip.Addr{}, to)
	request, err := route.Request(mad.SpaceTCP, uint16(q), private)

	defer e.lock()()
	err = cmp.Or(e.require("connect", Unconnected), err, ctx.Err())
	switch {
	case err != nil:
		return err
	case errors.Is(unresolved, cm.ErrNoPath) || errors.Is(unresolved, context.DeadlineExceeded):
		e.finish(Unreachable, nil)
		return nil
	case unresolved != nil:
		return unresolved
	}
	if err := e.offer(route.Adapter, &request.Offer); err != nil {
		return err
	}
	endpoint, err := e.adapter.queue.Create(ctx, cm.Options{})
	if err != nil {
		return err
	}
	if err := endpoint.Connect(ctx, request); err != nil {
		endpoint.Destroy()
		return err
	}
	e.adopt(endpoint, ActivePending)
	e.timer = time.AfterFunc(timeout-time.Since(began), func() {
		defer e.lock()()
		if e.cm == endpoint && e.state == ActivePending {
			e.finish(TimedOut, nil)
		}
	})
	return nil
}

func (e *Endpoint) adopt(endpoint *client.Endpoint, state State) {
	e.cm, e.state, e.adapter.handlers[endpoint] = endpoint, state, e.handle
}

func (e *Endpoint) handle(ev *client.Event) {
	rejection, _ := errors.AsType[*client.RejectError](ev.Err())
	switch opening := e.state == ActivePending; {
	case ev.Kind == cm.EventMRA:
		e.heard = true
	case ev.Kind == cm.EventReply:
		e.confirm(ev)
	case ev.Kind == cm.EventEstablished:
		e.state = Connected
		e.cfg.Connection.post(Event{Kind: Established, Endpoint: e, PrivateData: e.reply})
		e.releaseHeld()
	case ev.Kind == cm.EventAltPathRequest:
		_ = e.cm.AnswerAlternate(e.adapter.ctx, mad.APUnsupported, nil) // a failure ends the connection anyway
	case ev.Err() == nil:
	case e.state == PassivePending:
		e.finish(AcceptCompletionError, nil)
	case opening && rejection != nil && rejection.Reason == mad.RejectConsumer && len(rejection.Info) == 0:
		e.finish(PeerRejected, rejection.PrivateData)
	case opening && rejection != nil:
		e.finish(NonPeerRejected, nil)
	case opening && ev.Kind == cm.EventTimedOut && e.heard:
		e.finish(TimedOut, nil)
	case opening:
		e.finish(Unreachable, nil)
	case ev.Kind == cm.EventDisconnectRequest || e.state == DisconnectPending:
		e.finish(Disconnected, nil)
	default:
		e.finish(Broken, nil)
	}
}

func (e *Endpoint) confirm(ev *client.Event) {
	e.timer.Stop()
	e.reply = ev.PrivateData()
	if e.qp != nil && e.qp.Ready(&ev.Info.Connection) != nil {
		_ = e.cm.Reject(e.adapter.ctx, cm.Rejection{Reason: mad.RejectNoQP}) // finish ends it in any case
		e.finish(NonPeerRejected, nil)
		return
	}
	_ = e.cm.Accept(e.adapter.ctx, cm.Offer{}) // if the peer has gone, that event is on its way
}

// finish posts the last event of a connection or an attempt.
func (e *Endpoint) finish(kind EventKind, private []byte) {
	e.letGo()
	e.state = Ended
	e.cfg.Connection.post(Event{Kind: kind, Endpoint: e, PrivateData: private})
	e.releaseHeld()
}

func (e *Endpoint) letGo() {
	if e.timer != nil {
		e.timer.Stop()
	}
	if e.qp != nil {
		e.qp.Fail()
	}
	if e.cm != nil {
		e.adapter.drop(e.cm)
	}
	e.cm, e.reply, e.accepted, e.heard = nil, nil, false, false
}

func (e *Endpoint) releaseHeld() {
	for _, cookie := range e.held {
		e.cfg.Completions.post(Event{Kind: Completion, Endpoint: e, Cookie: cookie})
	}
	e.held = nil
}

// Complete reports a completion that the program has polled from the QP. One
// that comes before "established" is held, and delivered after it.
func (e *Endpoint) Complete(cookie uint64) {
	defer e.lock()()
	switch {
	case e.state == Freed:
	case e.state != ActivePending && e.state != PassivePending:
		e.cfg.Completions.post(Event{Kind: Completion, Endpoint: e, Cookie: cookie})
	case len(e.held) == maxHeld:
		e.adapter.async.post(Event{Kind: Overflow, Full: e.cfg.Completions})
	default:
		// Data proves that the peer has our REP, whatever became of its RTU.
		e.held = append(e.held, cookie)
		if e.accepted && len(e.held) == 1 {
			_ = e.cm.Establish(e.adapter.ctx) // it fails if the RTU has just come
		}
	}
}

// Disconnect ends a connection, or an attempt at one. Disconnected follows.
func (e *Endpoint) Disconnect(ctx context.Context) error {
	defer e.lock()()
	switch {
	case e.state == DisconnectPending || e.state == Ended:
	case e.state == ActivePending || e.accepted && e.state == PassivePending:
		e.finish(Disconnected, nil)
	case e.state != Connected:
		return e.require("disconnect", Connected)
	default:
		// A wrong state means that the end is already on its way as an event.
		if err := e.cm.Disconnect(ctx, nil); err != nil && !errors.Is(err, cm.ErrState) {
			return err
		}
		e.state = DisconnectPending
		if e.qp != nil {
			e.qp.Fail()
		}
	}
	return nil
}

// Reset makes a disconnected endpoint unconnected again.
func (e *Endpoint) Reset() error {
	defer e.lock()()
	if err := e.require("reset", Ended, Unconnected); err != nil {
		return err
	}
	e.state = Unconnected
	if e.qp != nil {
		e.qp.Reset()
	}
	return nil
}

// Free ends the endpoint without another event. The agent sees a disconnect
// through. An endpoint that a service point or a request holds cannot be freed.
func (e *Endpoint) Free() error {
	defer e.lock()()
	if e.state == Reserved || e.state == TentativePending || e.state == PassivePending && !e.accepted {
		return e.require("free")
	}
	e.letGo()
	e.state, e.held = Freed, nil
	return nil
}
