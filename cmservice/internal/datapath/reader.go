package datapath

import (
	"context"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
)

// Device is an attachment that has an RDMA device, at one moment.
type Device struct {
	IfName string
	PKey   mad.PKey
	Meter  *Meter
	// Link is nil while it is gone.
	Link *gsi.Link
}

// Pod is what a Reader needs of the pod's own goroutine. A pod that has gone has nothing, and remembers no more.
type Pod interface {
	Identity() nodeapi.Identity
	// Devices lists them by interface.
	Devices(context.Context) []Device
	// Conns appends the connections in some of cep's slots, from the first. next is zero after the last.
	Conns(ctx context.Context, into []history.Sighting, first cep.Slot, slots int) (_ []history.Sighting, next cep.Slot)
	// ClosedQPs has those of the connections that have ended lately.
	ClosedQPs() map[history.ClosedQP]bool
	// AddPeers gives each of a device's QPs the address that the gate has seen, unless it has one, and its peer's pod.
	AddPeers(context.Context, rdmadev.Index, []nodeapi.QP)
	// NoteFault takes no context, since a meter tells of a fault only once.
	NoteFault(nodeapi.Failure)
	IsGone() bool
}

// Reader reads one pod's devices, on its caller's goroutine. What it finds wrong is in the pod's history afterwards.
type Reader struct{ Pod Pod }

func (r Reader) noteFault(d Device, f nodeapi.Failure) {
	if f.Reason != "" {
		f.Interface, f.PKey = d.IfName, d.PKey
		r.Pod.NoteFault(f)
	}
}

// firstOnEachPort leaves out those whose link is gone, and those on the same port as an earlier one.
func firstOnEachPort(all []Device) (first []Device) {
	for _, d := range all {
		if d.Link != nil && !slices.ContainsFunc(first, d.isOnPortOf) {
			first = append(first, d)
		}
	}
	return first
}

func (d Device) isOnPortOf(other Device) bool {
	return d.Link != nil && other.Link != nil && d.Link.DeviceIndex == other.Link.DeviceIndex && d.Link.PortNum == other.Link.PortNum
}

// Traffic reads the counters of each interface. A port that two of them have is counted at the first.
func (r Reader) Traffic(ctx context.Context) (all []Reading) {
	devices := r.Pod.Devices(ctx)
	for i, d := range devices {
		traffic, loss := d.Meter.Read(d.Link)
		if slices.ContainsFunc(devices[:i], d.isOnPortOf) && !traffic.Shared {
			continue
		}
		r.noteFault(d, loss)
		reading := Reading{Interface: d.IfName, Traffic: traffic, Meter: d.Meter}
		if traffic.Shared && d.Link != nil {
			reading.ReadShared = func() nodeapi.Traffic { return d.Meter.ReadShared(d.Link) }
		}
		all = append(all, reading)
	}
	return all
}

// Isolation has that of each interface whose device can be read.
func (r Reader) Isolation(ctx context.Context) map[string]*nodeapi.Isolation {
	all := map[string]*nodeapi.Isolation{}
	for _, d := range r.Pod.Devices(ctx) {
		if found, err := d.Meter.Isolation(d.Link); err == nil {
			all[d.IfName] = &found
		}
	}
	return all
}

// QPs lists the pod's, with their connections.
func (r Reader) QPs(ctx context.Context) (all []nodeapi.QP, err error) {
	devices := r.Pod.Devices(ctx)
	for _, d := range firstOnEachPort(devices) {
		qps, err := d.Meter.QPs(d.Link)
		if err != nil && !r.Pod.IsGone() {
			return nil, err
		}
		r.noteFailedQPs(d, devices, qps)
		r.findConnections(ctx, d, devices, qps)
		r.Pod.AddPeers(ctx, rdmadev.Index(d.Link.DeviceIndex), qps)
		all = append(all, qps...)
	}
	return all, nil
}

