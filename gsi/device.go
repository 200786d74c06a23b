package gsi

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

var errRenamed = errors.New("the RDMA device keeps changing its name")

// followDevice describes the link's RDMA port. Sysfs knows it only by name, so
// what is read there counts only if the name is still the same afterwards.
func (l *Link) followDevice(ns *netns.NS, nic *netdev, known *Link) error {
	view, release, err := sysfs.WithRDMAOf(ns)
	if err != nil {
		return err
	}
	defer release()
	blank := *l
	return ns.Do(func() error {
		for range 3 {
			*l = blank
			before, err := l.findDevice(view)
			if errors.Is(err, errRenamed) {
				continue
			} else if err != nil {
				return err
			}
			l.Device, l.DeviceIndex = before.Name, uint32(before.Index)
			err = l.readDevice(view, nic, known)
			if after, _ := rdmadev.ByIndex(before.Index); after == before {
				return err
			}
		}
		return errRenamed
	})
}

func (l *Link) findDevice(view sysfs.FS) (device rdmadev.Device, err error) {
	err = rdmadev.ErrNotFound
	if l.HasIndex {
		device, err = rdmadev.ByIndex(rdmadev.Index(l.Index))
	}
	if !errors.Is(err, rdmadev.ErrNotFound) {
		return device, err
	}
	// A reset makes the device anew, and its old name may be another function's by then.
	name := l.Device
	if l.PCI != "" {
		name = view.RDMADevice(sysfs.PCI(l.PCI))
	}
	device, err = rdmadev.ByName(name)
	switch {
	case l.PCI != "" && view.RDMADevice(sysfs.PCI(l.PCI)) != name:
		return device, errRenamed
	case errors.Is(err, rdmadev.ErrNotFound):
		return device, fmt.Errorf("RDMA device %s %w", l.Device, ErrGone)
	}
	return device, err
}

func (l *Link) readDevice(view sysfs.FS, nic *netdev, known *Link) error {
	if known != nil && known.DeviceIndex != l.DeviceIndex {
		known = nil
	}
	port, err := l.choosePort(view, nic, known)
	if err != nil {
		return err
	}
	if known != nil && known.PortNum == port.Num {
		l.UmadNode, l.VerbsNode = known.UmadNode, known.VerbsNode
	} else if err := l.findNodes(); err != nil {
		return err
	}
	if l.Ethernet {
		l.readGIDs(port, nic.ips, known)
		return nil
	}
	return l.readInfiniBand(port, nic, known)
}

func (l *Link) choosePort(view sysfs.FS, nic *netdev, known *Link) (port sysfs.RDMAPort, err error) {
	ports := view.RDMAPorts(l.Device)
	if len(ports) == 0 {
		// Only netlink says that a device is gone; a file can be unreadable for other reasons.
		return port, fmt.Errorf("cannot read the ports of RDMA device %s in sysfs", l.Device)
	}
	if view.IWARP(l.Device) {
		return port, fmt.Errorf("%s is an iWARP device, which has no InfiniBand CM to serve: switch the adapter to RoCE, or keep sriov-cni for this network", l.Device)
	}
	port = ports[0]
	for _, other := range ports[1:] {
		wasChosen := known != nil && known.PortNum == other.Num
		if l.isOn(other, nic) || wasChosen && !l.isOn(port, nic) {
			port = other
		}
	}
	l.Transport, l.Ethernet, l.PortNum, l.Adapter = Umad, port.Ethernet(), port.Num, view.NodeGUID(l.Device)
	l.Driver = view.RDMADriver(l.Device)
	return port, nil
}

// isOn reports whether a port shows the link's interface. A RoCE port does not while that is down.
func (l *Link) isOn(port sysfs.RDMAPort, nic *netdev) bool {
	if !port.Ethernet() {
		return port.HasIPoIBAddress(nic.hardware)
	}
	own := slices.DeleteFunc(slices.Clone(nic.ips), func(ip netip.Addr) bool { return l.InterfaceOf(ip).Distance > 0 })
	return len(l.findGIDs(port, own, nil)) > 0
}

// findNodes asks the kernel: sysfs ties these files to a name, which another namespace's device may have too.
func (l *Link) findNodes() (err error) {
	index := rdmadev.Index(l.DeviceIndex)
	l.VerbsNode, _ = rdmadev.VerbsNode(index) // without one the pod has no QPs, but the agent can serve it
	l.UmadNode, err = rdmadev.UmadNode(index, l.PortNum)
	if err != nil {
		return fmt.Errorf("%s has no umad file (%w): run modprobe ib_umad on the node", l.Device, err)
	}
	return nil
}
