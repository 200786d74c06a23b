package gsi

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Refresh reads the present state of a link. known is how it was last seen, or nil.
// A known link may have been renamed, and while its InfiniBand port is down it keeps what
// the subnet manager had given it. A new one's port must be active.
func Refresh(ns *netns.NS, spec Spec, known *Link) (*Link, error) {
	link := &Link{Spec: spec, Transport: UDP, Ethernet: true, PortNum: 1, Granted: spec.PKey}
	var nic netdev
	err := ns.Do(func() (err error) {
		nic, err = link.readNetdev(known)
		return err
	})
	if err != nil {
		return nil, err
	}
	if spec.Device != "" {
		return link, link.followDevice(ns, &nic, known)
	}
	link.Adapter = mad.GUIDFromMAC(nic.hardware)
	// The GUID only stands in for an adapter's, and connections would end with a change.
	if known != nil && known.IfIndex == link.IfIndex {
		link.Adapter = known.Adapter
	}
	for i, ip := range nic.ips {
		link.Addresses = append(link.Addresses, Address{mad.GIDFromIP(ip), uint8(i), ip})
	}
	return link, nil
}

// netdev is what the RDMA port's description needs from the interface.
type netdev struct {
	ips      []netip.Addr
	hardware net.HardwareAddr
	// childPKey is zero unless the interface is an IPoIB child.
	childPKey mad.PKey
}

// findNetdev goes by the index if it can, since the pod may rename its interface.
func findNetdev(name string, known *Link) (netlink.Link, error) {
	if known != nil {
		nic, err := netlink.LinkByIndex(known.IfIndex)
		if !errors.As(err, new(netlink.LinkNotFoundError)) {
			return nic, err
		}
	}
	return netlink.LinkByName(name)
}

// readNetdev runs inside the namespace.
func (l *Link) readNetdev(known *Link) (n netdev, err error) {
	nic, err := findNetdev(l.IfName, known)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		err = ErrGone
	}
	if err != nil {
		return n, fmt.Errorf("interface %q of the pod %w", l.IfName, err)
	}
	attrs := nic.Attrs()
	l.IfName = attrs.Name
	l.IfIndex, l.MTU, n.hardware = attrs.Index, roceMTU(attrs.MTU), attrs.HardwareAddr
	l.Carrier = attrs.RawFlags&unix.IFF_UP != 0 && attrs.RawFlags&unix.IFF_LOWER_UP != 0
	l.Up = l.Carrier
	l.HopLimit4, l.HopLimit6 = readHopLimit("ipv4/ip_default_ttl"), readHopLimit("ipv6/conf/"+l.IfName+"/hop_limit")
	if child, ok := nic.(*netlink.IPoIB); ok && attrs.ParentIndex != 0 {
		n.childPKey = mad.PKey(child.Pkey)
	}
	n.ips, err = l.readAddresses(nic)
	return n, err
}

func readHopLimit(setting string) uint8 {
	text, _ := os.ReadFile("/proc/sys/net/" + setting)
	limit, _ := strconv.ParseUint(string(bytes.TrimSpace(text)), 10, 8)
	return cmp.Or(uint8(limit), DefaultHopLimit)
}
