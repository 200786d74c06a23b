package queued

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// Channel is one event channel's session.
//
// An event stays in ucma's queue, and in the journal, until the memory shows that the
// program has taken it. The first one there has the number record.Taken.
type Channel struct {
	queue  *queue
	owner  cep.Owner
	record session.Record
	// saved means that the journal has the record as it is.
	saved bool
	// offered counts the first events that may be in the event socket, and sent those that
	// certainly have been. The two differ only after a restart.
	offered, sent int
	lastOffered   ucma.EventSerial
	// announced counts the first events that Channel.IDs has, while they are being sent.
	announced int
	// version and wakeAt are what the agent has written to the memory.
	version, wakeAt uint32
	// isGone means that a send has found no event socket.
	isGone bool
	// isActive means that queue.active has it.
	isActive bool
	// signalled means that the library has been asked to come back with its memory.
	signalled bool
}

func (c *Channel) memory() *podqueue.Channel { return &c.queue.shared.Memory.Channels[c.record.Slot] }

// number is that of the event at an index of the queue.
func (c *Channel) number(index int) uint32 { return c.record.Taken + uint32(index) }

func (c *Channel) markUnsaved() {
	c.saved = false
	c.queue.server.host.MarkDirty(c.owner)
}

// start clears what the slot's last channel has left.
func (c *Channel) start() {
	*c.memory() = podqueue.Channel{}
	c.memory().Token.Store(uint64(c.record.Token))
	c.markUnsaved()
}

// resume finds out which events the last agent had sent.
func (c *Channel) resume() {
	m := c.memory()
	countTo := func(number uint32) int {
		return min(max(int(int32(number-c.record.Taken)), 0), c.Unread(), podqueue.Window)
	}
	c.setOffered(countTo(m.Sending.Load()))
	c.sent = min(countTo(m.Sent.Load()), c.offered)
	if c.queue.shared.EventsLost {
		c.sent = min(countTo(m.Taken.Load()), c.sent)
	}
	c.version = m.Version.Load()
	m.Repeated.Store(c.number(c.offered))
	c.activate()
}

func (c *Channel) setOffered(count int) {
	s := c.queue.server
	s.offered += count - c.offered
	c.offered = count
	for event := range s.ids.Waiting(c.owner) {
		if count == 0 {
			break
		}
		c.lastOffered = event.Serial()
		count--
	}
}

func (c *Channel) activate() {
	if !c.isActive {
		c.isActive = true
		c.queue.active = append(c.queue.active, c)
	}
	c.queue.markDirty()
}

func (c *Channel) collectTaken() {
	taken := c.memory().Taken.Load()
	if podqueue.Reached(c.record.Taken, taken) {
		return
	}
	// The library is further ahead only if the journal had fallen behind, on a full disk.
	count := min(int(taken-c.record.Taken), c.offered)
	c.queue.server.ids.Taken(c.owner, count)
	c.queue.server.offered -= count
	c.record.Taken, c.offered, c.sent = taken, c.offered-count, max(c.sent-count, 0)
	c.markUnsaved()
}

// withdraw follows the removal of an event that may be in the event socket. All those
// there become invalid, and the others are sent again under new numbers. The library is
// waiting for a reply at this point, so the program cannot take one of them meanwhile.
func (c *Channel) withdraw() {
	c.record.Taken, c.sent = c.number(c.offered), 0
	c.setOffered(0)
	c.markUnsaved()
}

// writeGrant completes Server.grant, and writes it.
func (c *Channel) writeGrant(w *codec.Coder) {
	q, g := c.queue, &c.queue.server.grant
	g.Seq, g.Generation, g.Version = q.record.seq, q.generation, c.version
	if !q.shared.Recoverable {
		g.Rules = g.Rules[:0]
	}
	g.Walk(w)
}

// release leaves the channel open while anything else holds its event socket, such as a forked child.
func (c *Channel) release() {
	c.record.Released = true
	c.markUnsaved()
	c.queue.server.closing = true
	c.queue.server.host.Unused(c.owner)
}

// InUse implements session.Session.
func (c *Channel) InUse() bool { return !c.record.Released && len(c.queue.conns) > 0 }

// Deliver implements session.Session.
func (c *Channel) Deliver(ev *cm.Event, _ string) { c.queue.server.ids.Deliver(ev) }

// Unread implements session.Session.
func (c *Channel) Unread() int { return c.queue.server.ids.Queued(c.owner) }

// Flush implements session.Session.
func (c *Channel) Flush() {
	if !c.saved {
		c.SaveAll()
	}
	c.activate()
	if c.queue.shared == nil && c.Unread() > 0 && !c.signalled {
		c.signalled = true
		c.queue.server.host.Signal(c.record.Token)
	}
}

// SaveAll implements session.Session.
func (c *Channel) SaveAll() {
	s := c.queue.server
	s.scratch, c.saved = c.record.Save(s.host, c.owner, s.scratch), true
}

// Close implements session.Session.
func (c *Channel) Close() {
	q, s := c.queue, c.queue.server
	if q.shared != nil {
		c.memory().Token.Store(0)
	}
	c.setOffered(0)
	s.host.Store(journal.Session, uint64(c.owner), nil)
	s.ids.DiscardEvents(c.owner)
	delete(s.channels, c.owner)
	delete(s.byToken, c.record.Token)
	q.slots[c.record.Slot] = nil
	q.channels--
	q.active = slices.DeleteFunc(q.active, func(other *Channel) bool { return other == c })
	q.markDirty()
}

// attach starts to use memory that an earlier agent may have used.
func (q *queue) attach(shared *podqueue.Shared) {
	q.shared = shared
	if q.record.lastNumber != 0 {
		// The ring may have calls that use the numbers which that agent gave out.
		q.setCredit(maxCredit)
	}
	q.revoke()
	for _, c := range q.slots {
		if c != nil {
			c.resume()
		}
	}
	q.markDirty()
	q.markBusy()
}
