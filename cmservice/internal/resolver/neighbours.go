package resolver

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
)

// The kernel has one neighbour table for all namespaces, by default of 1,024 entries,
// and an unanswered address keeps its entry for seconds. So a pod asks for a few at a
// time. While others wait, one that gets no answer gives up its entry and queues again;
// dead addresses then hold a live one up only briefly.
const (
	maxAsking = 256
	// firstTurn is how long a request may ask while others wait. It doubles, for slow networks.
	firstTurn, longestTurn = 100 * time.Millisecond, time.Second
	// The table is looked at again after a pause that grows between these.
	firstPause, longestPause = time.Millisecond / 4, 50 * time.Millisecond
)

type entryState uint8

const (
	// absent is an entry that is missing, or has failed.
	absent entryState = iota
	incomplete
	valid
)

// neighbourTable is the kernel's, as one pod sees it.
type neighbourTable interface {
	Get(gsi.Hop) (entryState, net.HardwareAddr)
	// Ask has the kernel send ARP requests or neighbour solicitations.
	Ask(gsi.Hop) error
	Delete(gsi.Hop)
	Close()
}

type request struct {
	hop      gsi.Hop
	deadline time.Time
	// done is nil once it has been called. The request keeps its place while the kernel goes on asking.
	done func(net.HardwareAddr, error)

	turn, pause        time.Duration
	turnEnds, nextLook time.Time
}

func (r *request) answer(hardware net.HardwareAddr, err error) {
	if r.done != nil {
		r.done(hardware, err)
		r.done = nil
	}
}

func (r *request) expire(now time.Time) {
	if r.done != nil && !now.Before(r.deadline) {
		r.answer(nil, fmt.Errorf("%v does not answer ARP or neighbour discovery: %w", r.hop.Next, unix.ETIMEDOUT))
	}
}

// neighbours resolves one pod's next hops, on a goroutine that runs while there are any.
type neighbours struct {
	ctx     context.Context
	running *sync.WaitGroup
	open    func() (neighbourTable, error)
	wake    chan struct{}

	mu        sync.Mutex
	incoming  []*request
	isRunning bool
}

func newNeighbours(ctx context.Context, running *sync.WaitGroup, open func() (neighbourTable, error)) *neighbours {
	return &neighbours{ctx: ctx, running: running, open: open, wake: make(chan struct{}, 1)}
}

// find calls done once, from another goroutine, unless the context ends first.
func (n *neighbours) find(hop gsi.Hop, deadline time.Time, done func(net.HardwareAddr, error)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.incoming = append(n.incoming, &request{hop: hop, deadline: deadline, done: done, turn: firstTurn})
	if !n.isRunning {
		n.isRunning = true
		n.running.Go(n.run)
	}
	select {
	case n.wake <- struct{}{}:
	default:
	}
}

// take returns the new requests. If there are none and the goroutine is idle, it must end.
func (n *neighbours) take(idle bool) (fresh []*request, end bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	fresh, n.incoming = n.incoming, nil
	n.isRunning = len(fresh) > 0 || !idle
	return fresh, !n.isRunning
}

func (n *neighbours) run() {
	table, err := n.open()
	if err != nil {
		n.failAll(err)
		return
	}
	defer table.Close()
	q := queue{table: table}
	for n.ctx.Err() == nil {
		fresh, end := n.take(q.isEmpty())
		if end {
			return
		}
		next := q.step(time.Now(), fresh)
		if q.isEmpty() {
			continue
		}
		select {
		case <-time.After(time.Until(next)):
		case <-n.wake:
		case <-n.ctx.Done():
		}
	}
}

func (n *neighbours) failAll(err error) {
	for fresh, end := n.take(true); !end; fresh, end = n.take(true) {
		for _, r := range fresh {
			r.answer(nil, fmt.Errorf("resolving %v: %w", r.hop.Next, err))
		}
	}
}

// queue is the requests that have an entry in the table, and those that wait for one.
type queue struct {
	table           neighbourTable
	asking, waiting []*request
}

func (q *queue) isEmpty() bool { return len(q.asking)+len(q.waiting) == 0 }

// step does what is due, and returns when to come again.
func (q *queue) step(now time.Time, fresh []*request) (next time.Time) {
	for _, r := range fresh {
		if state, hardware := q.table.Get(r.hop); state == valid {
			r.answer(hardware, nil)
		} else {
			q.waiting = append(q.waiting, r)
		}
	}
	for _, r := range q.waiting {
		r.expire(now)
	}
	q.waiting = slices.DeleteFunc(q.waiting, func(r *request) bool { return r.done == nil })

	asking := q.asking
	q.asking = nil
	for _, r := range asking {
		q.follow(now, r, len(asking)+len(q.waiting) > maxAsking && len(q.waiting) > 0)
	}
	for len(q.asking) < maxAsking && len(q.waiting) > 0 {
		r := q.waiting[0]
		q.waiting = q.waiting[1:]
		r.turnEnds, r.nextLook, r.pause = now.Add(r.turn), now, firstPause
		q.follow(now, r, false)
	}
	next = now.Add(longestPause)
	for _, r := range q.asking {
		if r.nextLook.Before(next) {
			next = r.nextLook
		}
	}
	return next
}

// follow looks at a request's entry if that is due, and puts the request where it now belongs.
func (q *queue) follow(now time.Time, r *request, crowded bool) {
	if now.Before(r.nextLook) {
		q.asking = append(q.asking, r)
		return
	}
	state, hardware := q.table.Get(r.hop)
	if state == valid {
		r.answer(hardware, nil)
		return
	}
	r.expire(now)
	switch {
	case state == absent && r.done == nil:
		return
	case crowded && !now.Before(r.turnEnds):
		q.table.Delete(r.hop)
		r.turn = min(2*r.turn, longestTurn)
		if r.done != nil {
			q.waiting = append(q.waiting, r)
		}
		return
	case state == absent:
		if err := q.table.Ask(r.hop); err != nil {
			r.answer(nil, fmt.Errorf("resolving %v: %w", r.hop.Next, err))
			return
		}
	}
	r.nextLook = now.Add(r.pause)
	r.pause = min(2*r.pause, longestPause)
	q.asking = append(q.asking, r)
}
