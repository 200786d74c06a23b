// Package vfadmin finds what a physical function holds for one of its VFs.
package vfadmin

import (
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// VF is one as netlink names it.
type VF struct {
	// PF is the physical function's interface, as it was when the VF was found.
	PF    netlink.Link
	Index int
}

// Find runs in the physical function's namespace.
func Find(sys sysfs.FS, vf sysfs.PCI) (*VF, error) {
	address := sys.PF(vf)
	pf, err := netlink.LinkByName(sys.Netdev(address))
	if err != nil {
		return nil, fmt.Errorf("the interface of physical function %s: %w", address, err)
	}
	return &VF{pf, slices.Index(sys.VFs(address), vf)}, nil
}

// Settings are zero if the driver tells none.
func (vf *VF) Settings() (_ netlink.VfInfo, isTold bool) {
	for _, info := range vf.PF.Attrs().Vfs {
		if info.ID == vf.Index {
			return info, true
		}
	}
	return netlink.VfInfo{}, false
}
