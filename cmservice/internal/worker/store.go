package worker

import (
	"iter"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
)

const (
	// A rewrite pauses between its slices, for the pod's clients and the node's other work.
	rewritePause = cep.Time(time.Millisecond / 4)
	// rewriteRetry follows a rewrite that found no room.
	rewriteRetry = cep.Time(time.Second)
)

type storeMode uint8

const (
	appending storeMode = iota
	// discarding is for a core that has its scopes and not yet its records.
	discarding
	// replacing has the next batch's place taken by the whole state.
	replacing
)

// store is the pod's journal, and the rewriting of it.
type store struct {
	journal *journal.Journal
	isOpen  bool
	mode    storeMode
	// next and stop pull a snapshot, while a rewrite is in progress.
	next func() (*journal.Batch, bool)
	stop func()
	// due is when a rewrite may go on, or start.
	due cep.Time
}

// journalHealth is what other goroutines may know of the journal.
type journalHealth struct {
	size atomic.Int64
	// failure says why it is behind, and damage what could not be read of it.
	failure, damage atomic.Pointer[error]
}

// Journal is the size of the pod's, why it is behind, and what of it was found damaged.
func (w *Worker) Journal() (size int64, failure, damage error) {
	if err := w.health.failure.Load(); err != nil {
		failure = *err
	}
	if err := w.health.damage.Load(); err != nil {
		damage = *err
	}
	return w.health.size.Load(), failure, damage
}

func (s *store) clear() {
	s.journal.Clear()
	s.isOpen = true
}

func (s *store) needsRewrite() bool {
	return s.next != nil || s.journal.Err() != nil || s.journal.Bloated()
}

func (s *store) deadline() cep.Time {
	if s.needsRewrite() {
		return s.due
	}
	return cep.Never
}

func (s *store) close(forGood bool) {
	if s.stop != nil {
		s.stop()
	}
	if forGood {
		s.journal.Remove()
	} else {
		s.journal.Close()
	}
}

func (w *Worker) commit(batch *journal.Batch) {
	switch s := &w.store; s.mode {
	case appending:
		s.journal.Commit(batch)
	case discarding:
	case replacing:
		s.journal.Replace(w.core.Snapshot())
		s.mode = appending
	}
	w.publishHealth()
}

func (w *Worker) publishHealth() {
	j := w.store.journal
	w.health.size.Store(j.Size())
	switch wasFailing := w.health.failure.Load() != nil; {
	case j.Err() != nil && !wasFailing:
		err := j.Err()
		w.health.failure.Store(&err)
		w.log.Error("the journal cannot be written; connections go on, but a restart now would lose the changes from here on", zap.Error(err))
	case j.Err() == nil && wasFailing:
		w.health.failure.Store(nil)
		w.log.Info("the journal is being written again")
	}
}

// maintainJournal takes a rewrite one slice further, if one is due. It runs between turns.
func (w *Worker) maintainJournal() {
	s := &w.store
	if !s.needsRewrite() || w.now < s.due {
		return
	}
	if s.next == nil {
		s.journal.BeginRewrite()
		s.next, s.stop = iter.Pull(w.core.Snapshot())
	}
	batch, more := s.next()
	if more && s.journal.Rewriting() {
		s.journal.CommitCopy(batch)
		s.due = w.node.Clock.Now() + rewritePause
		return
	}
	s.journal.FinishRewrite()
	s.stop()
	s.next, s.stop = nil, nil
	if s.needsRewrite() {
		s.due = w.now + rewriteRetry
	}
	w.publishHealth()
}
