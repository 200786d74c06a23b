package worker

import (
	"iter"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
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
	log     *zap.Logger
	health  journalHealth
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

func (s *store) commit(batch *journal.Batch, core *pod.Pod) {
	switch s.mode {
	case appending:
		s.journal.Commit(batch)
	case discarding:
	case replacing:
		s.journal.Replace(core.Snapshot())
		s.mode = appending
	}
	s.publishHealth()
}

func (s *store) publishHealth() {
	j := s.journal
	s.health.size.Store(j.Size())
	switch wasFailing := s.health.failure.Load() != nil; {
	case j.Err() != nil && !wasFailing:
		err := j.Err()
		s.health.failure.Store(&err)
		s.log.Error("the journal cannot be written; connections go on, but a restart now would lose the changes from here on", zap.Error(err))
	case j.Err() == nil && wasFailing:
		s.health.failure.Store(nil)
		s.log.Info("the journal is being written again")
	}
}

// maintain takes a rewrite one slice further, if one is due. It runs between turns.
func (s *store) maintain(core *pod.Pod, clock Clock) {
	if !s.needsRewrite() || clock.Now() < s.due {
		return
	}
	if s.next == nil {
		s.journal.BeginRewrite()
		s.next, s.stop = iter.Pull(core.Snapshot())
	}
	batch, more := s.next()
	if more && s.journal.Rewriting() {
		s.journal.CommitCopy(batch)
		s.due = clock.Now() + rewritePause
		return
	}
	s.journal.FinishRewrite()
	s.stop()
	s.next, s.stop = nil, nil
	if s.needsRewrite() {
		s.due = clock.Now() + rewriteRetry
	}
	s.publishHealth()
}
