package access

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// Peer is the far end of a QP, as policy knows it.
type Peer struct {
	GID mad.GID
	// IP counts only on InfiniBand, where a peer may also have none.
	IP netip.Addr
}

// denial is what keeps a pod from a peer. The zero value is nothing. Most are never put into words.
type denial struct {
	by denier
	// These are set as far as the denier has them.
	verdict   policy.Verdict
	partition mad.PKey
	request   labelpolicy.Request
}

type denier uint8

const (
	nobody denier = iota
	byQuarantine
	byAgent
	byNetwork
	byLabels
	// byOwnPartition does not say who its members are, and byMembership lets the pod reach only full ones.
	byOwnPartition
	byMembership
	byOtherPartition
)

// AllowsPeer reports whether the pod may name a peer without a connection manager.
func (r *Rules) AllowsPeer(peer Peer) bool { return r.judgePeer(peer).by == nobody }

// ExplainPeer names the rule that denies a peer, or is empty.
func (r *Rules) ExplainPeer(peer Peer) string { return r.explain(r.judgePeer(peer)) }

func (r *Rules) explain(d denial) string {
	switch d.by {
	case byQuarantine:
		return QuarantineRule
	case byAgent:
		return explainVerdict(d.verdict, "agent")
	case byNetwork:
		return explainVerdict(d.verdict, "network")
	case byLabels:
		return r.Labels.Explain(&d.request)
	case byOwnPartition:
		return "denied, since partition " + r.PKey.String() + " has neither a VLAN nor addresses to say who is in it"
	case byMembership:
		return "denied, since the pod is a limited member of its partition, and on RoCE only a CM can tell a full one"
	case byOtherPartition:
		return "denied, since the peer is among the addresses of partition " + d.partition.String()
	default:
		return ""
	}
}

func explainVerdict(v policy.Verdict, whose string) string {
	rule := "denied by " + v.By() + " of the " + whose + "'s policy"
	if v.Partition != 0 {
		rule += "; on RoCE a peer without an agent, such as storage, goes under defaultPartitionPeers"
	}
	return rule
}

func (r *Rules) judgePeer(peer Peer) denial {
	if r.IsQuarantined {
		return denial{by: byQuarantine}
	}
	// NCCL and UCX connect QPs to their own port, which carries nothing out of the pod.
	if r.IsOwn(peer.GID) {
		return denial{}
	}
	// An InfiniBand adapter enforces partitions itself.
	isInPartition := r.Link.Ethernet && !r.GrantsDefault(peer.GID)
	for _, inbound := range [...]bool{false, true} {
		a := cep.Admission{Inbound: inbound, ServiceID: labelpolicy.RoCEService, PeerGID: peer.GID, PeerIP: peer.IP, Foreign: !isInPartition}
		if d := r.judgeDirection(a); d.by != nobody {
			return d
		}
	}
	if isInPartition {
		return r.judgePartition(peer.GID)
	}
	return denial{}
}

func (r *Rules) judgeDirection(a cep.Admission) denial {
	request := r.requestOf(a)
	if verdict := r.Agent.Decide(&request); verdict.Action == policy.Deny {
		return denial{by: byAgent, verdict: verdict}
	}
	if verdict := r.Network.Decide(&request); verdict.Action == policy.Deny {
		return denial{by: byNetwork, verdict: verdict}
	}
	byLabel, applies := r.labelRequestOf(a)
	if applies && !r.Labels.Decide(&byLabel).Allowed {
		return denial{by: byLabels, request: byLabel}
	}
	return denial{}
}

// judgePartition stands in for the check of a request's P_Key. RoCE's packets all have the default one.
// The policies have already held the peer to the addresses of the pod's own partition.
func (r *Rules) judgePartition(peer mad.GID) denial {
	isDefault := r.PKey.Partition() == mad.DefaultPKey.Partition()
	switch {
	case r.PKey&mad.FullMember == 0:
		return denial{by: byMembership}
	case r.Agent.HasAddresses(r.PKey) || r.Network.HasAddresses(r.PKey):
		return denial{}
	case !isDefault && !r.HasVLAN:
		return denial{by: byOwnPartition}
	}
	for _, judge := range [...]*policy.Judge{r.Agent, r.Network} {
		other := judge.PartitionAt(peer.IP())
		if other != 0 && !r.reusesAddressesOf(judge, other) {
			return denial{by: byOtherPartition, partition: other}
		}
	}
	return denial{}
}

// reusesAddressesOf reports that a partition's addresses are those of the pod's own neighbours, in another VLAN.
func (r *Rules) reusesAddressesOf(judge *policy.Judge, partition mad.PKey) bool {
	isAmongThem := func(own gsi.Address) bool { return judge.PartitionAt(own.IP) == partition }
	return r.HasVLAN && slices.ContainsFunc(r.Link.Addresses, isAmongThem)
}

// IsOwn reports whether a GID is the interface's.
func (r *Rules) IsOwn(gid mad.GID) bool {
	return slices.ContainsFunc(r.Link.Addresses, func(own gsi.Address) bool { return own.GID == gid })
}

// DependsOnVLAN reports whether HasVLAN can change any verdict.
func (r *Rules) DependsOnVLAN() bool {
	isDefault := r.PKey.Partition() == mad.DefaultPKey.Partition()
	hasPartitions := r.Agent.HasPartitions() || r.Network.HasPartitions()
	return r.Link.Ethernet && (!isDefault || hasPartitions)
}

// ExplainShut names the rule by which the interface may speak to nobody at all, with a CM or without. It is empty if there is none.
func (r *Rules) ExplainShut() string {
	switch {
	case r.IsQuarantined:
		return QuarantineRule
	case r.Agent.AllowsNothing(r.Pod.Namespace):
		return "denied by the agent's policy, which allows the pod no peer"
	case r.Network.AllowsNothing(r.Pod.Namespace):
		return "denied by the network's policy, which allows the pod no peer"
	case r.Labels != nil && r.Labels.AllowsNothing(r.Pod, r.IfName):
		return r.Labels.Explain(&labelpolicy.Request{Pod: r.Pod, Interface: r.IfName, ServiceID: labelpolicy.RoCEService})
	}
	return ""
}
