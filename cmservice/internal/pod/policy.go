package pod

import (
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// NewPolicy replaces the agent's policy.
type NewPolicy struct{ Judge *policy.Judge }

func (in NewPolicy) apply(p *Pod) {
	p.cfg.Policy = in.Judge
	p.forgetRoutes() // a route's partition can come from the policy
	p.startPolicyPass()
}

func (p *Pod) grantsDefault(s *scope, peer mad.GID) bool {
	return p.cfg.Policy.GrantsDefault(s.PKey, peer) || s.judge.GrantsDefault(s.PKey, peer)
}

func directionOf(inbound bool) policy.Direction {
	if inbound {
		return policy.In
	}
	return policy.Out
}

// requestOf is an admission as a policy sees it.
func (s *scope) requestOf(a cep.Admission) policy.Request {
	r := policy.Request{Direction: directionOf(a.Inbound), Namespace: s.Pod.Namespace, PKey: s.PKey, ServiceID: a.ServiceID, GID: a.PeerGID, Default: a.Foreign}
	// On RoCE the GID is the address, and a header could only be a lie about it.
	if !s.link.Ethernet {
		r.IP = a.PeerIP
	}
	return r
}

// admissionOf is what a connection was admitted as.
func (s *scope) admissionOf(i *cm.Info) cep.Admission {
	return cep.Admission{Inbound: !i.Active, ServiceID: i.ServiceID, PeerGID: i.Primary.RemoteGID, PeerIP: i.Remote.Addr(),
		PKey: i.Primary.PKey, Foreign: i.Primary.PKey.Partition() != s.PKey.Partition()}
}

// judge applies every policy to something new; any can deny.
func (p *Pod) judge(s *scope, a cep.Admission) error {
	if err := p.judgeByAddress(s, a); err != nil {
		return err
	}
	return p.judgeByLabel(s, a)
}

// judgeByAddress applies the agent's policy and the network's, which alone can end what exists.
func (p *Pod) judgeByAddress(s *scope, a cep.Admission) error {
	r := s.requestOf(a)
	if a.Foreign && (a.PKey != mad.DefaultPKey || !p.grantsDefault(s, a.PeerGID)) {
		return cm.ErrDenied.With("the pod is in partition %v, and no rule lets it reach %v in %v", s.PKey, a.PeerGID, a.PKey)
	}
	agents, networks := p.cfg.Policy.Decide(&r), s.judge.Decide(&r)
	switch {
	case agents.Action == policy.Deny:
		return cm.ErrDenied.With("denied by %s of the agent's policy", agents.By())
	case networks.Action == policy.Deny:
		return cm.ErrDenied.With("denied by %s of the network's policy", networks.By())
	case p.debug != nil:
		p.debug.Debug("allowed", zap.Bool("inbound", a.Inbound), zap.Stringer("peer", a.PeerGID), zap.Stringer("service", a.ServiceID),
			zap.String("agentPolicy", agents.By()), zap.String("networkPolicy", networks.By()))
	}
	return nil
}

func (p *Pod) admit(a cep.Admission) error {
	s := p.scope(a.Port)
	err := p.judge(s, a)
	if err == nil {
		return nil
	}
	p.cfg.Log.Warn("denied", zap.Bool("inbound", a.Inbound), zap.Stringer("peer", a.PeerGID), zap.Stringer("service", a.ServiceID), zap.Error(err))
	p.auditDenial(s, a, err)
	// cep records an inbound denial itself.
	if !a.Inbound {
		p.cm.Counters(s.id).Drops[cep.DropPolicy]++
		p.noteFailure(nodeapi.Failure{Cause: nodeapi.CauseDenied, Interface: s.IfName, PKey: s.PKey, Peer: a.PeerGID.String(), Reason: podproto.FailureOf(err).Detail,
			PeerPod: p.namePeer(s.IfName, s.peerAddress(a))})
	}
	return err
}

// startPolicyPass begins to end what the policy no longer allows, if it says to.
func (p *Pod) startPolicyPass() {
	p.policyCursor = 0
	if p.cfg.Policy.Disconnects() {
		p.leaveDeniedGroups()
		p.policyCursor = 1
		p.continuePolicyPass()
	}
}

// continuePolicyPass judges a slice. What is newer than the pass was judged on admission.
func (p *Pod) continuePolicyPass() {
	if p.policyCursor == 0 {
		return
	}
	for end := p.policyCursor + cep.Slot(p.cfg.Slice); p.policyCursor < end; p.policyCursor++ {
		if p.policyCursor > p.cm.Slots() {
			p.policyCursor = 0
			return
		}
		p.judgeAgain(p.policyCursor)
	}
	p.arm(policyTimer, slicePause)
}

func (p *Pod) judgeAgain(slot cep.Slot) {
	snap, _ := p.cm.Inspect(slot)
	s, i := p.linkedScope(snap.Port), &snap.Info
	if s == nil || i.State == cm.TimeWait {
		return
	}
	if p.judgeByAddress(s, s.admissionOf(i)) != nil {
		_ = p.cm.Abort(snap.Handle, cep.ByPolicy) // it fails only for one that is already closing
	}
}
