package queued

import (
	"bytes"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// maxCredit is the block of numbers that a library is using, and the next.
const maxCredit = 2 * podqueue.Block

// queue is what one process has for all its channels. A forked child shares it.
type queue struct {
	server *Server
	token  podproto.Token
	record record
	// saved means that the journal has the record as it is.
	saved bool
	// shared is nil from a restart until the memory has been taken back.
	shared *podqueue.Shared
	conns  []*conn

	// slots has the channels, with gaps, and channels counts them.
	slots    []*Channel
	channels int
	// active has the channels with events, or with news for their memory.
	active []*Channel

	// generation and rulesUsed are what the agent has written to the memory.
	generation uint32
	rulesUsed  int
	// block is the first of the numbers to give the library once the journal has them, or zero.
	block ucma.IDNumber
	// credit is how many IDs the library has been promised room for.
	credit   int
	reserved reservation

	// isDirty and isBusy mean that Server.dirty and Server.busy have it.
	isDirty, isBusy bool
	// stalled means that an event could not be sent.
	stalled bool
}

// record is a queue as the journal has it.
type record struct {
	keeper podproto.Token
	// head counts the bytes of the ring that have been run, and seq is the last call's.
	head, seq uint32
	// lastNumber ends the last block.
	lastNumber ucma.IDNumber
	// reply is the errno and the response of the last call. It is empty if that was queued.
	reply []byte
}

// walk is the stored format. A change to it needs a new journal version.
func (r *record) walk(c *codec.Coder) {
	codec.Int(c, &r.keeper)
	codec.Int(c, &r.head)
	codec.Int(c, &r.seq)
	codec.Int(c, &r.lastNumber)
	c.Bytes(&r.reply)
}

func (q *queue) save() {
	s := q.server
	c := codec.Writer(s.scratch[:0])
	q.record.walk(&c)
	s.scratch, q.saved = c.Buf, true
	s.host.Store(journal.Queue, uint64(q.token), c.Buf)
}

func (q *queue) setCredit(credit int) {
	q.server.promised += credit - q.credit
	q.credit = credit
}

func (q *queue) markDirty() {
	if !q.isDirty {
		q.isDirty = true
		q.server.dirty = append(q.server.dirty, q)
	}
}

func (q *queue) markBusy() {
	if !q.isBusy && q.shared != nil {
		q.isBusy = true
		q.server.busy = append(q.server.busy, q)
	}
}

func (q *queue) revoke() {
	m := q.shared.Memory
	q.block = 0
	m.NextBlock.Store(0)
	q.generation = m.Generation.Add(1)
	q.resetRules()
}

func (q *queue) resetRules() {
	m := q.shared.Memory
	q.rulesUsed = 0
	m.RulesUsed.Store(0)
	m.RulesVersion.Add(1)
	q.addRules(ucma.NewIDRules())
}

// addRules gives none if a restart would leave queued commands out of the agent's reach.
func (q *queue) addRules(rules []byte) {
	m := q.shared.Memory
	if !q.shared.Recoverable || bytes.Contains(m.Rules[:q.rulesUsed], rules) {
		return
	}
	if q.rulesUsed+len(rules) > podqueue.RulesSize {
		q.resetRules()
	}
	q.rulesUsed += copy(m.Rules[q.rulesUsed:], rules)
	m.RulesUsed.Store(uint32(q.rulesUsed))
}

func (q *queue) flush() {
	s := q.server
	if len(q.conns) == 0 && q.channels == 0 {
		q.remove()
		return
	}
	if q.shared != nil && q.shared.Recoverable && q.shared.Memory.NextBlock.Load() == 0 && s.host.HasPlenty() {
		q.block = s.ids.ReserveNumbers(podqueue.Block)
		q.setCredit(min(q.credit+podqueue.Block, maxCredit))
		q.record.lastNumber, q.saved = q.block+podqueue.Block-1, false
	}
	if !q.saved {
		q.save()
	}
}

func (q *queue) remove() {
	s := q.server
	s.queues = slices.DeleteFunc(s.queues, func(other *queue) bool { return other == q })
	s.host.Store(journal.Queue, uint64(q.token), nil)
	q.setCredit(0)
	q.unreserve()
	if q.shared != nil {
		s.host.Release(q.shared)
		q.shared = nil
	}
}
