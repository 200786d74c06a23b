package worker

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
)

// An ending is stored within these times, and at once when the pod or the agent ends in order.
const saveFailureAfter, saveClosedAfter = 5 * time.Second, time.Minute

// evidenceSaver stores the pod's last endings.
type evidenceSaver struct {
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
	case w.saver.file == nil:
	case r.History.NewFailure:
		w.saveEvidenceIn(saveFailureAfter)
	case r.History.NewClosed:
		w.saveEvidenceIn(saveClosedAfter)
	}
}

func (w *Worker) saveEvidenceIn(wait time.Duration) {
	s, due := &w.saver, w.now+cep.Time(wait)
	if s.due != 0 && s.due <= due {
		return
	}
	s.due = due
	// The timer must not keep a pod's memory after the pod has gone.
	if s.timer != nil {
		s.timer.Stop()
	}
	s.timer = time.AfterFunc(wait, func() { w.post(w.startSavingEvidence) })
}

func (w *Worker) startSavingEvidence() {
	s := &w.saver
	s.due = 0
	if s.saving {
		w.saveEvidenceIn(saveFailureAfter)
		return
	}
	s.saving = true
	past := w.core.Past()
	w.background.Go(func() {
		w.saveEvidence(past)
		w.post(func() { s.saving = false })
	})
}

func (w *Worker) saveEvidence(past *history.Past) {
	s := &w.saver
	err := s.file.Save(past.Failures(), past.Descriptions())
	if err != nil && !s.failing {
		w.log.Warn("cannot store the last failures; a restart would forget them", zap.Error(err))
	}
	s.failing = err != nil
}

// closeEvidence runs when no other goroutine has the file.
func (w *Worker) closeEvidence() {
	s := &w.saver
	if s.file == nil {
		return
	}
	if s.timer != nil {
		s.timer.Stop()
	}
	if s.due != 0 || s.failing {
		w.saveEvidence(w.core.Past())
	}
	s.file.Close()
}
