package pod

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// policies judges by all that apply to a pod: the agent's, each network's, and that by label. It changes nothing.
type policies struct {
	cfg *Config
	// agent is nil without a policy file, and labels if policy by label is off.
	agent  *policy.Judge
	labels *labelpolicy.Judge
}

func (ps *policies) grantsDefault(s *scope, peer mad.GID) bool {
	return ps.agent.GrantsDefault(s.PKey, peer) || s.judge.GrantsDefault(s.PKey, peer)
}

// requestOf is an admission as a policy sees it.
func (s *scope) requestOf(a cep.Admission) policy.Request {
	r := policy.Request{Direction: policy.DirectionOf(a.Inbound), Namespace: s.Pod.Namespace, PKey: s.PKey, ServiceID: a.ServiceID, GID: a.PeerGID, Default: a.Foreign}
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
func (ps *policies) judge(s *scope, a cep.Admission) error {
	if err := ps.judgeByAddress(s, a); err != nil {
		return err
	}
	return ps.judgeByLabel(s, a)
}

// judgeByAddress applies the agent's policy and the network's, which alone can end what exists.
func (ps *policies) judgeByAddress(s *scope, a cep.Admission) error {
	r := s.requestOf(a)
	if a.Foreign && (a.PKey != mad.DefaultPKey || !ps.grantsDefault(s, a.PeerGID)) {
		return cm.ErrDenied.With("the pod is in partition %v, and no rule lets it reach %v in %v", s.PKey, a.PeerGID, a.PKey)
	}
	agents, networks := ps.agent.Decide(&r), s.judge.Decide(&r)
	switch {
	case agents.Action == policy.Deny:
		return cm.ErrDenied.With("denied by %s of the agent's policy", agents.By())
	case networks.Action == policy.Deny:
		return cm.ErrDenied.With("denied by %s of the network's policy", networks.By())
	case ps.cfg.debug != nil:
		ps.cfg.debug.Debug("allowed", zap.Bool("inbound", a.Inbound), zap.Stringer("peer", a.PeerGID), zap.Stringer("service", a.ServiceID),
			zap.String("agentPolicy", agents.By()), zap.String("networkPolicy", networks.By()))
	}
	return nil
}

// rulesFor names the rules that allow an admission now, for the audit log.
func (ps *policies) rulesFor(s *scope, a cep.Admission) string {
	request := s.requestOf(a)
	rules := fmt.Sprintf("%s of the agent's policy", ps.agent.Decide(&request).By())
	if s.Policy != nil {
		rules += fmt.Sprintf(", and %s of the network's", s.judge.Decide(&request).By())
	}
	if r := ps.labelRequestOf(s, a); r != nil {
		if verdict := ps.labels.Decide(r); verdict.By != "" {
			rules += ", and MultiNetworkPolicy " + verdict.By
		}
	}
	return rules
}

// peerAddress is the one that IPAM gave the peer, if the request says.
func (s *scope) peerAddress(a cep.Admission) netip.Addr {
	return cmp.Or(s.requestOf(a).IP, a.PeerGID.IP())
}

// labelRequestOf is nil for an admission that no policy by label has a say in. As with
// NetworkPolicy, those are a container's that is no pod, and a pod's with itself.
func (ps *policies) labelRequestOf(s *scope, a cep.Admission) *labelpolicy.Request {
	if ps.labels == nil || s.Pod.Name == "" {
		return nil
	}
	peer := s.peerAddress(a)
	// Pods that share an InfiniBand port have one GID.
	if slices.ContainsFunc(s.link.Addresses, func(own gsi.Address) bool { return own.GID == a.PeerGID && own.IP == peer }) {
		return nil
	}
	return &labelpolicy.Request{Pod: nodeapi.IdentityOf(&s.Attachment), Interface: s.IfName, Inbound: a.Inbound, Peer: peer, ServiceID: a.ServiceID}
}

func (ps *policies) judgeByLabel(s *scope, a cep.Admission) error {
	r := ps.labelRequestOf(s, a)
	if r == nil || ps.labels.Decide(r).Allowed {
		return nil
	}
	return cm.ErrDenied.With("%s", ps.labels.Explain(r))
}
