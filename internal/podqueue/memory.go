// Package podqueue is what the preload library shares with the agent in the Queued
// dialect: its memory, and the grants that let it answer without the agent.
// docs/pod-protocol.md describes both, and preload/protocol.h is the other side. It does no I/O.
package podqueue

import (
	"sync/atomic"
	"unsafe"
)

// The limits of one process's memory.
const (
	// RingSize is the room for queued calls.
	RingSize = 64 << 10
	// RulesSize is the room for the rules of classes.
	RulesSize = 28 << 10
	// Slots is how many channels it has room for.
	Slots = 4096
	// Window is how many events of one channel can be sent and not yet taken.
	Window = 64
	// Block is how many ID numbers the library is given at a time.
	Block = 128
)

// Memory is the layout. The pod can write anything to any of it at any time, so the
// agent reads each field once, checks it, and keeps a copy of what it has written.
// Every counter wraps around.
type Memory struct {
	// Tail counts the bytes that the library has queued.
	Tail atomic.Uint32
	_    [60]byte

	// Head counts those whose calls have run, and are in the journal.
	Head atomic.Uint32
	// Generation changes when no earlier grant, and no earlier block of numbers, holds any more.
	Generation atomic.Uint32
	// RulesVersion changes before Rules is overwritten. RulesUsed is how many of its bytes are rules.
	RulesVersion, RulesUsed atomic.Uint32
	_                       [48]byte

	// Asleep is 1 while the agent will not look without being woken. Whoever wakes it clears this.
	Asleep atomic.Uint32
	// NextBlock is the first of Block free ID numbers. The library takes them by clearing it.
	NextBlock atomic.Uint32
	// The rest of the page is the library's own.
	_ [4096 - 136]byte

	// Rules are for classes of IDs. CREATE_ID counts as a command on a new one.
	Rules [RulesSize]byte
	// Ring has frames of podproto.Call.
	Ring     [RingSize]byte
	Channels [Slots]Channel
}

// Channel is one event channel's part. Its events are numbered in the order of sending.
type Channel struct {
	// Token is zero once the agent has closed the channel.
	Token atomic.Uint64
	// Taken is the number after the last event that the program has had. Only the library writes it.
	Taken atomic.Uint32
	// Version changes when an ID has changed without a command, so that only lasting rules hold.
	Version atomic.Uint32
	// The events before Announced may be sent, those before Sending have been tried,
	// and those before Sent are certain to have gone.
	Announced, Sending, Sent atomic.Uint32
	// The events before FirstValid are withdrawn, and those before Repeated may come twice.
	FirstValid, Repeated atomic.Uint32
	// WakeAt is the value of Taken that the agent wants to hear of.
	WakeAt atomic.Uint32
	// Destroying is the ID that the library is about to destroy, or zero. The library
	// clears it once the command is in the ring or has been answered.
	Destroying atomic.Uint32
	_          [20]byte
	// IDs has the ID of each announced event, at its number modulo Window.
	IDs [Window]atomic.Uint32
}

// Size is that of Memory.
const Size = int(unsafe.Sizeof(Memory{}))

// At gives a mapping of Size bytes its type.
func At(mapping []byte) *Memory { return (*Memory)(unsafe.Pointer(&mapping[:Size][0])) }

// Reached reports whether a counter has got to a value.
func Reached(counter, value uint32) bool { return int32(counter-value) >= 0 }

// AppendQueued copies what has been queued after head, and returns the new head. It
// copies nothing if the tail is impossible.
func (m *Memory) AppendQueued(to []byte, head uint32) (queued []byte, tail uint32) {
	tail = m.Tail.Load()
	size, start := int(tail-head), int(head%RingSize)
	if size > RingSize {
		return to, tail
	}
	beforeWrap := min(size, RingSize-start)
	to = append(to, m.Ring[start:start+beforeWrap]...)
	return append(to, m.Ring[:size-beforeWrap]...), tail
}
