package mad

import "unsafe"

// fields lets one layout function serve both directions, so that an encoder
// and its decoder cannot drift apart. Writing assumes a zeroed buffer.
type fields struct {
	b     []byte
	write bool
}

type unsigned interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64
}

func (f fields) from(offset int) fields { return fields{f.b[offset:], f.write} }

// whole is a field as wide as its type.
func whole[T unsigned](f fields, offset int, v *T) {
	if unsafe.Sizeof(*v) < 8 {
		field(f, offset, 0, 8*int(unsafe.Sizeof(*v)), v)
	} else if f.write {
		be.PutUint64(f.b[offset:], uint64(*v))
	} else {
		*v = T(be.Uint64(f.b[offset:]))
	}
}

// field is width bits, starting bit bits below the top of the byte at offset.
// Every layout leaves four bytes readable there.
func field[T unsigned](f fields, offset, bit, width int, v *T) {
	shift, mask := 32-bit-width, uint32(1<<width-1)
	word := be.Uint32(f.b[offset:])
	if f.write {
		be.PutUint32(f.b[offset:], word|(uint32(*v)&mask)<<shift)
	} else {
		*v = T(word >> shift & mask)
	}
}

func (f fields) flag(offset, bit int, v *bool) {
	if !f.write {
		*v = f.b[offset]&(0x80>>bit) != 0
	} else if *v {
		f.b[offset] |= 0x80 >> bit
	}
}

func (f fields) bytes(offset int, v []byte) {
	if f.write {
		copy(f.b[offset:], v)
	} else {
		copy(v, f.b[offset:])
	}
}

// scattered is a number whose bytes lie at several offsets, highest first.
func (f fields) scattered(v *uint32, offsets ...int) {
	var n uint32
	for i, offset := range offsets {
		if f.write {
			f.b[offset] = byte(*v >> (8 * (len(offsets) - 1 - i)))
		}
		n = n<<8 | uint32(f.b[offset])
	}
	if !f.write {
		*v = n
	}
}