// FindFaults looks at the pod's devices, and has the pod remember what is wrong there.
func (r Reader) FindFaults(ctx context.Context) {
	r.Traffic(ctx)
	devices := r.Pod.Devices(ctx)
	for _, d := range firstOnEachPort(devices) {
		if qps, err := d.Meter.QPs(d.Link); err == nil { // qps tells of a failure
			r.noteFailedQPs(d, devices, qps)
		}
	}
}

// noteFailedQPs passes over those that were disconnected, which is how every connection leaves its QP.
func (r Reader) noteFailedQPs(d Device, devices []Device, qps []nodeapi.QP) {
	failed := d.Meter.NewlyFailed(qps)
	if len(failed) == 0 {
		return
	}
	states := r.findConnections(context.Background(), d, devices, failed)
	closed := r.Pod.ClosedQPs()
	failed = slices.DeleteFunc(failed, func(qp nodeapi.QP) bool {
		if qp.Conn != "" {
			return !states[qp.QPN].Connected()
		}
		return closed[history.ClosedQP{Device: qp.RDMADevice, QPN: qp.QPN}]
	})
	r.Pod.AddPeers(context.Background(), rdmadev.Index(d.Link.DeviceIndex), failed)
	for _, qps := range groupByPeer(failed) {
		f := nodeapi.Failure{Cause: nodeapi.CauseQPError, Reason: ExplainFailed(qps), ID: qps[0].Conn, Peer: qps[0].Remote}
		r.noteFault(d, f)
	}
}

// groupByPeer gives a few groups, so that a job that breaks does not push out all other failures. The last may have several peers.
func groupByPeer(qps []nodeapi.QP) (groups [][]nodeapi.QP) {
	const maxGroups = 8
	places := map[string]int{}
	for _, qp := range qps {
		peer := nodeapi.HostIn(qp.Remote)
		if _, isKnown := places[peer]; !isKnown {
			places[peer] = min(len(groups), maxGroups-1)
		}
		if places[peer] == len(groups) {
			groups = append(groups, nil)
		}
		groups[places[peer]] = append(groups[places[peer]], qp)
	}
	return groups
}

// findConnections completes the QPs of one port, and returns the state of each one's connection.
func (r Reader) findConnections(ctx context.Context, d Device, devices []Device, qps []nodeapi.QP) map[mad.QPN]cm.State {
	// Handshakes go on between two batches.
	const slots = 128
	states, byNumber := map[mad.QPN]cm.State{}, map[mad.QPN]*nodeapi.QP{}
	for i := range qps {
		qps[i].Identity = r.Pod.Identity()
		byNumber[qps[i].QPN] = &qps[i]
	}
	var batch []history.Sighting
	for next := cep.Slot(1); next != 0 && len(qps) > 0; {
		batch, next = r.Pod.Conns(ctx, batch[:0], next, slots)
		for i := range batch {
			seen := &batch[i]
			qp := byNumber[seen.Info.LocalQPN]
			onPort := func(other Device) bool { return other.IfName == seen.Interface() && other.isOnPortOf(d) }
			// A number can be in use again while its last connection is in time-wait.
			if qp == nil || states[qp.QPN].Connected() || !slices.ContainsFunc(devices, onPort) || isOfEarlierQP(seen, qp) {
				continue
			}
			conn := seen.Conn()
			qp.Conn, qp.Remote, qp.Interface, qp.PKey = conn.ID, conn.Remote, conn.Interface, conn.PKey
			states[qp.QPN] = conn.State
		}
	}
	return states
}

func isOfEarlierQP(seen *history.Sighting, qp *nodeapi.QP) bool {
	return seen.Info.State == cm.TimeWait && qp.State != nodeapi.QPError
}

// Finish must come before the device can go to another pod.
func (r Reader) Finish(d Device) {
	if d.Meter != nil {
		r.noteFault(d, d.Meter.Finish(d.Link))
	}
}
