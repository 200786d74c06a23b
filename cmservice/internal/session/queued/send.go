package queued

import (
	"encoding/binary"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// Once DESTROY_ID has begun, no new event of that ID may make the descriptor readable:
// it could wake a thread that then finds nothing to read. So each side writes before it
// reads. The agent announces events and then looks for destroys, and the library names
// the ID and then looks at what is announced. At least one sees the other. The agent then
// holds the event back, or the library sees to it that the event is taken or withdrawn.

const (
	// maxOffered bounds a process's unread datagrams, beyond one for each channel.
	maxOffered = 2 * podqueue.Window
	// smallWindow fits an event socket that is not connected to the sender: Linux queues ten datagrams there.
	smallWindow = 4
)

func (q *queue) send(deliver podqueue.Deliver) {
	m := q.shared.Memory
	m.Head.Store(q.record.head)
	if q.block != 0 {
		m.NextBlock.Store(uint32(q.block))
		q.block = 0
	}
	room := maxOffered
	for _, c := range q.active {
		room -= c.offered
	}
	hasNew := false
	for _, c := range q.active {
		room -= c.announce(room)
		hasNew = hasNew || c.announced > c.sent
	}
	var destroyed map[ucma.IDNumber]bool
	if hasNew {
		destroyed = q.pendingDestroys()
	}
	q.stalled = false
	for _, c := range q.active {
		c.send(destroyed, deliver)
	}
	q.active = slices.DeleteFunc(q.active, func(c *Channel) bool {
		c.isActive = c.Unread() > 0
		return !c.isActive
	})
	q.sleep()
}

// sleep asks to be woken, and then looks once more for what came before that.
func (q *queue) sleep() {
	m := q.shared.Memory
	m.Asleep.Store(1)
	wakes := func(c *Channel) bool {
		return c.offered > 0 && podqueue.Reached(c.memory().Taken.Load(), c.wakeAt)
	}
	if q.isBusy || m.Tail.Load() != q.record.head || slices.ContainsFunc(q.active, wakes) {
		m.Asleep.Store(0)
		q.markBusy()
	}
}

// pendingDestroys has the IDs whose DESTROY_ID has begun and has yet to run. It is nil if there are none.
func (q *queue) pendingDestroys() (destroyed map[ucma.IDNumber]bool) {
	add := func(number ucma.IDNumber) {
		if number == 0 {
			return
		}
		if destroyed == nil {
			destroyed = map[ucma.IDNumber]bool{}
		}
		destroyed[number] = true
	}
	// A destroy goes from Destroying to the ring, so in this order it cannot be missed.
	for _, c := range q.active {
		add(ucma.IDNumber(c.memory().Destroying.Load()))
	}
	s := q.server
	s.calls, _ = q.shared.Memory.AppendQueued(s.calls[:0], q.record.head)
	for frame, rest, _ := podproto.Next(s.calls); frame != nil; frame, rest, _ = podproto.Next(rest) {
		_, written, _ := parseCall(frame)
		add(ucma.Destroys(written))
	}
	return destroyed
}

// announce returns how much of the queue's room it has used.
func (c *Channel) announce(room int) (used int) {
	m, window := c.memory(), podqueue.Window
	if !c.queue.shared.Recoverable {
		window = smallWindow
	}
	m.FirstValid.Store(c.record.Taken)
	c.announced = max(c.offered, min(c.Unread(), window, max(c.offered+room, 1)))
	if c.announced > c.offered {
		for index, event := range c.events(c.offered, c.announced) {
			m.IDs[c.number(index)%podqueue.Window].Store(uint32(event.About()))
		}
	}
	m.Announced.Store(c.number(c.announced))
	return c.announced - c.offered
}

// events lists those from one index of the queue to before another.
func (c *Channel) events(from, to int) func(yield func(int, ucma.Waiting) bool) {
	return func(yield func(int, ucma.Waiting) bool) {
		index := 0
		for event := range c.queue.server.ids.Waiting(c.owner) {
			if index >= to || index >= from && !yield(index, event) {
				return
			}
			index++
		}
	}
}

func (c *Channel) send(destroyed map[ucma.IDNumber]bool, deliver podqueue.Deliver) {
	q, m := c.queue, c.memory()
	if c.announced > c.sent {
		d := c.prepare(destroyed)
		m.Sending.Store(c.number(max(c.offered, c.sent+len(d.Events))))
		sent, gone := deliver(d)
		c.sent += sent
		c.setOffered(max(c.offered, c.sent))
		q.stalled = q.stalled || sent < len(d.Events) && !gone
		// The program has closed it without the library's knowledge.
		if gone && !c.record.Released {
			c.isGone = true
			q.markBusy()
		}
	}
	m.Sent.Store(c.number(c.sent))
	m.Sending.Store(c.number(c.offered))
	m.Announced.Store(c.number(c.offered))
	c.wakeAt = c.number(c.wakeAfter())
	m.WakeAt.Store(c.wakeAt)
}

// prepare stops at the first event of an ID that is about to be destroyed.
func (c *Channel) prepare(destroyed map[ucma.IDNumber]bool) *podqueue.Delivery {
	q, s := c.queue, c.queue.server
	d := &s.delivery
	// Withdrawn events can double what is unread, for a moment.
	*d = podqueue.Delivery{From: q.shared, To: c.record.Token, Events: d.Events[:0], Room: 2*maxOffered + q.channels}
	w := codec.Writer(s.outgoing[:0])
	for index, event := range c.events(c.sent, c.announced) {
		if destroyed[event.About()] {
			break
		}
		start := len(w.Buf)
		w.Buf = binary.LittleEndian.AppendUint32(w.Buf, c.number(index))
		w.Array(event.Bytes())
		s.ids.GrantWith(event, &s.grant)
		c.writeGrant(&w)
		d.Events = append(d.Events, w.Buf[start:])
	}
	s.outgoing = w.Buf
	return d
}

// wakeAfter is how many events the program may take before the agent must hear of it.
func (c *Channel) wakeAfter() int {
	// The next agent would have only the journal to say what has been taken.
	if !c.queue.shared.Recoverable {
		return 1
	}
	count := c.offered + 1
	if c.Unread() > c.offered {
		count = max(c.offered/2, 1)
	}
	for index, event := range c.events(0, count) {
		if c.queue.server.ids.CrowdsBacklog(event) {
			return index + 1
		}
	}
	return count
}
