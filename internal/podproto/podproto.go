// Package podproto is the protocol between a pod's programs and the agent.
// docs/pod-protocol.md describes it. It has no socket and no state.
package podproto

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// The abstract sockets that the agent listens on inside each pod.
const (
	Socket    = "@rdma-cm"
	APISocket = "@rdma-cm-api"
)

// Version is the protocol's.
const Version = 1

// MaxFrame bounds a frame's payload, which follows two bytes of length.
const MaxFrame = 2048

// MaxInFlight is how many unanswered requests a client allows itself.
const MaxInFlight = 1024

// ErrFrame means that the stream is not this protocol.
var ErrFrame = errors.New("a frame is over 2048 bytes")

// Next splits the first frame off a stream. It returns nil while that is incomplete.
func Next(stream []byte) (frame, rest []byte, err error) {
	if len(stream) < 2 {
		return nil, stream, nil
	}
	end := 2 + int(binary.LittleEndian.Uint16(stream))
	if end-2 > MaxFrame {
		return nil, stream, ErrFrame
	} else if end > len(stream) {
		return nil, stream, nil
	}
	return stream[2:end], stream[end:], nil
}

// Begin starts a frame at the end of buf; pass the offset to End.
func Begin(buf []byte) (c codec.Coder, offset int) { return codec.Writer(append(buf, 0, 0)), len(buf) }

// End completes a frame.
func End(c *codec.Coder, offset int) []byte {
	binary.LittleEndian.PutUint16(c.Buf[offset:], uint16(len(c.Buf)-offset-2))
	return c.Buf
}

// Token names a session. The client picks it at random.
type Token uint64

// EventSocket is the abstract datagram socket that a client keeps bound for as long
// as it lives. It tells a restarted agent that the session is still wanted, and
// is the descriptor that a librdmacm program polls.
func (t Token) EventSocket() string { return fmt.Sprintf("%s/%016x", Socket, uint64(t)) }

// Dialect is what a session speaks after the greeting.
type Dialect uint8

// The dialects.
const (
	// Verbs is Request and Frame.
	Verbs Dialect = iota + 1
	// Retired was spoken by the preload library of 0.1.0. The agent refuses its hello.
	Retired
	// Queued is the commands of the kernel's rdma_user_cm.h, queued in memory that the library shares with the agent.
	Queued
)

// IsKnown reports whether it is one of those.
func (d Dialect) IsKnown() bool { return d >= Verbs && d <= Queued }

// Hello is a client's first frame.
type Hello struct {
	Version uint8
	Dialect Dialect
	Resume  bool
	// Token names the session, or for Queued the process's queue.
	Token Token
	// Position is, for Verbs, how many frames the client has received.
	Position uint32
	// Keeper names, as EventSocket does, a socket that the process never reads. It is
	// optional, and not for Verbs: a Verbs client's event socket is such a socket.
	Keeper Token
	// OutOfReach is optional, and for Queued. It says that no agent can take the process's descriptors
	// any more, and that its event sockets, which now hear any sender, have been emptied.
	OutOfReach bool
}

// Walk reads or writes the message.
func (h *Hello) Walk(c *codec.Coder) {
	codec.Int(c, &h.Version)
	codec.Int(c, &h.Dialect)
	c.Bool(&h.Resume)
	codec.Int(c, &h.Token)
	codec.Int(c, &h.Position)
	codec.Trailing(c, &h.Keeper)
	if h.OutOfReach || (c.Reading() && len(c.Buf) > 0) {
		c.Bool(&h.OutOfReach)
	}
}

// Failure is an error on the wire. Its zero value is success, and it is the
// whole answer to a Hello.
type Failure struct {
	Code   cm.Code
	Detail string
}

// FailureOf is the inverse of Err.
func FailureOf(err error) Failure {
	if err == nil {
		return Failure{}
	}
	f := Failure{cm.ErrInvalid, err.Error()}
	if e, ok := errors.AsType[*cm.Error](err); ok {
		f = Failure{e.Code, e.Detail}
	} else if code, ok := errors.AsType[cm.Code](err); ok {
		f = Failure{Code: code}
	}
	f.Detail = f.Detail[:min(len(f.Detail), MaxFrame/2)]
	return f
}

// Err is nil for success.
func (f Failure) Err() error {
	switch {
	case f.Code == 0:
		return nil
	case f.Detail == "":
		return f.Code
	}
	return &cm.Error{Code: f.Code, Detail: f.Detail}
}

// Walk reads or writes the message.
func (f *Failure) Walk(c *codec.Coder) {
	codec.Int(c, &f.Code)
	if f.Code != 0 {
		c.String(&f.Detail)
	}
}
