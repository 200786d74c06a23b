package plugin

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// deviceWait is how long a driver, or a dying namespace, may take to give an interface back.
const deviceWait = 5 * time.Second

// hostLink finds a device's interface by PCI address and index, since udev may rename it at any time.
func (h *Host) hostLink(pci sysfs.PCI, patience time.Duration) (link netlink.Link, err error) {
	err = await(patience, func() (err error) {
		index := h.sys.IfIndex(pci)
		if index == 0 {
			return fmt.Errorf("%s has no interface in the host's namespace; another pod may have it", pci)
		}
		link, err = netlink.LinkByIndex(index)
		return err
	})
	return link, err
}

// rebind takes turns with the node's other ones. The kernel gives a new RDMA device the lowest free
// number, so two at once could swap the uverbsN that a device plugin has promised to each pod.
func (j *job) rebind() error {
	// Without a state directory to lock in, a DEL must still go on.
	if unlock, err := j.store.Lock(record.RebindKey, true); err == nil {
		defer unlock()
	}
	vf := j.rec.VF
	if err := j.hw.rebind(j.sys, vf.PCI, vf.Driver); err != nil {
		return fmt.Errorf("binding %s to %s anew: %w", vf.PCI, vf.Driver, err)
	}
	_, err := j.hostLink(vf.PCI, deviceWait)
	if err == nil && j.rec.RDMAFunction != "" {
		_, _ = j.awaitHCA() // the step that needs the device says so if it has not come
	}
	return err
}

func (j *job) configureVF() error {
	vf := j.rec.VF
	want := vf.Admin
	if j.Admin != nil {
		j.Admin(&want)
	}
	if j.MAC != nil {
		want.MAC = j.MAC.String()
	}
	if err := j.hw.setAdmin(j.sys, vf.PCI, vf.Admin, want); err != nil {
		return fmt.Errorf("VF %s: %w", vf.PCI, err)
	}
	if vf.GUIDs != nil {
		if err := j.hw.setGUIDs(j.sys, vf.PCI, record.GUIDs{Node: j.GUID, Port: j.GUID}); err != nil {
			return fmt.Errorf("giving VF %s the GUID %v: %w", vf.PCI, j.GUID, err)
		}
	}
	// A driver reads its GUIDs once, when it is bound.
	if j.rec.RDMAFunction != "" && (vf.GUIDs != nil || want.MAC != vf.Admin.MAC) {
		if err := j.rebind(); err != nil {
			return err
		}
	}
	// This may rebind too, and so comes before the RDMA device is moved.
	if j.MAC != nil {
		if err := j.setMAC(j.MAC); err != nil {
			return err
		}
	}
	return j.followRDMADevice()
}

// linkHere finds a device's interface in the calling thread's namespace, or gives nil.
func (j *job) linkHere(pci sysfs.PCI) (netlink.Link, error) {
	links, err := netdump.Whole(netlink.LinkList)
	for _, link := range links {
		if j.hw.busAddress(link) == pci {
			return link, nil
		}
	}
	return nil, err
}

// rename leaves the interface down.
func rename(link netlink.Link, name string) error {
	if link.Attrs().Name == name {
		return nil
	}
	if err := errors.Join(netlink.LinkSetDown(link), netns.FreeName(link, name)); err != nil {
		return err
	}
	return netlink.LinkSetName(link, name)
}

// setMAC gives the interface an address. Some drivers take one only from their
// PF, and only when they are bound.
func (j *job) setMAC(mac net.HardwareAddr) error {
	set := func() error {
		link, err := j.hostLink(j.rec.VF.PCI, deviceWait)
		if err != nil || mac == nil || bytes.Equal(link.Attrs().HardwareAddr, mac) {
			return err
		}
		return netlink.LinkSetHardwareAddr(link, mac)
	}
	if set() == nil {
		return nil
	}
	if err := cmp.Or(j.rebind(), set()); err != nil {
		return fmt.Errorf("giving VF %s the MAC %v: %w", j.rec.VF.PCI, mac, err)
	}
	return nil
}

func (j *job) moveVF() error {
	if err := await(deviceWait, j.findVF); err != nil {
		return err
	}
	if err := j.takeVF(); err != nil {
		return fmt.Errorf("VF %s as %s: %w", j.rec.VF.PCI, j.rec.IfName, err)
	}
	// A rebind or a move makes an IPoIB interface anew, in datagram mode.
	if j.rec.VF.IPoIBMode == record.Connected {
		if err := j.inPod(func(link netlink.Link) error { return setMode(link, record.Connected, 0) }); err != nil {
			return err
		}
	}
	return j.inPod(j.raise)
}

// linkInPod finds an IPoIB interface that has followed its RDMA device, as it does
// from Linux 6.17 on. Before that it is made on the host.
func (j *job) linkInPod() (link netlink.Link) {
	if j.rec.RDMAMove != nil {
		_ = j.pod.Do(func() (err error) { // if it cannot be looked for there, it is not found
			link, err = j.linkHere(j.rec.VF.PCI)
			return err
		})
	}
	return link
}

