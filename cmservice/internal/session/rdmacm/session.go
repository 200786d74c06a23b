package rdmacm

import (
	"encoding/binary"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
)

// maxProcesses bounds the processes that share one channel.
const maxProcesses = 256

// Session is one event channel.
//
// The program polls the channel's event socket, which must be readable exactly while
// the channel has events. The agent keeps one signal in it for the events that the
// library has not prefetched. The reply that leaves none of those says to remove it.
type Session struct {
	server *Server
	owner  cep.Owner
	record session.Record
	// saved means that the journal has the record as it is.
	saved     bool
	processes map[uint32]*process
	conns     []*processConn
	// signalled means that the event socket holds the agent's signal.
	signalled bool
	// epoch tells a signal from one sent while the library was emptying the event socket.
	epoch uint8
}

// process is one of those that share the channel. It keeps its last reply, for a
// command that is sent again after a restart.
type process struct {
	number, seq uint32
	// reply is the errno and the response, or nil before the first command.
	reply []byte
}

// Connect takes one process's socket.
func (s *Session) Connect(number uint32, hasOutput func()) (session.Stream, error) {
	if s.processes[number] == nil {
		if len(s.processes) >= maxProcesses {
			return nil, cm.ErrLimit.With("%d processes share the event channel", maxProcesses)
		}
		s.processes[number] = &process{number: number}
	}
	c := &processConn{session: s, process: s.processes[number], hasOutput: hasOutput}
	s.conns = append(s.conns, c)
	s.server.host.MarkDirty(s.owner)
	return c, nil
}

// InUse implements session.Session.
func (s *Session) InUse() bool { return len(s.conns) > 0 }

// EndsWithSocket is false: a forked child may have the channel, and no socket yet.
func (*Session) EndsWithSocket() bool { return false }

// Deliver implements session.Session.
func (s *Session) Deliver(ev *cm.Event, _ string) { s.server.ids.Deliver(ev) }

// Unread implements session.Session.
func (s *Session) Unread() int { return s.server.ids.Queued(s.owner) }

// unfetched counts the events that the library does not know of.
func (s *Session) unfetched() int { return s.Unread() - int(s.record.Prefetched) }

func (s *Session) setPrefetched(count int) {
	if count != int(s.record.Prefetched) {
		s.record.Prefetched, s.saved = uint8(count), false
	}
}

// dropTaken drops the prefetched events that the program has had.
func (s *Session) dropTaken(taken uint32) {
	if taken == s.record.Taken {
		return
	}
	count := int(min(taken-s.record.Taken, uint32(s.record.Prefetched)))
	s.server.ids.Taken(s.owner, count)
	s.setPrefetched(int(s.record.Prefetched) - count)
	s.record.Taken, s.saved = taken, false
}

func (s *Session) invalidate(except *processConn) {
	for _, c := range s.conns {
		if c != except {
			c.invalidate()
		}
	}
}

func (s *Session) save() {
	s.saved = true
	s.server.scratch = s.record.Save(s.server.host, s.owner, s.server.scratch)
}

func (s *Session) saveReply(p *process) {
	record := binary.LittleEndian.AppendUint32(s.server.scratch[:0], p.seq)
	record = append(record, p.reply...)
	s.server.scratch = record
	s.server.host.Store(journal.Reply, session.SubKey(s.owner, p.number), s.server.scratch)
}

func (s *Session) dropProcess(p *process) {
	delete(s.processes, p.number)
	s.server.host.Store(journal.Reply, session.SubKey(s.owner, p.number), nil)
}

// Flush implements session.Session.
func (s *Session) Flush() {
	if !s.saved {
		s.save()
	}
	if !s.signalled && s.unfetched() > 0 {
		s.signalled = true
		s.server.host.Signal(s.record.Token, s.epoch)
	}
}

// SaveAll implements session.Session.
func (s *Session) SaveAll() {
	s.save()
	for _, p := range s.processes {
		if p.reply != nil {
			s.saveReply(p)
		}
	}
}

// Close implements session.Session.
func (s *Session) Close() {
	s.server.host.Store(journal.Session, uint64(s.owner), nil)
	for _, p := range s.processes {
		s.dropProcess(p)
	}
	s.server.ids.DiscardEvents(s.owner)
	delete(s.server.sessions, s.owner)
	delete(s.server.owners, s.record.Token)
}
