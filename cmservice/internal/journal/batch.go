package journal

import (
	"encoding/binary"
	"hash/crc32"
	"sync"
)

// Kind is a record's type.
type Kind uint8

// The kinds of record. The values are stored.
const (
	Endpoint Kind = iota + 1
	Session
	Frames
	// RetiredReply was the last reply to a process of a retired session. A restore deletes it.
	RetiredReply
	CMID
	CMEvent
	KernelID
	KernelFile
	Group
	Scope
	// Queue is one process's queue of librdmacm commands.
	Queue

	numKinds
)

const (
	batchHeader = 8
	// entryHeader is a kind, a number and a length.
	entryHeader = 1 + 8 + 4
)

var (
	le = binary.LittleEndian
	// Built on first use: the CNI plugin is the same program, and must start fast.
	castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })
)

// Batch is changes that are stored whole or not at all. Its zero value is empty.
type Batch struct {
	// bytes starts with room for the header, unless it is empty.
	bytes []byte
}

// Store puts a record in the batch, or with nil its deletion.
func (b *Batch) Store(kind Kind, n uint64, record []byte) {
	if len(b.bytes) == 0 {
		b.bytes = append(b.bytes, make([]byte, batchHeader)...)
	}
	length := 0
	if record != nil {
		length = len(record) + 1
	}
	b.bytes = le.AppendUint64(append(b.bytes, byte(kind)), n)
	b.bytes = le.AppendUint32(b.bytes, uint32(length))
	b.bytes = append(b.bytes, record...)
}

// Empty reports whether there is nothing to store.
func (b *Batch) Empty() bool { return len(b.bytes) == 0 }

// Reset empties the batch, and keeps its buffer unless a burst has made that large.
func (b *Batch) Reset() {
	b.bytes = b.bytes[:0]
	if cap(b.bytes) > 256<<10 {
		b.bytes = nil
	}
}

// Bytes is the batch as the file has it. It is valid until the next change.
func (b *Batch) Bytes() []byte {
	if !b.Empty() {
		le.PutUint32(b.bytes, uint32(len(b.bytes)-batchHeader))
		le.PutUint32(b.bytes[4:], crc32.Checksum(b.bytes[batchHeader:], castagnoli()))
	}
	return b.bytes
}

// Records maps, for each kind, a key's number to its record.
type Records [numKinds]map[uint64][]byte

// Apply makes the batch's changes.
func (r *Records) Apply(b *Batch) {
	for rest := b.bytes[min(batchHeader, len(b.bytes)):]; len(rest) > 0; {
		rest = r.applyEntry(rest)
	}
}

// applyEntry copies the first entry's record, and returns what follows it. After a
// malformed entry nothing does.
func (r *Records) applyEntry(b []byte) (rest []byte) {
	if len(b) < entryHeader {
		return nil
	}
	kind, n, length := Kind(b[0]), le.Uint64(b[1:]), int(le.Uint32(b[9:]))
	b = b[entryHeader:]
	if length-1 > len(b) || kind >= numKinds {
		return nil
	}
	if length == 0 {
		delete(r[kind], n)
		return b
	}
	if r[kind] == nil {
		r[kind] = map[uint64][]byte{}
	}
	r[kind][n] = append(r[kind][n][:0], b[:length-1]...)
	return b[length-1:]
}

// size is what a log of only these records would take.
func (r *Records) size() (bytes int64) {
	for _, table := range r {
		for _, record := range table {
			bytes += int64(entryHeader + len(record))
		}
	}
	return bytes
}
