// Package access applies all of a pod's policies together: the agent's, its network's, that by label,
// its partition and a quarantine. The pod's core asks it about connections, and the gate about QPs that
// have none. It also has what those two tell each other. It does no I/O.
package access

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// Rules are all that apply to one of a pod's interfaces, at one moment. Nothing that they
// point at ever changes, so a copy can go to another goroutine.
type Rules struct {
	Port   cep.PortID
	Pod    nodeapi.Identity
	IfName string
	PKey   mad.PKey
	// Link is as it was last seen.
	Link *gsi.Link

	// Agent and Network are nil where there is no such policy. Labels is nil if policy by label
	// is off, and for a container that is no pod.
	Agent, Network *policy.Judge
	Labels         *labelpolicy.Judge
	IsQuarantined  bool

	// These are the network's keys.
	AllowsDEVX, AllowsCMOnly bool
	// HasVLAN is left false by the core, which cannot look. Only the verdicts on a Peer need it.
	HasVLAN bool
}

// Disconnects reports whether the rules apply to what already exists.
func (r *Rules) Disconnects() bool {
	return r.IsQuarantined || r.Agent.Disconnects() || r.Network.Disconnects()
}

// Certain gives the rules by which what exists may be ended. An interface that is closed only
// because the agent cannot be sure of its policy by label makes no new connection, and keeps its old ones.
func (r *Rules) Certain() *Rules {
	if r.Labels == nil || r.Labels.IsCertain(r.Pod, r.IfName) {
		return r
	}
	certain := *r
	certain.Labels = nil
	return &certain
}

// AsWritten gives the rules that would apply if no policy were in audit mode.
func (r *Rules) AsWritten() *Rules {
	written := *r
	written.Agent, written.Network, written.Labels = r.Agent.AsWritten(), r.Network.AsWritten(), r.Labels.AsWritten()
	return &written
}

// Audited names the policies in audit mode.
func (r *Rules) Audited() (names []string) {
	if r.Agent.IsAudited() {
		names = append(names, "the agent's policy")
	}
	if r.Network.IsAudited() {
		names = append(names, "the network's policy")
	}
	for _, name := range r.Labels.Audited(r.Pod, r.IfName) {
		names = append(names, "MultiNetworkPolicy "+name)
	}
	return names
}

// NamePeer is empty unless policy by label knows the pod that has an address.
func (r *Rules) NamePeer(address netip.Addr) string {
	if r.Labels == nil {
		return ""
	}
	return r.Labels.NamePeer(r.Pod, r.IfName, address)
}

// GrantsDefault reports whether a RoCE peer is reached in the default partition, and not in the pod's.
func (r *Rules) GrantsDefault(peer mad.GID) bool {
	return r.Agent.GrantsDefault(r.PKey, peer) || r.Network.GrantsDefault(r.PKey, peer)
}

// Plan is all that the gate is to hold a pod to.
type Plan struct {
	// Interfaces has those with an RDMA device.
	Interfaces    []Rules
	IsQuarantined bool
}
