package gsi

import (
	"errors"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Defaults for RoCE paths, which no subnet administrator describes. They are Linux's.
const (
	DefaultHopLimit               = 64
	DefaultPacketLife mad.Timeout = 16
)

// MaxAddresses bounds the addresses served on one link.
const MaxAddresses = 32

// ReadyWait is how long a new link may be ErrNotReady, while the subnet manager takes it in and grants its partition.
const ReadyWait = 10 * time.Second

// Errors of Refresh that are about the link, and not about the asking.
var (
	ErrGone     = errors.New("is gone")
	ErrNotReady = errors.New("not ready")
)

// Spec says which interface of a namespace to describe.
type Spec struct {
	IfName string
	// Device is the RDMA device, or empty for the udp transport. Since a device
	// can be renamed, its name counts only if neither PCI nor Index finds it.
	Device string
	// PCI is the address of the function that the device belongs to, if there is one.
	PCI string
	// Index is the kernel's number for the device, if HasIndex.
	Index    uint32
	HasIndex bool
	// PKey names the partition. On RoCE it states the membership too.
	PKey mad.PKey
	// OwnPKey means that on InfiniBand the interface's own partition replaces PKey.
	OwnPKey bool
}

// Interface is one of the pod's whose addresses the link's port has.
type Interface struct {
	IfName  string
	IfIndex int
	MTU     mad.MTU
	// Distance is zero for the link's own, and else how far the interface is on top of that, or Beside.
	Distance int
}

// Beside is the Distance of an interface that leads out of the pod by itself, such as a second macvlan.
const Beside = math.MaxInt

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
	// Carrier is the interface's. On InfiniBand, Up is the port's.
	Carrier   bool
	Adapter   mad.GUID
	PortNum   uint8
	MTU       mad.MTU
	Addresses []Address
	// Missing lists IP addresses that have no GID yet.
	Missing []netip.Addr
	// Others has the interface of each address that is not on the link itself.
	Others map[netip.Addr]Interface
	// HopLimit4 and HopLimit6 are the namespace's, for routes that set none.
	HopLimit4, HopLimit6 uint8

	// Granted is the P_Key that the port really has.
	Granted   mad.PKey
	PKeyIndex uint16

	UmadNode, VerbsNode string
	// Driver is that of the function that the device is on, if there is one.
	Driver string
	// DeviceIndex is the kernel's number for the device; it changes when the
	// device is made anew.
	DeviceIndex uint32

	LID, SMLID mad.LID
	SMSL       uint8
	// SAPKeyIndex is the default partition's, where the administrator listens.
	SAPKeyIndex uint16
	// InterfacePKey is the partition that the IPoIB interface's own traffic is in.
	InterfacePKey mad.PKey
}

// HasDEVX reports an mlx5, on which programs can make QPs through the firmware, unknown to the kernel.
func (l *Link) HasDEVX() bool { return strings.HasPrefix(l.Driver, "mlx5_core") }

// InterfaceOf is the interface that has one of the link's addresses.
func (l *Link) InterfaceOf(ip netip.Addr) Interface {
	if other, ok := l.Others[ip]; ok {
		return other
	}
	return Interface{IfName: l.IfName, IfIndex: l.IfIndex, MTU: l.MTU}
}

// Has reports whether an IP address is the link's, with a GID or not yet.
func (l *Link) Has(ip netip.Addr) bool {
	return slices.Contains(l.Missing, ip) || slices.ContainsFunc(l.Addresses, func(a Address) bool { return a.IP == ip })
}

// Without is the link without some of its Others. If there are none such, it is the link itself.
func (l *Link) Without(unwanted func(netip.Addr, Interface) bool) *Link {
	kept := maps.Clone(l.Others)
	maps.DeleteFunc(kept, unwanted)
	if len(kept) == len(l.Others) {
		return l
	}
	isDropped := func(ip netip.Addr) bool { return l.Others[ip] != kept[ip] }
	rest := *l
	rest.Others = kept
	rest.Missing = slices.DeleteFunc(slices.Clone(l.Missing), isDropped)
	rest.Addresses = slices.DeleteFunc(slices.Clone(l.Addresses), func(a Address) bool { return isDropped(a.IP) })
	// An InfiniBand link always has its port's GID.
	if len(rest.Addresses) == 0 && !l.Ethernet {
		rest.Addresses = []Address{{GID: l.Addresses[0].GID}}
	}
	return &rest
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

// HasIP reports whether an address is among the link's.
func (l *Link) HasIP(ip netip.Addr) bool {
	return slices.ContainsFunc(l.Addresses, func(a Address) bool { return a.IP == ip })
}
