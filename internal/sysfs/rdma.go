package sysfs

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// RDMAPort is one port of an RDMA device.
type RDMAPort struct {
	FS     FS
	Device string
	Num    uint8
}

// RDMAPorts lists the ports of one device, or of all if device is empty.
func (s FS) RDMAPorts(device string) (ports []RDMAPort) {
	devices := []string{device}
	if device == "" {
		devices = s.names("class/infiniband")
	}
	for _, d := range devices {
		for _, name := range s.names("class/infiniband", d, "ports") {
			n, _ := strconv.ParseUint(name, 10, 8)
			ports = append(ports, RDMAPort{s, d, uint8(n)})
		}
	}
	return ports
}

// NodeGUID is zero for a VF that has not been given one.
func (s FS) NodeGUID(device string) mad.GUID {
	guid, _ := mad.ParseGUID(s.text("class/infiniband", device, "node_guid"))
	return guid
}

// FunctionOf is the PCI address of a device, or empty.
func (s FS) FunctionOf(device string) PCI {
	function, _ := ParsePCI(s.target("class/infiniband", device, "device"))
	return function
}

// RDMADriver names the driver of the function that a device is on, or is empty.
func (s FS) RDMADriver(device string) string {
	return s.target("class/infiniband", device, "device", "driver")
}

// InfiniBandPort finds the first such port of a PCI function.
func (s FS) InfiniBandPort(function PCI) (port RDMAPort, found bool) {
	device := s.RDMADevice(function)
	if device == "" {
		return port, false
	}
	for _, port := range s.RDMAPorts(device) {
		if s.text(port.dir(), "link_layer") == "InfiniBand" {
			return port, true
		}
	}
	return port, false
}

// ErrNoIPoIB says why an InfiniBand function has no interface.
var ErrNoIPoIB = errors.New("ib_ipoib is not loaded, so InfiniBand functions have no interface: run modprobe ib_ipoib on the node, and add it to /etc/modules-load.d")

// LacksIPoIB reports a function to which ErrNoIPoIB applies.
func (s FS) LacksIPoIB(function PCI) bool {
	if s.Loaded("ib_ipoib") {
		return false
	}
	_, isInfiniBand := s.InfiniBandPort(function)
	return isInfiniBand
}

// HasIWARP reports whether any device speaks iWARP.
func (s FS) HasIWARP() bool { return slices.ContainsFunc(s.names("class/infiniband"), s.IWARP) }

// IWARP reports whether a device speaks iWARP, which has no InfiniBand CM.
func (s FS) IWARP(device string) bool {
	const rnic = 4
	return s.number("class/infiniband", device, "node_type") == rnic
}

func (p RDMAPort) dir() string { return fmt.Sprintf("class/infiniband/%s/ports/%d", p.Device, p.Num) }

// Ethernet tells RoCE from InfiniBand.
func (p RDMAPort) Ethernet() bool { return p.FS.text(p.dir(), "link_layer") == "Ethernet" }

// Active reports whether the port carries traffic.
func (p RDMAPort) Active() bool {
	const active = 4
	return p.FS.number(p.dir(), "state") >= active
}

// LID is the port's own.
func (p RDMAPort) LID() mad.LID { return mad.LID(p.FS.number(p.dir(), "lid")) }

// SM is where the port's subnet manager is.
func (p RDMAPort) SM() (lid mad.LID, sl uint8) {
	return mad.LID(p.FS.number(p.dir(), "sm_lid")), uint8(p.FS.number(p.dir(), "sm_sl"))
}

// PKeyTableSize counts the entries of the port's P_Key table, without reading any.
func (p RDMAPort) PKeyTableSize() int { return len(p.FS.names(p.dir(), "pkeys")) }

// PKey is one entry of the P_Key table. Reading it takes a firmware command.
func (p RDMAPort) PKey(index uint16) mad.PKey {
	return mad.PKey(p.FS.number(p.dir(), "pkeys", strconv.Itoa(int(index))))
}

// GID is one entry of the GID table, or zero.
func (p RDMAPort) GID(index uint8) (gid mad.GID) {
	if gid.UnmarshalText([]byte(p.FS.text(p.dir(), "gids", strconv.Itoa(int(index))))) != nil {
		return mad.GID{}
	}
	return gid
}

// HasIPoIBAddress reports the hardware address of an interface on this port, which ends with the port's GUID.
func (p RDMAPort) HasIPoIBAddress(address net.HardwareAddr) bool {
	gid := p.GID(0)
	return bytes.HasSuffix(address, gid[8:])
}

// GIDNetdev is the name of the interface that a RoCE GID belongs to.
func (p RDMAPort) GIDNetdev(index uint8) string {
	return p.FS.text(p.dir(), "gid_attrs/ndevs", strconv.Itoa(int(index)))
}

// GIDRoutable tells a RoCE v2 GID from a v1 one.
func (p RDMAPort) GIDRoutable(index uint8) bool {
	return p.FS.text(p.dir(), "gid_attrs/types", strconv.Itoa(int(index))) == "RoCE v2"
}

// Counter reads a file such as hw_counters/out_of_buffer. It fails with fs.ErrNotExist if the driver has none.
func (p RDMAPort) Counter(file string) (uint64, error) {
	b, err := os.ReadFile(p.FS.path(p.dir(), file))
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(strings.TrimSpace(string(b)), 10, 64)
}

// WithRDMAOf is the sysfs that shows a namespace's RDMA devices: in exclusive mode only its own does. Call release when done.
func WithRDMAOf(ns *netns.NS) (view FS, release func(), err error) {
	if exclusive, _ := netns.ExclusiveRDMA(); !exclusive {
		return Host, func() {}, nil
	}
	return Of(ns)
}

// Of is a namespace's own sysfs. Call release when done.
func Of(ns *netns.NS) (view FS, release func(), err error) {
	root, err := ns.Sysfs()
	if err != nil {
		return "", nil, fmt.Errorf("mounting the pod's sysfs: %w", err)
	}
	return At(root), func() { _ = root.Close() }, nil
}
