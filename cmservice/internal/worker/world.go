package worker

import (
	"context"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// world is the real World.
type world struct{ worker *Worker }

func (o world) Store(batch *journal.Batch) { o.worker.store.commit(batch, o.worker.core) }

func (o world) ChangeLink(change pod.LinkChange) []pod.Input { return o.worker.changeLink(change) }

func (o world) Write(id pod.ConnID, b []byte) int { return o.worker.sockets.writeClient(id, b) }

func (o world) Close(id pod.ConnID) { o.worker.sockets.closeClient(id) }

func (o world) Signal(token podproto.Token) { o.worker.sockets.signal(token) }

func (o world) HasEventSocket(token podproto.Token) bool {
	return o.worker.sockets.hasEventSocket(token)
}

func (o world) Release(shared *podqueue.Shared) { o.worker.sockets.release(shared) }

func (o world) Deliver(d *podqueue.Delivery) (sent int, gone bool) {
	return o.worker.sockets.deliver(d)
}

func (o world) Publish(changes []pod.IDChange) {
	for _, c := range changes {
		o.worker.inbox.IDs.Set(c.ID, c.Taken)
	}
}

func (o world) Approve(connections []access.Approval, datagrams []access.DatagramApproval) {
	if o.worker.gate != nil && len(connections)+len(datagrams) > 0 {
		o.worker.gate.Approve(connections, datagrams)
	}
}

func (o world) Stop(stops []pod.Stop) []pod.Input { return o.worker.stopQPs(stops) }

func (o world) Send(packets []pod.Packet) (answers []pod.Input) {
	if len(packets) == 0 {
		return nil
	}
	for i := range packets {
		o.worker.links[packets[i].Port].ports.Send(&packets[i].Datagram)
	}
	for id, l := range o.worker.links {
		if unsent := l.ports.Flush(); unsent > 0 {
			answers = append(answers, pod.Lost{Port: id, Unsent: unsent})
		}
	}
	return answers
}

func (o world) LookUp(l *resolver.LookUp) {
	o.worker.resolver.Start(l, o.worker.node.Clock.Deadline(l.Deadline), o.worker.administratorOf(l.Route.Port))
}

func (o world) Observe(r *pod.Ready) {
	w := o.worker
	for _, stale := range r.StalePaths {
		if sa := w.administratorOf(stale.Port); sa != nil {
			sa.Forget(stale.Peer)
		}
	}
	if r.HasNewPlan {
		w.followPlan()
	}
	w.observers.notify(r)
	w.saver.noteEndings(r)
	w.addCMFlows(r.Flows)
	if len(r.History.Audit) > 0 {
		w.node.AuditLog.Add(w.identity, r.History.Audit)
	}
	w.meter.charge(w.now, r.Requests)
	w.pace.inputs += r.Requests
}

// maxKernelOps bounds a pod's calls that wait for the kernel's CM.
const maxKernelOps = 1 << 16

// Submit starts the driver when there first is work for it.
func (o world) Submit(ops []kernelcm.Op) []pod.Input {
	w := o.worker
	if w.driver == nil && len(ops) == 0 {
		return nil
	}
	if w.driver == nil {
		var err error
		w.driver, err = kernelcm.NewDriver(w.ns, kernelcm.DriverConfig{Report: w.report, PeerGID: w.peerGID})
		if err != nil {
			w.log.Error("cannot use the kernel's CM", zap.Error(err))
			return []pod.Input{pod.KernelReports(kernelcm.FailAll(ops, err))}
		}
	}
	if len(ops) > 0 {
		w.driver.Submit(ops)
	}
	if busy := w.driver.Queued() >= maxKernelOps; busy != w.driverBusy {
		w.driverBusy = busy
		return []pod.Input{pod.KernelBusy(busy)}
	}
	return nil
}

// report runs on the driver's thread.
func (w *Worker) report(reports []kernelcm.Report) {
	// If the agent is stopping, the next one finds out for itself.
	_ = w.do(context.Background(), func() {
		w.step(pod.KernelReports(reports))
		w.pace.inputs += len(reports)
	})
}

// peerGID runs on the driver's thread. The peer has just resolved our address, so
// the neighbour table usually has it.
func (w *Worker) peerGID(local, remote netip.Addr) (mad.GID, error) {
	ctx, cancel := context.WithTimeout(w.ctx, time.Second)
	defer cancel()
	return gsi.FindIPoIBPeer(ctx, w.ns, local, remote)
}
