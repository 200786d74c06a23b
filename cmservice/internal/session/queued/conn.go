package queued

import (
	"encoding/binary"
	"slices"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// conn is one process's socket, which has one call at a time.
type conn struct {
	queue     *queue
	process   nodeapi.Process
	hasOutput func()
	// pending is the frame that waits for its reply, or empty.
	pending []byte
	out     []byte
	// owner is the channel of the last call.
	owner cep.Owner
}

func (c *conn) Owner() cep.Owner { return c.owner }

func (c *conn) Output() []byte { return c.out }

func (c *conn) Wrote(n int) { c.out = c.out[:copy(c.out, c.out[n:])] }

// Handle takes a call, or the empty frame that wakes the agent.
func (c *conn) Handle(frame []byte) error {
	if len(frame) > 0 {
		// A library reads each reply before it makes its next call.
		if _, _, err := parseCall(frame); err != nil || len(c.pending)+len(c.out) > 0 {
			return podproto.ErrFrame
		}
		c.pending = append(c.pending, frame...)
	}
	c.queue.read()
	return nil
}

// Close first runs what the process has queued, such as a disconnect just before its exit.
func (c *conn) Close() {
	q := c.queue
	q.conns = slices.DeleteFunc(q.conns, func(other *conn) bool { return other == c })
	q.readRing()
	for _, channel := range q.slots {
		if channel == nil {
			continue
		}
		// A forked child that dies in a destroy must not hold its parent's events back.
		channel.memory().Destroying.Store(0)
		if !channel.InUse() {
			q.server.host.Unused(channel.owner)
		}
	}
}

// read runs the queued calls, and then those that a process waits for.
func (q *queue) read() {
	if q.shared == nil {
		return
	}
	q.readRing()
	for _, c := range q.conns {
		c.runPending()
	}
}

func (c *conn) runPending() {
	q, s := c.queue, c.queue.server
	if len(c.pending) == 0 {
		return
	}
	// The call may want a port that the closed channel gives up at the end of this turn.
	if s.closing {
		q.markBusy()
		return
	}
	call, written, _ := parseCall(c.pending) // Handle has checked it
	s.result.Reset()
	if call.Seq != q.record.seq || len(q.record.reply) == 0 {
		c.run(&call, written)
		q.record.seq, q.saved = call.Seq, false
		q.record.reply = append(append(q.record.reply[:0], byte(s.result.Errno)), s.result.Response...)
	}
	c.pending = c.pending[:0]
	c.reply(q.channel(call.Channel), call.Argument == podproto.TakesReservation)
	s.host.Ran()
}

func (c *conn) run(call *podproto.Call, written []byte) {
	s, channel := c.queue.server, c.queue.channel(call.Channel)
	switch {
	case call.Kind == podproto.OpenChannel:
		c.open(call.Channel)
	case channel == nil:
		s.result.Errno = unix.ENODEV
	case call.Kind == podproto.CloseChannel:
		channel.release()
	case call.Kind == podproto.Sync:
		if log := s.host.Debug(); log != nil {
			log.Debug("wait for the queue", zap.Uint32("client", uint32(channel.owner)), zap.Uint32("seq", call.Seq), zap.Bool("queued", false))
		}
	default:
		s.execute(channel, call, written)
	}
}

func (s *Server) execute(c *Channel, call *podproto.Call, written []byte) {
	var from cep.Owner
	if old := s.byToken[podproto.Token(call.Argument)]; old != nil {
		from = old.owner
		// A forked child can move an ID from its parent's queue to its own.
		if old.queue != c.queue && old.queue.shared != nil {
			old.queue.readRing()
		}
	}
	s.ids.Execute(c.owner, from, written, &s.result)
	s.logCommand(c, call, written, false)
	if len(s.result.Rule) > 0 {
		c.queue.addRules(s.result.Rule)
	}
}

func (c *conn) open(token podproto.Token) {
	q, result := c.queue, &c.queue.server.result
	slot := slices.Index(q.slots, nil)
	if slot < 0 {
		slot = len(q.slots)
	}
	err := q.server.host.AddClient(session.Record{Token: token, Dialect: podproto.Queued, Process: c.process,
		Keeper: q.record.keeper, Queue: q.token, Slot: uint16(slot)})
	if err != nil {
		result.Errno, result.Response = unix.ENODEV, append(result.Response, podproto.FailureOf(err).Detail...)
		return
	}
	q.slots[slot].start()
	w := codec.Writer(binary.LittleEndian.AppendUint32(result.Response, uint32(slot)))
	w.Bool(&q.shared.Recoverable)
	result.Response = w.Buf
}

// reply has no grant if it is a repeated one.
func (c *conn) reply(channel *Channel, takesReservation bool) {
	q, s := c.queue, c.queue.server
	errno, response := q.record.reply[0], q.record.reply[1:]
	w, at := podproto.Begin(c.out)
	codec.Int(&w, &errno)
	w.Bytes(&response)
	c.owner = 0
	if channel != nil {
		c.owner = channel.owner
	}
	if s.result.Subject != 0 {
		s.ids.Grant(s.result.Subject, &s.grant)
		if s.result.MayReserve && takesReservation {
			q.reserveLike(s.result.Subject)
		}
		channel.writeGrant(&w)
	}
	c.out = podproto.End(&w, at)
	c.hasOutput()
}
