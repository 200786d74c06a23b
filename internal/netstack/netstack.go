// Package netstack says how the interfaces of a network namespace are stacked. The kernel gives
// an RDMA port the GIDs of every interface that is on top of the port's own, however far up.
package netstack

import (
	"bytes"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
)

// Stack is a namespace's interfaces at one moment.
type Stack []netlink.Link

// Here lists those of the calling thread's namespace.
func Here() (Stack, error) { return netdump.Whole(netlink.LinkList) }

// At is nil if no interface has the index.
func (s Stack) At(index int) netlink.Link {
	for _, link := range s {
		if link.Attrs().Index == index {
			return link
		}
	}
	return nil
}

// Layer is an interface, and how many steps it is beneath another.
type Layer struct {
	netlink.Link
	Depth int
}

// Beneath lists an interface and all that it is stacked on in this namespace, nearest first.
// Of a bond's members, those in use come first.
func (s Stack) Beneath(top netlink.Link) []Layer {
	layers := []Layer{{Link: top}}
	for i := 0; i < len(layers); i++ {
		for _, lower := range s.lowersOf(layers[i].Link) {
			isListed := slices.ContainsFunc(layers, func(l Layer) bool { return l.Attrs().Index == lower.Attrs().Index })
			if !isListed {
				layers = append(layers, Layer{lower, layers[i].Depth + 1})
			}
		}
	}
	return layers
}

func (s Stack) lowersOf(upper netlink.Link) []netlink.Link {
	var inUse, spare []netlink.Link
	for _, link := range s {
		a := link.Attrs()
		member, isBonded := a.Slave.(*netlink.BondSlave)
		switch {
		case isMadeOn(upper, link):
			inUse = append(inUse, link)
		case a.MasterIndex != upper.Attrs().Index:
		case isBonded && member.State != netlink.BondStateActive:
			spare = append(spare, link)
		default:
			inUse = append(inUse, link)
		}
	}
	return append(inUse, spare...)
}

// hasParent reports an interface that was made on another, in any namespace.
func hasParent(link netlink.Link) bool {
	// Each end of a pair names the other in that place.
	isPair := link.Type() == "veth" || link.Type() == "netkit"
	return !isPair && link.Attrs().ParentIndex != 0
}

// isMadeOn takes two interfaces of one namespace.
func isMadeOn(child, parent netlink.Link) bool {
	if !hasParent(child) || child.Attrs().ParentIndex != parent.Attrs().Index {
		return false
	}
	// IPoIB does not say that a parent's index is another namespace's.
	if child.Type() == "ipoib" {
		return !hasParent(parent) && OnOnePort(child, parent)
	}
	return child.Attrs().NetNsID < 0
}

// OnOnePort reports two IPoIB interfaces whose addresses have the same GID.
func OnOnePort(a, b netlink.Link) bool {
	const qpnSize = 4
	if a.Type() != "ipoib" || b.Type() != "ipoib" {
		return false
	}
	return bytes.Equal(a.Attrs().HardwareAddr[qpnSize:], b.Attrs().HardwareAddr[qpnSize:])
}

// Outside is the index, in another namespace, of the nearest interface that some layers were made on, or zero.
// namespace is the number that this namespace has for that one, or negative for IPoIB.
func Outside(layers []Layer) (index, namespace int) {
	for _, layer := range layers {
		isParentHere := slices.ContainsFunc(layers, func(lower Layer) bool { return isMadeOn(layer.Link, lower.Link) })
		if hasParent(layer.Link) && !isParentHere {
			return layer.Attrs().ParentIndex, layer.Attrs().NetNsID
		}
	}
	return 0, 0
}
