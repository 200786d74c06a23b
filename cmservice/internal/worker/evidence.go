package worker

import (
	"sync"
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
	clock      Clock
	mail       *mailbox
	background *sync.WaitGroup
	log        *zap.Logger
	// past copies the endings. Only the pod's goroutine may call it.
	past func() *history.Past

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

func (s *evidenceSaver) noteEndings(r *pod.Ready) {
	switch {
	case s.file == nil:
	case r.History.NewFailure:
		s.saveIn(saveFailureAfter)
	case r.History.NewClosed:
		s.saveIn(saveClosedAfter)
	}
}

func (s *evidenceSaver) saveIn(wait time.Duration) {
	due := s.clock.Now() + cep.Time(wait)
	if s.due != 0 && s.due <= due {
		return
	}
	s.due = due
	// The timer must not keep a pod's memory after the pod has gone.
	if s.timer != nil {
		s.timer.Stop()
	}
	s.timer = s.mail.after(wait, s.startSaving)
}

func (s *evidenceSaver) startSaving() {
	s.due = 0
	if s.saving {
		s.saveIn(saveFailureAfter)
		return
	}
	s.saving = true
	past := s.past()
	s.background.Go(func() {
		s.save(past)
		s.mail.post(func() { s.saving = false })
	})
}

func (s *evidenceSaver) save(past *history.Past) {
	err := s.file.Save(past.Failures(), past.Descriptions())
	if err != nil && !s.failing {
		s.log.Warn("cannot store the last failures; a restart would forget them", zap.Error(err))
	}
	s.failing = err != nil
}

// close runs when no other goroutine has the file.
func (s *evidenceSaver) close() {
	if s.file == nil {
		return
	}
	if s.timer != nil {
		s.timer.Stop()
	}
	if s.due != 0 || s.failing {
		s.save(s.past())
	}
	s.file.Close()
}
