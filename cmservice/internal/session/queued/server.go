// Package queued serves the preload library. The library queues the commands that it
// knows will succeed in memory that it shares with the agent, and waits only for the
// others. Events go to it as datagrams. Package ucma runs the commands and says which
// may be queued; docs/pod-protocol.md has the protocol. It does no I/O.
package queued

import (
	"fmt"
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// Host is what a Server needs from its pod.
type Host interface {
	session.Host
	ucma.Host
	// AddClient calls Server.Open, unless the pod may not have another client.
	AddClient(session.Record) error
	// Unused says that a channel is no longer in use, and may be gone.
	Unused(cep.Owner)
	// Ran follows each call. The next must find every channel up to date.
	Ran()
	// HasPlenty reports that the quotas are far enough away for room to be promised.
	HasPlenty() bool
	// Release says that the server will not touch what a process has shared again.
	Release(*podqueue.Shared)
}

// Server has one pod's queues.
type Server struct {
	ids  *ucma.Space
	host Host

	// queues are oldest first.
	queues   []*queue
	channels map[cep.Owner]*Channel
	byToken  map[podproto.Token]*Channel
	// dirty have something to store or to send in this turn, and busy something to read in the next.
	dirty, busy []*queue
	// closing means that a channel has been released in this turn, and still has its ports.
	closing bool
	// offered counts the events that may be in event sockets.
	offered int
	// promised is the sum of the queues' credit.
	promised int
	// reservations counts the queues that have one.
	reservations int

	result                   ucma.Result
	grant                    podqueue.Grant
	scratch, calls, outgoing []byte
	delivery                 podqueue.Delivery
}

// NewServer makes a server without queues or IDs.
func NewServer(cfg ucma.Config, manager *cep.Manager, table *ports.Table, host Host, rand cep.Rand) *Server {
	s := &Server{host: host, channels: map[cep.Owner]*Channel{}, byToken: map[podproto.Token]*Channel{}}
	s.ids = ucma.New(cfg, manager, table, host, s, rand)
	return s
}

// IDs are those of all the pod's channels.
func (s *Server) IDs() *ucma.Space { return s.ids }

// Pending implements ucma.Sessions.
func (s *Server) Pending(owner cep.Owner) { s.host.MarkDirty(owner) }

func (s *Server) queue(token podproto.Token) *queue {
	if i := slices.IndexFunc(s.queues, func(q *queue) bool { return q.token == token }); i >= 0 {
		return s.queues[i]
	}
	return nil
}

// Knows reports whether a token is a queue's.
func (s *Server) Knows(token podproto.Token) bool { return s.queue(token) != nil }

// HasMemory reports whether a token is that of a queue which has its memory.
func (s *Server) HasMemory(token podproto.Token) bool {
	q := s.queue(token)
	return q != nil && q.shared != nil
}

// Connect takes a process's socket, and what the process has shared. That may be nil if HasMemory.
func (s *Server) Connect(h *podproto.Hello, process nodeapi.Process, shared *podqueue.Shared, hasOutput func()) session.Stream {
	q := s.queue(h.Token)
	if q == nil {
		q = &queue{server: s, token: h.Token, record: record{keeper: h.Keeper}}
		s.queues = append(s.queues, q)
	}
	c := &conn{queue: q, process: process, hasOutput: hasOutput}
	q.conns = append(q.conns, c)
	if shared != nil {
		s.Recover(h.Token, shared)
	}
	q.markBusy()
	return c
}

// Recover gives a queue its memory, unless it has that and no event is lost.
func (s *Server) Recover(token podproto.Token, shared *podqueue.Shared) {
	q := s.queue(token)
	if q == nil || (q.shared != nil && !shared.EventsLost) {
		s.host.Release(shared)
		return
	}
	if q.shared != nil {
		s.host.Release(q.shared)
	}
	q.attach(shared)
}

// Restore loads the queues. Their channels follow, by Open.
func (s *Server) Restore(records *journal.Records) error {
	for _, token := range slices.Sorted(maps.Keys(records[journal.Queue])) {
		q := &queue{server: s, token: podproto.Token(token), saved: true}
		c := codec.Reader(records[journal.Queue][token])
		q.record.walk(&c)
		if c.Err() != nil {
			return fmt.Errorf("queue %x is damaged", token)
		}
		q.record.reply = slices.Clone(q.record.reply)
		s.queues = append(s.queues, q)
		q.markDirty() // one without channels then goes
	}
	return nil
}

// RestoreIDs follows the restoring of the sessions, and of cep.
func (s *Server) RestoreIDs(records *journal.Records) error {
	if err := s.ids.Restore(records); err != nil {
		return err
	}
	for _, q := range s.queues {
		s.ids.SkipNumbers(q.record.lastNumber)
	}
	return nil
}

// Check says why a record cannot be opened, or is nil.
func (s *Server) Check(r *session.Record) error {
	q := s.queue(r.Queue)
	if q == nil || r.Slot >= podqueue.Slots || int(r.Slot) < len(q.slots) && q.slots[r.Slot] != nil {
		return cm.ErrLimit.With("the process's queue has no room for the channel")
	}
	return nil
}

// Open makes a session of a record that Check has passed.
func (s *Server) Open(owner cep.Owner, record session.Record) *Channel {
	q := s.queue(record.Queue)
	c := &Channel{queue: q, owner: owner, record: record}
	for len(q.slots) <= int(record.Slot) {
		q.slots = append(q.slots, nil)
	}
	q.slots[record.Slot], s.channels[owner], s.byToken[record.Token] = c, c, c
	q.channels++
	return c
}

// Missing lists the queues that have no memory.
func (s *Server) Missing() map[podproto.Token]podqueue.Missing {
	missing := map[podproto.Token]podqueue.Missing{}
	for _, c := range s.channels {
		if c.queue.shared == nil {
			queue := missing[c.queue.token]
			queue.PID = c.record.Process.PID
			queue.Channels = append(queue.Channels, c.record.Token)
			missing[c.queue.token] = queue
		}
	}
	return missing
}

// Invalidate ends the rules and answers that a channel's IDs have been granted, but for the lasting ones.
func (s *Server) Invalidate(owner cep.Owner) {
	if c := s.channels[owner]; c != nil && c.queue.shared != nil {
		c.version = c.memory().Version.Add(1)
	}
}

// Revoke ends every grant.
func (s *Server) Revoke() {
	for _, q := range s.queues {
		if q.shared != nil {
			q.revoke()
		}
	}
}

// Removed implements ucma.Sessions.
func (s *Server) Removed(owner cep.Owner, serial ucma.EventSerial) {
	if c := s.channels[owner]; c != nil && c.offered > 0 && serial <= c.lastOffered {
		c.withdraw()
	}
}

// IsBusy reports that Read has work.
func (s *Server) IsBusy() bool { return len(s.busy) > 0 }

// Read reads the queues that are known to have something.
func (s *Server) Read() {
	busy := s.busy
	s.busy = nil
	for _, q := range busy {
		q.isBusy = false
		q.read()
	}
}

// Poll has Read look at the queues whose process may be unable to wake the agent.
func (s *Server) Poll() {
	for _, q := range s.queues {
		if len(q.conns) == 0 || q.stalled {
			q.markBusy()
		}
	}
}

// CollectTaken drops the events that programs have had, which otherwise waits for their next call.
func (s *Server) CollectTaken() {
	for _, q := range s.queues {
		q.collectTaken()
	}
}

// Flush ends a turn, after the sessions' own Flush.
func (s *Server) Flush() {
	for _, q := range s.dirty {
		q.flush()
	}
}

// Send tells the libraries of the turn, once the journal has it. If it reports a
// stall, Poll must follow in a while.
func (s *Server) Send(deliver podqueue.Deliver) (stalled bool) {
	dirty := s.dirty
	s.dirty, s.closing = nil, false
	for _, q := range dirty {
		q.isDirty = false
		if q.shared != nil {
			q.send(deliver)
			stalled = stalled || q.stalled
		}
	}
	return stalled
}

func (s *Server) bufferSize() int { return cap(s.calls) + cap(s.outgoing) }

// HasLargeBuffers asks for DropBuffers in a while, so that a burst does not leave an idle pod with them.
func (s *Server) HasLargeBuffers() bool { return s.bufferSize() > 16<<10 }

// DropBuffers only costs the next turn some allocations.
func (s *Server) DropBuffers() { s.calls, s.outgoing, s.delivery = nil, nil, podqueue.Delivery{} }

// SaveAll stores every queue again.
func (s *Server) SaveAll() {
	for _, q := range s.queues {
		q.save()
	}
}

// Queues counts them. Each costs the agent a descriptor.
func (s *Server) Queues() int { return len(s.queues) }

// Footprint estimates the bytes that the server holds, or has promised.
func (s *Server) Footprint() int {
	const eachPromisedID, eachDatagram = 270, 2560
	const eachQueue = podqueue.RingSize + podqueue.RulesSize
	return len(s.queues)*eachQueue + s.promised*eachPromisedID + s.offered*eachDatagram + s.bufferSize() + s.ids.Footprint()
}
