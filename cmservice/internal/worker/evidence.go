package worker

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
)

// An ending is stored within these times, and at once when the pod or the agent ends in order.
const saveFailureAfter, saveClosedAfter = 5 * time.Second, time.Minute

// keeper stores the pod's last endings.
type keeper struct {
	// file is nil if nothing is kept.
	file *evidence.File
	// due is when to save, and zero while nothing is new.
	due   cep.Time
	timer *time.Timer
	// saving means that another goroutine has the file.
	saving bool
	// failing means that the last save has failed. It is that goroutine's.
	failing bool
}

// EvidenceOwner finds what earlier agents have stored of the pod.
func (w *Worker) EvidenceOwner() evidence.Owner { return evidence.OwnerOf(w.identity, w.ns.ID()) }

func (w *Worker) noteEndings(r *pod.Ready) {
	switch {
	case w.keeper.file == nil:
	case r.Failed:
		w.saveEvidenceIn(saveFailureAfter)
	case r.Ended:
		w.saveEvidenceIn(saveClosedAfter)
	}
}

func (w *Worker) saveEvidenceIn(wait time.Duration) {
	k, due := &w.keeper, w.now+cep.Time(wait)
	if k.due != 0 && k.due <= due {
		return
	}
	k.due = due
	// The timer must not keep a pod's memory after the pod has gone.
	if k.timer != nil {
		k.timer.Stop()
	}
	k.timer = time.AfterFunc(wait, func() { w.post(w.startSavingEvidence) })
}

func (w *Worker) startSavingEvidence() {
	k := &w.keeper
	k.due = 0
	if k.saving {
		w.saveEvidenceIn(saveFailureAfter)
		return
	}
	k.saving = true
	past := w.core.Past()
	w.background.Go(func() {
		w.saveEvidence(past)
		w.post(func() { k.saving = false })
	})
}

func (w *Worker) saveEvidence(past *pod.Past) {
	k := &w.keeper
	err := k.file.Save(past.Failures(), past.Descriptions())
	if err != nil && !k.failing {
		w.log.Warn("cannot store the last failures; a restart would forget them", zap.Error(err))
	}
	k.failing = err != nil
}

// closeEvidence runs when no other goroutine has the file.
func (w *Worker) closeEvidence() {
	k := &w.keeper
	if k.file == nil {
		return
	}
	if k.timer != nil {
		k.timer.Stop()
	}
	if k.due != 0 || k.failing {
		w.saveEvidence(w.core.Past())
	}
	k.file.Close()
}
