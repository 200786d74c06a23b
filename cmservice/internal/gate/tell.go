package gate

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/stop"
)

// These put what the gate has done into words, for why and the audit log.

var wants = map[bpf.Want]string{
	bpf.WantConnection:    "connect a QP",
	bpf.WantAddressHandle: "make an address handle",
	bpf.WantDatagramQP:    "start a datagram QP",
	bpf.WantSending:       "start sending on a QP",
	bpf.WantDEVX:          "use DEVX or DC",
}

// namingWait bounds the questions to a subnet administrator that only name peers. A sweep may be waiting.
const namingWait = 200 * time.Millisecond

// tell names the rules that apply now. They are those that refused the call, unless policy has changed since.
func (e *enforcer) tell(ctx context.Context, w *work) {
	ctx, cancel := context.WithTimeout(ctx, namingWait)
	defer cancel()
	for i := range w.reports {
		// The sweep tells of a call that was overtaken, if it has to stop that QP.
		if w.reports[i].Outcome != bpf.Overtaken {
			e.host.Refused(e.refusalOf(ctx, &w.reports[i]))
		}
	}
	const tooFast = "they came too fast to be listed, or while no agent ran"
	if count := w.unreported[bpf.Refused]; count > 0 {
		e.host.Refused(access.Refusal{What: "more calls were refused", Rule: tooFast, Count: int(count)})
	}
	if count := w.unreported[bpf.Killed]; count > 0 {
		e.host.Refused(access.Refusal{What: "more processes were killed for going round the gate", Rule: tooFast, Count: int(count)})
	}
}

func (e *enforcer) refusalOf(ctx context.Context, r *bpf.Report) access.Refusal {
	refusal := access.Refusal{Process: r.Process, What: fmt.Sprintf("%v may not %s", r.Process, wants[r.Want])}
	if r.Outcome == bpf.Killed {
		refusal.What = fmt.Sprintf("%v was killed, since it went round the gate to %s", r.Process, wants[r.Want])
	}
	current := e.interfaces.layout
	n := current.on(r.Device).first()
	switch r.Want {
	case bpf.WantConnection, bpf.WantAddressHandle:
		peer := e.interfaces.investigate(ctx, r.Target)
		refusal.Peer = nameOf(r.Destination, peer)
		n, refusal.Rule = current.explain(r.Target, peer)
	case bpf.WantDEVX:
		refusal.Rule = `denied, since policy restricts the pod, and its network lacks "allowDEVX"`
	default:
	}
	completeRefusal(&refusal, n, e.isQuarantined)
	refusal.Rule = cmp.Or(refusal.Rule, "denied by a policy or a quarantine that has ended since")
	return refusal
}

// tellStopped leaves out the QPs of connections, whose own endings tell of them.
func (sw *sweeper) tellStopped(j *judge, result *stop.Result) {
	for _, process := range result.Killed {
		sw.host.Refused(access.Refusal{Process: process, IsStop: true, What: fmt.Sprintf("%v was killed", process),
			Rule: "it had a QP that was to be checked or stopped, and had hidden its verbs file from the agent"})
	}
	for i := range result.Stopped {
		qp := &result.Stopped[i]
		if !j.isOfOrder(qp) && !j.isApproved(qp.Primary, qp.RemoteQPN) {
			sw.host.Refused(j.refusalOf(qp))
		}
	}
}

func (j *judge) refusalOf(qp *stop.QP) access.Refusal {
	refusal := access.Refusal{Process: qp.Holders[0], IsStop: true, What: fmt.Sprintf("a QP of %v was stopped", qp.Holders[0])}
	targets := j.pathsOf(qp)
	if qp.IsDatagram() {
		targets, _ = j.datagramPeersOf(qp)
	}
	n := j.layout.on(qp.Primary.Device).first()
	if len(targets) > 0 {
		peer := j.named[targets[0]]
		refusal.Peer = nameOf(targets[0].Destination, peer)
		n, refusal.Rule = j.layout.explain(targets[0].Target, peer)
	}
	completeRefusal(&refusal, n, j.isQuarantined)
	return refusal
}

// completeRefusal adds the interface, which may be nil, and the rules that hold whoever the peer is.
func completeRefusal(refusal *access.Refusal, n *nic, isQuarantined bool) {
	if n != nil {
		refusal.Port = n.Port
		refusal.Rule = cmp.Or(refusal.Rule, n.ExplainShut())
	}
	if isQuarantined {
		refusal.Rule = access.QuarantineRule
	}
}

// nameOf prefers an InfiniBand peer's IP address, by which people know it.
func nameOf(to access.Destination, peer access.Peer) string {
	if peer.IP.IsValid() {
		return peer.IP.String()
	}
	return to.String()
}

// explain names the rule by which a target is denied. then is the InfiniBand peer that it is, if that is known.
func (l layout) explain(target bpf.Target, then access.Peer) (n *nic, rule string) {
	carriers := l.carrying(target)
	if len(carriers) == 0 {
		return l.on(target.Device).first(), "denied, since the port or the source address is not that of one of the pod's interfaces"
	}
	n = carriers[0]
	peer, isKnown := n.identifyOr(target.Destination, then)
	if isKnown {
		return n, cmp.Or(n.ExplainPeer(peer), "policy allows the peer now; either it did not a moment ago, or the gate has no room for it")
	}
	const notFound = "denied, since the port is none of the allowed peers that the agent has found by their IPoIB addresses"
	if rule := n.ExplainPeer(access.Peer{GID: target.GID}); rule != "" {
		return n, notFound + "; a port without one is " + rule
	}
	return n, notFound
}
