// Package fabric joins pods to the wire. It looks at their links, opens the GSI ports
// that those need, shares a port between the pods of one RDMA device, and says whose
// each MAD is. It knows nothing of connections or clients.
package fabric

import (
	"sync"
	"sync/atomic"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
)

// Config is a node's.
type Config struct {
	Pool *gsi.Pool
	// WantStandard takes the standard CM class where the kernel has not.
	WantStandard bool
	// KernelCM is the setting kernel-cm.
	KernelCM bool
	// Tunnels is the setting udp-tunnels.
	Tunnels bool
}

// Fabric is one node's ports. It is safe for concurrent use.
type Fabric struct {
	cfg Config
	// started is closed once every pod that the last agent served is back.
	started chan struct{}
	// Unaddressed counts the MADs that were for no scope, and Unsent those that failed on a shared port.
	Unaddressed, Unsent atomic.Uint64
	// Tunnelled counts the MADs that were sent in a tunnel.
	Tunnelled atomic.Uint64

	// mu is held while a device's port is opened, joined or left, and never for a MAD.
	mu      sync.Mutex
	devices map[portKey]*port
}

// New makes a fabric without ports.
func New(cfg Config) *Fabric {
	return &Fabric{cfg: cfg, started: make(chan struct{}), devices: map[portKey]*port{}}
}

// Start lets shared ports be read. Until all their pods are back, one could be given another's MAD.
func (f *Fabric) Start() { close(f.started) }
