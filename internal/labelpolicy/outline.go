package labelpolicy

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// These say what the policies of one interface do as a whole, for a caller that must know their verdicts before any request is made.

// IsCertain reports that an interface's verdicts are those of its policies. Else it is closed, or may be, for want of knowledge.
func (j *Judge) IsCertain(pod nodeapi.Identity, ifName string) bool {
	local := j.interfaces[interfaceKey{pod, ifName}]
	return local != nil && local.Closed == "" && local.Network != ""
}

// AllowsNothing reports that an interface is closed, or restricted in both directions without any rule.
func (j *Judge) AllowsNothing(pod nodeapi.Identity, ifName string) bool {
	local := j.interfaces[interfaceKey{pod, ifName}]
	if local == nil || local.Closed != "" {
		return true
	}
	var hasIngress, hasEgress bool
	for _, index := range local.Policies {
		p := &j.table.Policies[index]
		hasIngress = hasIngress || p.Ingress != nil
		hasEgress = hasEgress || p.Egress != nil
	}
	return hasIngress && hasEgress && len(j.rulesOf(local)) == 0
}

func (j *Judge) rulesOf(local *Interface) (all []Rule) {
	for _, index := range local.Policies {
		p := &j.table.Policies[index]
		for _, restriction := range [...]*Restriction{p.Ingress, p.Egress} {
			if restriction != nil {
				all = append(all, restriction.Rules...)
			}
		}
	}
	return all
}

// Ranges has every range and address that an interface's rules tell from others. Two peers that are
// in the same ones get the same verdicts on UDP.
func (j *Judge) Ranges(pod nodeapi.Identity, ifName string) (all []netip.Prefix) {
	local := j.interfaces[interfaceKey{pod, ifName}]
	if local == nil {
		return nil
	}
	var sets []int
	// A port's name is the peer's, so any peer may differ from the rest.
	var hasNamedPort bool
	for _, rule := range j.rulesOf(local) {
		sets = append(sets, rule.PeerSets...)
		hasNamedPort = hasNamedPort || slices.ContainsFunc(rule.Ports, func(p PortRange) bool { return p.Name != "" && p.Protocol == UDP })
		for _, block := range rule.Blocks {
			all = append(all, block.CIDR)
			all = append(all, block.Except...)
		}
	}
	slices.Sort(sets)
	sets = slices.Compact(sets)
	if len(sets) > 0 || hasNamedPort {
		all = j.appendAddresses(all, local, func(peer PeerIndex) bool {
			return hasNamedPort || slices.ContainsFunc(sets, func(set int) bool { return j.table.PeerSets[set].has(peer) })
		})
	}
	return slices.DeleteFunc(all, func(p netip.Prefix) bool { return !p.IsValid() })
}

// appendAddresses adds those that some peers have on the networks where an interface looks for them.
func (j *Judge) appendAddresses(all []netip.Prefix, local *Interface, isWanted func(PeerIndex) bool) []netip.Prefix {
	networks := append(j.networksOf(local), local.Network)
	for i, peer := range j.table.Peers {
		if !isWanted(PeerIndex(i)) {
			continue
		}
		for _, a := range peer.Addresses {
			if slices.Contains(networks, a.Network) {
				all = append(all, netip.PrefixFrom(a.IP, a.IP.BitLen()))
			}
		}
	}
	return all
}

// networksOf has those of an interface's policies.
func (j *Judge) networksOf(local *Interface) (all []nodeapi.NetworkName) {
	for _, index := range local.Policies {
		all = append(all, j.table.Policies[index].Networks...)
	}
	return all
}
