package gate

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// These turn what the programs have counted into flows.

var flowKinds = map[bpf.Want]nodeapi.FlowKind{
	bpf.WantConnection:    nodeapi.Connected,
	bpf.WantAddressHandle: nodeapi.Datagram,
	bpf.WantGroup:         nodeapi.Multicast,
}

// startCounting follows each plan. It catches up with what the pod did before the programs, or this agent, knew it.
func (e *enforcer) startCounting() {
	if e.isCounting || len(e.interfaces.layout) == 0 {
		return
	}
	e.isCounting = e.tables.kernel != nil
	if e.isCounting {
		e.post(func(w *work) { w.hasCounts = true })
	} else if e.hasStarted {
		return
	} else {
		e.tellLost(0, "new QPs without a connection manager are not seen, since the gate cannot load; doctor on the node says why")
	}
	e.hasStarted = true
	e.lister.listSoon(!e.wasKnown)
}

func (e *enforcer) takeCounts(ctx context.Context) {
	if e.tables.kernel == nil || len(e.interfaces.layout) == 0 {
		return
	}
	counts, err := e.tables.kernel.TakeCounts()
	if err != nil {
		e.host.Log().Error("cannot read the gate's counts of the pod's QPs", zap.Error(err))
	}
	ctx, cancel := context.WithTimeout(ctx, namingWait)
	defer cancel()
	var flows []nodeapi.Flow
	for i := range counts {
		c := &counts[i]
		peer := e.interfaces.layout.carrying(c.Target).peerAt(c.Destination)
		if peer == (access.Peer{}) && !isGroup(c.Destination) {
			peer = e.interfaces.investigate(ctx, c.Target)
		}
		flows = append(flows, e.interfaces.layout.flowOf(c, peer))
	}
	e.host.AddFlows(flows)
}

func (e *enforcer) tellUncounted(calls uint64) {
	if calls > 0 {
		e.tellLost(calls, fmt.Sprintf("the pod named more than %d peers within a second, or while no agent ran", bpf.MaxCounts))
	}
}

func (e *enforcer) tellLost(calls uint64, why string) {
	now := time.Now()
	e.host.AddFlows([]nodeapi.Flow{{Identity: e.host.Identity(), Verdict: nodeapi.Lost, Rule: why, QPs: calls, First: now, Last: now}})
}

func isGroup(to access.Destination) bool { return to.GID.IP().IsMulticast() }

// flowOf takes the peer that an InfiniBand target is, which is zero if that is not known. The layout must have an interface.
func (l layout) flowOf(c *bpf.Count, peer access.Peer) nodeapi.Flow {
	n := cmp.Or(l.carrierOf(c.Target), l.on(c.Device).first(), l[0])
	name := nameOf(c.Destination, peer)
	identified, isKnown := n.identifyOr(c.Destination, peer)

	var f nodeapi.Flow
	switch {
	case c.IsRefused:
		f = n.NewFlow(name)
		f.Verdict = nodeapi.Denied
		_, f.Rule = l.explain(c.Target, peer)
	case isKnown:
		f = n.FlowTo(identified, name)
	case n.searched() != nil:
		f = n.NewFlow(name)
		f.Verdict = nodeapi.WouldDeny
		_, f.Rule = layout{n.searched()}.explain(c.Target, peer)
	default:
		f = n.FlowTo(access.Peer{GID: c.GID}, name)
	}
	if c.IsRefused && l.isQuarantined() {
		f.Rule = access.QuarantineRule
	}

	f.Kind = flowKinds[c.Want]
	if isGroup(c.Destination) {
		f.Kind = nodeapi.Multicast
	}
	f.Process, f.QPs, f.First, f.Last = c.Process, c.Calls, c.First, c.Last
	return f
}

// carrierOf prefers an interface that knows the target. It is nil if none carries it.
func (l layout) carrierOf(target bpf.Target) *nic {
	carriers := l.carrying(target)
	for _, n := range carriers {
		if _, isKnown := n.identify(target.Destination); isKnown {
			return n
		}
	}
	return carriers.first()
}
