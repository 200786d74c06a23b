package gsi

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Defaults for RoCE paths, which no subnet administrator describes. They are Linux's.
const (
	DefaultHopLimit               = 64
	DefaultPacketLife mad.Timeout = 16
)

// MaxAddresses bounds the addresses served on one link.
const MaxAddresses = 32

// Errors of Describe that are about the link, and not about the asking.
var (
	ErrGone     = errors.New("is gone")
	ErrNotReady = errors.New("not ready")
)

// Spec says which interface of a namespace to describe.
type Spec struct {
	IfName string
	// Device is the RDMA device, or empty for the udp transport.
	Device string
	// PKey names the partition. On RoCE it states the membership too.
	PKey mad.PKey
}

// Address is a GID that the pod may use, and the IP address that stands for it.
type Address struct {
	GID   mad.GID
	Index uint8
	IP    netip.Addr
}

// Link is a pod's interface and the RDMA port behind it.
type Link struct {
	Spec
	IfIndex   int
	Transport Transport
	Ethernet  bool
	Up        bool
	Adapter   mad.GUID
	PortNum   uint8
	MTU       mad.MTU
	Addresses []Address
	// Missing lists IP addresses that have no GID yet.
	Missing []netip.Addr

	// Granted is the P_Key that the port really has.
	Granted   mad.PKey
	PKeyIndex uint16

	UmadNode, VerbsNode string
	// DeviceIndex is the kernel's number for the device; it changes when the
	// device is made anew.
	DeviceIndex uint32

	LID, SMLID mad.LID
	SMSL       uint8
	// SAPKeyIndex is the default partition's, where the administrator listens.
	SAPKeyIndex uint16
}

// Describe reads the present state of a link.
func Describe(ns *netns.NS, spec Spec) (*Link, error) {
	link := &Link{Spec: spec, Transport: UDP, Ethernet: true, PortNum: 1, Granted: spec.PKey}
	var ips []netip.Addr
	var hardware net.HardwareAddr
	err := ns.Do(func() error {
		nic, err := netlink.LinkByName(spec.IfName)
		if errors.As(err, new(netlink.LinkNotFoundError)) {
			err = ErrGone
		}
		if err != nil {
			return fmt.Errorf("interface %q of the pod %w", spec.IfName, err)
		}
		attrs := nic.Attrs()
		link.IfIndex, link.MTU, hardware = attrs.Index, roceMTU(attrs.MTU), attrs.HardwareAddr
		link.Up = attrs.RawFlags&unix.IFF_UP != 0 && attrs.RawFlags&unix.IFF_LOWER_UP != 0
		if ips, err = addressesOf(nic); err != nil || spec.Device == "" {
			return err
		}
		devices, err := netlink.RdmaLinkList()
		for _, device := range devices {
			if device.Attrs.Name == spec.Device {
				link.DeviceIndex = device.Attrs.Index
				return nil
			}
		}
		return fmt.Errorf("RDMA device %s %w", spec.Device, cmp.Or(err, ErrGone))
	})
	if err != nil {
		return nil, err
	}
	if spec.Device == "" {
		link.Adapter = mad.GUIDFromMAC(hardware)
		for i, ip := range ips {
			link.Addresses = append(link.Addresses, Address{mad.GIDFromIP(ip), uint8(i), ip})
		}
		return link, nil
	}
	// In exclusive mode the device shows only in the pod's own sysfs.
	view := sysfs.Host
	if exclusive, _ := netns.ExclusiveRDMA(); exclusive {
		root, err := ns.Sysfs()
		if err != nil {
			return nil, fmt.Errorf("mounting the pod's sysfs: %w", err)
		}
		defer root.Close()
		view = sysfs.FS(fmt.Sprintf("/proc/self/fd/%d", root.Fd()))
	}
	return link, link.readDevice(view, ips, hardware)
}

