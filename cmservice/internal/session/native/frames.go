package native

import "github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"

// maxKept bounds the buffer that a session keeps after a burst.
const maxKept = 256 << 10

// frameLog holds what a session has been sent and has not acknowledged. It is
// journalled, so that after a restart the client misses no frame and sees none twice.
type frameLog struct {
	bytes []byte
	// capacity is that of the largest buffer that bytes may still be a part of.
	capacity int
	// written is how much of bytes the present socket has taken.
	written int
	chunks  []chunk
	// next numbers the next frame; open has the turn's frames so far.
	next uint32
	open chunk
}

// chunk is one turn's frames, and one journal record.
type chunk struct {
	first        uint32
	frames, size int
}

func (l *frameLog) count() int {
	if len(l.chunks) == 0 {
		return l.open.frames
	}
	return int(l.next - l.chunks[0].first)
}

func (l *frameLog) append(f *podproto.Frame) {
	w, at := podproto.Begin(l.bytes)
	f.Walk(&w)
	l.bytes = podproto.End(&w, at)
	l.capacity = max(l.capacity, cap(l.bytes))
	if l.open.frames == 0 {
		l.open.first = l.next
	}
	l.open.frames++
	l.open.size += len(l.bytes) - at
	l.next++
}

// seal ends the turn's chunk. It has no frames if the turn had none.
func (l *frameLog) seal() chunk {
	c := l.open
	l.open = chunk{}
	if c.frames > 0 {
		l.chunks = append(l.chunks, c)
	}
	return c
}

// delivered lists the first chunks, which have been written and which the client has.
func (l *frameLog) delivered(received uint32) []chunk {
	size := 0
	for i, c := range l.chunks {
		size += c.size
		if int32(received-c.first) < int32(c.frames) || size > l.written {
			return l.chunks[:i]
		}
	}
	return l.chunks
}

// drop forgets the first chunks, which have this size.
func (l *frameLog) drop(chunks, size int) {
	l.written -= size
	switch rest := l.bytes[size:]; {
	case len(rest) > size:
		// A long tail is cheaper left in place.
		l.bytes, l.chunks = rest, l.chunks[chunks:]
	case l.capacity <= maxKept:
		l.bytes = l.bytes[:copy(l.bytes, rest)]
		l.chunks = l.chunks[:copy(l.chunks, l.chunks[chunks:])]
	default:
		l.bytes, l.chunks = append([]byte(nil), rest...), append([]chunk(nil), l.chunks[chunks:]...)
		l.capacity = cap(l.bytes)
	}
}

// seek has writing go on after the frames that the client has received. It returns
// how many of those the log has never had.
func (l *frameLog) seek(received uint32) (unknown int) {
	skip, rest := int(int32(received-(l.next-uint32(l.count())))), l.bytes
	for ; skip > 0 && len(rest) > 0; skip-- {
		_, rest, _ = podproto.Next(rest)
	}
	l.written = len(l.bytes) - len(rest)
	return max(skip, 0)
}
