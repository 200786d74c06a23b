package plugin

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
)

func (j *job) addSoftRoCE() error {
	err := j.pod.Do(func() error { return netlink.RdmaLinkAdd(j.rec.SoftRoCE, "rxe", j.rec.IfName) })
	if err != nil {
		return fmt.Errorf("%w (it takes the module rdma_rxe, and a kernel whose Soft-RoCE works in network namespaces)", err)
	}
	device, err := j.hw.rdmaByName(j.rec.SoftRoCE)
	if err != nil {
		return err
	}
	j.rec.RDMAIndex = &device.Index
	// A move is undone by the index, so that must be on record first.
	if j.rec.RDMAMove == nil {
		return nil
	}
	return j.store.Write(j.rec)
}

func (j *job) deleteSoftRoCE() error {
	device, err := j.findRDMA(j.rec.SoftRoCE)
	if errors.Is(err, rdmadev.ErrNotFound) {
		// One that was made anew by hand has the name, and another index.
		device, err = j.hw.rdmaByName(j.rec.SoftRoCE)
	}
	if err != nil {
		return nil //nolint:nilerr // it is gone, or the kernel has no RDMA to have made it with
	}
	remove := func() error { return netlink.RdmaLinkDel(device.Name) }
	if j.pod != nil && j.rec.RDMAMove == nil {
		return j.pod.Do(remove)
	}
	return remove()
}
