package ucma

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
)

// A trip to the agent costs many system calls' time, so a reply carries what the
// program will ask for next: the events that wait, and the answers to the queries
// that librdmacm makes after each.

// MaxPrefetched bounds the events of a channel that its library holds.
const MaxPrefetched = 32

// prefetchRoom is how full a Result may be for one more event to be prefetched.
const prefetchRoom = 12 << 10

type question struct {
	cmd      ucmabi.Command
	argument uint32
}

func (q question) answer(s *Space, c *call) unix.Errno {
	if q.cmd == ucmabi.InitQPAttr {
		return s.initQPAttr(c)
	}
	return s.query(c)
}

var (
	addr, gid, path = question{ucmabi.Query, queryAddr}, question{ucmabi.Query, queryGID}, question{ucmabi.Query, queryPath}
	toInit          = question{ucmabi.InitQPAttr, ucmabi.StateInit}
	toRTR, toRTS    = question{ucmabi.InitQPAttr, ucmabi.StateRTR}, question{ucmabi.InitQPAttr, ucmabi.StateRTS}

	questionsAfter = [ucmabi.NumEvents][]question{
		ucmabi.AddrResolved:    {addr, gid, toInit},
		ucmabi.RouteResolved:   {path, toInit},
		ucmabi.ConnectRequest:  {addr, gid, path, toInit, toRTR, toRTS},
		ucmabi.ConnectResponse: {toInit, toRTR, toRTS},
	}
)

// Prefetch adds to r the events that follow those already prefetched, and returns how many
// are prefetched now. They stay in the queue until Taken.
func (s *Space) Prefetch(channel cep.Owner, prefetched int, r *Result) int {
	if s.Queued(channel) <= prefetched {
		return prefetched
	}
	place := s.channels[channel].queue.Front()
	for range prefetched {
		place = place.Next()
	}
	for ; place != nil && prefetched < MaxPrefetched && len(r.Events)+len(r.Answers) < prefetchRoom; place = place.Next() {
		e := place.Value.(*event)
		r.Events = append(r.Events, e.bytes[:]...)
		s.prepareEvent(e, r)
		prefetched++
	}
	return prefetched
}

// Taken says that the program has had the first events of a channel.
func (s *Space) Taken(channel cep.Owner, count int) {
	for range min(count, s.Queued(channel)) {
		e := s.dequeue(channel)
		s.save(e.about)
		if request := s.requestOf(e); request != nil {
			s.cm.Claim(request.handle)
		}
	}
}

// prepareEvent readies an event for the program. A request leaves its listener's
// backlog already, since the agent may not hear for long that it was taken.
func (s *Space) prepareEvent(e *event, r *Result) {
	subject := s.find(e.bytes.id())
	if subject == nil || s.groupOf(e) != nil {
		return
	}
	if e.bytes.kind() == ucmabi.ConnectRequest {
		s.cm.Claim(subject.handle)
	}
	if questions := questionsAfter[e.bytes.kind()]; questions != nil && subject.state != removed && s.device(subject) != nil {
		s.prefetchAnswers(subject, questions, r)
	}
}

func (s *Space) prefetchAnswers(i *id, questions []question, r *Result) {
	b := le.AppendUint32(le.AppendUint32(r.Answers, uint32(i.number)), 0)
	start := len(b)
	b = s.appendAnswers(b, i, questions)
	le.PutUint32(b[start-4:], uint32(len(b)-start))
	r.Answers, i.hasPrefetched = b, true
}

func (s *Space) appendAnswers(b []byte, i *id, questions []question) []byte {
	for _, q := range questions {
		c := &s.asking
		c.id, c.out, c.result = i, math.MaxUint16, &s.answer
		le.PutUint32(c.in[12:], q.argument)
		if q.answer(s, c) == 0 {
			b = le.AppendUint32(le.AppendUint32(b, uint32(q.cmd)), q.argument)
			b = append(le.AppendUint32(b, uint32(len(s.answer.Response))), s.answer.Response...)
		}
	}
	return b
}

// invalidate follows a change to an ID that no command made.
func (s *Space) invalidate(i *id) {
	if i.hasPrefetched {
		i.hasPrefetched = false
		s.host.Invalidate(i.channel)
	}
}
