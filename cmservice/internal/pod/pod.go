// Package pod is one pod's core: its scopes, clients, policy and quotas, around
// its cep.Manager, its carrier and its history. Like cep it is a value, without a socket, goroutine or clock. Step
// takes an input and the time; Ready lists the work that the inputs have left.
//
// It has three ways out that answer at once, and change nothing: the pod's routing table and
// its event sockets, which librdmacm's errno values depend on, and the node's budget.
package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/native"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/queued"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
)

// Pod is one network namespace's core. It hands its parts their inputs, and collects their outputs.
type Pod struct {
	cfg  *Config
	turn *turn
	// stepped means that there has been an input since Advance.
	stepped bool

	cm      *cep.Manager
	carrier *carrier.Carrier
	history *history.History
	routes  *resolver.Cache
	native  *native.Server
	queued  *queued.Server
	// ids is queued's.
	ids *ucma.Space

	// Each of these uses only those before it.
	scopes      *scopeTable
	conns       *connTable
	clients     *clientTable
	published   *publishedIDs
	revocations *revocations
	approvals   *approvals
	policies    *Policies
	reporter    *reporter
	quotas      *quotas
	router      *router
	admissions  *admissions
	sessions    *sessions
	wire        *wire

	scratch []byte
}

// IsFinished reports that the pod has no attachment, and no client that has yet to hear so.
func (p *Pod) IsFinished() bool {
	return len(p.scopes.all)+len(p.clients.byOwner)+len(p.sessions.closing) == 0
}

// Connections counts those that have a remote QP, or that are being disconnected.
func (p *Pod) Connections() (count int) {
	for state, endpoints := range p.cm.Census() {
		if hasRemoteQP(cm.State(state)) {
			count += endpoints
		}
	}
	return count
}

// Backlog counts the handshakes that are under way, and the events that librdmacm programs have yet to take.
func (p *Pod) Backlog() int {
	census := p.cm.Census()
	settled := census[cm.Idle] + census[cm.Listen] + census[cm.Registered] + census[cm.Established] + census[cm.TimeWait]
	_, events := p.ids.Usage()
	return p.cm.Usage().Endpoints - settled + events
}
