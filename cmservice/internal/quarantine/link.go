package quarantine

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/vfadmin"
)

// linkState is the kernel's IFLA_VF_LINK_STATE.
type linkState uint32

const down = linkState(netlink.VF_LINK_STATE_DISABLE)

func linkOf(vf *vfadmin.VF) linkState {
	settings, _ := vf.Settings() // a driver that tells none has the default
	return linkState(settings.LinkState)
}

func setLink(vf *vfadmin.VF, state linkState) error {
	err := netlink.LinkSetVfState(vf.PF, vf.Index, uint32(state))
	if errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("the driver of %s cannot set a VF's link state", vf.PF.Attrs().Name)
	}
	return err
}

// TakeDown has the physical function hold down the link of a VF of a pod in quarantine. The pod cannot undo that.
func (s Store) TakeDown(pod nodeapi.Identity, address sysfs.PCI) error {
	vf, err := vfadmin.Find(sysfs.Host, address)
	if err != nil {
		return err
	}
	f, err := s.read(s.path(pod))
	if err != nil {
		return err
	}
	// What it was must be stored before it changes.
	if state := linkOf(vf); state != down {
		f.Links[address] = state
		if err := s.write(pod, f); err != nil {
			return err
		}
	}
	return setLink(vf, down)
}

// HandBack puts back the link of a VF that leaves the pod. The pod stays in quarantine.
func (s Store) HandBack(pod nodeapi.Identity, address sysfs.PCI) error {
	f, err := s.read(s.path(pod))
	if err != nil {
		return err
	}
	state, wasTakenDown := f.Links[address]
	if !wasTakenDown {
		return nil
	}
	if err := restoreLink(address, state); err != nil {
		return err
	}
	delete(f.Links, address)
	return s.write(pod, f)
}

// restoreLink leaves alone a VF that has gone, or that is not down.
func restoreLink(address sysfs.PCI, state linkState) error {
	if !sysfs.Host.Exists(address) {
		return nil
	}
	vf, err := vfadmin.Find(sysfs.Host, address)
	if err != nil || linkOf(vf) != down {
		return err
	}
	return setLink(vf, state)
}

// HandBackAllBut is for the VFs of pods that have lost them while no agent ran. It takes those that are attached now.
func (s Store) HandBackAllBut(attached map[nodeapi.Identity][]sysfs.PCI) (err error) {
	for _, path := range s.paths() {
		f, failure := s.read(path)
		if failure != nil {
			continue // a later release's is left as it is
		}
		for vf := range f.Links {
			if !slices.Contains(attached[f.Identity], vf) {
				err = errors.Join(err, s.HandBack(f.Identity, vf))
			}
		}
	}
	return err
}
