// Package datapath reads what the kernel knows of a pod's RDMA traffic, whether or not a CM
// set it up: queue pairs, counters, and what keeps it from other tenants. It reads only when it
// is asked. Everything here blocks, and so must not run on a pod's goroutine.
package datapath

import (
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// leastAge is how long a reading is used again, however often somebody asks.
const leastAge = 250 * time.Millisecond

// Node is what a node's meters have in common. It is safe for concurrent use.
type Node struct {
	// dir has each meter's tally.
	dir string

	mu       sync.Mutex
	listings map[rdmadev.Index]*listing
}

// NewNode keeps its files in a state directory.
func NewNode(stateDir string) *Node {
	return &Node{dir: filepath.Join(stateDir, "traffic"), listings: map[rdmadev.Index]*listing{}}
}

// withPort lets read see a link's port in sysfs. That knows a device only by name, so a rename meanwhile is an error.
func withPort(ns *netns.NS, link *gsi.Link, read func(sysfs.RDMAPort) error) error {
	// In exclusive mode the device shows only in the pod's own sysfs.
	view := sysfs.Host
	if exclusive, _ := netns.ExclusiveRDMA(); exclusive {
		root, err := ns.Sysfs()
		if err != nil {
			return fmt.Errorf("mounting the pod's sysfs: %w", err)
		}
		defer root.Close()
		view = sysfs.At(root)
	}
	return ns.Do(func() error {
		before, err := rdmadev.ByIndex(rdmadev.Index(link.DeviceIndex))
		if err != nil {
			return err
		}
		err = read(sysfs.RDMAPort{FS: view, Device: before.Name, Num: link.PortNum})
		if after, _ := rdmadev.ByIndex(before.Index); after != before {
			return errors.New("the device was renamed or removed while it was read")
		}
		return err
	})
}
