package pod

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// Offered is what a socket has brought along, before its first bytes. It is the core's
// until Ready.Released has it.
type Offered struct {
	Conn   ConnID
	Shared *podqueue.Shared
}

func (in Offered) apply(p *Pod) { p.conns[in.Conn].offered = in.Shared }

// releaseOffer follows the hello, or the end of a socket that has had none.
func (p *Pod) releaseOffer(c *conn) {
	if c.offered != nil {
		host{p}.Release(c.offered)
		c.offered = nil
	}
}

func (p *Pod) connectQueue(c *conn, h *podproto.Hello) error {
	switch known := p.queued.Knows(h.Token); {
	// A process may have closed its own copies.
	case c.offered == nil && !p.queued.HasMemory(h.Token):
		return cm.ErrInvalid.With("the hello came without a datagram socket and a memfd of %d bytes that is sealed against shrinking", podqueue.Size)
	case !known && h.Resume:
		return errNoRecord
	case !known && len(p.scopes) == 0:
		return errNoAttachment
	}
	if h.OutOfReach && c.offered != nil {
		c.offered.Recoverable, c.offered.EventsLost = false, true
	}
	c.stream = p.queued.Connect(h, c.process, c.offered, func() { p.markWritable(c) })
	c.offered = nil
	return nil
}

// MissingQueues lists, after Restore, the queues whose memory is to be taken back, by
// their tokens. Answer with Recovered before the next Ready.
func (p *Pod) MissingQueues() map[podproto.Token]podqueue.Missing { return p.queued.Missing() }

// Recovered is what a process had shared with the last agent.
type Recovered struct {
	Queue  podproto.Token
	Shared *podqueue.Shared
}

func (in Recovered) apply(p *Pod) { p.queued.Recover(in.Queue, in.Shared) }

// HasQueued reports that ReadQueues has work, which no socket will announce.
func (p *Pod) HasQueued() bool { return p.queued.IsBusy() }

// ReadQueues runs the commands that have been queued while the agent was awake.
type ReadQueues struct{}

func (ReadQueues) apply(p *Pod) { p.queued.Read() }

// SendEvents comes after Ready's records have been stored, and before Write.
func (p *Pod) SendEvents(deliver podqueue.Deliver) {
	const retryAfter = 20 * time.Millisecond
	if p.queued.Send(deliver) {
		p.arm(queueTimer, retryAfter)
	}
}

// followPlenty takes back the promises of room when the quotas come near.
func (p *Pod) followPlenty() {
	const spare, spareMemory = 1024, 1 << 20
	ids, _ := p.ids.Usage()
	endpoints := p.cm.Usage().Endpoints
	plenty := max(ids, endpoints)+spare <= p.cfg.CM.MaxEndpoints/2 &&
		p.cfg.Budget.CheckEndpoints(endpoints+spare) == nil && p.cfg.Budget.HasMemory(p.footprint()+spareMemory)
	if p.hasPlenty && !plenty {
		p.queued.Revoke()
	}
	p.hasPlenty = plenty
}

func (h host) HasPlenty() bool { return h.pod.hasPlenty }

func (h host) WouldConnect(a *cep.Admission) bool {
	s := h.pod.linkedScope(a.Port)
	if s == nil || !h.pod.hasPlenty {
		return false
	}
	a.Foreign = a.PKey.Partition() != s.link.Granted.Partition()
	return (!a.Foreign || s.link.Ethernet) && h.pod.judge(s, *a) == nil
}

func (h host) AddClient(record session.Record) error {
	if h.pod.byToken[record.Token] != nil {
		return cm.ErrInvalid.With("another client has the token")
	}
	if err := h.pod.queued.Check(&record); err != nil {
		return err
	}
	if err := h.pod.CheckMemory(); err != nil {
		return err
	}
	_, err := h.pod.newClient(record)
	return err
}

func (h host) Unused(owner cep.Owner) { h.pod.markAbsent(h.pod.clients[owner]) }

func (h host) Ran() {
	h.pod.ready.Requests++
	h.pod.followRequest()
}

func (h host) Release(shared *podqueue.Shared) {
	h.pod.ready.Released = append(h.pod.ready.Released, shared)
}
