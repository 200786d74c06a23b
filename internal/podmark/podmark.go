// Package podmark marks a network namespace as one that an agent serves. The mark
// outlives the agent, so a program that finds no agent can tell whether one is to come.
// It is a second name of the loopback interface, which any process can look up.
package podmark

import (
	"errors"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Name is the loopback interface's alternative name. The preload library knows it too.
const Name = "rdma-cm-agent"

// IsSet reports on the calling thread's namespace. Where the name is missing and the
// caller is privileged, the kernel first runs modprobe, so Set and Clear do not ask.
func IsSet() bool {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	request, _ := unix.NewIfreq(Name) // it fails only for a long name
	return unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request) == nil
}

var loopback = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}

// Set marks the calling thread's namespace. It takes Linux 5.5.
func Set() error {
	err := netlink.LinkAddAltName(loopback, Name)
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

// Clear takes the mark from the calling thread's namespace.
func Clear() error {
	err := netlink.LinkDelAltName(loopback, Name)
	// A kernel without alternative names has no mark.
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	return err
}
