package podproto

import "github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"

// CallKind is what a Call asks for.
type CallKind uint8

// The kinds of call.
const (
	// Run has a command, as the program wrote it.
	Run CallKind = iota + 1
	// OpenChannel is answered with the channel's slot, or with the reason for a refusal.
	OpenChannel
	// CloseChannel says that the process has closed its last descriptor of the channel.
	CloseChannel
	// Sync only waits until the queue has been read.
	Sync
)

// Call is a frame of the Queued dialect, in the ring or on the socket. Only one on the
// socket gets a reply. An empty frame there wakes the agent.
type Call struct {
	Kind CallKind
	// Seq counts the calls of both ways, so that one sent again after a restart runs only once.
	Seq     uint32
	Channel Token
	// Argument is MIGRATE_ID's old channel, or the number that a queued CREATE_ID has given its ID.
	Argument uint64
}

// Walk reads or writes the message. The command follows it.
func (m *Call) Walk(c *codec.Coder) {
	codec.Int(c, &m.Kind)
	codec.Int(c, &m.Seq)
	codec.Int(c, &m.Channel)
	codec.Int(c, &m.Argument)
}

// TakesReservation is the argument of a bind that waits, if its library can use reserved ports.
const TakesReservation = 1
