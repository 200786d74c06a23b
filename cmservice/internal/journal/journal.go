// Package journal keeps the agent's state across a restart, as an append-only
// log of keyed records. It knows nothing of what a record means.
//
// The file is a header (magic, version, boot ID) and then batches. A batch is
// its length, its CRC-32C and its entries, and counts whole or not at all. An
// entry is a key, a length plus one, and the record; length zero deletes.
// Zeros after the last batch are room for the next.
//
// Nothing is synced: the page cache outlives the agent, and nothing that the
// journal describes outlives the kernel.
package journal

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// Version is the stored format's. It covers the records too. Version 2 only adds
// to version 1: the kinds from KernelID on, and a last field of a Session.
const Version = 2

const (
	magic       = "rdma-cm journal\n"
	bootIDSize  = 36
	headerSize  = len(magic) + 4 + bootIDSize
	batchHeader = 8
	// The log is rewritten when it is this much larger than twice what it holds.
	slack = 32 << 20
)

var (
	le = binary.LittleEndian
	// Built on first use: the CNI plugin is the same program, and must start fast.
	castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })
)

// ErrLocked means that another process has the journal open.
var ErrLocked = errors.New("another agent is using it")

// Kind is a record's type.
type Kind uint8

// The kinds of record. The values are stored.
const (
	Endpoint Kind = iota + 1
	Session
	Frames
	Line
	CMID
	CMEvent
	KernelID
	KernelFile
	Group

	numKinds
)

// Key names a record.
type Key struct {
	Pod  uint32
	Kind Kind
	N    uint64
}

const keySize = 4 + 1 + 8

// Journal is an open log. It is not safe for concurrent use.
type Journal struct {
	path, bootID string
	lock         *os.File
	// next is the rewrite in progress, if there is one.
	current, next logFile
	live          int64
	batch         []byte
	err           error
	closing       sync.WaitGroup
}

// Open locks the journal in a directory and passes its content to load. The
// records are valid only until load returns.
func Open(dir, bootID string, load func(*Journal, *Content) error) (j *Journal, err error) {
	j = &Journal{path: filepath.Join(dir, "journal"), bootID: bootID, batch: make([]byte, batchHeader)}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if j.lock, err = os.OpenFile(filepath.Join(dir, "agent.lock"), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return nil, err
	}
	if unix.Flock(int(j.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		err = fmt.Errorf("state directory %s: %w; stop that one, or give this one its own --state-dir", dir, ErrLocked)
	} else {
		err = j.replay(load)
	}
	if err != nil {
		j.Close()
		return nil, err
	}
	return j, nil
}

func (j *Journal) replay(load func(*Journal, *Content) error) (err error) {
	_ = os.Remove(j.path + ".new")
	if j.current.File, err = os.OpenFile(j.path, os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return err
	}
	info, err := j.current.Stat()
	if err != nil {
		return err
	}
	var data []byte
	if info.Size() > 0 {
		if data, err = unix.Mmap(int(j.current.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_SHARED|unix.MAP_POPULATE); err != nil {
			return err
		}
		defer unix.Munmap(data)
	}
	content, err := Parse(data, j.bootID)
	if err != nil {
		return fmt.Errorf("%s: %w", j.path, err)
	}
	j.current.size, j.live = int64(content.valid), content.live
	j.err = j.current.Truncate(j.current.size)
	if j.err == nil {
		// This also marks a log of an earlier version as ours, before it gains a new kind of record.
		_, j.err = j.current.WriteAt(j.header(), 0)
		j.current.size = max(j.current.size, int64(headerSize))
	}
	return load(j, content)
}

func (j *Journal) header() []byte {
	b := append(le.AppendUint32([]byte(magic), Version), make([]byte, bootIDSize)...)
	copy(b[headerSize-bootIDSize:], j.bootID)
	return b
}

// Put adds a record to the batch.
func (j *Journal) Put(k Key, record []byte) { j.batch = append(j.entry(k, len(record)+1), record...) }

// Delete adds a deletion to the batch.
func (j *Journal) Delete(k Key) { j.batch = j.entry(k, 0) }

func (j *Journal) entry(k Key, length int) []byte {
	return le.AppendUint32(le.AppendUint64(append(le.AppendUint32(j.batch, k.Pod), byte(k.Kind)), k.N), uint32(length))
}

// seal completes the batch, which is valid until the next Put or Delete.
func (j *Journal) seal() []byte {
	b := j.batch
	le.PutUint32(b, uint32(len(b)-batchHeader))
	le.PutUint32(b[4:], crc32.Checksum(b[batchHeader:], castagnoli()))
	if j.batch = b[:batchHeader]; cap(b) > 4<<20 {
		j.batch = make([]byte, batchHeader)
	}
	return b
}

// Commit writes the batch. After a failure the log stays as it was, a true
// picture of an earlier moment, until a rewrite succeeds; see Err.
func (j *Journal) Commit() {
	if len(j.batch) == batchHeader {
		return
	}
	b := j.seal()
	if j.err == nil {
		j.err = j.current.append(b)
	}
	j.extendRewrite(b)
}

// Err is why the log is behind, or nil.
func (j *Journal) Err() error { return j.err }

// Size is the log's length.
func (j *Journal) Size() int64 { return j.current.size }

// Bloated reports whether it is time for a rewrite.
func (j *Journal) Bloated() bool { return j.current.size > 2*j.live+slack }

// Rewriting reports whether a rewrite is in progress. A failed write ends it.
func (j *Journal) Rewriting() bool { return j.next.File != nil }

// BeginRewrite starts a new log beside the old. The caller puts every live
// record again, a few at a time with CommitCopy, and calls FinishRewrite.
// Commit writes to both logs meanwhile, so the agent never pauses.
func (j *Journal) BeginRewrite() {
	if f, err := os.OpenFile(j.path+".new", os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600); err == nil {
		j.next = logFile{File: f}
		j.extendRewrite(j.header())
	}
}

// CommitCopy writes the batch to the new log alone.
func (j *Journal) CommitCopy() {
	if len(j.batch) > batchHeader {
		j.extendRewrite(j.seal())
	}
}

func (j *Journal) extendRewrite(b []byte) {
	if j.Rewriting() && j.next.append(b) != nil {
		j.abandonRewrite()
	}
}

func (j *Journal) abandonRewrite() {
	j.next.close()
	_ = os.Remove(j.path + ".new")
	j.next = logFile{}
}

// FinishRewrite puts the new log in the old one's place.
func (j *Journal) FinishRewrite() {
	if !j.Rewriting() {
		return
	}
	// Some file systems write a file out when it is renamed over another, which
	// would stall the agent; exchanging the two does not set that off.
	if unix.Renameat2(unix.AT_FDCWD, j.path+".new", unix.AT_FDCWD, j.path, unix.RENAME_EXCHANGE) != nil && os.Rename(j.path+".new", j.path) != nil {
		j.abandonRewrite()
		return
	}
	_ = os.Remove(j.path + ".new")
	old := j.current
	j.closing.Go(old.close) // freeing a large file takes a while
	j.current, j.next, j.live, j.err = j.next, logFile{}, j.next.size, nil
}

// Close releases the journal and its lock.
func (j *Journal) Close() {
	if j.Rewriting() {
		j.abandonRewrite()
	}
	j.closing.Wait()
	j.current.close()
	_ = j.lock.Close()
}
