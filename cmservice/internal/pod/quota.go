package pod

import (
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Estimates, in bytes. A socket's is for its buffers at their largest.
const (
	eachConn, eachClient, eachKernelID = 20 << 10, 1 << 10, 1 << 10
	eachUnread                         = 520
)

// Overhead is what the caller holds for the pod, and wants of it.
type Overhead struct {
	// Memory is in bytes. Descriptors leaves out the clients' sockets.
	Memory, Descriptors int
	// Watched asks for Ready.Changes, and Captured for Ready.Captured.
	Watched, Captured bool
}

func (o Overhead) apply(p *Pod) { p.overhead = o }

// cacheFootprint is the part of footprint that can be dropped at any time.
func (p *Pod) cacheFootprint() int {
	size, _ := p.routes.Footprint()
	for _, s := range p.scopes {
		known, _ := s.peers.Footprint()
		size += known
	}
	return size
}

// footprint estimates the memory that the pod costs the agent.
func (p *Pod) footprint() int {
	_, size := p.routes.Footprint()
	for _, s := range p.scopes {
		_, held := s.peers.Footprint()
		size += held
	}
	size += p.cm.Footprint() + p.ports.Footprint() + p.native.Footprint() + p.queued.Footprint()
	size += len(p.conns)*eachConn + len(p.clients)*eachClient + p.kernel.bridge.Connections()*eachKernelID
	return size + p.cacheFootprint() + p.overhead.Memory
}

// descriptors has one for each client's socket, each queue's sender, and each keeper's file in the kernel's CM.
func (p *Pod) descriptors() int {
	count := p.overhead.Descriptors + len(p.conns) + p.queued.Queues()
	if p.kernel.active {
		count += len(p.kernel.keepers)
	}
	return count
}

func (p *Pod) report() {
	// A retry waits for RetryFloor anyway, so no pod alone can put off its neighbours'.
	queueTime := min(p.cm.QueueTime(), p.cfg.CM.RetryFloor)
	p.cfg.Budget.Report(budget.Usage{Endpoints: p.cm.Usage().Endpoints, Memory: p.footprint(), Descriptors: p.descriptors(),
		WithClients: min(len(p.clients), 1), QueueTime: queueTime})
}

// CheckMemory says why the pod may not take more of the node's memory, or is nil.
func (p *Pod) CheckMemory() error { return p.cfg.Budget.CheckMemory(p.footprint()) }

// CheckDescriptors says why the pod may not have another of the agent's descriptors, or is nil.
func (p *Pod) CheckDescriptors() error { return p.cfg.Budget.CheckDescriptors(p.descriptors()) }

// checkRoom judges a new endpoint.
func (p *Pod) checkRoom() error {
	held := p.cm.Usage().Endpoints
	if err := p.cfg.Budget.CheckEndpoints(held); err != nil {
		return err
	}
	return p.CheckMemory()
}

func (p *Pod) tooManyClients() error {
	return cm.ErrLimit.With("the pod has its %d client sockets (setting pod-clients)", p.cfg.MaxClients)
}

// followMemory gives back what the pod holds and does not need. It runs right after cep's Advance.
func (p *Pod) followMemory() {
	const smallCaches, fewSlots = 64 << 10, 1024
	if p.cacheFootprint() > smallCaches && !p.cfg.Budget.HasMemory(p.footprint()) {
		p.routes.Forget()
		for _, s := range p.scopes {
			s.peers.Forget()
		}
	}
	if p.shrinkDue {
		p.shrinkDue = false
		p.cm.Shrink()
		p.ids.Shrink()
		if p.publishedIDs != nil {
			p.publishedIDs = slices.Clone(p.publishedIDs[:min(len(p.publishedIDs), int(p.cm.Slots())+1)])
		}
		p.mostHeld = p.held()
		return
	}
	// Waiting spares a pod whose load comes and goes. Trying again is of use only if it holds less.
	held := p.held()
	p.mostHeld = max(p.mostHeld, held)
	if held < p.mostHeld/2 && max(p.mostHeld, int(p.cm.Slots())) > fewSlots {
		p.arm(shrinkTimer, 2*time.Second)
	}
}

func (p *Pod) held() int {
	ids, _ := p.ids.Usage()
	return p.cm.Usage().Endpoints + ids
}

// eviction is why a client was closed.
type eviction struct {
	token podproto.Token
	err   error
}

func (p *Pod) evictionOf(token podproto.Token) error {
	if i := slices.IndexFunc(p.evicted, func(e eviction) bool { return e.token == token }); i >= 0 {
		return p.evicted[i].err
	}
	return nil
}

// checkUnread says why the pod keeps too many events and replies for its clients, or is nil.
func (p *Pod) checkUnread() error {
	const closed = "so the client with most of them was closed"
	_, unread := p.ids.Usage()
	unread += p.native.Unread()
	if unread > p.cfg.MaxUnread {
		return cm.ErrOverflow.With("the pod had over %d unread events (setting pod-events), %s", p.cfg.MaxUnread, closed)
	}
	if allowance, limited := p.cfg.Budget.UnreadAllowance(); limited && unread*eachUnread > allowance {
		return cm.ErrOverflow.With("the pod had %d unread events while the agent was out of memory (setting max-memory), %s", unread, closed)
	}
	return nil
}

// evictSlowestClient closes the client that is furthest behind, if the pod keeps too much for them.
func (p *Pod) evictSlowestClient() bool {
	if p.checkUnread() == nil {
		return false
	}
	p.queued.CollectTaken()
	err := p.checkUnread()
	if err == nil || len(p.clients) == 0 {
		return false
	}
	owners := slices.Sorted(maps.Keys(p.clients))
	slowest := p.clients[slices.MaxFunc(owners, func(a, b cep.Owner) int { return p.clients[a].session.Unread() - p.clients[b].session.Unread() })]
	if slowest.session.Unread() == 0 {
		return false // they are a closing channel's, and go with it
	}
	const remembered = 64
	p.evicted = append(p.evicted[max(len(p.evicted)+1-remembered, 0):], eviction{slowest.token, err})
	p.cfg.Log.Warn("closed a client that does not read its events", zap.Int32("pid", slowest.process.PID))
	p.noteFailure(nodeapi.Failure{Cause: nodeapi.CauseQuota, Reason: err.Error()})
	p.closeClient(slowest)
	return true
}
