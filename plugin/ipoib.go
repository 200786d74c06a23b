package plugin

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// childGroup is the interface group of the children that we make. The kernel
// sets it as it makes the interface, and it stays when a dying namespace hands
// the child to the host, under whatever name.
const childGroup = 0x72636d

// addChild gives the pod an interface in the network's partition. A VF's own is
// always in that of the first P_Key of its table, where ARP might go unanswered.
func (j *job) addChild() error {
	first, err := j.awaitPartition()
	if err != nil || first.Partition() == j.rec.PKey.Partition() {
		return err
	}
	return j.inPod(func(parent netlink.Link) error {
		if err := rename(parent, j.rec.IPoIBParent); err != nil {
			return err
		}
		// A child works only while its parent is up.
		if err := netlink.LinkSetUp(parent); err != nil {
			return err
		}
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.ParentIndex, attrs.Group = j.rec.IfName, parent.Attrs().Index, childGroup
		wanted := &netlink.IPoIB{LinkAttrs: attrs, Pkey: uint16(j.rec.PKey | mad.FullMember), Mode: netlink.IPOIB_MODE_DATAGRAM}
		if err := netlink.LinkAdd(wanted); err != nil {
			return fmt.Errorf("an IPoIB interface for partition %v: %w", j.rec.PKey, err)
		}
		child, err := netlink.LinkByName(j.rec.IfName)
		if err != nil {
			return err
		}
		return j.raise(child)
	})
}

// awaitPartition returns the first P_Key of the table, once that has the network's anywhere.
// A child must not be made before: Linux never starts one whose partition then comes at index 0.
func (j *job) awaitPartition() (first mad.PKey, err error) {
	rec := j.rec
	spec := gsi.Spec{IfName: rec.IfName, Device: rec.RDMADevice, PCI: string(rec.RDMAFunction), Index: uint32(*rec.RDMAIndex), HasIndex: true, PKey: rec.PKey}
	pace := retry.Pace{First: time.Millisecond, Longest: time.Second / 4, Limit: gsi.ReadyWait}
	err = pace.While(context.Background(), retry.Is(gsi.ErrNotReady), func() error {
		link, err := gsi.Refresh(j.pod, spec, nil)
		if err == nil {
			first = link.InterfacePKey
		}
		return err
	})
	return first, err
}

// maxDatagramMTU is the most that IPoIB carries in datagram mode.
const maxDatagramMTU = 4092

// modeOf is empty but for an IPoIB interface.
func modeOf(link netlink.Link) record.IPoIBMode {
	ipoib, ok := link.(*netlink.IPoIB)
	switch {
	case !ok:
		return ""
	case ipoib.Mode == netlink.IPOIB_MODE_CONNECTED:
		return record.Connected
	}
	return record.Datagram
}

// setMode gives an IPoIB interface a mode, if there is one, or the one that an MTU needs. That changes its MTU too.
func setMode(link netlink.Link, mode record.IPoIBMode, mtu int) error {
	if mtu > maxDatagramMTU {
		mode = record.Connected
	}
	now := modeOf(link)
	if now == "" || mode == "" || mode == now {
		return nil
	}
	// The library's own call works only for a child.
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(link.Attrs().Index)
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated(link.Type()))
	info.AddRtAttr(nl.IFLA_INFO_DATA, nil).AddRtAttr(nl.IFLA_IPOIB_MODE, nl.Uint16Attr(uint16(netlink.StringToIPoIBMode[string(mode)])))
	request := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK)
	request.AddData(header)
	request.AddData(info)
	if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil {
		return fmt.Errorf("IPoIB's %s mode (an adapter without it allows an mtu of %d at most): %w", mode, maxDatagramMTU, err)
	}
	return nil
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
