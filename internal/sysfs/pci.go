// Package sysfs has every look-up that the project makes under /sys. The
// SR-IOV ones in pci.go are those that the sriovnet library also offers, so
// that it could replace their bodies. The package changes nothing but driver
// bindings.
package sysfs

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// FS is the directory where a sysfs is mounted.
type FS string

// Host is the sysfs of this process's namespace.
const Host FS = "/sys"

// PCI is an address in the kernel's form, such as 0000:3b:00.4.
type PCI string

var pciForm = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^([0-9a-f]{4,8}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]$`)
})

// ParsePCI accepts either case, with or without the domain.
func ParsePCI(s string) (PCI, error) {
	parts := pciForm().FindStringSubmatch(strings.ToLower(strings.TrimSpace(s)))
	switch {
	case parts == nil:
		return "", fmt.Errorf("%q is not a PCI address: write one such as 0000:3b:00.4", s)
	case parts[1] == "":
		return PCI("0000:" + parts[0]), nil
	}
	return PCI(parts[0]), nil
}

func (s FS) path(parts ...string) string {
	return filepath.Join(append([]string{string(s)}, parts...)...)
}

// text is a file's trimmed content, or empty if it cannot be read.
func (s FS) text(parts ...string) string {
	b, _ := os.ReadFile(s.path(parts...))
	return strings.TrimSpace(string(b))
}

func (s FS) names(parts ...string) (names []string) {
	entries, _ := os.ReadDir(s.path(parts...))
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func (s FS) target(parts ...string) string {
	to, err := os.Readlink(s.path(parts...))
	if err != nil {
		return ""
	}
	return filepath.Base(to)
}

func (s FS) exists(parts ...string) bool {
	_, err := os.Stat(s.path(parts...))
	return err == nil
}

// number reads the first word of a file, in C's notation, or gives zero.
func (s FS) number(parts ...string) int {
	word, _, _ := strings.Cut(s.text(parts...), " ")
	n, _ := strconv.ParseInt(strings.TrimSuffix(word, ":"), 0, 32)
	return int(n)
}

func (a PCI) dir() string { return "bus/pci/devices/" + string(a) }

// Exists reports whether the node has the device.
func (s FS) Exists(a PCI) bool { return s.exists(a.dir()) }

// PF is the physical function of a VF, or empty.
func (s FS) PF(vf PCI) PCI { return PCI(s.target(vf.dir(), "physfn")) }

// VFs lists a physical function's VFs, by index.
func (s FS) VFs(pf PCI) []PCI {
	vfs := make([]PCI, s.number(pf.dir(), "sriov_numvfs"))
	for i := range vfs {
		vfs[i] = PCI(s.target(pf.dir(), "virtfn"+strconv.Itoa(i)))
	}
	return vfs
}

// PFs lists the devices that have VFs.
func (s FS) PFs() (pfs []PCI) {
	for _, name := range s.names("bus/pci/devices") {
		if s.number(PCI(name).dir(), "sriov_numvfs") > 0 {
			pfs = append(pfs, PCI(name))
		}
	}
	return pfs
}

// Netdev is the device's first network interface in this namespace, or empty.
// IPoIB children and switchdev representors share the folder, and are skipped.
func (s FS) Netdev(a PCI) string {
	for _, name := range s.names(a.dir(), "net") {
		dir := a.dir() + "/net/" + name
		if s.text(dir, "iflink") == s.text(dir, "ifindex") && !strings.Contains(s.text(dir, "phys_port_name"), "vf") {
			return name
		}
	}
	return ""
}

// IfIndex is the number of the device's Netdev, or zero.
func (s FS) IfIndex(a PCI) int { return s.number(a.dir(), "net", s.Netdev(a), "ifindex") }

// InfiniBand reports whether a netdev is IPoIB.
func (s FS) InfiniBand(netdev string) bool {
	return s.number("class/net", netdev, "type") == unix.ARPHRD_INFINIBAND
}

// Switchdev reports a physical function's netdev whose VFs are configured through their representors.
func (s FS) Switchdev(netdev string) bool { return s.text("class/net", netdev, "phys_switch_id") != "" }

// DeviceOf is the PCI address of a netdev, or empty.
func (s FS) DeviceOf(netdev string) PCI { return PCI(s.target("class/net", netdev, "device")) }

// RDMADevice is the device's RDMA device in this namespace, or empty.
func (s FS) RDMADevice(a PCI) string {
	return append(s.names(a.dir(), "infiniband"), "")[0]
}

// Driver is empty for an unbound device.
func (s FS) Driver(a PCI) string { return s.target(a.dir(), "driver") }

// Vendor is four hexadecimal digits.
func (s FS) Vendor(a PCI) string { return strings.TrimPrefix(s.text(a.dir(), "vendor"), "0x") }

// NUMANode is negative if the platform does not say.
func (s FS) NUMANode(a PCI) int {
	if !s.exists(a.dir(), "numa_node") {
		return -1
	}
	return s.number(a.dir(), "numa_node")
}

// Bind gives a device to a driver anew, so that it reads its MAC and GUIDs again.
func (s FS) Bind(a PCI, driver string) error {
	if bound := s.Driver(a); bound != "" {
		if err := os.WriteFile(s.path("bus/pci/drivers", bound, "unbind"), []byte(a), 0); err != nil {
			return err
		}
	}
	return os.WriteFile(s.path("bus/pci/drivers", driver, "bind"), []byte(a), 0)
}

// Loaded reports whether a kernel module is present.
func (s FS) Loaded(module string) bool { return s.exists("module", module) }

// HasBTF reports whether the kernel describes a module's types, or with "vmlinux" its own.
func (s FS) HasBTF(module string) bool { return s.exists("kernel/btf", module) }

// Carrier reports whether a netdev is up and has a link.
func (s FS) Carrier(netdev string) bool { return s.number("class/net", netdev, "carrier") == 1 }

// SpeedMbps is a netdev's, or zero if its driver does not say.
func (s FS) SpeedMbps(netdev string) int { return max(s.number("class/net", netdev, "speed"), 0) }

// Upper is an interface that depends on a netdev, such as its bond or a VLAN, or empty.
func (s FS) Upper(netdev string) string {
	for _, name := range s.names("class/net", netdev) {
		if upper, found := strings.CutPrefix(name, "upper_"); found {
			return upper
		}
	}
	return ""
}

// At is the sysfs whose root is an open file.
func At(root *os.File) FS { return FS(fmt.Sprintf("/proc/self/fd/%d", root.Fd())) }
