package worker

import (
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// Saved is what the last agent has left of a pod.
type Saved struct {
	journal.Saved
	// isShared means that the records are from an earlier release's journal, and not from the pod's own.
	isShared bool
}

// ReadSaved changes nothing. shared is the pod's part of an earlier release's journal, or nil.
// After an error the pod cannot be served.
func ReadSaved(own *journal.Journal, attachments []*record.Attachment, shared *journal.Records) (Saved, error) {
	isOurs := func(records *journal.Records) bool {
		return slices.ContainsFunc(attachments, func(at *record.Attachment) bool { return pod.FindScope(records, at) != nil })
	}
	saved, err := own.Read(isOurs)
	if err != nil {
		return Saved{}, err
	}
	// Only a pod that an earlier release has attached can be in that release's journal.
	isOld := slices.ContainsFunc(attachments, func(at *record.Attachment) bool { return at.Nonce == "" })
	if shared != nil && isOld && !isOurs(saved.Records) {
		saved.Records = shared
		return Saved{Saved: saved, isShared: true}, nil
	}
	return Saved{Saved: saved}, nil
}

// Restore rebuilds the pod from its attachments and its journal, before Start. Damage costs
// the pod connections, and nothing else. After an error the journal is as it was, and Discard must follow.
func (w *Worker) Restore(attachments []*record.Attachment, shared *journal.Records) error {
	saved, err := ReadSaved(w.store.journal, attachments, shared)
	if err != nil {
		return err
	}
	damage := saved.Damage
	if err := w.restoreCore(attachments, saved.Records); err != nil {
		damage = errors.Join(damage, fmt.Errorf("the pod's connections are lost: %w", err))
		w.resetCore()
		_ = w.restoreCore(attachments, new(journal.Records)) // there is no record to be damaged
	}
	w.store.isOpen, w.store.mode = true, replacing
	if damage != nil {
		damage = w.store.journal.KeepDamaged(damage)
		w.store.health.damage.Store(&damage)
		w.log.Error("the journal was not read whole", zap.Error(damage))
	} else if !saved.isShared {
		w.store.journal.Resume(saved.Saved)
		w.store.mode = appending
	}
	w.recoverQueues()
	w.flush()
	_ = w.sockets.listen() // it keeps trying, and SocketProblem has it
	return nil
}

// Discard takes the place of Start. It leaves the journal as it is.
func (w *Worker) Discard() {
	w.attached = false
	w.end()
	close(w.done)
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
