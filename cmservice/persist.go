package cmservice

import (
	"encoding/binary"
	"iter"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// store puts one of the pod's records in the turn's batch, or with nil deletes it.
func (p *pod) store(kind journal.Kind, n uint64, record []byte) {
	k := journal.Key{Pod: uint32(p.ns.ID()), Kind: kind, N: n}
	if j := p.agent.journal; record == nil {
		j.Delete(k)
	} else {
		j.Put(k, record)
	}
}

// commit stores all that has happened so far, as one batch.
func (a *agent) commit() {
	for _, p := range a.touched {
		p.settle()
	}
	failing := a.journal.Err() != nil
	if a.journal.Commit(); !failing && a.journal.Err() != nil {
		a.log.Error("the journal cannot be written; connections go on, but a restart now would lose the changes from here on", zap.Error(a.journal.Err()))
	}
}

func (p *pod) saveEndpoint(slot cep.Slot) {
	record, ok := p.cm.Record(p.agent.scratch[:0], slot)
	if p.agent.scratch = record; !ok {
		record = nil
	}
	p.store(journal.Endpoint, uint64(slot), record)
}

func (s *session) subKey(n uint32) uint64 { return uint64(s.owner)<<32 | uint64(n) }

// walk is the stored format. A change to it needs a new journal version.
func (s *session) walk(c *codec.Coder) {
	codec.Int(c, &s.token)
	codec.Int(c, &s.dialect)
	codec.Int(c, &s.lastSeq)
	codec.Int(c, &s.frames.next)
	codec.Int(c, &s.lent)
	codec.Int(c, &s.taken)
	codec.Int(c, &s.process.PID)
	codec.Int(c, &s.process.UID)
	c.String(&s.process.Command)
	codec.Trailing(c, &s.keeper)
}

func (s *session) save() {
	c := codec.Writer(s.pod.agent.scratch[:0])
	s.walk(&c)
	s.pod.agent.scratch, s.dirty = c.Buf, false
	s.pod.store(journal.Session, uint64(s.owner), c.Buf)
}

func (s *session) saveLine(l *line) {
	a := s.pod.agent
	a.scratch = append(binary.LittleEndian.AppendUint32(a.scratch[:0], l.seq), l.reply...)
	s.pod.store(journal.Line, s.subKey(l.number), a.scratch)
}

func (s *session) saveAll() {
	s.save()
	rest := s.frames.bytes
	for _, c := range s.frames.chunks {
		s.pod.store(journal.Frames, s.subKey(c.first), rest[:c.size])
		rest = rest[c.size:]
	}
	for _, l := range s.lines {
		if l.reply != nil {
			s.saveLine(l)
		}
	}
}

func (s *session) erase() {
	s.pod.store(journal.Session, uint64(s.owner), nil)
	for _, c := range s.frames.chunks {
		s.pod.store(journal.Frames, s.subKey(c.first), nil)
	}
	for _, l := range s.lines {
		s.dropLine(l)
	}
}

// rewrite is a walk over all state that can pause between turns.
type rewrite struct {
	next      func() (struct{}, bool)
	finish    func()
	notBefore cep.Time
}

func (r *rewrite) stop() {
	if r.finish != nil {
		r.finish()
	}
	*r = rewrite{}
}

func (a *agent) beginRewrite() {
	if a.journal.BeginRewrite(); a.journal.Rewriting() {
		a.rewrite.next, a.rewrite.finish = iter.Pull(a.saveAll)
	}
}

func (a *agent) retryJournal() {
	if a.journal.Err() != nil && a.rewrite.next == nil {
		a.beginRewrite()
	}
}

func (a *agent) continueRewrite() {
	if a.rewrite.next == nil {
		if a.journal.Bloated() && a.journal.Err() == nil && a.now > a.rewrite.notBefore {
			a.beginRewrite()
		}
		return
	}
	_, more := a.rewrite.next()
	if a.journal.CommitCopy(); more && a.journal.Rewriting() {
		return
	}
	failing := a.journal.Err() != nil
	if a.journal.FinishRewrite(); failing && a.journal.Err() == nil {
		a.log.Info("the journal is being written again")
	}
	a.rewrite.stop()
	// A rewrite that found no room must not start again at once.
	a.rewrite.notBefore = a.now + cep.Time(time.Second/4)
}

func (a *agent) saveAll(yield func(struct{}) bool) {
	const recordsPerTurn = 512
	saved := 0
	pause := func() bool {
		saved++
		return saved%recordsPerTurn != 0 || yield(struct{}{})
	}
	for _, p := range a.pods {
		for _, s := range p.sessions {
			if s.saveAll(); !pause() {
				return
			}
		}
		for slot := cep.Slot(1); slot <= p.cm.Slots(); slot++ {
			if record, ok := p.cm.Record(a.scratch[:0], slot); ok {
				a.scratch = record
				p.store(journal.Endpoint, uint64(slot), record)
			}
			if !pause() {
				return
			}
		}
		if !p.ids.SaveAll(pause) || !p.kernel.bridge.SaveAll(pause) {
			return
		}
	}
}
