// Package rdmadev asks RDMA netlink about the devices of the calling thread's
// network namespace. It knows a device by its index: udev may change the name at
// any time, and on recent kernels two namespaces can each have a device of one name.
package rdmadev

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
)

// Index is the kernel's number for a device. It lasts through renames and moves,
// and changes when the device is made anew.
type Index uint32

// Device is a device, under the name that it had when it was listed.
type Device struct {
	Index Index
	Name  string
}

// ErrNotFound means that the namespace has no such device.
var ErrNotFound = errors.New("no such RDMA device")

// ByName finds a device.
func ByName(name string) (Device, error) {
	return find(func(a *netlink.RdmaLinkAttrs) bool { return a.Name == name })
}

// ByIndex finds a device.
func ByIndex(index Index) (Device, error) {
	return find(func(a *netlink.RdmaLinkAttrs) bool { return Index(a.Index) == index })
}

func find(match func(*netlink.RdmaLinkAttrs) bool) (Device, error) {
	links, err := netdump.Whole(netlink.RdmaLinkList)
	if err != nil {
		return Device{}, fmt.Errorf("listing RDMA devices: %w", err)
	}
	i := slices.IndexFunc(links, func(l *netlink.RdmaLink) bool { return match(&l.Attrs) })
	if i < 0 {
		return Device{}, ErrNotFound
	}
	return Device{Index(links[i].Attrs.Index), links[i].Attrs.Name}, nil
}

// Rename fails with EEXIST if the name is taken.
func Rename(index Index, name string) error {
	return netlink.RdmaLinkSetName(&netlink.RdmaLink{Attrs: netlink.RdmaLinkAttrs{Index: uint32(index)}}, name)
}

// From rdma_netlink.h.
const (
	getCharDevice                          = 15
	attrPortIndex                          = 3
	attrCharDeviceType, attrCharDeviceName = 69, 70
	attrCharDeviceNumber, attrDriverID     = 72, 73
)

// VerbsNode is the name of a device's verbs file under /dev/infiniband.
func VerbsNode(index Index) (string, error) { return charDevice("uverbs", indexAttr(index)) }

// UmadNode is the name of a port's MAD file under /dev/infiniband.
func UmadNode(index Index, port uint8) (string, error) {
	return charDevice("umad", indexAttr(index), portAttr(port))
}

// LoadKernelCM has the kernel load rdma_ucm if it can, as librdmacm does.
func LoadKernelCM() error {
	_, err := charDevice("rdma_cm")
	return err
}

// VerbsFile is how a device's verbs file is known, under whatever name it was opened.
type VerbsFile struct {
	// Number is the file's dev_t.
	Number uint64
	// DriverID must be in each ioctl on it.
	DriverID uint32
}

// VerbsFileOf fails with EINVAL for a device that has gone.
func VerbsFileOf(index Index) (VerbsFile, error) {
	a, err := describeCharDevice("uverbs", indexAttr(index))
	return VerbsFile{a.wideNumber(attrCharDeviceNumber), a.number(attrDriverID)}, err
}

// All lists the devices.
func All() (all []Index, err error) {
	links, err := netdump.Whole(netlink.RdmaLinkList)
	for _, link := range links {
		all = append(all, Index(link.Attrs.Index))
	}
	return all, err
}

func charDevice(kind string, attrs ...*nl.RtAttr) (string, error) {
	a, err := describeCharDevice(kind, attrs...)
	return unix.ByteSliceToString(a[attrCharDeviceName]), err
}

// describeCharDevice also makes the kernel load the module that provides the file.
func describeCharDevice(kind string, attrs ...*nl.RtAttr) (attributes, error) {
	request := newRequest(getCharDevice, 0, attrs...)
	request.AddData(nl.NewRtAttr(attrCharDeviceType, nl.ZeroTerminated(kind)))
	replies, err := request.Execute(unix.NETLINK_RDMA, 0)
	if err != nil {
		return nil, err
	}
	for _, reply := range replies {
		if a := parseAttributes(reply); a.has(attrCharDeviceName) {
			return a, nil
		}
	}
	return nil, unix.ENOENT
}

// InterfaceOf is the index of the interface that a RoCE port is built on, or zero if that is not in the caller's namespace.
func InterfaceOf(index Index, port uint8) (int, error) {
	replies, err := newRequest(getPort, 0, indexAttr(index), portAttr(port)).Execute(unix.NETLINK_RDMA, 0)
	if len(replies) == 0 {
		return 0, err
	}
	return int(parseAttributes(replies[0]).number(attrInterfaceIndex)), err
}

// ByInterface has the RoCE devices that are built on the namespace's interfaces, by the index of each.
func ByInterface() (map[int]Device, error) {
	links, err := netdump.Whole(netlink.RdmaLinkList)
	if err != nil {
		return nil, fmt.Errorf("listing RDMA devices: %w", err)
	}
	all := map[int]Device{}
	for _, link := range links {
		device := Device{Index(link.Attrs.Index), link.Attrs.Name}
		for port := range uint8(link.Attrs.NumPorts) {
			ifIndex, _ := InterfaceOf(device.Index, port+1) // it may have gone meanwhile
			if ifIndex != 0 {
				all[ifIndex] = device
			}
		}
	}
	return all, nil
}
