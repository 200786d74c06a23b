package client

import (
	"cmp"
	"context"
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// MaxQueued bounds a Queue. One more event closes the client with cm.ErrOverflow.
const MaxQueued = 1 << 16

// Event is something that happened to an endpoint.
type Event struct {
	Kind     cm.EventKind
	Endpoint *Endpoint
	// Listener is set on a request that came to one. Endpoint is then new, and
	// the receiver's to destroy.
	Listener *Endpoint
	// Info is the endpoint's state and attributes. On cm.EventAltPathRequest its
	// Alternate is the path on offer.
	Info cm.Info
	// MAD is the message that caused the event, or zero.
	MAD mad.MAD

	detail string
	// lost is set, and Kind is not, when the session has ended.
	lost error
}

// PrivateData is the message's whole room for private data, zero-padded.
func (e *Event) PrivateData() []byte { return e.MAD.PrivateData() }

// Resolution decodes a cm.EventSIDRReply.
func (e *Event) Resolution() cm.Resolution { return (&cm.Event{MAD: e.MAD}).Resolution() }

// AltPathStatus decodes a cm.EventAltPathReply.
func (e *Event) AltPathStatus() mad.APStatus { return (&cm.Event{MAD: e.MAD}).AltPathStatus() }

// Err describes an event that ends an attempt or a connection, and is nil for any other.
func (e *Event) Err() error {
	switch e.Kind {
	case cm.EventRejected:
		r := (&cm.Event{MAD: e.MAD}).Rejection()
		return &RejectError{Rejection: r, service: e.Info.ServiceID, pkey: e.Info.Primary.PKey, mtu: e.Info.Primary.MTU}
	case cm.EventTimedOut:
		return &NoAnswerError{cmp.Or(e.detail, "no answer")}
	case cm.EventCancelled:
		return context.Canceled
	case cm.EventDisconnectRequest, cm.EventDisconnectReply:
		return ErrDisconnected
	case cm.EventPortGone:
		return ErrPortGone
	case cm.EventBroken:
		return ErrBroken
	default:
		return e.lost
	}
}

// A sink takes an endpoint's events, on the client's reading goroutine. It must
// not block, nor keep the pointer.
type sink interface{ take(*Event) }

// Queue holds the events of any number of endpoints, in order.
type Queue struct {
	client *Client
	ready  chan struct{}
	mu     sync.Mutex
	events []Event
}

// NewQueue makes an empty queue.
func (c *Client) NewQueue() *Queue { return &Queue{client: c, ready: make(chan struct{}, 1)} }

// Create makes an endpoint whose events come to this queue, as do those of the
// requests that it gets if it listens.
func (q *Queue) Create(ctx context.Context, opts cm.Options) (*Endpoint, error) {
	e := &Endpoint{client: q.client, sink: q}
	if err := q.client.do(ctx, &podproto.Request{Op: podproto.OpCreate, Options: opts}, e, nil); err != nil {
		return nil, err
	}
	return e, nil
}

func (q *Queue) take(ev *Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if ev.lost != nil {
		return
	}
	if len(q.events) >= MaxQueued {
		q.client.fail(cm.ErrOverflow.With("%d events were waiting on one queue", MaxQueued))
		return
	}
	q.events = append(q.events, *ev)
	signal(q.ready)
}

// Wait returns the next event of any of the queue's endpoints.
func (q *Queue) Wait(ctx context.Context) (Event, error) {
	for {
		q.mu.Lock()
		for len(q.events) > 0 {
			ev := q.events[0]
			q.events = q.events[1:]
			if !ev.Endpoint.destroyed.Load() {
				signal(q.ready) // for the next waiter
				q.mu.Unlock()
				return ev, nil
			}
		}
		q.mu.Unlock()
		if err := q.client.Err(); err != nil {
			return Event{}, err
		}
		select {
		case <-q.ready:
		case <-q.client.done:
		case <-ctx.Done():
			return Event{}, ctx.Err()
		}
	}
}
