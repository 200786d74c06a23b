package plugin

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
)

// childGroup is the interface group of the children that we make. The kernel
// sets it as it makes the interface, and it stays when a dying namespace hands
// the child to the host, under whatever name.
const childGroup = 0x72636d

// addChild gives the pod an interface in the network's partition. A VF's own is
// always in that of the first P_Key of its table, where ARP might go unanswered.
func (j *job) addChild() error {
	return j.inPod(func(parent netlink.Link) error {
		if own, _ := j.hw.pkeyOf(parent); own.Partition() == j.rec.PKey.Partition() {
			return nil
		}
		if err := rename(parent, j.rec.IPoIBParent); err != nil {
			return err
		}
		// A child works only while its parent is up.
		if err := netlink.LinkSetUp(parent); err != nil {
			return err
		}
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.ParentIndex, attrs.Group = j.rec.IfName, parent.Attrs().Index, childGroup
		if err := j.hw.addChild(attrs, j.rec.PKey|mad.FullMember); err != nil {
			return fmt.Errorf("an IPoIB interface for partition %v: %w", j.rec.PKey, err)
		}
		child, err := netlink.LinkByName(j.rec.IfName)
		if err != nil {
			return err
		}
		return j.raise(child)
	})
}

// deleteChild looks on the host too, where the child is if its namespace has died.
func (j *job) deleteChild() error {
	if j.pod != nil {
		return j.pod.Do(j.deleteChildHere)
	}
	// The namespace hands back the child and its parent together.
	_, _ = j.hostLink(j.rec.VF.PCI, deviceWait/2) // if it does not come, the rebind takes the child along
	return j.deleteChildHere()
}

func (j *job) deleteChildHere() error {
	parent, err := j.linkHere(j.rec.VF.PCI)
	if parent == nil {
		return err
	}
	links, err := netdump.Whole(netlink.LinkList)
	failures := []error{err}
	for _, link := range links {
		if a := link.Attrs(); a.Group == childGroup && a.ParentIndex == parent.Attrs().Index {
			failures = append(failures, ignore(netlink.LinkDel(link), unix.ENODEV))
		}
	}
	return errors.Join(failures...)
}
