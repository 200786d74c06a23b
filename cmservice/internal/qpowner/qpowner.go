// Package qpowner lists a device's QPs with the processes that made them.
package qpowner

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/prometheus/procfs"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// QP is a QP and whose it is.
type QP struct {
	rdmadev.QP
	Owner
}

// Owner is the process that made a QP. It is zero if that is not known.
type Owner struct {
	Process nodeapi.Process
	Netns   netns.ID
}

// BelongsTo takes a QP without a known owner for a pod's only if nobody else has the device.
func (qp *QP) BelongsTo(pod []netns.ID, isShared bool) bool {
	if qp.Netns == 0 {
		return !isShared
	}
	return slices.Contains(pod, qp.Netns)
}

// OwnerOf is zero for a thread that has exited, or that the agent may not look at.
func OwnerOf(thread rdmadev.Thread) Owner {
	task, err := procfs.NewProc(int(thread))
	if thread == 0 || err != nil {
		return Owner{}
	}
	status, err := task.NewStatus()
	if err != nil {
		return Owner{}
	}
	ns, err := netns.Open(fmt.Sprintf("/proc/%d/ns/net", thread))
	if err != nil {
		return Owner{}
	}
	defer ns.Close()
	o := Owner{nodeapi.Process{PID: int32(status.TGID), UID: uint32(status.UIDs[1])}, ns.ID()}
	// A thread may have a name of its own.
	if process, err := procfs.NewProc(status.TGID); err == nil {
		o.Process.Command, _ = process.Comm() // it has just exited, if this fails
	}
	return o
}

// List runs in a namespace that has the device.
func List(device rdmadev.Index) ([]QP, error) {
	qps, err := rdmadev.QPs(device)
	if err != nil {
		return nil, err
	}
	// A program may make its QPs on a thread that then exits. The one that made their domain has often stayed.
	var makers map[rdmadev.Domain]rdmadev.Thread
	if slices.ContainsFunc(qps, func(qp rdmadev.QP) bool { return qp.Thread == 0 }) {
		makers, _ = rdmadev.DomainMakers(device) // without them, those QPs have no known owner
	}
	owners := map[rdmadev.Thread]Owner{}
	all := make([]QP, len(qps))
	for i, qp := range qps {
		thread := qp.Thread
		if thread == 0 && qp.HasDomain {
			thread = makers[qp.Domain]
		}
		if _, known := owners[thread]; !known {
			owners[thread] = OwnerOf(thread)
		}
		all[i] = QP{qp, owners[thread]}
	}
	slices.SortFunc(all, func(a, b QP) int { return cmp.Compare(a.Number, b.Number) })
	return all, nil
}
