package worker

import (
	"cmp"
	"context"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
)

// DataPath reads the pod's devices. The pod's own goroutine only says which they are, and takes note of what was found.
func (w *Worker) DataPath() datapath.Reader { return datapath.Reader{Pod: devicePod{w}} }

// devicePod is the worker as datapath.Pod. do fails only for a pod that has gone, or for the asker's context.
type devicePod struct{ *Worker }

func (p devicePod) Devices(ctx context.Context) (all []datapath.Device) {
	_ = p.do(ctx, func() {
		for _, l := range p.links {
			if l.meter != nil {
				all = append(all, p.deviceOf(l))
			}
		}
	})
	slices.SortFunc(all, func(a, b datapath.Device) int { return cmp.Compare(a.IfName, b.IfName) })
	return all
}

func (p devicePod) Conns(ctx context.Context, into []history.Sighting, first cep.Slot, slots int) (_ []history.Sighting, next cep.Slot) {
	_ = p.Inspect(ctx, func(core *pod.Pod) { into, next = core.Conns(into, first, slots) })
	return into, next
}

func (p devicePod) ClosedQPs() (closed map[history.ClosedQP]bool) {
	_ = p.do(context.Background(), func() { closed = p.core.ClosedQPs() })
	return closed
}

func (p devicePod) NoteFault(f nodeapi.Failure) {
	_ = p.do(context.Background(), func() { p.step(pod.DataPathFailure(f)) })
}

func (p devicePod) AddPeers(ctx context.Context, device rdmadev.Index, qps []nodeapi.QP) {
	g, _ := p.currentGate(ctx) // a pod that has gone has none
	for i := range qps {
		if g != nil && qps[i].Remote == "" {
			qps[i].Remote = g.PeerOf(device, &qps[i])
		}
	}
	for some := range slices.Chunk(qps, p.node.Slice) {
		_ = p.Inspect(ctx, func(core *pod.Pod) {
			for i := range some {
				some[i].PeerPod = core.NamePeer(some[i].Interface, nodeapi.AddressIn(some[i].Remote))
			}
		})
	}
}

func (p devicePod) IsGone() bool { return p.ctx.Err() != nil }

func (w *Worker) deviceOf(l *link) datapath.Device {
	d := datapath.Device{IfName: l.attachment.IfName, PKey: l.attachment.PKey, Meter: l.meter, Link: w.core.Link(l.id)}
	if d.Link != nil {
		d.PKey = d.Link.Granted
	}
	return d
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
	w.background.Go(func() { d.Meter.Start(d.Link) })
}

// dropMeter is for an attachment that has gone, whether or not a DEL has finished its meter.
func (w *Worker) dropMeter(l *link) {
	if meter := l.meter; meter != nil {
		w.background.Go(func() { meter.Finish(nil) })
	}
	l.meter = nil
}
