package cmservice

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/api"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// restoreAtOnce bounds the bytes of the journals that are being read, each of which counts as minRestore at least.
const restoreAtOnce, minRestore = 128 << 20, 16 << 20

// restoration brings back the pods that the last agent served.
type restoration struct {
	// pending counts the pods that have a worker which has yet to start.
	pending atomic.Int32
	// running has the goroutines that restore them, and room bounds those.
	running sync.WaitGroup
	room    *semaphore.Weighted

	// sharedOnce reads an earlier release's journal. sharedProblem says what of it could not be read.
	sharedOnce    sync.Once
	sharedProblem atomic.Pointer[error]
	// mu guards what follows.
	mu sync.Mutex
	// shared has the pods of that journal, until it is retired.
	shared map[journal.Name]*journal.Records
	// mayRetire means that the journal is this release's to replace, and that this has yet to be done.
	mayRetire bool
}

// foundPod has a worker, and is yet to be restored.
type foundPod struct {
	worker      *worker.Worker
	attachments []*record.Attachment
	journalSize int64
	// arrived has the fabric's callback for each attachment.
	arrived []func()
	// visitors are to be told once it has started.
	visitors []*func(api.Pod)
}

func (p *foundPod) name() journal.Name { return journal.Name(p.attachments[0].NetnsID) }

// restore returns at once. Each pod is served as soon as it is back, and small ones go first,
// so that none waits for another's journal.
func (a *agent) restore(pods []*foundPod) {
	r := &a.restoration
	for _, p := range pods {
		p.journalSize = a.shared.Journals.Size(p.name())
		for _, at := range p.attachments {
			p.arrived = append(p.arrived, a.shared.Fabric.Expect(at.RDMADevice))
		}
	}
	slices.SortStableFunc(pods, func(p, q *foundPod) int { return cmp.Compare(p.journalSize, q.journalSize) })
	r.pending.Add(int32(len(pods)))
	r.running.Go(func() {
		r.sharedOnce.Do(a.readSharedJournal)
		var restoring sync.WaitGroup
		for _, p := range pods {
			size := min(max(p.journalSize, minRestore), restoreAtOnce)
			_ = r.room.Acquire(context.Background(), size) // it fails only with its context
			restoring.Go(func() {
				defer r.room.Release(size)
				a.restorePod(p)
			})
		}
		restoring.Wait()
		a.retireSharedJournal()
	})
}

func (a *agent) restorePod(p *foundPod) {
	err := p.worker.Restore(p.attachments, a.restoration.sharedRecordsOf(p.name()))
	for _, arrived := range p.arrived {
		arrived()
	}
	if err != nil {
		a.unserved.note(p.attachments, err, a.log)
		p.worker.Discard()
	} else {
		p.worker.Start()
		for _, visit := range p.visitors {
			(*visit)(p.worker)
		}
		a.describeDevices(p.worker, p.attachments)
	}
	a.restoration.pending.Add(-1)
}

func (a *agent) readSharedJournal() {
	r, journals := &a.restoration, a.shared.Journals
	shared, problem := journals.ReadShared()
	r.mu.Lock()
	r.shared, r.mayRetire = shared.Pods, problem == nil
	r.mu.Unlock()
	if shared.Damage != nil {
		problem = journals.KeepDamagedShared(shared.Damage)
	}
	if problem != nil {
		r.sharedProblem.Store(&problem)
		a.log.Error("another release's journal was not read whole", zap.Error(problem))
	}
}

func (r *restoration) sharedRecordsOf(name journal.Name) *journal.Records {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.shared[name]
}

// retireSharedJournal waits until every pod has a journal of its own. Until then the next agent needs the shared one.
func (a *agent) retireSharedJournal() {
	r := &a.restoration
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.mayRetire || a.checkPodsSafe() != nil {
		return
	}
	r.shared, r.mayRetire = nil, false
	if err := a.shared.Journals.RetireShared(); err != nil {
		a.log.Error("the state directory cannot be written", zap.Error(err))
	}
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

// checkPodsSafe fails unless every pod is served, and has all its state in its own journal.
func (a *agent) checkPodsSafe() error {
	if pending := a.restoration.pending.Load(); pending > 0 {
		return fmt.Errorf("%d pods are still being restored", pending)
	}
	if problems := a.unserved.problems(); len(problems) > 0 {
		return &api.PodError{Summary: fmt.Sprintf("%d attachments are not served", len(problems)), Detail: problems[0]}
	}
	for _, w := range a.pods.all() {
		if _, failure, _ := w.Journal(); failure != nil {
			return fmt.Errorf("the journal cannot be written: %w", failure)
		}
	}
	return nil
}
