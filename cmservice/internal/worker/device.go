package worker

import (
	"cmp"
	"context"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// The exported methods here read the pod's devices on their caller's goroutine. The pod's
// own only says which they are, and takes note of what was found.

// device is an attachment that has an RDMA device, at one moment.
type device struct {
	ifName string
	pkey   mad.PKey
	meter  *datapath.Meter
	// link is nil while it is gone.
	link *gsi.Link
}

func (w *Worker) deviceOf(l *link) device {
	d := device{ifName: l.attachment.IfName, pkey: l.attachment.PKey, meter: l.meter, link: w.core.Link(l.id)}
	if d.link != nil {
		d.pkey = d.link.Granted
	}
	return d
}

// devices lists them by interface. A pod that has gone has none.
func (w *Worker) devices(ctx context.Context) (all []device) {
	_ = w.do(ctx, func() {
		for _, l := range w.links {
			if l.meter != nil {
				all = append(all, w.deviceOf(l))
			}
		}
	})
	slices.SortFunc(all, func(a, b device) int { return cmp.Compare(a.ifName, b.ifName) })
	return all
}

// firstOnEachPort leaves out those whose link is gone, and those on the same port as an earlier one.
func firstOnEachPort(all []device) (first []device) {
	for _, d := range all {
		if d.link != nil && !slices.ContainsFunc(first, d.isOnPortOf) {
			first = append(first, d)
		}
	}
	return first
}

func (d device) isOnPortOf(other device) bool {
	return d.link != nil && other.link != nil && d.link.DeviceIndex == other.link.DeviceIndex && d.link.PortNum == other.link.PortNum
}

// startMeter gives a link a meter, unless it has that of the same attachment.
func (w *Worker) startMeter(l *link, isNew bool) {
	hasMeter := l.meter != nil && !isNew
	if l.attachment.RDMADevice == "" || hasMeter || w.isStandIn {
		return
	}
	w.dropMeter(l)
	l.meter = w.node.DataPath.NewMeter(w.ns, &l.attachment, w.log)
	d := w.deviceOf(l)
	w.background.Go(func() { d.meter.Start(d.link) })
}

// dropMeter is for an attachment that has gone, whether or not a DEL has finished its meter.
func (w *Worker) dropMeter(l *link) {
	if meter := l.meter; meter != nil {
		w.background.Go(func() { meter.Finish(nil) })
	}
	l.meter = nil
}

// noteFault does not go by the asker's context: a meter tells of a fault only once.
func (w *Worker) noteFault(d device, f nodeapi.Failure) {
	if f.Reason == "" {
		return
	}
	f.Interface, f.PKey = d.ifName, d.pkey
	_ = w.do(context.Background(), func() { w.step(pod.DataPathFailure(f)) }) // a pod that has gone remembers no more
}

// finishMeter must come before the device can go to another pod.
func (w *Worker) finishMeter(d device) {
	if d.meter != nil {
		w.noteFault(d, nodeapi.Failure{Cause: nodeapi.CauseTransportErrors, Reason: d.meter.Finish(d.link)})
	}
}

// Traffic reads the counters of each interface. A port that two of them have is counted at the first.
func (w *Worker) Traffic(ctx context.Context) (all []datapath.Reading) {
	devices := w.devices(ctx)
	for i, d := range devices {
		traffic, loss := d.meter.Read(d.link)
		if slices.ContainsFunc(devices[:i], d.isOnPortOf) && !traffic.Shared {
			continue
		}
		w.noteFault(d, nodeapi.Failure{Cause: nodeapi.CauseTransportErrors, Reason: loss})
		reading := datapath.Reading{Interface: d.ifName, Traffic: traffic, Meter: d.meter}
		if traffic.Shared && d.link != nil {
			reading.ReadShared = func() nodeapi.Traffic { return d.meter.ReadShared(d.link) }
		}
		all = append(all, reading)
	}
	return all
}

// Isolation has that of each interface whose device can be read.
func (w *Worker) Isolation(ctx context.Context) map[string]*nodeapi.Isolation {
	all := map[string]*nodeapi.Isolation{}
	for _, d := range w.devices(ctx) {
		if found, err := d.meter.Isolation(d.link); err == nil {
			all[d.ifName] = &found
		}
	}
	return all
}

// QPs lists the pod's, with their connections.
func (w *Worker) QPs(ctx context.Context) (all []nodeapi.QP, err error) {
	devices := w.devices(ctx)
	for _, d := range firstOnEachPort(devices) {
		qps, err := d.meter.QPs(d.link)
		if err != nil && w.ctx.Err() == nil {
			return nil, err
		}
		w.noteFailedQPs(d, devices, qps)
		w.findConnections(ctx, d, devices, qps)
		all = append(all, qps...)
	}
	return all, nil
}

// FindFaults looks at the pod's devices, and has the pod remember what is wrong there.
func (w *Worker) FindFaults(ctx context.Context) {
	w.Traffic(ctx)
	devices := w.devices(ctx)
	for _, d := range firstOnEachPort(devices) {
		if qps, err := d.meter.QPs(d.link); err == nil { // qps tells of a failure
			w.noteFailedQPs(d, devices, qps)
		}
	}
}

// noteFailedQPs passes over those that were disconnected, which is how every connection leaves its QP.
func (w *Worker) noteFailedQPs(d device, devices []device, qps []nodeapi.QP) {
	failed := d.meter.NewlyFailed(qps)
	if len(failed) == 0 {
		return
	}
	states := w.findConnections(context.Background(), d, devices, failed)
	var closed map[history.ClosedQP]bool
	_ = w.do(context.Background(), func() { closed = w.core.ClosedQPs() }) // a pod that has gone remembers no more
	failed = slices.DeleteFunc(failed, func(qp nodeapi.QP) bool {
		if qp.Conn != "" {
			return !states[qp.QPN].Connected()
		}
		return closed[history.ClosedQP{Device: qp.RDMADevice, QPN: qp.QPN}]
	})
	if len(failed) > 0 {
		w.noteFault(d, nodeapi.Failure{Cause: nodeapi.CauseQPError, Reason: datapath.ExplainFailed(failed), ID: failed[0].Conn, Peer: failed[0].Remote})
	}
}

// findConnections completes the QPs of one port, and returns the state of each one's connection.
func (w *Worker) findConnections(ctx context.Context, d device, devices []device, qps []nodeapi.QP) map[mad.QPN]cm.State {
	// Handshakes go on between two batches.
	const slots = 128
	states, byNumber := map[mad.QPN]cm.State{}, map[mad.QPN]*nodeapi.QP{}
	for i := range qps {
		qps[i].Identity = w.identity
		byNumber[qps[i].QPN] = &qps[i]
	}
	var batch []history.Sighting
	for next := cep.Slot(1); next != 0 && len(qps) > 0; {
		first := next
		batch, next = batch[:0], 0
		_ = w.Inspect(ctx, func(core *pod.Pod) { batch, next = core.Conns(batch, first, slots) }) // a pod that has gone has no more
		for i := range batch {
			seen := &batch[i]
			qp := byNumber[seen.Info.LocalQPN]
			onPort := func(other device) bool { return other.ifName == seen.Interface() && other.isOnPortOf(d) }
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
