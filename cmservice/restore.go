package cmservice

import (
	"context"
	"maps"
	"slices"
	"sync"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// restoreAtOnce bounds the bytes of the journals that are being read, each of which counts as minRestore at least.
const restoreAtOnce, minRestore = 128 << 20, 16 << 20

// restore rebuilds the pods from the CNI plugin's records and from their journals, and starts them.
func (a *agent) restore() {
	journals := a.shared.Journals
	shared, err := journals.ReadShared()
	if err != nil {
		a.sharedJournalDamage = err
		a.log.Error("an earlier release's journal was not read whole", zap.Error(err))
	}
	attachments := a.findPods()
	a.shared.DataPath.KeepOnly(slices.Concat(slices.Collect(maps.Values(attachments))...))
	var names []journal.Name
	var restoring sync.WaitGroup
	room := semaphore.NewWeighted(restoreAtOnce)
	for _, w := range a.pods.all() {
		name := journal.Name(w.NS().ID())
		names = append(names, name)
		size := min(max(journals.Size(name), minRestore), restoreAtOnce)
		_ = room.Acquire(context.Background(), size) // it fails only with its context
		saved := shared[name]
		delete(shared, name)
		restoring.Go(func() {
			defer room.Release(size)
			w.Restore(attachments[w], saved)
		})
	}
	restoring.Wait()
	journals.KeepOnly(names)
	// Until every pod has a journal of its own, the next agent needs the shared one.
	if a.CheckReady() == nil {
		if err := journals.RetireShared(); err != nil {
			a.log.Error("the state directory cannot be written", zap.Error(err))
		}
	}
	a.shared.Fabric.Start()
	for _, w := range a.pods.all() {
		w.Start()
		a.describeDevices(w, attachments[w])
	}
}

// findPods makes a worker for each namespace that is to be served.
func (a *agent) findPods() map[*worker.Worker][]*record.Attachment {
	records, err := record.Store(a.cfg.stateDir).All()
	if err != nil {
		a.log.Error("some attachments cannot be served", zap.Error(err))
	}
	attachments := map[*worker.Worker][]*record.Attachment{}
	for _, r := range records {
		if !r.Served {
			continue
		}
		ns, err := r.OpenNetns()
		if err != nil {
			a.log.Info("not serving an attachment", zap.String("pod", r.Owner()), zap.Error(err))
			continue
		}
		w := a.pods.workerIn(ns.ID())
		if w != nil {
			ns.Close()
		} else {
			w, err = a.newWorker(ns, &r.Attachment)
			if err != nil {
				a.log.Error("cannot serve an attachment", zap.String("pod", r.Owner()), zap.Error(err))
				continue
			}
			a.pods.add(w)
		}
		a.pods.addAttachment(&r.Attachment, w)
		attachments[w] = append(attachments[w], &r.Attachment)
	}
	return attachments
}

// describeDevices tells Config.OnAttach what it has forgotten with the restart.
func (a *agent) describeDevices(w *worker.Worker, attachments []*record.Attachment) {
	for _, at := range attachments {
		if a.cfg.OnAttach == nil || at.DeviceID == "" {
			continue
		}
		var link *gsi.Link
		_ = w.Inspect(context.Background(), func(core *pod.Pod) { link = core.Link(pod.PortOf(at.Key)) }) // a pod that has gone has no link
		if link == nil {
			continue
		}
		if err := a.cfg.OnAttach(at.DeviceID, link.VerbsNode); err != nil {
			a.log.Error("cannot describe the pod's device", zap.Stringer("pod", w.Identity()), zap.Error(err))
		}
	}
}