func addressesOf(nic netlink.Link) (ips []netip.Addr, err error) {
	var addrs []netlink.Addr
	for range 5 {
		if addrs, err = netlink.AddrList(nic, netlink.FAMILY_ALL); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	for _, a := range addrs[:min(len(addrs), MaxAddresses)] {
		ip, _ := netip.AddrFromSlice(a.IP)
		ips = append(ips, ip.Unmap())
	}
	return ips, err
}

// roceMTU is the largest path MTU whose packets fit an Ethernet MTU.
func roceMTU(ethernet int) mad.MTU {
	const headers = 96
	mtu := mad.MTU4096
	for mtu > mad.MTU256 && mtu.Bytes() > ethernet-headers {
		mtu--
	}
	return mtu
}

func (l *Link) readDevice(view sysfs.FS, ips []netip.Addr, hardware net.HardwareAddr) error {
	ports := view.RDMAPorts(l.Device)
	if len(ports) == 0 {
		return fmt.Errorf("RDMA device %s %w", l.Device, ErrGone)
	}
	port := ports[0]
	for _, other := range ports[1:] {
		if gid := other.GID(0); other.GIDNetdev(0) == l.IfName || bytes.HasSuffix(hardware, gid[8:]) {
			port = other
		}
	}
	l.Transport, l.Ethernet, l.PortNum, l.Adapter = Umad, port.Ethernet(), port.Num, view.NodeGUID(l.Device)
	if l.UmadNode, l.VerbsNode = port.UmadNode(), view.VerbsNode(l.Device); l.UmadNode == "" {
		return fmt.Errorf("%s has no umad file: run modprobe ib_umad on the node", l.Device)
	}
	if l.Ethernet {
		l.readGIDs(port, ips)
		return nil
	}
	l.Up, l.MTU, l.LID = port.Active(), mad.MTU4096, port.LID()
	l.SMLID, l.SMSL = port.SM()
	gid := port.GID(0)
	for _, ip := range ips {
		l.Addresses = append(l.Addresses, Address{GID: gid, IP: ip})
	}
	if len(ips) == 0 {
		l.Addresses = []Address{{GID: gid}}
	}
	return l.findPKey(port.PKeys(), mad.GUID(binary.BigEndian.Uint64(gid[8:])))
}

// readGIDs picks, for each of the pod's addresses, the entry on the pod's own
// interface, v2 before v1. A shared device's table has other pods' too.
func (l *Link) readGIDs(port sysfs.RDMAPort, ips []netip.Addr) {
	found, wanted := map[netip.Addr]uint8{}, len(ips)
	// A long run of free entries ends the search; each one costs a file read.
	for i, free := 0, 0; i < 256 && wanted > 0 && free < 32; i++ {
		index := uint8(i)
		gid := port.GID(index)
		if free++; !gid.IsZero() {
			free = 0
		}
		if !slices.Contains(ips, gid.IP()) || port.GIDNetdev(index) != l.IfName {
			continue
		}
		if _, have := found[gid.IP()]; port.GIDRoutable(index) {
			found[gid.IP()] = index
			wanted--
		} else if !have {
			found[gid.IP()] = index
		}
	}
	for _, ip := range ips {
		if index, ok := found[ip]; ok {
			l.Addresses = append(l.Addresses, Address{mad.GIDFromIP(ip), index, ip})
		} else if !ip.IsLinkLocalUnicast() {
			l.Missing = append(l.Missing, ip)
		}
	}
}

// findPKey takes the membership that the subnet manager granted, full if both.
func (l *Link) findPKey(table []mad.PKey, port mad.GUID) error {
	indexOf := func(pkey mad.PKey) int {
		if i := slices.Index(table, pkey|mad.FullMember); i >= 0 {
			return i
		}
		return slices.Index(table, pkey.Partition())
	}
	l.SAPKeyIndex = uint16(max(indexOf(mad.DefaultPKey), 0))
	if i := indexOf(l.PKey); i >= 0 {
		l.Granted, l.PKeyIndex = table[i], uint16(i)
		return nil
	}
	table = slices.DeleteFunc(table, func(p mad.PKey) bool { return p.Partition() == 0 })
	return fmt.Errorf("%w: %s is not in partition %v (its table has %v): add GUID %v to that partition in the subnet manager",
		ErrNotReady, l.Device, l.PKey, table, port)
}
