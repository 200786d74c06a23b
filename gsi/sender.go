package gsi

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// A write to umad can sleep: on RoCE for up to a second while the kernel resolves
// the destination, and on some adapters for the firmware. So each destination has
// a queue, and workers with a file each empty them. One worker is the rule; another
// starts whenever all are stuck while a queue waits.

const (
	// stuckAfter is how long queues wait with no write ending, before another worker starts.
	stuckAfter = 2 * time.Millisecond
	// spareIdle is how long a worker other than the first stays without work.
	spareIdle = 5 * time.Second
	// Of maxWorkers, only maxDoubtful serve destinations that are not known to
	// answer, so that dead ones cannot take them all. A source address that has
	// no such worker may have one more, for pods that share the port.
	maxWorkers, maxDoubtful = 64, 48
	// answersFor is how long a successful write vouches for its destination.
	answersFor = 30 * time.Second
	// The most datagrams that wait, for one destination and for the port.
	maxQueueLength, maxQueued = 4096, 16384
	// sourceShare datagrams of each source address wait whatever the others have queued.
	sourceShare = 32
	// maxDestinations bounds the destinations that are remembered without a queue.
	maxDestinations = 1 << 14
	// closeWait is how long Close goes on sending.
	closeWait = time.Second
)

// writer sends one datagram at a time, and may sleep.
type writer interface {
	Write(*Datagram) error
	Close()
}

type destination struct {
	from uint8
	gid  mad.GID
	lid  mad.LID
}

func destinationOf(d *Datagram) destination { return destination{d.GIDIndex, d.RemoteGID, d.RemoteLID} }

// queue is one destination's datagrams, which leave in order.
type queue struct {
	destination
	datagrams []*Datagram
	source    *source
	// active means that it waits for a worker, or has one.
	active   bool
	answered time.Time
}

// source is one of the port's GIDs, and so on RoCE one pod's.
type source struct {
	// doubtful wait for a worker, oldest first; doubting counts the workers on such a queue.
	doubtful         []*queue
	doubting, queued int
}

type sender struct {
	pool    *Pool
	open    func() (writer, error)
	running sync.WaitGroup
	// work has a token for each queue that an idle worker may not have seen.
	work chan struct{}

	mu     sync.Mutex
	queues map[destination]*queue
	// trusted wait for a worker, oldest first.
	trusted        []*queue
	sources        map[uint8]*source
	queued, failed int
	// workers counts them all, writing those that have a queue, and doubting those on a doubtful one.
	workers, writing, doubting int
	// written counts the writes that have ended.
	written  uint64
	watching bool
	// closeBy is zero until Close.
	closeBy time.Time
}

func newSender(pool *Pool, open func() (writer, error)) (*sender, error) {
	first, err := open()
	if err != nil {
		return nil, err
	}
	s := &sender{pool: pool, open: open, work: make(chan struct{}, maxWorkers), queues: map[destination]*queue{}, sources: map[uint8]*source{}, workers: 1}
	s.running.Go(func() { s.serve(first, false) })
	return s, nil
}

// Send implements Port. It reports the failures of earlier batches.
func (s *sender) Send(batch []*Datagram) (failed int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range batch {
		q := s.queueFor(destinationOf(d))
		crowded := q.source.queued >= sourceShare && (s.queued >= maxQueued || s.pool.isScarce())
		if crowded || len(q.datagrams) >= maxQueueLength {
			s.pool.Put(d)
			s.failed++
			continue
		}
		q.datagrams = append(q.datagrams, d)
		s.countQueued(q, 1)
		if !q.active {
			s.offer(q)
		}
	}
	failed, s.failed = s.failed, 0
	return failed
}

func (s *sender) queueFor(to destination) *queue {
	if q := s.queues[to]; q != nil {
		return q
	}
	if len(s.queues) >= maxDestinations {
		for key, q := range s.queues {
			if !q.active {
				delete(s.queues, key)
				break
			}
		}
	}
	if s.sources[to.from] == nil {
		s.sources[to.from] = &source{}
	}
	s.queues[to] = &queue{destination: to, source: s.sources[to.from]}
	return s.queues[to]
}

func (s *sender) countQueued(q *queue, change int) {
	s.queued += change
	q.source.queued += change
}

// offer has a queue wait for a worker.
func (s *sender) offer(q *queue) {
	q.active = true
	if time.Since(q.answered) < answersFor {
		s.trusted = append(s.trusted, q)
	} else {
		q.source.doubtful = append(q.source.doubtful, q)
	}
	s.wake()
	s.watch()
}

