package gsi

import (
	"errors"
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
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

// VLAN is an interface that the pod has put on top of the link.
type VLAN struct {
	IfName  string
	IfIndex int
	MTU     mad.MTU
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
	// VLANs has the interface of each address that is not on the link itself.
	VLANs map[netip.Addr]VLAN
	// HopLimit4 and HopLimit6 are the namespace's, for routes that set none.
	HopLimit4, HopLimit6 uint8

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
	// InterfacePKey is the partition that the IPoIB interface's own traffic is in.
	InterfacePKey mad.PKey
}

// InterfaceOf is the interface that has one of the link's addresses.
func (l *Link) InterfaceOf(ip netip.Addr) VLAN {
	if vlan, ok := l.VLANs[ip]; ok {
		return vlan
	}
	return VLAN{l.IfName, l.IfIndex, l.MTU}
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
