package labelpolicy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Judge is a table, indexed. It never changes, so goroutines may share it.
type Judge struct {
	table      *Table
	interfaces map[interfaceKey]*Interface
	// holders has the peers that have an address. Tenants may use the same ones, so it can be several.
	holders map[netip.Addr][]holder
	// asWritten is set if any policy is in audit mode. interfaces then lack those policies.
	asWritten *Judge
}

type interfaceKey struct {
	pod  nodeapi.Identity
	name string
}

type holder struct {
	peer    PeerIndex
	network nodeapi.NetworkName
}

// NewJudge takes a table that Parse would pass, and that does not change afterwards.
func NewJudge(t *Table) *Judge {
	j := &Judge{table: t, interfaces: map[interfaceKey]*Interface{}, holders: make(map[netip.Addr][]holder, len(t.Peers))}
	for i := range t.Interfaces {
		local := &t.Interfaces[i]
		j.interfaces[interfaceKey{local.Pod, local.Name}] = local
	}
	for i, peer := range t.Peers {
		for _, a := range peer.Addresses {
			j.holders[a.IP] = append(j.holders[a.IP], holder{PeerIndex(i), a.Network})
		}
	}
	if slices.ContainsFunc(t.Policies, func(p Policy) bool { return p.Audit }) {
		return j.withoutAudited()
	}
	return j
}

// Knows reports whether the table has an interface.
func (j *Judge) Knows(pod nodeapi.Identity, ifName string) bool {
	return j.interfaces[interfaceKey{pod, ifName}] != nil
}

// RoCEService is RoCE's UDP port. A QP that no CM has connected has no port and no direction: either end
// can write to the other. Every kind of policy takes it for a connection in both directions to this service.
var RoCEService = mad.SpaceUDP.Service(4791)

// ProtocolOf gives a service as a policy writes it.
func ProtocolOf(id mad.ServiceID) (protocol Protocol, port uint16, hasPort bool) {
	space, port, hasPort := id.Port()
	if space == mad.SpaceUDP || space == mad.SpaceIPoIB {
		return UDP, port, hasPort
	}
	return TCP, port, hasPort
}

// Request is a connection that a local pod makes, or is asked for.
type Request struct {
	Pod       nodeapi.Identity
	Interface string
	Inbound   bool
	Peer      netip.Addr
	ServiceID mad.ServiceID
}

// Verdict is the answer.
type Verdict struct {
	Allowed bool
	// By names the policy that allows it. It is empty if none has a say.
	By string
}

// Decide allows what no policy restricts, and what any policy allows.
func (j *Judge) Decide(r *Request) Verdict {
	local := j.interfaces[interfaceKey{r.Pod, r.Interface}]
	if local == nil || local.Closed != "" {
		return Verdict{}
	}
	restricted := false
	for _, index := range local.Policies {
		p := &j.table.Policies[index]
		restriction := p.restriction(r.Inbound)
		if restriction == nil {
			continue
		}
		restricted = true
		if local.Network != "" && j.allows(restriction, r, local, j.peersAt(r.Peer, local.Network, p.Networks)) {
			return Verdict{Allowed: true, By: p.Name}
		}
	}
	return Verdict{Allowed: !restricted}
}

func (p *Policy) restriction(inbound bool) *Restriction {
	if inbound {
		return p.Ingress
	}
	return p.Egress
}

// peersAt finds who has an address: on the interface's own network, or if nobody does, on the others.
func (j *Judge) peersAt(address netip.Addr, own nodeapi.NetworkName, others []nodeapi.NetworkName) []PeerIndex {
	var near, far []PeerIndex
	for _, h := range j.holders[address] {
		if h.network == own {
			near = append(near, h.peer)
		} else if slices.Contains(others, h.network) {
			far = append(far, h.peer)
		}
	}
	if len(near) > 0 {
		return near
	}
	return far
}

