package ucma

import (
	"cmp"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Device is a scope as librdmacm sees it.
type Device struct {
	Port      cep.PortID
	Adapter   mad.GUID
	Index     uint32
	IfIndex   int
	PortNum   uint8
	PKey      mad.PKey
	PKeyIndex uint16
	Ethernet  bool
	Addresses []cep.Address
	// Others has the interface of each address that is not on IfIndex.
	Others map[netip.Addr]gsi.Interface
}

// ifIndexOf is the scope of a link-local address.
func (d *Device) ifIndexOf(ip netip.Addr) uint32 {
	return uint32(cmp.Or(d.Others[ip].IfIndex, d.IfIndex))
}

// visiblePKey is what the QP uses; on RoCE the partition is the agents' business.
func (d *Device) visiblePKey() mad.PKey {
	if d.Ethernet {
		return mad.DefaultPKey
	}
	return d.PKey
}

// Devices are a pod's.
type Devices []Device

// at is nil for a port that is gone, and for an ID's that has none.
func (all Devices) at(port cep.PortID) *Device {
	for n := range all {
		if all[n].Port == port {
			return &all[n]
		}
	}
	return nil
}

// with finds the device that has an address.
func (all Devices) with(a *sockaddr) *Device {
	matches := func(have cep.Address) bool {
		if a.family == unix.AF_IB {
			return have.GID == a.ip().As16()
		}
		return have.IP == a.ip()
	}
	namesInterface := a.scope != 0 && a.ip().IsLinkLocalUnicast()
	for n := range all {
		d := &all[n]
		if (!namesInterface || a.scope == d.ifIndexOf(a.ip())) && slices.ContainsFunc(d.Addresses, matches) {
			return d
		}
	}
	return nil
}

// anyOwnAddress stands in for loopback, which no RDMA device has.
func (all Devices) anyOwnAddress(family uint16) netip.Addr {
	for _, d := range all {
		for _, a := range d.Addresses {
			if family == unix.AF_IB {
				return netip.AddrFrom16(a.GID)
			}
			if a.IP.IsValid() && a.IP.Is4() == (family == unix.AF_INET) {
				return a.IP
			}
		}
	}
	return netip.Addr{}
}
