package pod

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// reporter tells the history what has happened, with what only the pod knows: the interface, the process and the peer's name.
type reporter struct {
	cfg      *Config
	turn     *turn
	cm       *cep.Manager
	history  *history.History
	scopes   *scopeTable
	clients  *clientTable
	policies *Policies
	flows    *flowNotes
}

func (rp *reporter) side(port cep.PortID, owner cep.Owner) history.Side {
	side := history.Side{Process: rp.clients.processOf(owner)}
	s := rp.scopes.find(port)
	if i := slices.IndexFunc(rp.scopes.removed, func(gone *scope) bool { return gone.id == port }); s == nil && i >= 0 {
		s = rp.scopes.removed[i]
	}
	if s == nil {
		return side
	}
	side.IfName, side.Device, side.Link = s.IfName, s.deviceName(), s.link
	if s.ways().OtherPeers() == nodeapi.NoCM {
		side.AgentsOnly = s.noKernel
	}
	return side
}

func (rp *reporter) sight(snap *cep.Snapshot) history.Sighting {
	var ifName string
	if s := rp.scopes.find(snap.Port); s != nil {
		ifName = s.IfName
	}
	return rp.history.Sight(snap, ifName)
}

// opened names the rules that apply now. They are those that admitted it, unless the policy changed during the handshake.
func (rp *reporter) opened(d *cep.Delivery) {
	snap, _ := rp.cm.Lookup(d.Info.LocalID)
	flow := &nodeapi.Flow{}
	if s := rp.scopes.linked(snap.Port); s != nil {
		rules := rp.policies.rulesOf(s)
		flow = rp.flows.passed(&rules, rules.AdmissionOf(&d.Info), d.Owner)
	}
	if rp.cfg.Audit {
		side := rp.side(snap.Port, d.Owner)
		rp.history.Opened(rp.turn.now, &d.Info, &side, flow)
	}
}

// datagramsAllowed takes a query or a join.
func (rp *reporter) datagramsAllowed(a cep.Admission, owner cep.Owner) {
	if s := rp.scopes.linked(a.Port); s != nil {
		rp.flows.passed(new(rp.policies.rulesOf(s)), a, owner)
	}
}

func (rp *reporter) denied(rules *access.Rules, a *cep.Admission, denial error) {
	side := rp.side(a.Port, a.Owner)
	flow := rp.flows.denied(rules, *a, a.Owner, podproto.FailureOf(denial).Detail)
	rp.history.Denied(rp.turn.now, a, &side, flow)
}

func (rp *reporter) ended(snap *cep.Snapshot) {
	var peerPod string
	needsName := snap.Outcome != cep.Closed || rp.cfg.Audit
	if s := rp.scopes.linked(snap.Port); s != nil && needsName {
		rules := rp.policies.rulesOf(s)
		a := rules.AdmissionOf(&snap.Info)
		peerPod = rules.NamePeer(rules.PeerAddress(a))
		if snap.Outcome == cep.Rejected && snap.Denied {
			rp.flows.denied(&rules, a, snap.Owner, "denied by the peer's policy")
		}
	}
	side := rp.side(snap.Port, snap.Owner)
	rp.history.Ended(snap, &side, peerPod)
}

// refused records what the gate has done, in why and in the audit log.
func (rp *reporter) refused(r access.Refusal) {
	f := nodeapi.Failure{Cause: nodeapi.CauseDenied, Peer: r.Peer, Process: r.Process, Count: r.Count, Reason: r.What + ": " + r.Rule}
	if s := rp.scopes.find(r.Port); s != nil {
		f.Interface, f.PKey = s.IfName, s.PKey
	}
	f.PeerPod = rp.namePeer(f.Interface, nodeapi.AddressIn(f.Peer))
	rp.failed(f)
	event := nodeapi.AuditDenied
	if r.IsStop {
		event = nodeapi.AuditStopped
	}
	rp.history.Gated(rp.turn.now, event, &f, r.What, r.Rule)
}

// failed records what went wrong without an endpoint.
func (rp *reporter) failed(f nodeapi.Failure) {
	if f.PeerPod == "" {
		f.PeerPod = rp.namePeer(f.Interface, nodeapi.AddressIn(f.Peer))
	}
	rp.history.Failed(rp.turn.now, f)
}

// explainTimeout is for an endpoint that has ended in this turn. It is empty for one that lives on, as after a LAP.
func (rp *reporter) explainTimeout(h cm.Handle) string {
	for i := range slices.Backward(rp.cm.Ready.Ended) {
		if ended := &rp.cm.Ready.Ended[i]; ended.Handle == h {
			side := rp.side(ended.Port, ended.Owner)
			return rp.history.Explain(ended, &side)
		}
	}
	return ""
}

// namePeer is empty unless the controller has said whose an address is.
func (rp *reporter) namePeer(ifName string, address netip.Addr) string {
	if rp.policies.Labels == nil {
		return ""
	}
	// A failed look-up has no interface, and its address is likely to be on any.
	for _, s := range rp.scopes.all {
		if ifName != "" && s.IfName != ifName {
			continue
		}
		if name := rp.policies.Labels.NamePeer(nodeapi.IdentityOf(&s.Attachment), s.IfName, address); name != "" {
			return name
		}
	}
	return ""
}
