package ucma

import (
	"iter"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// Queued is a command that the program believes to have succeeded.
type Queued struct {
	Channel cep.Owner
	Written []byte
	// Number is what the library has called a new ID. Promised means that the quotas are not to be asked.
	Number   IDNumber
	Promised bool
}

// ExecuteQueued runs the command. It can still fail, if the ID or the pod has changed
// since the rule was made. The program then gets the event that it would have had if
// that change had come just after.
func (s *Space) ExecuteQueued(q *Queued, r *Result) {
	r.Reset()
	if q.Number != 0 && !q.Promised && !s.hasRoom() {
		return
	}
	s.execute(call{channel: q.Channel, number: q.Number, result: r}, q.Written)
	if r.Errno == 0 || r.Subject == 0 {
		return
	}
	c := &s.running
	i, status := c.id, -int32(r.Errno)
	switch CommandOf(q.Written) {
	case ucmabi.ResolveIP, ucmabi.ResolveAddr:
		s.report(i, ucmabi.AddrError, status, nil)
	case ucmabi.ResolveRoute:
		s.report(i, ucmabi.RouteError, status, nil)
	case ucmabi.Connect:
		s.report(i, ucmabi.Unreachable, status, nil)
	case ucmabi.Accept:
		// The active side has had the event that ended its handshake; a request has had none.
		if i.uid == 0 {
			i.uid = le.Uint64(c.in[:])
			s.save(i)
			s.report(i, ucmabi.Unreachable, status, nil)
		}
	default:
	}
}

// CommandOf is NumCommands for a write that is too short to have one.
func CommandOf(written []byte) ucmabi.Command {
	if len(written) < header {
		return ucmabi.NumCommands
	}
	return ucmabi.Command(le.Uint32(written))
}

// Destroys is the ID that a write would destroy, or zero.
func Destroys(written []byte) IDNumber {
	at := header + commands[ucmabi.DestroyID].idAt
	if CommandOf(written) != ucmabi.DestroyID || len(written) < at+4 {
		return 0
	}
	return IDNumber(le.Uint32(written[at:]))
}

// Waiting is an event in a channel's queue. It is valid until the space changes.
type Waiting struct{ event *event }

// Waiting lists a channel's events, oldest first.
func (s *Space) Waiting(owner cep.Owner) iter.Seq[Waiting] {
	return func(yield func(Waiting) bool) {
		if s.Queued(owner) == 0 {
			return
		}
		for place := s.channels[owner].queue.Front(); place != nil; place = place.Next() {
			if !yield(Waiting{place.Value.(*event)}) {
				return
			}
		}
	}
}

// Serial is what Host.Removed calls the event.
func (w Waiting) Serial() EventSerial { return w.event.serial }

// About is the ID that takes the event along when it is destroyed.
func (w Waiting) About() IDNumber { return w.event.about.number }

// Bytes is what GET_EVENT answers.
func (w Waiting) Bytes() []byte { return w.event.bytes[:] }

// CrowdsBacklog reports a request whose listener could soon refuse another.
func (s *Space) CrowdsBacklog(w Waiting) bool {
	const usualBacklog = 1024
	l := w.event.about
	backlog := l.backlog
	if backlog == 0 || backlog > usualBacklog {
		backlog = usualBacklog
	}
	return l.state == listening && 2*len(s.eventsOf[l.number]) >= int(backlog)
}

// GrantWith is Grant for the ID that an event is about, or that it announces.
func (s *Space) GrantWith(w Waiting, g *podqueue.Grant) {
	e := w.event
	if request := s.requestOf(e); request != nil {
		s.Grant(request.number, g)
		return
	}
	s.Grant(e.about.number, g)
	g.Reported += uint32(slices.Index(s.eventsOf[e.about.number], e) + 1)
}
