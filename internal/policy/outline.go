package policy

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// These say what a policy does as a whole, for a caller that must know its verdicts before any request is made.

// Ranges has every range of addresses that the policy mentions. Two peers that are in the same ones get the same verdicts.
func (j *Judge) Ranges() (all []netip.Prefix) {
	if j == nil {
		return nil
	}
	var mentioned []Peers
	for _, rule := range j.policy.Rules {
		mentioned = append(mentioned, rule.Peers...)
	}
	for _, partition := range j.policy.Partitions {
		mentioned = append(mentioned, partition.Addresses...)
		mentioned = append(mentioned, partition.DefaultPartitionPeers...)
	}
	for _, peers := range mentioned {
		if peers.IsValid() {
			all = append(all, peers.Prefix)
		}
	}
	return all
}

// AllowsNothing reports that a namespace's pods reach no rule that allows, and no such default.
func (j *Judge) AllowsNothing(namespace string) bool {
	if j == nil {
		return false
	}
	for _, rule := range j.policy.Rules {
		if len(rule.Namespaces) > 0 && !slices.Contains(rule.Namespaces, namespace) {
			continue
		}
		if rule.Action == Allow {
			return false
		}
		if rule.Direction == "" && len(rule.Peers) == 0 && len(rule.Ports) == 0 {
			return true
		}
	}
	return j.policy.Default == Deny
}

// HasPartitions reports whether the policy says anything of any partition.
func (j *Judge) HasPartitions() bool { return j != nil && len(j.policy.Partitions) > 0 }

// HasAddresses reports whether the policy says which addresses a partition has.
func (j *Judge) HasAddresses(pkey mad.PKey) bool {
	if j == nil {
		return false
	}
	for i, entries := range j.partitions[pkey.Partition()] {
		if entries&j.restricting.word(i) != 0 {
			return true
		}
	}
	return false
}

// PartitionAt is the first partition that has an address among its own, or zero.
func (j *Judge) PartitionAt(address netip.Addr) mad.PKey {
	if j == nil {
		return 0
	}
	entry, found := j.addresses.holding(address).first()
	if !found {
		return 0
	}
	return j.policy.Partitions[entry].PKey
}
