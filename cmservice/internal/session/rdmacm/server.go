// Package rdmacm serves the first release's preload library, which a running program keeps
// through an upgrade. It passes on what librdmacm writes to its device, one command at a time.
// Package ucma runs those commands; this one has their framing, their
// replay after a restart, and the events that the library fetches ahead of the program.
// docs/pod-protocol.md describes it. It does no I/O.
package rdmacm

import (
	"encoding/binary"
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Host is what a Server needs from its pod.
type Host interface {
	session.Host
	// Signal makes a channel's event socket readable, once the journal has the turn's records.
	Signal(token podproto.Token, epoch uint8)
}

// Server has one pod's event channels.
type Server struct {
	ids  *ucma.Space
	host Host

	sessions map[cep.Owner]*Session
	owners   map[podproto.Token]cep.Owner
	result   ucma.Result
	scratch  []byte
}

// NewServer makes a server without sessions.
func NewServer(ids *ucma.Space, host Host) *Server {
	return &Server{ids: ids, host: host, sessions: map[cep.Owner]*Session{}, owners: map[podproto.Token]cep.Owner{}}
}

// Open makes a session of a new or a restored record.
func (s *Server) Open(owner cep.Owner, record session.Record) *Session {
	s.sessions[owner] = &Session{server: s, owner: owner, record: record, processes: map[uint32]*process{}}
	s.owners[record.Token] = owner
	return s.sessions[owner]
}

// Restore gives the open sessions their last replies.
func (s *Server) Restore(records *journal.Records) {
	const seqSize = 4
	for _, key := range slices.Sorted(maps.Keys(records[journal.Reply])) {
		owner, number := session.SplitKey(key)
		channel, record := s.sessions[owner], records[journal.Reply][key]
		if channel == nil || len(record) <= seqSize {
			s.host.Store(journal.Reply, key, nil)
			continue
		}
		channel.processes[number] = &process{number: number, seq: binary.LittleEndian.Uint32(record), reply: slices.Clone(record[seqSize:])}
	}
}

// Invalidate tells a channel's processes to forget the answers that they have prefetched.
func (s *Server) Invalidate(owner cep.Owner) {
	if channel := s.sessions[owner]; channel != nil {
		channel.invalidate(nil)
	}
}
