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
	// absent counts, by the name of their RDMA device, the attachments that are yet to be back after a restart.
	absent deviceCounts
	iWARP  iWARPDevices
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
	return &Fabric{cfg: cfg, devices: map[portKey]*port{}}
}

// Expect says that an attachment of an RDMA device will not have its scope until arrived is called.
// Meanwhile no other scope on the device answers a MAD that may be that one's.
func (f *Fabric) Expect(device string) (arrived func()) {
	f.absent.add(device, 1)
	return func() { f.absent.add(device, -1) }
}

type deviceCounts struct {
	mu       sync.Mutex
	byDevice map[string]int
}

func (a *deviceCounts) add(device string, change int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.byDevice == nil {
		a.byDevice = map[string]int{}
	}
	a.byDevice[device] += change
	if a.byDevice[device] == 0 {
		delete(a.byDevice, device)
	}
}

func (a *deviceCounts) has(device string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.byDevice[device] > 0
}
