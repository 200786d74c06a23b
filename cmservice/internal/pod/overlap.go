package pod

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
)

// Two of a pod's links can both find an address: when they share a port, or a bond is on top of both.
// Their networks' policies may differ, so it belongs to the link that its interface is nearest to.
// Of two that are as near, the one that has it keeps it.

// leaveToNearer is a scope's link without the addresses that belong to another.
func (t *scopeTable) leaveToNearer(s *scope, link *gsi.Link) *gsi.Link {
	for _, other := range t.all {
		if other == s {
			continue
		}
		link = link.Without(func(ip netip.Addr, on gsi.Interface) bool {
			if other.link == nil {
				return on.IfName == other.IfName
			}
			theirs := other.link.InterfaceOf(ip)
			return on.IfIndex == other.link.IfIndex || other.link.Has(ip) && theirs.Distance <= on.Distance
		})
	}
	return link
}

// takeFromFarther has the other scopes let go of the addresses that belong to a scope's link.
func (p *Pod) takeFromFarther(s *scope, link *gsi.Link) {
	for _, other := range p.scopes.all {
		if other == s || !other.takesConnections() {
			continue
		}
		rest := other.link.Without(func(ip netip.Addr, on gsi.Interface) bool {
			return link.Has(ip) && link.InterfaceOf(ip).Distance < on.Distance
		})
		if rest != other.link {
			p.followLink(other, &Surveyed{Port: other.id, Survey: fabric.Survey{Link: rest, NoKernel: other.noKernel, BesideIWARP: other.besideIWARP}})
		}
	}
}
