package plugin

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/vfadmin"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// hardware is what only an SR-IOV adapter can do. Tests replace it, for the
// adapters that cannot be emulated.
type hardware interface {
	admin(sysfs.FS, sysfs.PCI) (record.VFAdmin, error)
	// setAdmin changes only what differs, since few drivers have every setting.
	setAdmin(sys sysfs.FS, vf sysfs.PCI, from, to record.VFAdmin) error
	setGUIDs(sysfs.FS, sysfs.PCI, record.GUIDs) error
	rebind(sys sysfs.FS, vf sysfs.PCI, driver string) error
	// busAddress works on a link of the calling thread's namespace.
	busAddress(netlink.Link) sysfs.PCI
	exclusive() (bool, error)
	// sysfsOf is sysfs as a namespace sees it, until done is called.
	sysfsOf(*netns.NS) (sys sysfs.FS, done func(), err error)

	// These work on the RDMA devices of the calling thread's namespace.
	rdmaByName(string) (rdmadev.Device, error)
	rdmaByIndex(rdmadev.Index) (rdmadev.Device, error)
	renameRDMA(rdmadev.Index, string) error
	moveRDMA(rdmadev.Index, *netns.NS) error

	// pkeyOf gives an IPoIB interface's partition, and false for any other interface.
	pkeyOf(netlink.Link) (mad.PKey, bool)
}

type kernel struct{}

func (kernel) admin(sys sysfs.FS, vf sysfs.PCI) (record.VFAdmin, error) {
	found, err := vfadmin.Find(sys, vf)
	if err != nil {
		return record.VFAdmin{}, err
	}
	v, isTold := found.Settings()
	if !isTold {
		return record.VFAdmin{}, nil
	}
	// A driver without a setting reports it as all ones.
	return record.VFAdmin{MAC: v.Mac.String(), VLAN: v.Vlan, QoS: v.Qos, VLANProto: cmp.Or(v.VlanProto, int(netlink.VLAN_PROTOCOL_8021Q)),
		SpoofCheck: v.Spoofchk, Trust: v.Trust == 1, LinkState: v.LinkState, MinTxRate: int(v.MinTxRate), MaxTxRate: int(v.MaxTxRate)}, nil
}

func (kernel) setAdmin(sys sysfs.FS, vf sysfs.PCI, from, to record.VFAdmin) error {
	if from == to {
		return nil
	}
	found, err := vfadmin.Find(sys, vf)
	if err != nil {
		return err
	}
	pf, n := found.PF, found.Index
	var failures []error
	change := func(key string, differs bool, set func() error) {
		if differs {
			failures = append(failures, explainRefusal(sys, pf.Attrs().Name, key, set()))
		}
	}
	change("mac", from.MAC != to.MAC, func() error {
		mac, _ := net.ParseMAC(to.MAC)
		return netlink.LinkSetVfHardwareAddr(pf, n, mac)
	})
	change("vlan", from.VLAN != to.VLAN || from.QoS != to.QoS || from.VLANProto != to.VLANProto, func() error {
		return netlink.LinkSetVfVlanQosProto(pf, n, to.VLAN, to.QoS, to.VLANProto)
	})
	change("spoofchk", from.SpoofCheck != to.SpoofCheck, func() error { return netlink.LinkSetVfSpoofchk(pf, n, to.SpoofCheck) })
	change("trust", from.Trust != to.Trust, func() error { return netlink.LinkSetVfTrust(pf, n, to.Trust) })
	change("link_state", from.LinkState != to.LinkState, func() error { return netlink.LinkSetVfState(pf, n, to.LinkState) })
	change("min_tx_rate or max_tx_rate", from.MinTxRate != to.MinTxRate || from.MaxTxRate != to.MaxTxRate, func() error {
		return netlink.LinkSetVfRate(pf, n, to.MinTxRate, to.MaxTxRate)
	})
	return errors.Join(failures...)
}

// explainRefusal gives nil for nil.
func explainRefusal(sys sysfs.FS, pf, key string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.EOPNOTSUPP) && sys.Switchdev(pf):
		return misconfigured("%s: %s is in switchdev mode, where its driver leaves that to the VF's representor; set it there, "+
			"with tc or Open vSwitch, and drop the key; or run: devlink dev eswitch set pci/%s mode legacy", key, pf, sys.DeviceOf(pf))
	}
	return fmt.Errorf("%s: the driver of %s refused it: %w", key, pf, err)
}

func (kernel) setGUIDs(sys sysfs.FS, vf sysfs.PCI, g record.GUIDs) error {
	found, err := vfadmin.Find(sys, vf)
	if err != nil {
		return err
	}
	pf, n := found.PF, found.Index
	raw := func(g mad.GUID) []byte { return binary.BigEndian.AppendUint64(nil, uint64(g)) }
	return errors.Join(netlink.LinkSetVfNodeGUID(pf, n, raw(g.Node)), netlink.LinkSetVfPortGUID(pf, n, raw(g.Port)))
}

func (kernel) rebind(sys sysfs.FS, vf sysfs.PCI, driver string) error { return sys.Bind(vf, driver) }

func (kernel) busAddress(link netlink.Link) sysfs.PCI {
	// A link on top of another, such as an IPoIB child, reports its parent's address.
	if a := link.Attrs(); a.ParentIndex != 0 || a.Flags&net.FlagLoopback != 0 {
		return ""
	} else if a.ParentDevBus == "pci" {
		return sysfs.PCI(a.ParentDev)
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	info, err := unix.IoctlGetEthtoolDrvinfo(fd, link.Attrs().Name)
	if err != nil {
		return ""
	}
	address, _ := sysfs.ParsePCI(unix.ByteSliceToString(info.Bus_info[:]))
	return address
}

func (kernel) exclusive() (bool, error) { return netns.ExclusiveRDMA() }

func (kernel) sysfsOf(ns *netns.NS) (sysfs.FS, func(), error) { return sysfs.Of(ns) }

func (kernel) rdmaByName(name string) (rdmadev.Device, error)          { return rdmadev.ByName(name) }
func (kernel) rdmaByIndex(index rdmadev.Index) (rdmadev.Device, error) { return rdmadev.ByIndex(index) }
func (kernel) renameRDMA(index rdmadev.Index, name string) error       { return rdmadev.Rename(index, name) }
func (kernel) moveRDMA(index rdmadev.Index, to *netns.NS) error {
	return to.TakeRDMAByIndex(uint32(index))
}

func (kernel) pkeyOf(link netlink.Link) (mad.PKey, bool) {
	if ipoib, ok := link.(*netlink.IPoIB); ok {
		return mad.PKey(ipoib.Pkey), true
	}
	return 0, link.Attrs().EncapType == "infiniband"
}
