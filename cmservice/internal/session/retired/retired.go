// Package retired keeps the connections of a program that still has the preload library of
// 0.1.0. The agent does not speak that library's dialect, so such a session only ever comes
// from the journal, and lasts until the program exits. It does no I/O.
package retired

import (
	"fmt"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Explain says why a process's calls fail, and what to do.
func Explain(p nodeapi.Process) string {
	return fmt.Sprintf("%s (PID %d) has the preload library of 0.1.0, whose calls this agent refuses: restart the program; "+
		"its connections stay up until it exits", p.Command, p.PID)
}

// Session is one of the program's event channels.
type Session struct {
	cm     *cep.Manager
	host   session.Host
	owner  cep.Owner
	record session.Record
	// isWoken means that its event socket has been made readable, which it then stays.
	isWoken bool
}

// Open makes a session of a restored record.
func Open(manager *cep.Manager, host session.Host, owner cep.Owner, record session.Record) *Session {
	return &Session{cm: manager, host: host, owner: owner, record: record}
}

// Deliver answers a peer in the program's place. If one of the program's connections has
// changed, it wakes the program, whose call for the event then fails. Else that would wait for ever.
func (s *Session) Deliver(ev *cm.Event, _ string) {
	switch {
	case ev.Listener != 0:
		_ = s.cm.Destroy(ev.Endpoint) // this rejects the request, which has only just come
	case ev.Kind == cm.EventDisconnectRequest:
		_ = s.cm.Disconnect(ev.Endpoint, nil) // it fails only if the connection has ended since
		s.wake()
	case ev.Kind == cm.EventMRA, ev.Kind == cm.EventTimeWaitOver:
	default:
		s.wake()
	}
}

func (s *Session) wake() {
	if !s.isWoken {
		s.isWoken = true
		s.host.Signal(s.record.Token)
	}
}

// InUse is false: the program gets no socket, so only its event socket shows that it lives.
func (*Session) InUse() bool { return false }

// Unread is zero, since Deliver keeps nothing.
func (*Session) Unread() int { return 0 }

// Flush has nothing to store: the record never changes.
func (*Session) Flush() {}

// SaveAll implements session.Session.
func (s *Session) SaveAll() { s.record.Save(s.host, s.owner, nil) }

// Close implements session.Session.
func (s *Session) Close() { s.host.Store(journal.Session, uint64(s.owner), nil) }
