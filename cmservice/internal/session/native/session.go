package native

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Session is one Go client. It has one socket at most.
type Session struct {
	server *Server
	owner  cep.Owner
	record session.Record
	// saved means that the journal has the record as it is.
	saved  bool
	frames frameLog
	// counted is the session's part of Server.buffered.
	counted int
	// hasOutput is nil while there is no socket.
	hasOutput func()
	closed    bool
}

// Connect takes a socket, and starts writing after the frames that the client has received.
// It calls hasOutput whenever the stream has gained something to write.
func (s *Session) Connect(received uint32, hasOutput func()) (session.Stream, error) {
	if s.hasOutput != nil {
		return nil, cm.ErrInvalid.With("the session already has a socket")
	}
	s.hasOutput = hasOutput
	unknown := s.frames.seek(received)
	s.acknowledge(received)
	// The client is ahead only if the journal had fallen behind, on a full disk.
	if unknown > 0 && s.frames.count() == 0 {
		s.frames.next = received
	}
	s.markUnsaved()
	return stream{s}, nil
}

// InUse implements session.Session.
func (s *Session) InUse() bool { return s.hasOutput != nil }

// Deliver implements session.Session.
func (s *Session) Deliver(ev *cm.Event, detail string) {
	s.send(&podproto.Frame{Kind: podproto.Event, Event: *ev, Failure: podproto.Failure{Detail: detail}})
}

// Unread implements session.Session.
func (s *Session) Unread() int { return s.frames.count() }

func (s *Session) markUnsaved() {
	s.saved = false
	s.server.host.MarkDirty(s.owner)
}

func (s *Session) send(f *podproto.Frame) {
	s.frames.append(f)
	s.server.unread++
	s.server.host.MarkDirty(s.owner)
}

// acknowledge drops the chunks that the client has.
func (s *Session) acknowledge(received uint32) {
	delivered, size := s.frames.delivered(received), 0
	if len(delivered) == 0 {
		return
	}
	for _, c := range delivered {
		s.store(c, nil)
		s.server.unread -= c.frames
		size += c.size
	}
	s.frames.drop(len(delivered), size)
	s.markUnsaved()
}

func (s *Session) store(c chunk, frames []byte) {
	s.server.host.Store(journal.Frames, session.SubKey(s.owner, c.first), frames)
}

func (s *Session) save() {
	s.record.NextFrame, s.saved = s.frames.next, true
	s.server.scratch = s.record.Save(s.server.host, s.owner, s.server.scratch)
}

func (s *Session) countBuffer() {
	s.server.buffered += s.frames.capacity - s.counted
	s.counted = s.frames.capacity
}

// Flush implements session.Session.
func (s *Session) Flush() {
	if !s.saved {
		s.save()
	}
	s.countBuffer()
	c := s.frames.seal()
	if c.frames == 0 {
		return
	}
	s.store(c, s.frames.bytes[len(s.frames.bytes)-c.size:])
	if s.hasOutput != nil {
		s.hasOutput()
	}
}

// SaveAll implements session.Session.
func (s *Session) SaveAll() {
	s.save()
	rest := s.frames.bytes
	for _, c := range s.frames.chunks {
		s.store(c, rest[:c.size])
		rest = rest[c.size:]
	}
}

// Close implements session.Session.
func (s *Session) Close() {
	s.closed = true
	s.server.host.Store(journal.Session, uint64(s.owner), nil)
	for _, c := range s.frames.chunks {
		s.store(c, nil)
	}
	s.server.unread -= s.frames.count()
	s.frames = frameLog{}
	s.countBuffer()
	delete(s.server.sessions, s.owner)
}
