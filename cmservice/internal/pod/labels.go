package pod

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// NewLabelPolicy replaces the policy by label. Connections that exist are left alone.
type NewLabelPolicy struct{ Judge *labelpolicy.Judge }

func (in NewLabelPolicy) apply(p *Pod) {
	p.cfg.Labels = in.Judge
	p.queued.Revoke() // programs were told whom they may dial
}

// peerAddress is the one that IPAM gave the peer, if the request says.
func (s *scope) peerAddress(a cep.Admission) netip.Addr {
	return cmp.Or(s.requestOf(a).IP, a.PeerGID.IP())
}

// labelRequestOf is nil for an admission that no policy by label has a say in. As with
// NetworkPolicy, those are a container's that is no pod, and a pod's with itself.
func (p *Pod) labelRequestOf(s *scope, a cep.Admission) *labelpolicy.Request {
	if p.cfg.Labels == nil || s.Pod.Name == "" {
		return nil
	}
	peer := s.peerAddress(a)
	// Pods that share an InfiniBand port have one GID.
	if slices.ContainsFunc(s.link.Addresses, func(own gsi.Address) bool { return own.GID == a.PeerGID && own.IP == peer }) {
		return nil
	}
	return &labelpolicy.Request{Pod: nodeapi.IdentityOf(&s.Attachment), Interface: s.IfName, Inbound: a.Inbound, Peer: peer, ServiceID: a.ServiceID}
}

func (p *Pod) judgeByLabel(s *scope, a cep.Admission) error {
	r := p.labelRequestOf(s, a)
	if r == nil || p.cfg.Labels.Decide(r).Allowed {
		return nil
	}
	return cm.ErrDenied.With("%s", p.cfg.Labels.Explain(r))
}

// namePeer is empty unless the controller has said whose an address is.
func (p *Pod) namePeer(ifName string, address netip.Addr) string {
	if p.cfg.Labels == nil {
		return ""
	}
	// A failed look-up has no interface, and its address is likely to be on any.
	for _, s := range p.scopes {
		if ifName != "" && s.IfName != ifName {
			continue
		}
		if name := p.cfg.Labels.NamePeer(nodeapi.IdentityOf(&s.Attachment), s.IfName, address); name != "" {
			return name
		}
	}
	return ""
}
