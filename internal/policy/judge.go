package policy

import (
	"cmp"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Request is what a policy judges.
type Request struct {
	Direction Direction
	// Namespace is the local pod's, and PKey its partition.
	Namespace string
	PKey      mad.PKey
	ServiceID mad.ServiceID
	GID       mad.GID
	// IP is optional.
	IP netip.Addr
	// Default means that the request is made in the default partition, which is not the pod's.
	Default bool
}

// Verdict is a policy's answer.
type Verdict struct {
	Action Action
	// Rule counts from one. It is zero if the default or Partition has decided.
	Rule int
	// Partition, if not zero, is the one whose address ranges leave the peer out.
	Partition mad.PKey
}

// By names what has decided.
func (v Verdict) By() string {
	switch {
	case v.Partition != 0:
		return fmt.Sprintf("the address ranges of partition %v", v.Partition)
	case v.Rule != 0:
		return fmt.Sprintf("rule %d", v.Rule)
	}
	return "the default"
}

// Judge is a policy indexed so that a verdict looks at 64 rules at a time, and walks
// no list of addresses or ports. It never changes, so goroutines may share it. Nil allows everything.
type Judge struct {
	policy *Policy
	// asWritten is set for a policy in audit mode. All else here is then only that policy's partitions.
	asWritten *Judge
	// For each condition: the rules that do not state it, and those that a value meets.
	anyPeer, anyPort, anyNamespace set
	directions                     map[Direction]set
	namespaces                     map[string]set
	peers                          ranges[netip.Addr]
	ports                          ranges[int]
	// These hold entries of Policy.Partitions. restricting have addresses.
	partitions              map[mad.PKey]set
	restricting             set
	addresses, defaultPeers ranges[netip.Addr]
}

// NewJudge indexes a policy, which must not change afterwards.
func NewJudge(p *Policy) *Judge {
	if p == nil {
		return nil
	}
	if !p.Audit {
		return index(p)
	}
	j := index(&Policy{Partitions: p.Partitions})
	j.asWritten = index(p)
	return j
}

// IsAudited reports whether the policy is in audit mode.
func (j *Judge) IsAudited() bool { return j != nil && j.asWritten != nil }

// AsWritten gives the verdicts that the policy would give without audit mode.
func (j *Judge) AsWritten() *Judge {
	if j.IsAudited() {
		return j.asWritten
	}
	return j
}

func index(p *Policy) *Judge {
	byAddress := ranges[netip.Addr]{compare: netip.Addr.Compare}
	j := &Judge{policy: p, directions: map[Direction]set{}, namespaces: map[string]set{}, partitions: map[mad.PKey]set{},
		peers: byAddress, addresses: byAddress, defaultPeers: byAddress, ports: ranges[int]{compare: cmp.Compare[int]}}
	for i := range p.Rules {
		j.addRule(i, &p.Rules[i])
	}
	for i, part := range p.Partitions {
		include(j.partitions, part.PKey.Partition(), i)
		j.restricting.put(i, len(part.Addresses) > 0)
		addPeers(&j.addresses, i, part.Addresses)
		addPeers(&j.defaultPeers, i, part.DefaultPartitionPeers)
	}
	j.peers.seal()
	j.ports.seal()
	j.addresses.seal()
	j.defaultPeers.seal()
	return j
}

func include[K comparable](sets map[K]set, key K, member int) {
	s := sets[key]
	s.put(member, true)
	sets[key] = s
}

func (j *Judge) addRule(i int, r *Rule) {
	j.anyPeer.put(i, len(r.Peers) == 0)
	j.anyPort.put(i, len(r.Ports) == 0)
	j.anyNamespace.put(i, len(r.Namespaces) == 0)
	for _, direction := range []Direction{In, Out} {
		if r.Direction == "" || r.Direction == direction {
			include(j.directions, direction, i)
		}
	}
	for _, namespace := range r.Namespaces {
		include(j.namespaces, namespace, i)
	}
	addPeers(&j.peers, i, r.Peers)
	for _, ports := range r.Ports {
		j.ports.begin(i, int(ports.From))
		j.ports.end(i, int(ports.To)+1)
	}
}

// Disconnects reports whether the policy applies to what already exists.
func (j *Judge) Disconnects() bool { return j != nil && j.policy.Disconnect }

// Decide gives the verdict on a request.
func (j *Judge) Decide(r *Request) Verdict {
	if j == nil {
		return Verdict{Action: Allow}
	}
	if !r.Default && j.outsidePartition(r) {
		return Verdict{Action: Deny, Partition: r.PKey}
	}
	var ports set
	if _, port, hasPort := r.ServiceID.Port(); hasPort {
		ports = j.ports.holding(int(port))
	}
	byGID, byIP, namespace := j.peers.holding(r.GID.IP()), j.peers.holding(r.IP), j.namespaces[r.Namespace]
	for i, matching := range j.directions[r.Direction] {
		matching &= j.anyPeer.word(i) | byGID.word(i) | byIP.word(i)
		matching &= j.anyPort.word(i) | ports.word(i)
		matching &= j.anyNamespace.word(i) | namespace.word(i)
		if matching != 0 {
			first := 64*i + bits.TrailingZeros64(matching)
			return Verdict{Action: j.policy.Rules[first].Action, Rule: first + 1}
		}
	}
	return Verdict{Action: cmp.Or(j.policy.Default, Allow)}
}

func (j *Judge) outsidePartition(r *Request) bool {
	byGID, byIP := j.addresses.holding(r.GID.IP()), j.addresses.holding(r.IP)
	for i, entries := range j.partitions[r.PKey.Partition()] {
		if entries&j.restricting.word(i)&^(byGID.word(i)|byIP.word(i)) != 0 {
			return true
		}
	}
	return false
}

// GrantsDefault reports whether a partition may reach a peer in the default one.
func (j *Judge) GrantsDefault(pkey mad.PKey, peer mad.GID) bool {
	if j == nil {
		return false
	}
	granting := j.defaultPeers.holding(peer.IP())
	for i, entries := range j.partitions[pkey.Partition()] {
		if entries&granting.word(i) != 0 {
			return true
		}
	}
	return false
}

// Mismatch names the rule's first condition that a request does not meet, or is empty.
// It is for people; Decide does the same faster.
func (rule *Rule) Mismatch(r *Request) string {
	_, port, hasPort := r.ServiceID.Port()
	switch {
	case rule.Direction != "" && rule.Direction != r.Direction:
		return fmt.Sprintf("its direction is %s", rule.Direction)
	case len(rule.Peers) > 0 && !slices.ContainsFunc(rule.Peers, func(p Peers) bool { return p.Contains(r.GID.IP()) || p.Contains(r.IP) }):
		return fmt.Sprintf("%v is not among its peers", r.GID.IP())
	case len(rule.Ports) > 0 && (!hasPort || !slices.ContainsFunc(rule.Ports, func(p PortRange) bool { return p.From <= port && port <= p.To })):
		return fmt.Sprintf("%v is not among its ports", r.ServiceID)
	case len(rule.Namespaces) > 0 && !slices.Contains(rule.Namespaces, r.Namespace):
		return fmt.Sprintf("%q is not among its namespaces", r.Namespace)
	}
	return ""
}
