package gsi

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netstack"
)

// readAddresses lists the link's own addresses, and then those of the other interfaces that its
// port may serve. On RoCE the port's table has the last word on those. It runs inside the namespace.
func (l *Link) readAddresses(own netlink.Link) (ips []netip.Addr, err error) {
	all, err := netdump.Addresses(nil)
	if err != nil {
		return nil, err
	}
	var global, linkLocal []netlink.Addr
	for _, a := range all {
		switch {
		case a.LinkIndex == l.IfIndex:
			ips = append(ips, ipOf(a))
		case a.IP.IsGlobalUnicast():
			global = append(global, a)
		case a.IP.IsLinkLocalUnicast():
			linkLocal = append(linkLocal, a)
		}
	}
	ips = ips[:min(len(ips), MaxAddresses)]
	if len(global)+len(linkLocal) == 0 {
		return ips, nil
	}
	stack, err := netstack.Here()
	if err != nil {
		return nil, err
	}
	// An address that two interfaces have is served on the first, as a VLAN's link-local one is.
	others := map[int]*Interface{}
	for _, a := range slices.Concat(global, linkLocal) {
		if len(ips) == MaxAddresses {
			break
		}
		if _, seen := others[a.LinkIndex]; !seen {
			others[a.LinkIndex] = l.otherAt(stack, own, a.LinkIndex)
		}
		other, ip := others[a.LinkIndex], ipOf(a)
		if other == nil || slices.Contains(ips, ip) {
			continue
		}
		if l.Others == nil {
			l.Others = map[netip.Addr]Interface{}
		}
		l.Others[ip] = *other
		ips = append(ips, ip)
	}
	return ips, nil
}

func ipOf(a netlink.Addr) netip.Addr {
	ip, _ := netip.AddrFromSlice(a.IP)
	return ip.Unmap()
}

// otherAt is nil for an interface that cannot be on the link's port.
func (l *Link) otherAt(stack netstack.Stack, own netlink.Link, ifIndex int) *Interface {
	nic := stack.At(ifIndex)
	if nic == nil {
		return nil
	}
	other := &Interface{IfName: nic.Attrs().Name, IfIndex: ifIndex, MTU: roceMTU(nic.Attrs().MTU), Distance: Beside}
	layers := stack.Beneath(nic)
	for _, layer := range layers {
		if layer.Attrs().Index == l.IfIndex {
			other.Distance = layer.Depth
			return other
		}
		// An IPoIB interface has a partition of its own, whatever it was made on.
		if ipoib, ok := layer.Link.(*netlink.IPoIB); ok {
			if inSamePartition(ipoib, own) {
				return other
			}
			return nil
		}
	}
	hasGIDTable := l.Device != "" && own.Attrs().EncapType == "ether"
	outside, _ := netstack.Outside(layers)
	if hasGIDTable && outside != 0 {
		return other
	}
	return nil
}

// inSamePartition reports two IPoIB interfaces of one port and one partition.
func inSamePartition(a *netlink.IPoIB, other netlink.Link) bool {
	b, ok := other.(*netlink.IPoIB)
	return ok && mad.PKey(a.Pkey).Partition() == mad.PKey(b.Pkey).Partition() && netstack.OnOnePort(a, b)
}
