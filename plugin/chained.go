package plugin

import (
	"cmp"
	"fmt"
	"net"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netstack"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// planChained finds the RDMA device behind an interface that another plugin made: its
// own if it is a VF, and else the nearest beneath it, in the pod and then on the host.
func (j *job) planChained() error {
	var own sysfs.PCI
	var layers []netstack.Layer
	if err := j.inPod(func(link netlink.Link) error {
		own = j.hw.busAddress(link)
		_, j.infiniBand = j.hw.pkeyOf(link)
		stack, err := netstack.Here()
		layers = stack.Beneath(link)
		return err
	}); err != nil {
		return err
	}
	if j.infiniBand {
		j.useGrantedPKey()
	}
	switch {
	case own != "":
		j.rec.DeviceID, j.ownsDevice = cmp.Or(j.rec.DeviceID, string(own)), true
		return j.planOwnDevice(own)
	case j.SoftRoCE:
		return nil
	}
	if err := j.planDeviceInPod(layers); err != nil || j.rec.RDMADevice != "" {
		return err
	}
	if j.infiniBand {
		return j.planDeviceOfIPoIB(layers[0].Attrs().HardwareAddr)
	}
	return j.planDeviceOnHost(layers)
}

// planOwnDevice looks on the host, and then in the pod, where an earlier plugin may have put the device.
func (j *job) planOwnDevice(pci sysfs.PCI) error {
	device, err := j.readHCA(j.sys, pci)
	exclusive, _ := j.hw.exclusive()
	if device != nil || err != nil || !exclusive {
		j.useHCA(device)
		return err
	}
	view, done, err := j.hw.sysfsOf(j.pod)
	if err != nil {
		return err
	}
	defer done()
	return j.pod.Do(func() error {
		device, err := j.readHCA(view, pci)
		j.useHCA(device)
		j.adopted = device != nil
		return err
	})
}

// planDeviceInPod is for an interface on top of one of the pod's own, such as a bond of two VFs.
func (j *job) planDeviceInPod(layers []netstack.Layer) error {
	for _, layer := range layers[1:] {
		var function sysfs.PCI
		var built map[int]rdmadev.Device
		if err := j.pod.Do(func() error {
			function, built = j.hw.busAddress(layer.Link), devicesByInterface()
			return nil
		}); err != nil {
			return err
		}
		if function != "" {
			if err := j.planOwnDevice(function); err != nil || j.rec.RDMADevice != "" {
				j.ownsDevice = true
				return err
			}
		}
		if device, found := built[layer.Attrs().Index]; found {
			j.useDevice(device)
			j.adopted, _ = j.hw.exclusive() // planRDMA reports a failure
			return nil
		}
	}
	return nil
}

// devicesByInterface is empty on a kernel without RDMA, which planRDMA explains if that matters.
func devicesByInterface() map[int]rdmadev.Device {
	all, _ := rdmadev.ByInterface()
	return all
}

// useDevice is useHCA for a device that need not have a PCI function.
func (j *job) useDevice(device rdmadev.Device) {
	j.rec.RDMADevice, j.rec.RDMAIndex = device.Name, &device.Index
}

func (j *job) planDeviceOfIPoIB(address net.HardwareAddr) error {
	for _, port := range j.sys.RDMAPorts("") {
		if port.Ethernet() || !port.HasIPoIBAddress(address) {
			continue
		}
		if function := j.sys.FunctionOf(port.Device); function != "" {
			return j.planSharedFunction(function)
		}
		device, err := j.hw.rdmaByName(port.Device)
		if err != nil {
			return fmt.Errorf("RDMA device %s: %w", port.Device, err)
		}
		j.useDevice(device)
		return nil
	}
	return nil
}

func (j *job) planSharedFunction(function sysfs.PCI) error {
	device, err := j.readHCA(j.sys, function)
	j.useHCA(device)
	return err
}

// planDeviceOnHost follows the host's stack down, through VLANs, bonds and the like, as the kernel does to give out GIDs.
func (j *job) planDeviceOnHost(inPod []netstack.Layer) error {
	parent, err := j.parentOnHost(inPod)
	if parent == 0 {
		return err
	}
	stack, err := netstack.Here()
	if stack.At(parent) == nil {
		return fmt.Errorf("the parent of %s: %w", j.rec.IfName, cmp.Or(err, error(unix.ENODEV)))
	}
	built := sync.OnceValue(devicesByInterface)
	for _, layer := range stack.Beneath(stack.At(parent)) {
		if function := j.hw.busAddress(layer.Link); function != "" {
			if err := j.planSharedFunction(function); err != nil || j.rec.RDMADevice != "" {
				return err
			}
		}
		if device, found := built()[layer.Attrs().Index]; found {
			j.useDevice(device)
			return nil
		}
	}
	return nil
}

// parentOnHost is zero unless some of the pod's interfaces were made on one of the host's.
func (j *job) parentOnHost(inPod []netstack.Layer) (ifIndex int, err error) {
	parent, namespace := netstack.Outside(inPod)
	if parent == 0 {
		return 0, nil
	}
	host, err := netns.Current()
	if err != nil {
		return 0, err
	}
	defer host.Close()
	hostID, err := j.pod.NumberFor(host)
	if err != nil || hostID != namespace {
		return 0, err
	}
	return parent, nil
}
