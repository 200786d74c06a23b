package cmservice

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// frameLog holds what a Verbs session has been sent and has not acknowledged.
// It is journalled, so that after a restart the client misses no frame and
// sees none twice.
type frameLog struct {
	bytes  []byte
	chunks []chunk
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
	if l.open.frames == 0 {
		l.open.first = l.next
	}
	l.open.frames++
	l.open.size += len(l.bytes) - at
	l.next++
}

func (l *frameLog) seal() (c chunk, ok bool) {
	c, l.open = l.open, chunk{}
	if c.frames > 0 {
		l.chunks = append(l.chunks, c)
	}
	return c, c.frames > 0
}

func (s *session) send(f *podproto.Frame) {
	s.frames.append(f)
	s.pod.unread++
	s.touch()
}

// acknowledge drops the chunks that the client has, and that we have written.
func (s *session) acknowledge(received uint32) {
	l, done, size := &s.frames, 0, 0
	for _, c := range l.chunks {
		if int32(received-c.first) < int32(c.frames) || size+c.size > s.written {
			break
		}
		s.pod.store(journal.Frames, s.subKey(c.first), nil)
		s.pod.unread -= c.frames
		done, size = done+1, size+c.size
	}
	if done == 0 {
		return
	}
	s.written, s.dirty = s.written-size, true
	s.touch()
	// Moving a short tail down reuses the buffer; a long one is cheaper left in place.
	if rest := l.bytes[size:]; len(rest) <= size && cap(l.bytes) <= 1<<18 {
		l.bytes, l.chunks = l.bytes[:copy(l.bytes, rest)], l.chunks[:copy(l.chunks, l.chunks[done:])]
	} else {
		l.bytes, l.chunks = rest, l.chunks[done:]
	}
}

// resume starts writing after the frames that the client has received.
func (s *session) resume(received uint32) error {
	if len(s.conns) > 0 {
		return cm.ErrInvalid.With("the session already has a socket")
	}
	l := &s.frames
	skip := int(int32(received - (l.next - uint32(l.count()))))
	rest := l.bytes
	for ; skip > 0 && len(rest) > 0; skip-- {
		_, rest, _ = podproto.Next(rest)
	}
	s.written = len(l.bytes) - len(rest)
	// The client is ahead only if the journal had fallen behind, on a full disk.
	if s.acknowledge(received); skip > 0 && l.count() == 0 {
		l.next = received
	}
	return nil
}
