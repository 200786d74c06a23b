package cni

import (
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
)

// startIPv6 runs in the pod, and turns IPv6 on without duplicate address detection.
// Linux asks for a neighbour from the link-local address, and not at all in the
// one or two seconds that detection takes. A pod's first dial would time out.
func startIPv6(link netlink.Link) error {
	name := link.Attrs().Name
	// The order matters: turning IPv6 on makes the link-local address.
	for _, setting := range []string{"accept_dad", "disable_ipv6"} {
		// If IPv6 stays off, adding the address says so. If detection stays on, it only costs time.
		_ = os.WriteFile("/proc/sys/net/ipv6/conf/"+name+"/"+setting, []byte("0"), 0)
	}
	addresses, err := netdump.Addresses(link)
	if err != nil {
		return fmt.Errorf("listing the addresses of %s: %w", name, err)
	}
	// Detection that has begun ends only with its address.
	for _, old := range addresses {
		isTentative := old.Flags&unix.IFA_F_TENTATIVE != 0
		if !isTentative || !old.IP.IsLinkLocalUnicast() {
			continue
		}
		if err := netlink.AddrDel(link, &old); err != nil {
			return fmt.Errorf("removing %s from %s: %w", old.IPNet, name, err)
		}
		if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: old.IPNet, Flags: unix.IFA_F_NODAD}); err != nil {
			return fmt.Errorf("adding %s to %s: %w", old.IPNet, name, err)
		}
	}
	return nil
}
