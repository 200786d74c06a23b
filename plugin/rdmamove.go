package plugin

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// findRDMA looks in the calling thread's namespace. A record of version 1 has only the name.
func (j *job) findRDMA(name string) (rdmadev.Device, error) {
	if j.rec.RDMAIndex == nil {
		return j.hw.rdmaByName(name)
	}
	return j.hw.rdmaByIndex(*j.rec.RDMAIndex)
}

// transfer moves a device of the calling thread's namespace. On recent kernels a
// name is unique only in its namespace, so the device's may be taken on the other side.
func (j *job) transfer(index rdmadev.Index, to *netns.NS) error {
	err := j.hw.moveRDMA(index, to)
	// udev can rename the device back between the two calls.
	for tries := 0; errors.Is(err, unix.EEXIST) && tries < 3; tries++ {
		if err := j.hw.renameRDMA(index, j.shortName("rdma")); err != nil {
			return err
		}
		err = j.hw.moveRDMA(index, to)
	}
	return err
}

func (j *job) moveRDMA() error {
	index, name := *j.rec.RDMAIndex, j.rec.RDMAMove.PodName
	if err := j.transfer(index, j.pod); err != nil {
		return err
	}
	err := j.pod.Do(func() error { return j.hw.renameRDMA(index, name) })
	switch {
	case !errors.Is(err, unix.EEXIST):
		return err
	case j.RDMAName != "":
		return misconfigured("rdmaDeviceName: another RDMA device is named %s, in the pod or, on a kernel whose RDMA names are node-wide, anywhere on the node", name)
	}
	return nil // nobody asked for the name, so the one it has will do
}

// returnRDMA looks in the pod, and then on the host: the device is there if it
// was never moved, or if its namespace has died.
func (j *job) returnRDMA() error {
	home, err := netns.Current()
	if err != nil {
		return err
	}
	defer home.Close()
	move := j.rec.RDMAMove
	if j.pod != nil {
		err := j.pod.Do(func() error {
			device, err := j.findRDMA(move.PodName)
			if err != nil {
				return err
			}
			j.rec.RDMAIndex = &device.Index
			return j.transfer(device.Index, home)
		})
		if ignore(err, rdmadev.ErrNotFound) != nil {
			return err
		}
	}
	// A name alone could be another function's device, by now.
	if j.rec.RDMAIndex == nil && move.PodName == move.HostName {
		return nil
	}
	return j.restoreRDMAName()
}

func (j *job) restoreRDMAName() error {
	move := j.rec.RDMAMove
	var device rdmadev.Device
	err := await(deviceWait, func() (err error) {
		device, err = j.findRDMA(move.PodName)
		// Only a dying namespace can still hold the device; a rebind has made it anew.
		madeAnew := j.rec.RDMAFunction != "" && j.sys.RDMADevice(j.rec.RDMAFunction) != ""
		if j.pod != nil || j.rec.SoftRoCE != "" || madeAnew {
			return ignore(err, rdmadev.ErrNotFound)
		}
		return err
	})
	if device.Name == "" {
		return ignore(err, rdmadev.ErrNotFound)
	}
	// If the name has gone to another device, udev will find this one a new one.
	if err := ignore(j.hw.renameRDMA(device.Index, move.HostName), unix.EEXIST); err != nil {
		return fmt.Errorf("renaming %s to %s: %w", device.Name, move.HostName, err)
	}
	return nil
}
