// Package dat is the endpoint and service point model of uDAPL, on top of
// package client. Outcomes come as events on dispatchers. Connection qualifiers
// are librdmacm's TCP ports, so either kind of program can be the peer.
package dat

import (
	"cmp"
	"context"
	"math"
	"net"
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
)

// Qualifier says which service point a connection is for.
type Qualifier uint16

// Infinite is a timeout that never comes.
const Infinite time.Duration = math.MaxInt64

// EventKind says what happened.
type EventKind string

// The events.
const (
	ConnectionRequested   EventKind = "connection request"
	Established           EventKind = "established"
	PeerRejected          EventKind = "peer rejected"
	NonPeerRejected       EventKind = "non-peer rejected"
	Unreachable           EventKind = "unreachable"
	TimedOut              EventKind = "timed out"
	AcceptCompletionError EventKind = "accept completion error"
	Disconnected          EventKind = "disconnected"
	Broken                EventKind = "broken"
	Completion            EventKind = "completion"
	// Overflow comes on the adapter's Async dispatcher.
	Overflow EventKind = "overflow"
)

// Event is one entry of a dispatcher. Each kind sets the fields that fit it.
type Event struct {
	Kind        EventKind
	Endpoint    *Endpoint
	Request     *Request
	PrivateData []byte
	// Cookie is what Endpoint.Complete was given.
	Cookie uint64
	// Full is the dispatcher that overflowed.
	Full *Dispatcher
}

// Dispatcher is a bounded queue of events.
type Dispatcher struct {
	adapter *Adapter
	events  chan Event
}

// Wait returns the next event.
func (d *Dispatcher) Wait(ctx context.Context) (Event, error) {
	select {
	case ev := <-d.events:
		return ev, nil
	case <-d.adapter.ctx.Done():
		return Event{}, context.Cause(d.adapter.ctx)
	case <-ctx.Done():
		return Event{}, ctx.Err()
	}
}

// post reports an overflow if there is no room.
func (d *Dispatcher) post(ev Event) bool {
	select {
	case d.events <- ev:
		return true
	default:
		if d != d.adapter.async {
			d.adapter.async.post(Event{Kind: Overflow, Full: d})
		}
		return false
	}
}

// Adapter is the interface adapter: all of the pod's RDMA ports. It and
// everything made from it are safe for concurrent use.
type Adapter struct {
	client *client.Client
	queue  *client.Queue
	async  *Dispatcher
	ctx    context.Context
	stop   context.CancelCauseFunc
	done   chan struct{}

	mu sync.Mutex
	// handlers says who takes each CM endpoint's events.
	handlers map[*client.Endpoint]func(*client.Event)
}

// Open starts an adapter on a session.
func Open(c *client.Client) *Adapter {
	a := &Adapter{client: c, queue: c.NewQueue(), done: make(chan struct{}), handlers: map[*client.Endpoint]func(*client.Event){}}
	a.ctx, a.stop = context.WithCancelCause(context.Background())
	a.async = a.NewDispatcher(64)
	go a.run()
	return a
}

// Close ends everything that was made from the adapter, but not the session.
func (a *Adapter) Close() error {
	a.stop(net.ErrClosed)
	<-a.done
	return nil
}

// Async has the overflow reports.
func (a *Adapter) Async() *Dispatcher { return a.async }

// NewDispatcher makes a dispatcher with room for 1 to client.MaxQueued events.
func (a *Adapter) NewDispatcher(size int) *Dispatcher {
	return &Dispatcher{a, make(chan Event, min(max(size, 1), client.MaxQueued))}
}

func (a *Adapter) run() {
	defer close(a.done)
	for {
		ev, err := a.queue.Wait(a.ctx)
		a.mu.Lock()
		if err != nil {
			a.stop(err)
			for e := range a.handlers {
				a.drop(e)
			}
			a.mu.Unlock()
			return
		}
		if handle := a.handlers[cmp.Or(ev.Listener, ev.Endpoint)]; handle != nil {
			handle(&ev)
		} else {
			ev.Endpoint.Destroy()
		}
		a.mu.Unlock()
	}
}

func (a *Adapter) drop(e *client.Endpoint) {
	e.Destroy()
	delete(a.handlers, e)
}
