// Package plugin gives a pod its RDMA interface, and takes it back. It writes
// its whole plan to a record before the first change, and every step can be
// undone whether or not it was taken; so a failed ADD, a killed one, DEL and GC
// are all the same undo. It knows nothing of CNI's config, of IPAM or of the agent.
package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Errors that callers tell apart.
var (
	// ErrConfig marks a request that can never work on this node.
	ErrConfig = errors.New("invalid configuration")
	// ErrTaken means that the VF, or every VF, belongs to another pod.
	ErrTaken = errors.New("no free VF")
)

// configError is ErrConfig without a prefix in its message.
type configError string

func (e configError) Error() string { return string(e) }

func (configError) Is(target error) bool { return target == ErrConfig }

// Request says what the pod is to get. One of Device, Masters, Bridge and
// Chained says where from. Zero and nil leave a setting as it is.
type Request struct {
	Device sysfs.PCI
	// Masters are physical functions, by interface name or PCI address.
	Masters []string
	Bridge  string
	// CreateBridge makes a missing bridge, which then stays.
	CreateBridge bool
	// Chained means that the pod already has the interface.
	Chained bool

	SoftRoCE bool
	// Isolate demands that other pods cannot see the RDMA device.
	Isolate bool
	// RequireRDMA refuses an interface that would get the udp transport.
	RequireRDMA bool
	// AllowUDP lets a VF without an RDMA device have that transport. Other interfaces always may.
	AllowUDP bool
	// RDMAName is the device's name inside the pod.
	RDMAName string

	MAC  net.HardwareAddr
	MTU  int
	GUID mad.GUID
	// GrantedPKey is the partition that ib-kubernetes has put the GUID in. The pod's author can
	// write it too, so it counts only on InfiniBand, and only if the network names none.
	GrantedPKey mad.PKey
	// Admin edits what the physical function holds for the VF; AdminKeys names
	// the settings that it comes from, for errors.
	Admin     func(*record.VFAdmin)
	AdminKeys []string
}

// Host is a node's devices and records.
type Host struct {
	store record.Store
	log   *zap.Logger
	sys   sysfs.FS
	hw    hardware
}

// NewHost works on this machine.
func NewHost(store record.Store, log *zap.Logger) *Host {
	return &Host{store, log, sysfs.Host, kernel{}}
}

// step is one change and its undo. in tells from the record whether the plan has it.
type step struct {
	name string
	in   func(*record.Record) bool
	do   func(*job) error
	undo func(*job) error
}

var steps = []step{
	{"configure the VF", hasVF, (*job).configureVF, (*job).restoreVF},
	// Moving an RDMA device makes its IPoIB interface anew, so that goes first.
	{"move the RDMA device", func(r *record.Record) bool { return r.RDMAMove != nil && r.SoftRoCE == "" }, (*job).moveRDMA, (*job).returnRDMA},
	{"move the VF", hasVF, (*job).moveVF, (*job).returnVF},
	{"make the partition's interface", func(r *record.Record) bool { return r.IPoIBParent != "" }, (*job).addChild, (*job).deleteChild},
	{"make the veth pair", func(r *record.Record) bool { return r.Veth != "" }, (*job).addVeth, (*job).deleteVeth},
	// Moving an interface deletes its Soft-RoCE device, so that comes last.
	{"add the Soft-RoCE device", func(r *record.Record) bool { return r.SoftRoCE != "" }, (*job).addSoftRoCE, (*job).deleteSoftRoCE},
	{"move the Soft-RoCE device", func(r *record.Record) bool { return r.RDMAMove != nil && r.SoftRoCE != "" }, (*job).moveRDMA, (*job).returnRDMA},
}

func hasVF(r *record.Record) bool { return r.VF != nil }

// Apply takes the planned steps. After an error, call Undo.
func (h *Host) Apply(rec *record.Record, pod *netns.NS, r *Request) error {
	j := &job{Host: h, Request: r, rec: rec, pod: pod}
	for _, s := range steps {
		if s.in(rec) {
			h.log.Debug("step", zap.String("name", s.name))
			if err := s.do(j); err != nil {
				return fmt.Errorf("cannot %s: %w", s.name, err)
			}
		}
	}
	return j.noteRDMAName()
}

// Undo restores all that a record describes. It goes on after an error, and
// reports them all. The record is the caller's to remove.
func (h *Host) Undo(rec *record.Record) (err error) {
	// A reboot has undone it all, and the devices may be someone else's by now.
	if rec.BootID != record.BootID() {
		return nil
	}
	j := &job{Host: h, rec: rec}
	j.pod, err = rec.OpenNetns()
	if err == nil {
		defer j.pod.Close()
		return j.undo()
	} else if !errors.Is(err, netns.ErrGone) {
		return err
	}
	// The kernel empties a dead namespace in its own time, and may delete or move a device under a step.
	return await(deviceWait, func() error {
		err := j.undo()
		if err != nil {
			h.log.Info("the undo met an error, and may be tried again", zap.Error(err))
		}
		return err
	})
}

// Salvage makes what it can of a damaged record, for Undo. It adds the steps whose undo
// needs only the attachment's name, and is harmless if they were never taken.
func (h *Host) Salvage(key record.Key) *record.Record {
	j := &job{Host: h, rec: h.store.Salvage(key)}
	j.rec.BootID = cmp.Or(j.rec.BootID, record.BootID())
	j.rec.Veth = j.shortName(vethPrefix)
	// With a device of another name, the undo would take that for the one to delete.
	if j.rec.RDMADevice == "" {
		j.rec.SoftRoCE = j.shortName(softRoCEPrefix)
	}
	return j.rec
}

func (j *job) undo() error {
	var failures []error
	for _, s := range slices.Backward(steps) {
		if s.in(j.rec) {
			if err := s.undo(j); err != nil {
				failures = append(failures, fmt.Errorf("cannot undo %q: %w", s.name, err))
			}
		}
	}
	return errors.Join(failures...)
}

const vethPrefix, softRoCEPrefix = "rcm", "rxe"
