package cep

import "slices"

// Slot is where an endpoint is stored, and its key in a journal. Zero is none.
type Slot uint32

// slabChunk endpoints all but fill one of the allocator's size classes, 32 KiB.
const slabChunk = 91

// slab hands out values from chunks that never move. Its values hold no
// pointers, so a million of them cost the garbage collector next to nothing.
type slab[T any] struct {
	chunks []*[slabChunk]T
	free   []Slot
	next   Slot
	used   int
}

func (s *slab[T]) size() Slot { return s.next }

func (s *slab[T]) at(i Slot) *T { return &s.chunks[(i-1)/slabChunk][(i-1)%slabChunk] }

func (s *slab[T]) take() Slot {
	s.used++
	if n := len(s.free); n > 0 {
		i := s.free[n-1]
		s.free = s.free[:n-1]
		return i
	}
	s.growTo(s.next + 1)
	return s.next
}

func (s *slab[T]) growTo(i Slot) {
	s.next = max(s.next, i)
	for len(s.chunks)*slabChunk < int(i) {
		s.chunks = append(s.chunks, new([slabChunk]T))
	}
}

func (s *slab[T]) put(i Slot) {
	s.used--
	s.free = append(s.free, i)
}

// trim drops the free slots at the end, and has the lowest of the rest taken first.
func (s *slab[T]) trim() {
	slices.Sort(s.free)
	for len(s.free) > 0 && s.free[len(s.free)-1] == s.next {
		s.free = s.free[:len(s.free)-1]
		s.next--
	}
	s.free = slices.Clone(s.free)
	slices.Reverse(s.free)
	s.chunks = slices.Clone(s.chunks[:(s.next+slabChunk-1)/slabChunk])
}
