package worker

import (
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// Restore rebuilds the pod from its attachments and its journal, before Start. shared
// is its part of an earlier release's journal, or nil. Damage costs the pod its
// connections, and nothing else.
func (w *Worker) Restore(attachments []*record.Attachment, shared *journal.Records) {
	saved, damage := w.store.journal.Load()
	w.store.isOpen = true
	mode := appending
	if !slices.ContainsFunc(attachments, func(at *record.Attachment) bool { return pod.FindScope(saved, at) != nil }) {
		// It is a deleted pod's, whose namespace had the same inode.
		w.store.clear()
		saved = new(journal.Records)
		// Only a pod that an earlier release has attached can be in that release's journal.
		if shared != nil && slices.ContainsFunc(attachments, func(at *record.Attachment) bool { return at.Nonce == "" }) {
			saved, mode = shared, replacing
		}
	}
	if err := w.restoreCore(attachments, saved); err != nil {
		damage = w.store.journal.SetAside(err)
		w.resetCore()
		mode = appending
		_ = w.restoreCore(attachments, new(journal.Records)) // there is no record to be damaged
	}
	if damage != nil {
		w.health.damage.Store(&damage)
		w.log.Error("the journal was not read whole", zap.Error(damage))
	}
	w.store.mode = mode
	w.recoverQueues()
	w.flush()
	_ = w.listen() // it keeps trying, and SocketProblem has it
}

func (w *Worker) restoreCore(attachments []*record.Attachment, saved *journal.Records) (err error) {
	w.store.mode = discarding
	for _, at := range attachments {
		stored := pod.FindScope(saved, at)
		var known *gsi.Link
		if stored != nil {
			known = stored.Link
		}
		found := w.node.Fabric.Survey(w.ns, at, known)
		w.now = w.node.Clock.Now()
		w.addLink(at, stored, found)
	}
	// Records can pass their checksums and still contradict each other.
	defer func() {
		if failure := recover(); failure != nil {
			err = fmt.Errorf("its records do not fit together: %v", failure)
		}
	}()
	return w.core.Restore(w.now, saved)
}

// resetCore starts again with a core that has nothing.
func (w *Worker) resetCore() {
	w.core, w.overhead = pod.New(w.config), pod.Overhead{}
	for _, l := range w.links {
		l.ports.Close()
		l.ports.Wait()
	}
	w.inbox.Take()
}
