package ucma

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
)

// A trip to the agent costs many system calls' time, so a grant carries what the
// program will ask for next: the answers to the queries that librdmacm makes after each event.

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
