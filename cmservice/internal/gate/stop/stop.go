// Package stop stops a pod's QPs, without any help from its programs. It borrows their verbs
// files, and moves the QPs to the error state. It knows nothing of policy. Everything here blocks.
package stop

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/borrow"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Device is one on which to look for the pod's QPs.
type Device struct {
	Index           rdmadev.Index
	InfiniBandPorts []uint8
	// IsOwn means that no other pod has it.
	IsOwn   bool
	HasDEVX bool
}

// Pod says where a pod's QPs can be.
type Pod struct {
	NS *netns.NS
	// MadeNamespaces are those that its processes have made.
	MadeNamespaces []netns.ID
	Devices        []Device
	// OnAnyDevice adds all other devices that the pod can see.
	OnAnyDevice bool
}

// QP is one that carries data, or could.
type QP struct {
	// Holders have its verbs file. There is at least one.
	Holders []nodeapi.Process
	// Alternate is zero unless such a path is ready.
	Primary, Alternate access.Destination
	// Source is the index of the GID that it sends from.
	Source    uint8
	RemoteQPN mad.QPN
}

// IsDatagram reports a QP without a peer of its own.
func (qp *QP) IsDatagram() bool { return qp.Primary.LID == 0 && qp.Primary.GID.IsZero() }

// Order says which QPs to stop.
type Order struct {
	// Stops may be asked about a QP more than once.
	Stops func(*QP) bool
	// Suspects is asked about a QP whose program hides it, of which only the remote QP's number is known.
	// With true, the processes that hide it are killed.
	Suspects func(remote mad.QPN) bool
}

// Result is what has been done.
type Result struct {
	Stopped, Kept []QP
	Killed        []nodeapi.Process
	// WithDEVX have objects in the firmware. Those may be QPs, which can be neither listed nor stopped.
	WithDEVX []nodeapi.Process
}

// sweep is one run of Sweep.
type sweep struct {
	Order
	Result
	ns         *netns.NS
	namespaces []netns.ID
	// devices are in the order of their indexes.
	devices []device
}

// Sweep carries an order out, and then has RDMA netlink confirm that no QP has escaped it. After an error one may have.
func Sweep(pod *Pod, order Order) (Result, error) {
	s, err := newSweep(pod, order)
	if err != nil {
		return Result{}, err
	}
	err = s.stopAndConfirm()
	return s.Result, err
}

// List has the pod's QPs, but for those that it hides. It stops none.
func List(pod *Pod) ([]QP, error) {
	s, err := newSweep(pod, Order{Stops: func(*QP) bool { return false }})
	if err != nil {
		return nil, err
	}
	err = s.stopVisible()
	return s.Kept, err
}

func newSweep(pod *Pod, order Order) (*sweep, error) {
	if !borrow.Possible() {
		return nil, errors.New("the kernel is older than Linux 5.6, and so cannot lend the agent a program's verbs file")
	}
	s := &sweep{Order: order, ns: pod.NS, namespaces: append([]netns.ID{pod.NS.ID()}, pod.MadeNamespaces...)}
	if err := pod.NS.Do(func() error { return s.findDevices(pod) }); err != nil {
		return nil, fmt.Errorf("looking for the pod's RDMA devices: %w", err)
	}
	return s, nil
}

func (s *sweep) findDevices(pod *Pod) error {
	present, err := rdmadev.All()
	if err != nil {
		return err
	}
	slices.Sort(present)
	for _, index := range present {
		wanted := Device{Index: index}
		at := slices.IndexFunc(pod.Devices, func(d Device) bool { return d.Index == index })
		if at >= 0 {
			wanted = pod.Devices[at]
		} else if !pod.OnAnyDevice {
			continue
		}
		verbs, err := rdmadev.VerbsFileOf(index)
		// Either it has just gone, or programs cannot use it.
		if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
			continue
		}
		if err != nil {
			return err
		}
		s.devices = append(s.devices, device{wanted, verbs})
	}
	return nil
}

// stopVisible deals with the QPs of the files that the pod's processes have a descriptor for.
func (s *sweep) stopVisible() error {
	s.Kept, s.WithDEVX = nil, nil
	files, err := borrowFiles(borrow.ProcessesIn(s.namespaces), s.devices)
	for _, f := range files {
		s.stopIn(f)
		_ = unix.Close(f.fd)
	}
	return err
}

// stopIn passes over what fails. If that leaves a QP running, netlink shows it.
func (s *sweep) stopIn(f *file) {
	if f.device.HasDEVX && f.hasDEVXObjects() {
		s.WithDEVX = append(s.WithDEVX, f.holders[0])
	}
	handles, _ := f.qpHandles()
	for _, h := range handles {
		qp, ok := f.readQP(h)
		switch {
		case !ok:
		case !s.Stops(&qp):
			s.Kept = append(s.Kept, qp)
		case f.failQP(h) == nil:
			s.Stopped = append(s.Stopped, qp)
		}
	}
}
