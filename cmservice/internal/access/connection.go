package access

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// QuarantineRule is what denies everything to a pod in quarantine.
const QuarantineRule = "denied, since the pod is in quarantine"

// Judge applies every policy to a request; any can deny. The error is a cm.ErrDenied that names the rule.
func (r *Rules) Judge(a cep.Admission) error {
	if r.IsQuarantined {
		return cm.ErrDenied.With(QuarantineRule)
	}
	isGranted := a.Foreign && a.PKey == mad.DefaultPKey && r.GrantsDefault(a.PeerGID)
	if a.Foreign && !isGranted {
		return cm.ErrDenied.With("the pod is in partition %v, and no rule lets it reach %v in %v", r.PKey, a.PeerGID, a.PKey)
	}
	if d := r.judgeDirection(a); d.by != nobody {
		return cm.ErrDenied.With("%s", r.explain(d))
	}
	return nil
}

// Allowing names the rules that allow a request.
func (r *Rules) Allowing(a cep.Admission) string {
	request := r.requestOf(a)
	rules := fmt.Sprintf("%s of the agent's policy", r.Agent.Decide(&request).By())
	if r.Network != nil {
		rules += fmt.Sprintf(", and %s of the network's", r.Network.Decide(&request).By())
	}
	byLabel, applies := r.labelRequestOf(a)
	if !applies {
		return rules
	}
	if verdict := r.Labels.Decide(&byLabel); verdict.By != "" {
		rules += ", and MultiNetworkPolicy " + verdict.By
	}
	return rules
}

// AdmissionOf is what a connection was admitted as.
func (r *Rules) AdmissionOf(i *cm.Info) cep.Admission {
	return cep.Admission{Inbound: !i.Active, Port: r.Port, ServiceID: i.ServiceID, PeerGID: i.Primary.RemoteGID, PeerIP: i.Remote.Addr(),
		PKey: i.Primary.PKey, Foreign: i.Primary.PKey.Partition() != r.PKey.Partition()}
}

// PeerAddress is the one that IPAM gave the peer, if the request says.
func (r *Rules) PeerAddress(a cep.Admission) netip.Addr {
	return cmp.Or(r.requestOf(a).IP, a.PeerGID.IP())
}

// requestOf is an admission as a policy by address sees it.
func (r *Rules) requestOf(a cep.Admission) policy.Request {
	request := policy.Request{Direction: policy.DirectionOf(a.Inbound), Namespace: r.Pod.Namespace, PKey: r.PKey,
		ServiceID: a.ServiceID, GID: a.PeerGID, Default: a.Foreign}
	// On RoCE the GID is the address, and a header could only be a lie about it.
	if !r.Link.Ethernet {
		request.IP = a.PeerIP
	}
	return request
}

// labelRequestOf does not apply to a pod's connection with itself, as with NetworkPolicy.
func (r *Rules) labelRequestOf(a cep.Admission) (request labelpolicy.Request, applies bool) {
	if r.Labels == nil {
		return request, false
	}
	peer := r.PeerAddress(a)
	// Pods that share an InfiniBand port have one GID.
	isOwn := slices.ContainsFunc(r.Link.Addresses, func(own gsi.Address) bool { return own.GID == a.PeerGID && own.IP == peer })
	return labelpolicy.Request{Pod: r.Pod, Interface: r.IfName, Inbound: a.Inbound, Peer: peer, ServiceID: a.ServiceID}, !isOwn
}
