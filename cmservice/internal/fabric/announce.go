package fabric

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/announce"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Announce tells the neighbours of the addresses on a link's own interface. It blocks.
func Announce(ns *netns.NS, link *gsi.Link) error {
	addresses := slices.Clone(link.Missing)
	for _, a := range link.Addresses {
		addresses = append(addresses, a.IP)
	}
	addresses = slices.DeleteFunc(addresses, func(ip netip.Addr) bool { return !ip.IsGlobalUnicast() || link.InterfaceOf(ip).Distance > 0 })
	return ns.Do(func() error {
		nic, err := netlink.LinkByIndex(link.IfIndex)
		if err != nil {
			return err
		}
		return announce.Addresses(nic, addresses)
	})
}
