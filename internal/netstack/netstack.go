// Package netstack says how the interfaces of a network namespace are stacked. The kernel gives
// an RDMA port the GIDs of every interface that is on top of the port's own, however far up.
package netstack

import (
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
	parent, isElsewhere := parentOf(upper)
	for _, link := range s {
		a := link.Attrs()
		member, isBonded := a.Slave.(*netlink.BondSlave)
		switch {
		case a.Index == parent && !isElsewhere:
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

// parentOf is the index of the interface that one was made on, or zero. If isElsewhere, it is that of another namespace.
func parentOf(link netlink.Link) (index int, isElsewhere bool) {
	a := link.Attrs()
	// Each end of a pair names the other in that place.
	if kind := link.Type(); kind == "veth" || kind == "netkit" || a.ParentIndex == 0 {
		return 0, false
	}
	return a.ParentIndex, a.NetNsID >= 0
}

// Outside is the index, in another namespace, of the nearest interface that some layers were made on, or zero.
// namespace is the number that this namespace has for that one.
func Outside(layers []Layer) (index, namespace int) {
	for _, layer := range layers {
		if parent, isElsewhere := parentOf(layer.Link); isElsewhere {
			return parent, layer.Attrs().NetNsID
		}
	}
	return 0, 0
}
