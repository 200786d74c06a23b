package cep

import (
	"testing"
	"unsafe"
)

// A chunk that misses its size class wastes the rest, for every endpoint.
func TestChunkFillsItsSizeClass(t *testing.T) {
	size := unsafe.Sizeof(endpoint{})
	if fits := 32 << 10 / size; fits != slabChunk {
		t.Errorf("an endpoint has %d bytes, so slabChunk should be %d", size, fits)
	}
}
