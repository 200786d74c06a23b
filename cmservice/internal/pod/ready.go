package pod

import (
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// Ready is the work that the inputs so far have left for the caller, who must do it in
// this order. Records go first: a peer or a client must never learn something that a
// restart would take back.
type Ready struct {
	Records journal.Batch
	// IDs let a port that is shared on InfiniBand tell whose a message is.
	IDs       []IDChange
	Packets   []Packet
	KernelOps []kernelcm.Op
	// Links come after Packets, so that a scope's last DREQs still have their port.
	Links []LinkChange
	// SendEvents comes next.
	// Writable have output, for Write. Closed are to be closed after that.
	Writable, Closed []ConnID
	// Signals are the event sockets to make readable.
	Signals []podproto.Token
	// Released are no longer the core's.
	Released []*podqueue.Shared
	// Checks are clients without a socket. Answer with EventSocketGone for each that has no event socket either.
	Checks []podproto.Token
	// Answer each of LookUps with Resolved.
	LookUps    []resolver.LookUp
	StalePaths []StalePath

	// Changes and Captured are filled only while Overhead asks for them.
	Changes  []Sighting
	Captured []nodeapi.Packet
	// Audit is filled only if Settings ask for it.
	Audit []nodeapi.AuditEntry
	// NewFailure and NewClosed say that Past has a new failure, or a new connection that was closed in order.
	NewFailure, NewClosed bool
	// Requests counts what the pod's clients have asked for.
	Requests int
}

// IDChange says that an endpoint has taken a communication ID, or has let go of it.
type IDChange struct {
	ID    mad.CommID
	Taken bool
}

// Packet is a MAD and the scope that it passes.
type Packet struct {
	Port cep.PortID
	gsi.Datagram
}

// LinkChange asks for the ports that a link needs. Answer with PortsOpened, unless Link is nil.
type LinkChange struct {
	Port cep.PortID
	// Link is nil if the scope is to have no ports.
	Link *gsi.Link
	// Removed means that the scope is gone for good.
	Removed bool
}

// StalePath is a peer that has stopped answering, perhaps because its LID has changed.
type StalePath struct {
	Port cep.PortID
	Peer mad.GID
}

// HasReady reports whether there has been an input since Advance.
func (p *Pod) HasReady() bool { return p.stepped }

// Ready ends the turn. Only SendEvents, Write and Advance may follow it.
func (p *Pod) Ready() *Ready {
	p.passOnAll()
	p.collectEndings()
	for _, slot := range p.cm.Changed() {
		p.collectEndpoint(slot)
	}
	p.cm.Advance()
	p.delivered, p.dispatched = 0, 0
	for _, c := range p.dirty {
		c.flush()
	}
	p.dirty = emptied(p.dirty)
	if p.queued.Queues() > 0 {
		p.followPlenty()
		p.queued.Flush()
	}
	p.ids.Pack()
	p.ready.KernelOps = p.kernel.bridge.TakeOps()
	p.armPeerTimer()
	p.followMemory()
	return &p.ready
}

// Advance says that Ready has been dealt with.
func (p *Pod) Advance() {
	r := &p.ready
	for _, id := range r.Closed {
		delete(p.conns, id)
	}
	r.Records.Reset()
	*r = Ready{Records: r.Records, IDs: emptied(r.IDs), Packets: emptied(r.Packets), Writable: emptied(r.Writable), Signals: emptied(r.Signals)}
	p.stepped = false
	p.report()
}

// emptied keeps a buffer for the next turn, unless a burst has made it large.
func emptied[T any](s []T) []T {
	if cap(s) > 512 {
		return nil
	}
	clear(s)
	return s[:0]
}

// passOnAll passes on cep's events and datagrams, each of which can cause more of both.
func (p *Pod) passOnAll() {
	for again := true; again; {
		p.deliverEvents()
		for p.evictSlowestClient() {
			p.deliverEvents()
		}
		for ; p.dispatched < len(p.cm.Ready.Send); p.dispatched++ {
			p.dispatch(&p.cm.Ready.Send[p.dispatched])
		}
		for _, s := range p.scopes {
			p.followSearches(s)
		}
		again = p.dispatched < len(p.cm.Ready.Send) || p.delivered < len(p.cm.Ready.Events)
	}
}

// deliverEvents gives the sessions the events that cep has made since the last call.
func (p *Pod) deliverEvents() {
	for p.delivered < len(p.cm.Ready.Events) {
		d := &p.cm.Ready.Events[p.delivered]
		p.delivered++
		if p.cfg.Audit && d.Kind == cm.EventEstablished {
			p.auditOpening(d)
		}
		c := p.clients[d.Owner]
		if c == nil {
			continue
		}
		if p.debug != nil {
			p.debug.Debug("event", zap.Uint32("client", uint32(d.Owner)), zap.Stringer("kind", d.Kind), zap.String("id", nodeapi.ConnID(d.Info.LocalID)))
		}
		var detail string
		if d.Kind == cm.EventTimedOut {
			detail = p.explainTimeout(d.Endpoint)
		}
		c.session.Deliver(&d.Event, detail)
	}
}

// collectEndpoint takes a slot that has changed.
func (p *Pod) collectEndpoint(slot cep.Slot) {
	if p.kernel.active {
		p.kernel.bridge.Follow(slot)
	}
	p.native.Follow(slot)
	p.saveEndpoint(slot)
	if p.publishedIDs != nil {
		p.publishID(slot)
	}
	if !p.overhead.Watched && p.debug == nil {
		return
	}
	snap, _ := p.cm.Inspect(slot)
	if snap.Info.LocalID == 0 {
		return
	}
	if p.overhead.Watched {
		p.ready.Changes = append(p.ready.Changes, p.sight(&snap))
	}
	if p.debug != nil {
		p.debug.Debug("state", zap.String("id", nodeapi.ConnID(snap.Info.LocalID)), zap.Stringer("state", snap.Info.State))
	}
}

func (p *Pod) publishID(slot cep.Slot) {
	for len(p.publishedIDs) <= int(slot) {
		p.publishedIDs = append(p.publishedIDs, 0)
	}
	before, now := p.publishedIDs[slot], p.cm.IDAt(slot)
	if before == now {
		return
	}
	if before != 0 {
		p.ready.IDs = append(p.ready.IDs, IDChange{ID: before})
	}
	if now != 0 {
		p.ready.IDs = append(p.ready.IDs, IDChange{ID: now, Taken: true})
	}
	p.publishedIDs[slot] = now
}

// publishAllIDs starts to tell of IDs, or catches up after a restore.
func (p *Pod) publishAllIDs() {
	for slot := range p.cm.Slots() + 1 {
		p.publishID(slot)
	}
}
