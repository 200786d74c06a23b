// Package session is what a pod's core knows of its clients' protocols. A session is
// one client: a Go program's Client (package native), or one librdmacm event channel
// (package queued). It outlives its sockets when the agent restarts. Nothing here does I/O.
package session

import (
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Session is one client's state in its protocol.
type Session interface {
	// InUse means that a process which has a socket to the agent holds the session.
	InUse() bool
	// Deliver takes an event of one of its endpoints. detail explains a timeout.
	Deliver(ev *cm.Event, detail string)
	// Unread counts the events and replies that it keeps for the client.
	Unread() int
	// Flush ends a turn in which it called MarkDirty: it stores its changes.
	Flush()
	// SaveAll stores every record again.
	SaveAll()
	// Close deletes its records. Its endpoints are the caller's to destroy.
	Close()
}

// Stream is one socket of a session.
type Stream interface {
	// Handle takes a frame. An error means that the client does not speak the protocol.
	Handle(frame []byte) error
	// Owner is the session that Output is about.
	Owner() cep.Owner
	// Output is what waits to be written, once the journal has the turn's records.
	Output() []byte
	// Wrote says how much of Output the socket has taken.
	Wrote(n int)
	// Close follows the closing of the socket.
	Close()
}

// Host is what every session needs from its pod.
type Host interface {
	// Store puts a record in the journal, or with nil deletes it.
	Store(kind journal.Kind, n uint64, record []byte)
	// MarkDirty asks for Flush at the end of the turn.
	MarkDirty(cep.Owner)
	// Signal makes a client's event socket readable, once the journal has the turn's records.
	Signal(podproto.Token)
	// Debug is nil unless each message is to be logged.
	Debug() *zap.Logger
}

// Record is a session as the journal has it.
type Record struct {
	Token   podproto.Token
	Dialect podproto.Dialect
	Process nodeapi.Process
	// Keeper is zero for a client that has named none.
	Keeper podproto.Token

	// A native session's: the last request run, and the number of the next frame.
	LastSeq, NextFrame uint32
	// A queued session's: the number of its first waiting event, its process's queue,
	// its slot there, and whether the process has closed it.
	Taken    uint32
	Queue    podproto.Token
	Slot     uint16
	Released bool
}

// Walk is the stored format. A change to it needs a new journal version.
func (r *Record) Walk(c *codec.Coder) {
	codec.Int(c, &r.Token)
	codec.Int(c, &r.Dialect)
	codec.Int(c, &r.LastSeq)
	codec.Int(c, &r.NextFrame)
	codec.Int(c, new(uint8)) // only a retired session has set this, and it no longer matters
	codec.Int(c, &r.Taken)
	codec.Int(c, &r.Process.PID)
	codec.Int(c, &r.Process.UID)
	c.String(&r.Process.Command)
	if r.Dialect != podproto.Queued {
		codec.Trailing(c, &r.Keeper)
		return
	}
	codec.Int(c, &r.Keeper)
	codec.Int(c, &r.Queue)
	codec.Int(c, &r.Slot)
	c.Bool(&r.Released)
}

// Save stores the record. It encodes into scratch, which it returns for the next call.
func (r *Record) Save(host Host, owner cep.Owner, scratch []byte) []byte {
	c := codec.Writer(scratch[:0])
	r.Walk(&c)
	host.Store(journal.Session, uint64(owner), c.Buf)
	return c.Buf
}

// SubKey numbers one of a session's further records.
func SubKey(owner cep.Owner, n uint32) uint64 { return uint64(owner)<<32 | uint64(n) }

// SplitKey is the inverse of SubKey.
func SplitKey(key uint64) (cep.Owner, uint32) { return cep.Owner(key >> 32), uint32(key) }
