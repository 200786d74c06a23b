package netstack_test

import (
	"net"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netstack"
)

// The kernel names no namespace for an IPoIB child's parent, whose index may be another interface's in the child's.
func TestParentOfAnIPoIBChild(t *testing.T) {
	ipoib := func(index, parent int, port byte) netlink.Link {
		return &netlink.IPoIB{LinkAttrs: netlink.LinkAttrs{Index: index, ParentIndex: parent, NetNsID: -1, HardwareAddr: net.HardwareAddr{19: port}}}
	}
	child := ipoib(9, 2, 1)
	for name, c := range map[string]struct {
		other          netlink.Link
		depth, outside int
	}{
		"its parent":             {ipoib(2, 0, 1), 2, 0},
		"another index":          {ipoib(3, 0, 1), 1, 2},
		"another port":           {ipoib(2, 0, 7), 1, 2},
		"another child":          {ipoib(2, 5, 1), 1, 2},
		"another kind of device": {&netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Index: 2, NetNsID: -1}}, 1, 2},
	} {
		layers := netstack.Stack{c.other, child}.Beneath(child)
		outside, _ := netstack.Outside(layers)
		if len(layers) != c.depth || outside != c.outside {
			t.Errorf("beside %s, it has %d layers, and a parent outside at %d", name, len(layers), outside)
		}
	}
}
