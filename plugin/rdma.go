package plugin

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// hca is a PCI function's RDMA device.
type hca struct {
	rdmadev.Device
	function sysfs.PCI
	guids    record.GUIDs
	iWARP    bool
}

// readHCA gives nil if the function has no RDMA device in the calling thread's
// namespace, which sys must be the view of. udev renames each new device, so what
// is read under a name counts only if the function still has that name afterwards.
func (h *Host) readHCA(sys sysfs.FS, function sysfs.PCI) (device *hca, err error) {
	err = await(deviceWait, func() error {
		device = nil
		name := sys.RDMADevice(function)
		if name == "" {
			return nil
		}
		found, err := h.hw.rdmaByName(name)
		device = &hca{Device: found, function: function, guids: record.GUIDs{Node: sys.NodeGUID(name)}, iWARP: sys.IWARP(name)}
		if ports := sys.RDMAPorts(name); len(ports) > 0 {
			gid := ports[0].GID(0)
			device.guids.Port = mad.GUID(binary.BigEndian.Uint64(gid[8:]))
		}
		if err == nil && sys.RDMADevice(function) != name {
			err = errors.New("it keeps changing its name")
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("the RDMA device of %s: %w", function, err)
	}
	if device != nil && device.iWARP {
		return nil, misconfigured("%s (%s) is an iWARP device, which has no InfiniBand CM to serve: switch the adapter to RoCE, or keep sriov-cni for this network", device.Name, function)
	}
	return device, nil
}

// useHCA makes a device, if there is one, the attachment's.
func (j *job) useHCA(device *hca) {
	if device != nil {
		j.rec.RDMADevice, j.rec.RDMAIndex, j.rec.RDMAFunction = device.Name, &device.Index, device.function
	}
}

// awaitHCA waits until the attachment's function has an RDMA device on the host.
func (j *job) awaitHCA() (device *hca, err error) {
	err = await(deviceWait, func() (err error) {
		device, err = j.readHCA(j.sys, j.rec.RDMAFunction)
		if device == nil && err == nil {
			return fmt.Errorf("VF %s has no RDMA device", j.rec.RDMAFunction)
		}
		return err
	})
	return device, err
}

// followRDMADevice notes the device's new index, if a rebind has made it anew.
func (j *job) followRDMADevice() error {
	if j.rec.RDMAFunction == "" {
		return nil
	}
	device, err := j.awaitHCA()
	if err != nil || device.Index == *j.rec.RDMAIndex {
		return err
	}
	j.rec.RDMAIndex = &device.Index
	return j.store.Write(j.rec)
}

// noteRDMAName takes the name that the device has in the end.
func (j *job) noteRDMAName() error {
	if j.rec.RDMAIndex == nil {
		return nil
	}
	return j.pod.Do(func() error {
		device, err := j.hw.rdmaByIndex(*j.rec.RDMAIndex)
		if err != nil {
			return fmt.Errorf("RDMA device %s, in the pod: %w", j.rec.RDMADevice, err)
		}
		j.rec.RDMADevice = device.Name
		return nil
	})
}

const toExclusive = "rdma system set netns exclusive"

func (j *job) planRDMA() error {
	rec := j.rec
	if rec.RDMADevice == "" && !j.SoftRoCE {
		if err := j.planUDP(); err != nil || !j.Isolate {
			return err
		}
	}
	exclusive, err := j.hw.exclusive()
	switch {
	case err != nil:
		return misconfigured("the kernel has no RDMA subsystem (%v): run modprobe -a ib_umad ib_uverbs rdma_rxe, or drop softRoCE and rdmaIsolation", err)
	case j.Isolate && !exclusive:
		return misconfigured("rdmaIsolation: this node shares its RDMA devices between namespaces; before any pod starts, run: %s", toExclusive)
	case rec.RDMADevice == "" && j.SoftRoCE:
		return j.planSoftRoCE(exclusive)
	case rec.RDMADevice == "":
	case j.adopted && j.RDMAName != "" && j.RDMAName != rec.RDMADevice:
		return misconfigured("rdmaDeviceName: an earlier plugin has put the device in the pod, as %s; name it there", rec.RDMADevice)
	case j.adopted:
	case exclusive && rec.VF == nil && !j.ownsDevice:
		return misconfigured("%s shares %s with the host, which exclusive mode forbids; use a VF, or run: rdma system set netns shared", rec.IfName, rec.RDMADevice)
	case exclusive && j.infiniBand:
		return misconfigured("%s is still on the host, and moving it would destroy %s with the addresses that the earlier plugin gave it; "+
			`set "rdmaIsolation": true in that plugin's config`, rec.RDMADevice, rec.IfName)
	case exclusive:
		rec.RDMAMove = &record.RDMAMove{HostName: rec.RDMADevice, PodName: cmp.Or(j.RDMAName, rec.RDMADevice)}
	case j.RDMAName != "":
		return misconfigured("rdmaDeviceName: a shared device has one name for everyone; before any pod starts, run: %s", toExclusive)
	}
	return nil
}

// planUDP deals with an interface that has no RDMA device. Whoever asks for a VF
// expects QPs, so one gets the udp transport only if its network says so.
func (j *job) planUDP() error {
	const cure = `load its RDMA driver, use an adapter whose VFs have RDMA, or set "softRoCE"`
	isVF := j.rec.VF != nil || j.ownsDevice
	what := j.rec.IfName
	if isVF {
		what = "VF " + j.rec.DeviceID
	}
	switch {
	case j.RequireRDMA:
		return misconfigured("requireRDMA: %s has no RDMA device; %s", what, cure)
	case isVF && j.Isolate:
		return misconfigured("rdmaIsolation: %s has no RDMA device; %s", what, cure)
	case isVF && !j.AllowUDP:
		return misconfigured(`%s has no RDMA device, so the pod could make no QP; %s. `+
			`To set connections up without QPs, on the udp transport, set "allowUDP": true`, what, cure)
	}
	return nil
}

func ignore(err, expected error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return err
}

// useGrantedPKey has the agent wait until the subnet manager has granted that very partition.
func (j *job) useGrantedPKey() {
	if j.GrantedPKey != 0 && j.rec.OwnPKey {
		j.rec.PKey, j.rec.OwnPKey = j.GrantedPKey, false
	}
}

func (j *job) planSoftRoCE(exclusive bool) error {
	rec := j.rec
	if exclusive {
		// The kernel makes the device on the host, wherever its interface is.
		rec.SoftRoCE = j.shortName(softRoCEPrefix)
		rec.RDMAMove = &record.RDMAMove{HostName: rec.SoftRoCE, PodName: cmp.Or(j.RDMAName, rec.SoftRoCE)}
	} else {
		rec.SoftRoCE = cmp.Or(j.RDMAName, j.shortName(softRoCEPrefix))
	}
	rec.RDMADevice = rec.SoftRoCE
	if len(j.sys.RDMAPorts(rec.SoftRoCE)) > 0 {
		return misconfigured("rdmaDeviceName: the node already has an RDMA device named %s", rec.SoftRoCE)
	}
	return nil
}