func (s *sender) wake() {
	select {
	case s.work <- struct{}{}:
	default:
	}
}

func (s *sender) hasWork() bool {
	return len(s.trusted) > 0 || s.nextDoubtful() != nil
}

// nextDoubtful picks, of the sources that may have another worker, the one with the fewest.
func (s *sender) nextDoubtful() (next *source) {
	for _, from := range s.sources {
		allowed := from.doubting == 0 || s.doubting < maxDoubtful
		if len(from.doubtful) > 0 && allowed && (next == nil || from.doubting < next.doubting) {
			next = from
		}
	}
	return next
}

// watch starts another worker if no write ends soon. Only a queue that waits behind
// another's write needs that, and a timer for every burst would cost more than its writes.
func (s *sender) watch() {
	if s.watching || s.writing == 0 || !s.hasWork() {
		return
	}
	s.watching = true
	before := s.written
	time.AfterFunc(stuckAfter, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.watching = false
		if !s.closeBy.IsZero() || s.queued == 0 {
			return
		}
		if s.written == before && s.hasWork() && s.workers < maxWorkers {
			s.workers++
			s.running.Go(s.addWorker)
		}
		s.watch()
	})
}

func (s *sender) addWorker() {
	if w, err := s.open(); err == nil {
		s.serve(w, true)
	} else {
		time.Sleep(time.Second) // it stays counted meanwhile, which spaces out the tries
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.workers--
}

func (s *sender) serve(w writer, spare bool) {
	defer w.Close()
	for {
		if s.sendQueue(w) {
			continue
		}
		s.mu.Lock()
		closed := !s.closeBy.IsZero()
		s.mu.Unlock()
		if closed {
			return
		}
		var tooIdle <-chan time.Time
		if spare {
			tooIdle = time.After(spareIdle)
		}
		select {
		case <-s.work:
		case <-tooIdle:
			return
		}
	}
}

// sendQueue sends up to a batch of the first waiting queue, and reports whether there was one.
func (s *sender) sendQueue(w writer) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.hasWork() {
		return false
	}
	var q *queue
	if len(s.trusted) > 0 {
		q, s.trusted = s.trusted[0], s.trusted[1:]
	} else {
		from := s.nextDoubtful()
		q, from.doubtful = from.doubtful[0], from.doubtful[1:]
		s.doubting++
		from.doubting++
		defer func() {
			s.doubting--
			from.doubting--
		}()
	}
	s.writing++
	s.watch()
	for range min(len(q.datagrams), Batch) {
		if !s.sendFirst(w, q) {
			s.drop(q)
			break
		}
	}
	s.writing--
	q.active = false
	if len(q.datagrams) > 0 {
		s.offer(q)
	} else {
		q.datagrams = nil
	}
	return true
}

// sendFirst lets go of the lock while it writes. It reports whether the rest are worth trying.
func (s *sender) sendFirst(w writer, q *queue) bool {
	if !s.closeBy.IsZero() && time.Now().After(s.closeBy) {
		return false
	}
	d := q.datagrams[0]
	q.datagrams = q.datagrams[1:]
	s.countQueued(q, -1)
	s.mu.Unlock()
	unreachable, err := writePatiently(w, d)
	s.pool.Put(d)
	s.mu.Lock()
	s.written++
	if err == nil {
		q.answered = time.Now()
		return true
	}
	q.answered = time.Time{}
	s.failed++
	return !unreachable
}

// writePatiently repeats a write that the kernel refuses because an earlier one
// with its transaction ID is in flight.
func writePatiently(w writer, d *Datagram) (unreachable bool, err error) {
	write := func() (done bool) {
		began := time.Now()
		err = w.Write(d)
		// A write that failed slowly was a neighbour that did not answer.
		unreachable = err != nil && time.Since(began) > time.Second/2
		return unreachable || !errors.Is(err, unix.EINVAL)
	}
	// Nearly every first write is the last, and must not pay for the loop.
	if !write() {
		pace := retry.Pace{First: 100 * time.Microsecond, Longest: time.Second / 8, Limit: time.Second / 4}
		pace.Until(context.Background(), write)
	}
	return unreachable, err
}

func (s *sender) drop(q *queue) {
	s.pool.Put(q.datagrams...)
	s.failed += len(q.datagrams)
	s.countQueued(q, -len(q.datagrams))
	q.datagrams = nil
}

func (s *sender) Close() {
	s.mu.Lock()
	s.closeBy = time.Now().Add(closeWait)
	for range s.workers {
		s.wake()
	}
	s.mu.Unlock()
	s.running.Wait()
}
