package plugin

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// planChained finds the RDMA device behind an interface that another plugin
// made: its own if it is a VF, and else its parent's, which it shares.
func (j *job) planChained() error {
	var parent int
	var pci sysfs.PCI
	if err := j.inPod(func(link netlink.Link) error {
		if pci = j.hw.busAddress(link); link.Type() != "veth" {
			parent = link.Attrs().ParentIndex
		}
		return nil
	}); err != nil {
		return err
	}
	if pci != "" {
		j.rec.DeviceID, j.rec.RDMADevice = cmp.Or(j.rec.DeviceID, string(pci)), j.sys.RDMADevice(pci)
		j.ownsDevice = true
		return nil
	}
	if parent == 0 || j.SoftRoCE {
		return nil
	}
	lower, err := netlink.LinkByIndex(parent)
	if err != nil {
		return fmt.Errorf("the parent of %s: %w", j.rec.IfName, err)
	}
	name := lower.Attrs().Name
	for _, port := range j.sys.RDMAPorts("") {
		if port.GIDNetdev(0) == name {
			j.rec.RDMADevice = port.Device
		}
	}
	if pci = j.sys.DeviceOf(name); j.rec.RDMADevice == "" && pci != "" {
		j.rec.RDMADevice = j.sys.RDMADevice(pci)
	}
	return nil
}

const toExclusive = "rdma system set netns exclusive"

func (j *job) planRDMA() error {
	rec := j.rec
	if rec.RDMADevice == "" && !j.SoftRoCE && !j.Isolate {
		return nil // the udp transport
	}
	exclusive, err := j.hw.exclusive()
	switch {
	case err != nil:
		return misconfigured("the kernel has no RDMA subsystem (%v): run modprobe -a ib_umad ib_uverbs rdma_rxe, or drop softRoCE and rdmaIsolation", err)
	case j.Isolate && !exclusive:
		return misconfigured("rdmaIsolation: this node shares its RDMA devices between namespaces; before any pod starts, run: %s", toExclusive)
	case rec.RDMADevice == "" && j.SoftRoCE && exclusive:
		return misconfigured("softRoCE: a Soft-RoCE device cannot move between namespaces; before any pod starts, run: rdma system set netns shared")
	case rec.RDMADevice == "" && j.SoftRoCE:
		rec.SoftRoCE = cmp.Or(j.RDMAName, j.shortName("rxe"))
		if rec.RDMADevice = rec.SoftRoCE; len(j.sys.RDMAPorts(rec.SoftRoCE)) > 0 {
			return misconfigured("rdmaDeviceName: the node already has an RDMA device named %s", rec.SoftRoCE)
		}
	case rec.RDMADevice == "":
	case exclusive && rec.VF == nil && !j.ownsDevice:
		return misconfigured("%s shares %s with the host, which exclusive mode forbids; use a VF, or run: rdma system set netns shared", rec.IfName, rec.RDMADevice)
	case exclusive:
		rec.RDMAMove = &record.RDMAMove{HostName: rec.RDMADevice, PodName: cmp.Or(j.RDMAName, rec.RDMADevice)}
		if rec.RDMADevice = rec.RDMAMove.PodName; rec.RDMADevice != rec.RDMAMove.HostName && len(j.sys.RDMAPorts(rec.RDMADevice)) > 0 {
			return misconfigured("rdmaDeviceName: the node already has an RDMA device named %s", rec.RDMADevice)
		}
	case j.RDMAName != "":
		return misconfigured("rdmaDeviceName: a shared device has one name for everyone; before any pod starts, run: %s", toExclusive)
	}
	return nil
}

func (j *job) moveRDMA() error {
	home, err := netns.Current()
	if err != nil {
		return err
	}
	defer home.Close()
	return j.hw.moveRDMA(home, j.pod, j.rec.RDMAMove.HostName, j.rec.RDMAMove.PodName)
}

// returnRDMA looks in the pod, and then on the host: the device is there if it
// was renamed but not moved, or if its namespace has died.
func (j *job) returnRDMA() error {
	home, err := netns.Current()
	if err != nil {
		return err
	}
	defer home.Close()
	move, err := j.rec.RDMAMove, errNoDevice
	if j.pod != nil {
		err = j.hw.moveRDMA(j.pod, home, move.PodName, move.HostName)
	}
	if !errors.Is(err, errNoDevice) || move.PodName == move.HostName {
		return ignore(err, errNoDevice)
	}
	return ignore(await(deviceWait, func() error {
		if len(j.sys.RDMAPorts(move.HostName)) > 0 {
			return nil
		}
		return j.hw.moveRDMA(home, home, move.PodName, move.HostName)
	}), errNoDevice)
}

func ignore(err, expected error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return err
}

func (j *job) addSoftRoCE() error {
	err := j.pod.Do(func() error { return netlink.RdmaLinkAdd(j.rec.SoftRoCE, "rxe", j.rec.IfName) })
	if err != nil {
		return fmt.Errorf("%w (it takes the module rdma_rxe, and a kernel whose Soft-RoCE works in network namespaces)", err)
	}
	return nil
}

func (j *job) deleteSoftRoCE() error {
	if len(j.sys.RDMAPorts(j.rec.SoftRoCE)) == 0 {
		return nil
	}
	remove := func() error { return netlink.RdmaLinkDel(j.rec.SoftRoCE) }
	if j.pod != nil {
		return j.pod.Do(remove)
	}
	return remove()
}