func (j *Judge) allows(restriction *Restriction, r *Request, local *Interface, peers []PeerIndex) bool {
	// A port's name is the listener's.
	names := local.Ports
	if !r.Inbound {
		names = nil
		for _, peer := range peers {
			names = append(names, j.table.Peers[peer].Ports...)
		}
	}
	for i := range restriction.Rules {
		if rule := &restriction.Rules[i]; j.hasPeer(rule, r.Peer, peers) && rule.hasService(r.ServiceID, names) {
			return true
		}
	}
	return false
}

func (j *Judge) hasPeer(rule *Rule, address netip.Addr, peers []PeerIndex) bool {
	return rule.AnyPeer ||
		slices.ContainsFunc(rule.PeerSets, func(set int) bool { return slices.ContainsFunc(peers, j.table.PeerSets[set].has) }) ||
		slices.ContainsFunc(rule.Blocks, func(b Block) bool { return b.contains(address) })
}

func (b Block) contains(address netip.Addr) bool {
	return b.CIDR.Contains(address) && !slices.ContainsFunc(b.Except, func(p netip.Prefix) bool { return p.Contains(address) })
}

func (rule *Rule) hasService(id mad.ServiceID, names []NamedPort) bool {
	protocol, port, hasPort := ProtocolOf(id)
	if len(rule.Ports) == 0 || !hasPort {
		return len(rule.Ports) == 0
	}
	return slices.ContainsFunc(rule.Ports, func(p PortRange) bool {
		if p.Name != "" {
			return p.Protocol == protocol && slices.Contains(names, NamedPort{p.Name, protocol, port})
		}
		return p.Protocol == protocol && p.First <= port && port <= p.Last
	})
}

// Explain says why Decide denies a request.
func (j *Judge) Explain(r *Request) string {
	const mostNamed = 3
	local := j.interfaces[interfaceKey{r.Pod, r.Interface}]
	if local == nil {
		return "denied until the agent has learnt which MultiNetworkPolicies select the pod; if this lasts, see doctor on the node"
	}
	if local.Closed != "" {
		return "denied, since " + local.Closed
	}
	var names []string
	for _, index := range local.Policies {
		p := &j.table.Policies[index]
		switch {
		case p.restriction(r.Inbound) == nil:
		case p.Problem != "":
			names = append(names, fmt.Sprintf("%s (%s)", p.Name, p.Problem))
		default:
			names = append(names, p.Name)
		}
	}
	if len(names) > mostNamed {
		names = append(names[:mostNamed], fmt.Sprintf("and %d more", len(names)-mostNamed))
	}
	by := "denied by MultiNetworkPolicy " + strings.Join(names, ", ")
	switch {
	case local.Network == "":
		return by + ", until Multus has said which network " + local.Name + " is on"
	case r.Inbound:
		return fmt.Sprintf("%s: no ingress rule allows this peer on %v", by, r.ServiceID)
	}
	return fmt.Sprintf("%s: no egress rule allows this peer on %v", by, r.ServiceID)
}

// NamePeer gives namespace/name for an address, as a local interface sees it. It is empty unless exactly one pod is known to have it.
func (j *Judge) NamePeer(pod nodeapi.Identity, ifName string, address netip.Addr) string {
	local := j.AsWritten().interfaces[interfaceKey{pod, ifName}]
	if local == nil {
		return ""
	}
	peers := slices.Compact(j.peersAt(address, local.Network, j.networksOf(local)))
	if len(peers) != 1 {
		return ""
	}
	return j.table.Peers[peers[0]].Name
}

// Describe gives an interface's network and its pod's labels, as far as they are known. The map must not be changed.
func (j *Judge) Describe(pod nodeapi.Identity, ifName string) (nodeapi.NetworkName, map[string]string) {
	local := j.interfaces[interfaceKey{pod, ifName}]
	if local == nil {
		return "", nil
	}
	return local.Network, local.Labels
}
