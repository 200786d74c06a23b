package pod

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// HasReady reports whether there has been an input since Advance.
func (p *Pod) HasReady() bool { return p.stepped }

// Ready ends the turn. Only SendEvents, Write and Advance may follow it.
func (p *Pod) Ready() *Ready {
	p.passOnAll()
	p.collectEndings()
	for i := range p.cm.Ready.Queries {
		query := &p.cm.Ready.Queries[i]
		p.approvals.approveDatagrams(query.Admission, &query.Route)
		p.reporter.datagramsAllowed(query.Admission, query.Owner)
	}
	for _, slot := range p.cm.Changed() {
		p.collectEndpoint(slot)
	}
	p.followCarrier()
	p.cm.Advance()
	p.carrier.EndTurn()
	p.sessions.delivered = 0
	p.clients.flushChanged()
	if p.queued.Queues() > 0 {
		p.quotas.followPlenty()
		p.queued.Flush()
	}
	p.ids.EndTurn()
	p.turn.ready.KernelOps = p.carrier.TakeOps()
	p.turn.ready.History = p.history.TakeReady()
	p.armPeerTimer()
	p.quotas.followMemory()
	return &p.turn.ready
}

// Advance says that Ready has been dealt with.
func (p *Pod) Advance() {
	r := &p.turn.ready
	for _, id := range r.Closed {
		delete(p.conns.all, id)
	}
	r.Records.Reset()
	*r = Ready{Records: r.Records, IDs: emptied(r.IDs), Approvals: emptied(r.Approvals), Packets: emptied(r.Packets),
		Writable: emptied(r.Writable), Signals: emptied(r.Signals), Flows: emptied(r.Flows)}
	p.reporter.flows.endTurn()
	p.stepped = false
	p.quotas.report()
}

// passOnAll passes on cep's events and datagrams, each of which can cause more of both.
func (p *Pod) passOnAll() {
	for again := true; again; {
		p.sessions.deliverEvents()
		for p.sessions.evictSlowestClient() {
			p.sessions.deliverEvents()
		}
		hasDatagrams := p.carrier.Dispatch()
		p.followCarrier()
		again = hasDatagrams || p.sessions.delivered < len(p.cm.Ready.Events)
	}
}

// followCarrier hands on what the carrier has left.
func (p *Pod) followCarrier() {
	r := &p.carrier.Ready
	for i := range r.Send {
		p.wire.send(&r.Send[i])
	}
	for _, failure := range r.Failures {
		p.reporter.failed(failure)
	}
	for i := range r.Joins {
		p.admissions.joined(&r.Joins[i])
	}
	for _, owner := range r.Listening {
		p.conns.retryHeldBack(owner)
	}
	p.carrier.Advance()
}

// collectEndings tells the history of the turn's endings and set-ups.
func (p *Pod) collectEndings() {
	ready := &p.cm.Ready
	for i := range ready.Ended {
		ended := &ready.Ended[i]
		p.revocations.correct(ended)
		p.reporter.ended(ended)
		if ended.Outcome == cep.Unanswered {
			p.router.doubt(ended)
		}
	}
	p.scopes.removed = nil
	p.history.SetUp(ready.Setups, ready.DelegatedSetups)
}

// collectEndpoint takes a slot that has changed.
func (p *Pod) collectEndpoint(slot cep.Slot) {
	p.carrier.Follow(slot)
	p.native.Follow(slot)
	p.saveEndpoint(slot)
	p.published.follow(slot)
	p.revocations.follow(slot)
	p.approvals.follow(slot)
	if !p.quotas.overhead.Watched && p.cfg.debug == nil {
		return
	}
	snap, _ := p.cm.Inspect(slot)
	if snap.Info.LocalID == 0 {
		return
	}
	if p.quotas.overhead.Watched {
		p.turn.ready.Changes = append(p.turn.ready.Changes, p.reporter.sight(&snap))
	}
	if p.cfg.debug != nil {
		p.cfg.debug.Debug("state", zap.String("id", nodeapi.ConnID(snap.Info.LocalID)), zap.Stringer("state", snap.Info.State))
	}
}

// SendEvents comes after Ready's records have been stored, and before Write.
func (p *Pod) SendEvents(deliver podqueue.Deliver) {
	const retryAfter, keepBuffersFor, keepPortsFor = 20 * time.Millisecond, time.Second, time.Second / 2
	if p.queued.Send(deliver) {
		p.turn.arm(queueTimer, retryAfter)
	}
	if p.queued.HasLargeBuffers() {
		p.turn.arm(buffersTimer, keepBuffersFor)
	}
	if p.queued.HasReservations() {
		p.turn.arm(reservationTimer, keepPortsFor)
	}
}

// Write gives the output of a socket in Ready.Writable to write, which returns how much
// it has taken. If that is not all, Writable must follow once there is room.
func (p *Pod) Write(id ConnID, write func(ConnID, []byte) int) {
	c := p.conns.all[id]
	c.isWritable = false
	if len(c.greeting) > 0 {
		c.greeting = c.greeting[write(id, c.greeting):]
	}
	if len(c.greeting) > 0 || c.stream == nil {
		return
	}
	// Listening is not done until the kernel's CM listens too.
	if p.carrier.IsStarting(c.stream.Owner()) {
		p.conns.holdBack(c)
		return
	}
	if output := c.stream.Output(); len(output) > 0 {
		c.stream.Wrote(write(id, output))
	}
}

func (p *Pod) saveEndpoint(slot cep.Slot) {
	record, ok := p.cm.Record(p.scratch[:0], slot)
	p.scratch = record
	if !ok {
		record = nil
	}
	p.turn.Store(journal.Endpoint, uint64(slot), record)
}

// armPeerTimer leaves a pod without connections asleep.
func (p *Pod) armPeerTimer() {
	if p.cfg.PeerTimeout > 0 && p.cm.Census()[cm.Established] > 0 {
		p.turn.arm(peerTimer, p.cfg.PeerTimeout/16)
	}
}
