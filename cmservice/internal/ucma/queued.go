package ucma

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
)

// Queued is a command that the program believes to have succeeded.
type Queued struct {
	Channel cep.Owner
	Written []byte
	// Number is what the library has called a new ID. Promised means that the quotas are not to be asked.
	Number   IDNumber
	Promised bool
	// Port is the reserved one that the library has given a bind.
	Port uint16
}

// ExecuteQueued runs the command. It can still fail, if the ID or the pod has changed
// since the rule was made. The program then gets the event that it would have had if
// that change had come just after.
func (s *Space) ExecuteQueued(q *Queued, r *Result) {
	r.Reset()
	if q.Number != 0 && !q.Promised && !s.ids.hasRoom() {
		return
	}
	s.execute(call{channel: q.Channel, number: q.Number, port: q.Port, isQueued: true, result: r}, q.Written)
	c := &s.running
	if r.Errno == 0 && q.Port != 0 {
		// The library has made them from those of an earlier bind.
		c.id.hasAnswers = true
	}
	if r.Errno == 0 || r.Subject == 0 {
		return
	}
	i, status := c.id, -int32(r.Errno)
	switch CommandOf(q.Written) {
	case ucmabi.ResolveIP, ucmabi.ResolveAddr:
		s.channels.report(i, ucmabi.AddrError, status, nil)
	case ucmabi.Bind, ucmabi.BindIP:
		// Its address has gone. A listen must not take the ID for one that was never bound.
		if i.state == idle {
			s.channels.report(i, ucmabi.DeviceRemoval, 0, nil)
			i.state = removed
		}
	case ucmabi.ResolveRoute:
		s.channels.report(i, ucmabi.RouteError, status, nil)
	case ucmabi.Connect:
		s.channels.report(i, ucmabi.Unreachable, status, nil)
	case ucmabi.Accept:
		// The active side has had the event that ended its handshake; a request has had none.
		if i.uid == 0 {
			i.uid = argsOf[ucmabi.AcceptArgs](c).User
			s.ids.save(i)
			s.channels.report(i, ucmabi.Unreachable, status, nil)
		}
	default:
	}
}
