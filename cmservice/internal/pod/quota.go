package pod

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/native"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/queued"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
)

// Estimates, in bytes. A socket's is for its buffers at their largest.
const (
	eachConn, eachClient = 20 << 10, 1 << 10
	eachUnread           = 520
)

// Overhead is what the caller holds for the pod, and wants of it.
type Overhead struct {
	// Memory is in bytes. Descriptors leaves out the clients' sockets.
	Memory, Descriptors int
	// Watched asks for Ready.Changes, and Captured for Ready.Captured.
	Watched, Captured bool
}

func (o Overhead) apply(p *Pod) {
	p.quotas.overhead = o
	p.wire.isCaptured = o.Captured
}

// quotas adds up what the other parts hold, and says whether the pod may have more.
type quotas struct {
	cfg       *Config
	turn      *turn
	cm        *cep.Manager
	carrier   *carrier.Carrier
	ports     *ports.Table
	routes    *resolver.Cache
	native    *native.Server
	queued    *queued.Server
	ids       *ucma.Space
	conns     *connTable
	clients   *clientTable
	published *publishedIDs
	approvals *approvals

	overhead Overhead
	// shrinkDue has the end of the turn give back unused memory.
	shrinkDue bool
	// mostHeld is the most endpoints and IDs that the pod has had since it last shrank.
	mostHeld int
	// hasPlenty means that the quotas were far away at the end of the last turn.
	hasPlenty bool
}

// cacheFootprint is the part of footprint that can be dropped at any time.
func (q *quotas) cacheFootprint() int {
	routes, _ := q.routes.Footprint()
	_, peers := q.carrier.Footprint()
	return routes + peers
}

// footprint estimates the memory that the pod costs the agent.
func (q *quotas) footprint() int {
	routes, lookUps := q.routes.Footprint()
	carried, _ := q.carrier.Footprint()
	size := routes + lookUps + carried + q.cm.Footprint() + q.approvals.footprint() + q.ports.Footprint() + q.native.Footprint() + q.queued.Footprint()
	return size + len(q.conns.all)*eachConn + len(q.clients.byOwner)*eachClient + q.overhead.Memory
}

// descriptors has one for each client's socket, each queue's sender, and each keeper's file in the kernel's CM.
func (q *quotas) descriptors() int {
	return q.overhead.Descriptors + len(q.conns.all) + q.queued.Queues() + q.carrier.KernelFiles()
}

func (q *quotas) report() {
	// A retry waits for RetryFloor anyway, so no pod alone can put off its neighbours'.
	queueTime := min(q.cm.QueueTime(), q.cfg.CM.RetryFloor)
	q.cfg.Budget.Report(budget.Usage{Endpoints: q.cm.Usage().Endpoints, Memory: q.footprint(), Descriptors: q.descriptors(),
		WithClients: min(len(q.clients.byOwner), 1), QueueTime: queueTime})
}

// CheckMemory says why the pod may not take more of the node's memory, or is nil.
func (p *Pod) CheckMemory() error { return p.quotas.checkMemory() }

func (q *quotas) checkMemory() error { return q.cfg.Budget.CheckMemory(q.footprint()) }

// CheckDescriptors says why the pod may not have another of the agent's descriptors, or is nil.
func (p *Pod) CheckDescriptors() error { return p.quotas.checkDescriptors() }

func (q *quotas) checkDescriptors() error { return q.cfg.Budget.CheckDescriptors(q.descriptors()) }

func (q *quotas) hasMemory() bool { return q.cfg.Budget.HasMemory(q.footprint()) }

// checkRoom judges a new endpoint.
func (q *quotas) checkRoom() error {
	held := q.cm.Usage().Endpoints
	if err := q.cfg.Budget.CheckEndpoints(held); err != nil {
		return err
	}
	return q.checkMemory()
}

func (q *quotas) tooManyClients() error {
	return cm.ErrLimit.With("the pod has its %d client sockets (setting pod-clients)", q.cfg.MaxClients)
}

// followMemory gives back what the pod holds and does not need. It runs right after cep's Advance.
func (q *quotas) followMemory() {
	const smallCaches, fewSlots = 64 << 10, 1024
	if q.cacheFootprint() > smallCaches && !q.hasMemory() {
		q.routes.Forget()
		q.carrier.ForgetPeers()
	}
	if q.shrinkDue {
		q.shrinkDue = false
		q.cm.Shrink()
		q.ids.Shrink()
		q.published.shrink()
		q.mostHeld = q.held()
		return
	}
	// Waiting spares a pod whose load comes and goes. Trying again is of use only if it holds less.
	held := q.held()
	q.mostHeld = max(q.mostHeld, held)
	if held < q.mostHeld/2 && max(q.mostHeld, int(q.cm.Slots())) > fewSlots {
		q.turn.arm(shrinkTimer, 2*time.Second)
	}
}

func (q *quotas) held() int {
	ids, _ := q.ids.Usage()
	return q.cm.Usage().Endpoints + ids
}

// checkUnread says why the pod keeps too many events and replies for its clients, or is nil.
func (q *quotas) checkUnread() error {
	const closed = "so the client with most of them was closed"
	_, unread := q.ids.Usage()
	unread += q.native.Unread()
	if unread > q.cfg.MaxUnread {
		return cm.ErrOverflow.With("the pod had over %d unread events (setting pod-events), %s", q.cfg.MaxUnread, closed)
	}
	if allowance, limited := q.cfg.Budget.UnreadAllowance(); limited && unread*eachUnread > allowance {
		return cm.ErrOverflow.With("the pod had %d unread events while the agent was out of memory (setting max-memory), %s", unread, closed)
	}
	return nil
}

// followPlenty takes back the promises of room when the quotas come near.
func (q *quotas) followPlenty() {
	const spare, spareMemory = 1024, 1 << 20
	ids, _ := q.ids.Usage()
	endpoints := q.cm.Usage().Endpoints
	plenty := max(ids, endpoints)+spare <= q.cfg.CM.MaxEndpoints/2 &&
		q.cfg.Budget.CheckEndpoints(endpoints+spare) == nil && q.cfg.Budget.HasMemory(q.footprint()+spareMemory)
	if q.hasPlenty && !plenty {
		q.queued.Revoke()
	}
	q.hasPlenty = plenty
}
