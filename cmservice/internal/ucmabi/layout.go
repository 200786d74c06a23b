package ucmabi

import (
	"encoding/binary"
	"unsafe"
)

// Go lays the structures of this package out as C does, which a test checks against the kernel's
// headers. They have no pointer and no bool, so that any bytes are a valid value.

// View is the structure at the start of some bytes, which must be long enough. It is no copy.
func View[T any](b []byte) *T { return (*T)(unsafe.Pointer(&b[:Size[T]():len(b)][0])) }

// Bytes is the inverse of View.
func Bytes[T any](v *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(v)), Size[T]()) }

// Size is a structure's, in bytes.
func Size[T any]() int {
	var v T
	return int(unsafe.Sizeof(v))
}

// Flag is a boolean of one byte.
type Flag uint8

// FlagOf is the inverse of IsSet.
func FlagOf(set bool) Flag {
	if set {
		return 1
	}
	return 0
}

// IsSet takes any value but zero for true.
func (f Flag) IsSet() bool { return f != 0 }

// These are integers in the network's byte order.
type (
	// Net16 has 16 bits.
	Net16 [2]byte
	// Net32 has 32.
	Net32 [4]byte
	// Net64 has 64.
	Net64 [8]byte
)

// Get converts to the host's order.
func (n *Net16) Get() uint16 { return binary.BigEndian.Uint16(n[:]) }

// Get converts to the host's order.
func (n *Net64) Get() uint64 { return binary.BigEndian.Uint64(n[:]) }

// Set converts from the host's order.
func (n *Net16) Set(v uint16) { binary.BigEndian.PutUint16(n[:], v) }

// Set converts from the host's order.
func (n *Net32) Set(v uint32) { binary.BigEndian.PutUint32(n[:], v) }

// Set converts from the host's order.
func (n *Net64) Set(v uint64) { binary.BigEndian.PutUint64(n[:], v) }
