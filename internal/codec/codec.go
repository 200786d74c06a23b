// Package codec is the little-endian binary form shared by the pod protocol and
// the journal. One walk over a value's fields both writes and reads it, so the
// two cannot drift apart. It knows nothing of what it carries.
package codec

import (
	"encoding/binary"
	"errors"
	"unsafe"
)

// ErrShort means that the input ended inside a value.
var ErrShort = errors.New("the message is cut short")

// Coder appends to Buf, or consumes it.
type Coder struct {
	Buf     []byte
	reading bool
	short   bool
}

// Writer appends to buf.
func Writer(buf []byte) Coder { return Coder{Buf: buf} }

// Reader consumes buf.
func Reader(buf []byte) Coder { return Coder{Buf: buf, reading: true} }

// Reading tells the direction.
func (c *Coder) Reading() bool { return c.reading }

// Err reports whether any read ran past the end.
func (c *Coder) Err() error {
	if c.short {
		return ErrShort
	}
	return nil
}

func (c *Coder) take(n int) []byte {
	if n > len(c.Buf) {
		c.short, c.Buf = true, nil
		return nil
	}
	b := c.Buf[:n:n]
	c.Buf = c.Buf[n:]
	return b
}

// Integer is any integer of fixed width.
type Integer interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64 | ~int32 | ~int64
}

// Int carries an integer at the width of its type.
func Int[T Integer](c *Coder, v *T) {
	n := int(unsafe.Sizeof(*v))
	switch {
	case !c.reading:
		c.Buf = binary.LittleEndian.AppendUint64(c.Buf, uint64(*v))
		c.Buf = c.Buf[:len(c.Buf)-8+n]
	case len(c.Buf) >= 8:
		*v = T(binary.LittleEndian.Uint64(c.Buf))
		c.Buf = c.Buf[n:]
	default:
		var word [8]byte
		copy(word[:], c.take(n))
		*v = T(binary.LittleEndian.Uint64(word[:]))
	}
}

// Trailing carries a last field that a later release has added. Zero is left out.
func Trailing[T Integer](c *Coder, v *T) {
	if c.reading && len(c.Buf) > 0 || !c.reading && *v != 0 {
		Int(c, v)
	}
}

// TrailingBool is Trailing for a flag.
func (c *Coder) TrailingBool(v *bool) {
	if c.reading && len(c.Buf) > 0 || !c.reading && *v {
		c.Bool(v)
	}
}

// Bool carries one byte.
func (c *Coder) Bool(v *bool) {
	switch {
	case c.reading:
		var b uint8
		Int(c, &b)
		*v = b != 0
	case *v:
		c.Buf = append(c.Buf, 1)
	default:
		c.Buf = append(c.Buf, 0)
	}
}

// Optional carries present, and returns it, so that a walk can skip a part.
func (c *Coder) Optional(present bool) bool {
	c.Bool(&present)
	return present
}

// Array carries len(v) bytes.
func (c *Coder) Array(v []byte) {
	if c.reading {
		copy(v, c.take(len(v)))
	} else {
		c.Buf = append(c.Buf, v...)
	}
}

// Bytes carries up to 65,535 bytes. What it reads aliases the input.
func (c *Coder) Bytes(v *[]byte) {
	n := uint16(min(len(*v), 1<<16-1))
	Int(c, &n)
	if c.reading {
		*v = c.take(int(n))
	} else {
		c.Buf = append(c.Buf, (*v)[:n]...)
	}
}

// String carries up to 65,535 bytes of text.
func (c *Coder) String(v *string) {
	b := []byte(*v)
	c.Bytes(&b)
	if c.reading {
		*v = string(b)
	}
}

// Padded carries an array without its trailing zeros.
func (c *Coder) Padded(v []byte) {
	if c.reading {
		var b []byte
		c.Bytes(&b)
		clear(v[copy(v, b):])
		return
	}
	n := len(v)
	for n >= 8 && binary.LittleEndian.Uint64(v[n-8:]) == 0 {
		n -= 8
	}
	v = v[:n]
	c.Bytes(&v)
}
