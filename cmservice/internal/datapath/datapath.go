// Package datapath reads what the kernel knows of a pod's RDMA traffic, whether or not a CM
// set it up: queue pairs, counters, and what keeps it from other tenants. It does not poll.
// Everything here blocks, and so must not run on a pod's goroutine.
package datapath

import (
	"path/filepath"
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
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
