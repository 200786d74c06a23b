package cni

import (
	"net/netip"
	"os"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/announce"
)

// announceLease leaves an interface without a carrier to the agent, which announces its addresses when
// that comes. Neighbours would find out by themselves in time, so errors are ignored.
func announceLease(link netlink.Link, lease *current.Result) {
	name := link.Attrs().Name
	// With these set, the kernel announces the addresses whenever the interface is set up.
	for _, setting := range []string{"ipv4/conf/" + name + "/arp_notify", "ipv6/conf/" + name + "/ndisc_notify"} {
		_ = os.WriteFile("/proc/sys/net/"+setting, []byte("1"), 0)
	}
	_ = announce.Addresses(link, addressesOf(lease))
}

func addressesOf(lease *current.Result) (all []netip.Addr) {
	for _, ip := range lease.IPs {
		address, _ := netip.AddrFromSlice(ip.Address.IP)
		all = append(all, address.Unmap())
	}
	return all
}
