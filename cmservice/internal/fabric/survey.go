package fabric

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Everything here blocks, and so must not run on a pod's goroutine.

// Survey is what a look at a link has found.
type Survey struct {
	Link *gsi.Link
	// Limits are set only if the device is not the known one.
	Limits gsi.Limits
	// NoKernel says why the kernel's CM cannot be used, or is nil. With Err, it is about the known link.
	NoKernel error
	// BesideIWARP means that the pod can see an iWARP device.
	BesideIWARP bool
	// QP1Failed means that the port can carry no CM's messages, though its connections still carry data.
	QP1Failed bool
	// Err is about the link if it is gsi.ErrGone or gsi.ErrNotReady, and else about the looking.
	Err error
}

// SameDevice reports whether a link is still the known one, which may be nil.
func SameDevice(known, link *gsi.Link) bool {
	return known != nil && known.IfIndex == link.IfIndex && known.DeviceIndex == link.DeviceIndex
}

// IsLoss reports whether the link itself is gone, or not usable.
func (s *Survey) IsLoss() bool {
	return errors.Is(s.Err, gsi.ErrGone) || errors.Is(s.Err, gsi.ErrNotReady)
}

// endsConnections reports a change to the link as a whole.
func (s *Survey) endsConnections(known *gsi.Link) bool {
	if s.Err != nil {
		return s.IsLoss()
	}
	l := s.Link
	return !SameDevice(known, l) || l.Adapter != known.Adapter || l.LID != known.LID || l.Ethernet != known.Ethernet
}

// Survey looks at an attachment's link. known is how that was last seen, or nil.
func (f *Fabric) Survey(ns *netns.NS, at *record.Attachment, known *gsi.Link) Survey {
	s := look(ns, at, known)
	// A file in sysfs that cannot be read looks like one that has changed.
	if known != nil && s.endsConnections(known) {
		s = look(ns, at, known)
	}
	if s.Err != nil {
		if known != nil {
			s.NoKernel = f.checkKernel(known)
		}
		return s
	}
	s.NoKernel, s.QP1Failed = f.checkKernel(s.Link), isQP1Failed(ns, s.Link)
	s.BesideIWARP = s.NoKernel == nil && f.iWARP.isShared()
	if !SameDevice(known, s.Link) {
		s.Limits = gsi.QueryLimits(ns, s.Link)
	}
	return s
}

func look(ns *netns.NS, at *record.Attachment, known *gsi.Link) Survey {
	spec := gsi.Spec{IfName: at.IfName, Device: at.RDMADevice, PCI: string(at.RDMAFunction), PKey: at.PKey, OwnPKey: at.OwnPKey}
	if known != nil {
		spec.Device, spec.Index, spec.HasIndex = known.Device, known.DeviceIndex, true
	} else if at.RDMAIndex != nil {
		spec.Index, spec.HasIndex = uint32(*at.RDMAIndex), true
	}
	link, err := gsi.Refresh(ns, spec, known)
	if err != nil {
		return Survey{Err: err}
	}
	// The way that the device was found is no part of its state.
	link.Index, link.HasIndex = 0, false
	return Survey{Link: link}
}

func isQP1Failed(ns *netns.NS, link *gsi.Link) (failed bool) {
	if link.Transport != gsi.Umad || !link.Up {
		return false
	}
	// A kernel that does not tell is no sign of a fault.
	_ = ns.Do(func() (err error) {
		failed, err = rdmadev.IsQP1Failed(rdmadev.Index(link.DeviceIndex), link.PortNum)
		return err
	})
	return failed
}

// iWARPDevices remembers a look at all of the node's devices, which can be hundreds, for all its pods.
type iWARPDevices struct {
	mu     sync.Mutex
	shared bool
	until  time.Time
}

// isShared reports that every namespace can see one.
func (d *iWARPDevices) isShared() bool {
	const knownFor = 5 * time.Second
	d.mu.Lock()
	defer d.mu.Unlock()
	if time.Now().After(d.until) {
		exclusive, _ := netns.ExclusiveRDMA()
		d.shared, d.until = !exclusive && sysfs.Host.HasIWARP(), time.Now().Add(knownFor)
	}
	return d.shared
}

// checkKernel says why a link cannot use the kernel's CM, or is nil.
func (f *Fabric) checkKernel(link *gsi.Link) error {
	switch {
	case link.Transport != gsi.Umad:
		return errors.New("the interface has no RDMA device")
	case !link.Ethernet && link.InterfacePKey.Partition() != link.Granted.Partition():
		return fmt.Errorf("%s is in partition %v and the network in %v; give both the same pkey", link.IfName, link.InterfacePKey, link.Granted)
	}
	return f.checkNodeKernel()
}

// checkNodeKernel says why the node cannot use the kernel's CM, or is nil. It may load a module.
func (f *Fabric) checkNodeKernel() error {
	if !f.cfg.KernelCM {
		return errors.New("the setting kernel-cm is off")
	}
	// Where ib_cm is not loaded, loading it would take the standard class from later pods.
	if _, err := os.Stat(kernelcm.Device); err != nil && sysfs.Host.Loaded("ib_cm") {
		_ = rdmadev.LoadKernelCM() // the next look says whether it worked
	}
	if _, err := os.Stat(kernelcm.Device); err != nil {
		return fmt.Errorf("the agent sees no %s; run modprobe rdma_ucm on the node, and remove any rule that blocks it from /etc/modprobe.d", kernelcm.Device)
	}
	return nil
}

// WhyAgentsOnly says why a new pod on an RDMA device would reach only peers that have an agent, or is empty.
func (f *Fabric) WhyAgentsOnly() string {
	if f.cfg.WantStandard && !sysfs.Host.Loaded("ib_cm") || !sysfs.Host.Loaded("ib_core") {
		return ""
	}
	if err := f.checkNodeKernel(); err != nil {
		return err.Error()
	}
	return ""
}