func (j *job) findVF() error {
	_, err := j.hostLink(j.rec.VF.PCI, 0)
	if err != nil && j.linkInPod() != nil {
		return nil
	}
	return err
}

func (j *job) takeVF() error {
	if link := j.linkInPod(); link != nil {
		return j.pod.Do(func() error { return rename(link, j.rec.IfName) })
	}
	link, err := j.hostLink(j.rec.VF.PCI, deviceWait)
	if err != nil {
		return err
	}
	return j.pod.TakeLink(link, j.rec.IfName)
}

func (j *job) raise(link netlink.Link) error {
	if err := setMode(link, "", j.MTU); err != nil {
		return err
	}
	if j.MTU != 0 {
		if err := netlink.LinkSetMTU(link, j.MTU); err != nil {
			return fmt.Errorf("mtu %d (is the physical function's as large?): %w", j.MTU, err)
		}
	}
	return netlink.LinkSetUp(link)
}

// returnVF looks for the VF by its address, since the pod may have renamed it.
func (j *job) returnVF() error {
	vf := j.rec.VF
	if j.pod == nil || j.sys.Netdev(vf.PCI) != "" {
		return nil
	}
	home, err := netns.Current()
	if err != nil {
		return err
	}
	defer home.Close()
	name := vf.Name
	if _, err := netlink.LinkByName(name); err == nil {
		name = j.shortName("vf")
	}
	return j.pod.Do(func() error {
		link, err := j.linkHere(vf.PCI)
		if link == nil {
			return err
		}
		return home.TakeLink(link, name)
	})
}

func (j *job) restoreVF() error {
	vf := j.rec.VF
	if !j.sys.Exists(vf.PCI) {
		return nil // the VFs were taken away, and their settings with them
	}
	now, err := j.hw.admin(j.sys, vf.PCI)
	failures := []error{err}
	if err == nil {
		failures = append(failures, j.hw.setAdmin(j.sys, vf.PCI, now, vf.Admin))
	}
	if vf.GUIDs != nil {
		failures = append(failures, j.restoreGUIDs())
	}
	// Rebinding also fetches a VF back from a namespace that we can no longer reach.
	stale := vf.GUIDs != nil || j.sys.Driver(vf.PCI) == "" || now.MAC != vf.Admin.MAC && j.rec.RDMADevice != j.rec.SoftRoCE
	if !stale {
		_, err := j.hostLink(vf.PCI, deviceWait/2)
		stale = err != nil
	}
	if stale {
		failures = append(failures, j.rebind())
	}
	return errors.Join(append(failures, j.restoreLink())...)
}

func (j *job) restoreGUIDs() error {
	vf := j.rec.VF
	err := j.hw.setGUIDs(j.sys, vf.PCI, *vf.GUIDs)
	// Some firmware refuses zero, and takes all ones for "none".
	if err != nil && (vf.GUIDs.Node == 0 || vf.GUIDs.Port == 0) {
		err = j.hw.setGUIDs(j.sys, vf.PCI, record.GUIDs{Node: cmp.Or(vf.GUIDs.Node, math.MaxUint64), Port: cmp.Or(vf.GUIDs.Port, math.MaxUint64)})
	}
	return err
}

func (j *job) restoreLink() error {
	vf := j.rec.VF
	link, err := j.hostLink(vf.PCI, 0)
	if mac, _ := net.ParseMAC(vf.MAC); err == nil && mac != nil && !bytes.Equal(mac, link.Attrs().HardwareAddr) {
		err = j.setMAC(mac)
		if j.sys.Netdev(vf.PCI) != "" {
			link, _ = j.hostLink(vf.PCI, deviceWait)
		}
	}
	if link == nil {
		return err
	}
	a, failures := link.Attrs(), []error{err}
	if other, err := netlink.LinkByName(vf.Name); err == nil && other.Attrs().Index != a.Index {
		j.log.Warn("another interface has taken the VF's name", zap.String("name", vf.Name), zap.String("instead", a.Name))
	} else if a.Name != vf.Name {
		failures = append(failures, rename(link, vf.Name))
		a.Flags &^= net.FlagUp
	}
	for _, name := range vf.AltNames {
		if !slices.Contains(a.AltNames, name) {
			failures = append(failures, netlink.LinkAddAltName(link, name))
		}
	}
	if a.Alias != vf.Alias {
		failures = append(failures, netlink.LinkSetAlias(link, vf.Alias))
	}
	failures = append(failures, setMode(link, vf.IPoIBMode, vf.MTU))
	if a.MTU != vf.MTU || modeOf(link) != vf.IPoIBMode {
		failures = append(failures, netlink.LinkSetMTU(link, vf.MTU))
	}
	if vf.Up && a.Flags&net.FlagUp == 0 {
		failures = append(failures, netlink.LinkSetUp(link))
	}
	return errors.Join(failures...)
}
