// Package native serves the Go client's protocol, which has cep's verbs and events as
// they are. docs/pod-protocol.md describes it. It does no I/O.
package native

import (
	"maps"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Host is what a Server needs from its pod.
type Host interface {
	session.Host
	// Resolve fails at once if there is no route, and else calls done, now or later.
	Resolve(d resolver.Destination, timeout time.Duration, done func(resolver.Route, error)) error
	// AdapterOf is zero for a port that is gone.
	AdapterOf(cep.PortID) mad.GUID
	// FreePort has Server.FreePort called for each session whose program has exited.
	FreePort(mad.ServiceID)
	// CheckReach refuses a request that could only time out.
	CheckReach(*cm.Request) error
	// Terms gives the agent's part of a request over a path.
	Terms(*cm.Path) cep.Terms
}

// Server has one pod's native sessions.
type Server struct {
	cm    *cep.Manager
	ports *ports.Table
	host  Host

	sessions map[cep.Owner]*Session
	// claims has the entries in the port table of listeners, and of the connections that were dialled.
	claims map[cep.Slot]claim
	// unread counts the frames that no client has acknowledged, and buffered the bytes set aside for them.
	unread, buffered int
	scratch          []byte
}

// NewServer makes a server without sessions.
func NewServer(manager *cep.Manager, table *ports.Table, host Host) *Server {
	return &Server{cm: manager, ports: table, host: host, sessions: map[cep.Owner]*Session{}, claims: map[cep.Slot]claim{}}
}

// Unread counts the frames that wait in all sessions.
func (s *Server) Unread() int { return s.unread }

// Footprint estimates the bytes of the sessions' buffers and claims.
func (s *Server) Footprint() int {
	const eachClaim = 120
	return s.buffered + len(s.claims)*eachClaim
}

// Open makes a session of a new or a restored record.
func (s *Server) Open(owner cep.Owner, record session.Record) *Session {
	s.sessions[owner] = &Session{server: s, owner: owner, record: record, frames: frameLog{next: record.NextFrame}}
	return s.sessions[owner]
}

// Restore gives the open sessions their frames, and claims their ports. It follows cep's Restore.
func (s *Server) Restore(records *journal.Records) {
	chunks := map[cep.Owner][]uint32{}
	for key := range records[journal.Frames] {
		owner, first := session.SplitKey(key)
		chunks[owner] = append(chunks[owner], first)
	}
	for _, owner := range slices.Sorted(maps.Keys(chunks)) {
		// The numbers wrap round.
		slices.SortFunc(chunks[owner], func(a, b uint32) int { return int(int32(a - b)) })
		for _, first := range chunks[owner] {
			s.restoreChunk(owner, first, records[journal.Frames][session.SubKey(owner, first)])
		}
	}
	for _, l := range s.cm.Listeners() {
		if s.sessions[l.Owner] != nil {
			s.claimListener(l.Slot, l.Owner, &l.Listening)
		}
	}
	for slot := cep.Slot(1); slot <= s.cm.Slots() && len(s.sessions) > 0; slot++ {
		s.restoreSource(slot)
	}
}

func (s *Server) restoreChunk(owner cep.Owner, first uint32, frames []byte) {
	client := s.sessions[owner]
	if client == nil {
		s.host.Store(journal.Frames, session.SubKey(owner, first), nil)
		return
	}
	c := chunk{first: first, size: len(frames)}
	for frame, rest, _ := podproto.Next(frames); frame != nil; frame, rest, _ = podproto.Next(rest) {
		c.frames++
	}
	l := &client.frames
	l.chunks, l.bytes = append(l.chunks, c), append(l.bytes, frames...)
	l.next = first + uint32(c.frames)
	s.unread += c.frames
	l.capacity = cap(l.bytes)
	client.countBuffer()
}
