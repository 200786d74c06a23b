package podqueue

import "github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"

// Shared is what a process has given the agent. Whoever made it also has the process's
// sender: the one socket that its event sockets take datagrams from.
type Shared struct {
	Memory *Memory
	// Recoverable means that the next agent could take both from the process, without its help.
	Recoverable bool
	// EventsLost means that the event sockets have been emptied, so that what was sent and not taken must be sent again.
	EventsLost bool
}

// Delivery is events for one channel, each a datagram: its number of 32 bits, what
// GET_EVENT answers, and a Grant.
type Delivery struct {
	From   *Shared
	To     podproto.Token
	Events [][]byte
	// Room is how many unread datagrams the sender must have room for.
	Room int
}

// Deliver returns how many of the events it has sent, and whether the event socket is gone.
type Deliver func(*Delivery) (sent int, gone bool)

// Missing is a queue whose memory a restarted agent has yet to take back.
type Missing struct {
	// PID is a process that once had it.
	PID      int32
	Channels []podproto.Token
}
