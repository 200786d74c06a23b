// Package journal keeps each pod's state across a restart, as an append-only log of
// keyed records in a file of its own. It knows nothing of what a record means.
//
// A file is a header (magic, version, boot ID) and then batches. A batch is its
// length, its CRC-32C and its entries, and counts whole or not at all. An entry is
// a kind, a number, a length plus one, and the record; length zero deletes. Zeros
// may follow the last batch.
//
// Nothing is synced: the page cache outlives the agent, and nothing that a journal
// describes outlives the kernel.
package journal

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

// Version is the stored format's, and covers the records too. Each version has kept
// the records of the one before: 2 added the kinds from KernelID on, and 3 added
// Scope and gave each pod a file.
const Version = 3

// A log is rewritten when it is this much larger than twice what it holds.
const slack = 4 << 20

// Journal is one pod's open log. It is not safe for concurrent use.
type Journal struct {
	path, bootID string
	// next is the rewrite in progress, if there is one.
	current, next logFile
	// live is the size of what the log held when it was last read or rewritten.
	live    int64
	err     error
	closing sync.WaitGroup
}

// read fails for a log of a later version, and for one that cannot be read just now.
func read(path string) (*content, error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return parse(nil, 0)
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	c, err := parse(f, info.Size())
	if err == nil && c.version > Version {
		return nil, stored.NewerError(path, stored.Version(c.version))
	}
	return c, err
}

// Saved is what a pod's log held.
type Saved struct {
	// Records is never nil. It is empty if the log is a deleted pod's.
	Records *Records
	// Damage says what was lost, if anything was.
	Damage error
	// valid is where the last whole batch ends, or zero if the log is to start afresh.
	valid int64
}

// Read changes nothing. Inodes are used again, so isOurs must say whose the records are.
// After an error the log must be left alone.
func (j *Journal) Read(isOurs func(*Records) bool) (Saved, error) {
	c, err := read(j.path)
	if err != nil {
		return Saved{}, fmt.Errorf("journal %w", err)
	}
	if c.version != Version {
		return Saved{Records: new(Records), Damage: errHeader}, nil
	}
	ofAnotherBoot := c.bootID != "" && c.bootID != j.bootID
	switch {
	case isOurs(c.of(0)) && ofAnotherBoot:
		return Saved{Records: c.of(0), Damage: errors.Join(errors.New("its boot ID is damaged"), c.damage)}, nil
	case isOurs(c.of(0)):
		return Saved{Records: c.of(0), Damage: c.damage, valid: c.valid}, nil
	case ofAnotherBoot:
		return Saved{Records: new(Records)}, nil
	}
	return Saved{Records: new(Records), Damage: c.damage}, nil
}

// Resume goes on from the end of an undamaged log that Read has returned.
func (j *Journal) Resume(saved Saved) {
	_ = os.Remove(j.path + newSuffix)
	j.live = saved.Records.size()
	j.start(saved.valid)
}

// KeepDamaged gives the file a second name, for whoever wants to look, and returns the whole
// story. Replace must follow. Until that succeeds, the file stays as it is under both names.
func (j *Journal) KeepDamaged(why error) error {
	kept := j.path + damagedSuffix
	_ = os.Remove(kept) // the link says if it is still there
	if err := os.Link(j.path, kept); err != nil {
		return fmt.Errorf("journal %s: %w; it could not be kept: %w", j.path, why, err)
	}
	return fmt.Errorf("journal %s: %w; it is kept as %s", j.path, why, kept)
}

// Clear starts with an empty log.
func (j *Journal) Clear() {
	j.live = 0
	j.start(0)
}

// start opens the file for writing after its first bytes.
func (j *Journal) start(keep int64) {
	j.current.close()
	j.current = logFile{size: keep}
	j.current.File, j.err = create(j.path, 0)
	if j.err == nil {
		j.err = j.current.Truncate(keep)
	}
	if j.err == nil && keep == 0 {
		j.err = j.current.append(header(j.bootID))
	}
}

func create(path string, flags int) (*os.File, error) {
	failure := os.MkdirAll(filepath.Dir(path), 0o700)
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|flags, 0o600)
	if err != nil {
		return nil, cmp.Or(failure, err)
	}
	return f, nil
}

// Commit writes a batch. After a failure the log stays as it was, a true picture of
// an earlier moment, until a rewrite succeeds; see Err.
func (j *Journal) Commit(batch *Batch) {
	if batch.Empty() {
		return
	}
	b := batch.Bytes()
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

// BeginRewrite starts a new log beside the old. The caller gives every live record
// again, a few at a time with CommitCopy, and calls FinishRewrite. Commit writes to
// both logs meanwhile, so the pod never pauses.
func (j *Journal) BeginRewrite() {
	f, err := create(j.path+newSuffix, os.O_TRUNC)
	if err != nil {
		return
	}
	j.next = logFile{File: f}
	if j.next.append(header(j.bootID)) != nil {
		j.abandonRewrite()
	}
}

// CommitCopy writes a batch to the new log alone.
func (j *Journal) CommitCopy(batch *Batch) {
	if !batch.Empty() {
		j.extendRewrite(batch.Bytes())
	}
}

func (j *Journal) extendRewrite(b []byte) {
	if j.Rewriting() && j.next.append(b) != nil {
		j.abandonRewrite()
	}
}

func (j *Journal) abandonRewrite() {
	j.next.close()
	_ = os.Remove(j.path + newSuffix)
	j.next = logFile{}
}

// FinishRewrite puts the new log in the old one's place.
func (j *Journal) FinishRewrite() {
	if !j.Rewriting() {
		return
	}
	// Some file systems write a file out when it is renamed over another, which
	// would stall the pod; exchanging the two does not set that off.
	err := unix.Renameat2(unix.AT_FDCWD, j.path+newSuffix, unix.AT_FDCWD, j.path, unix.RENAME_EXCHANGE)
	if err != nil {
		err = os.Rename(j.path+newSuffix, j.path)
	}
	if err != nil {
		j.abandonRewrite()
		return
	}
	_ = os.Remove(j.path + newSuffix)
	old := j.current
	j.closing.Go(old.close) // freeing a large file takes a while
	j.current, j.next, j.live, j.err = j.next, logFile{}, j.next.size, nil
}

// Replace rewrites the log at once. If that fails, the log counts as behind.
func (j *Journal) Replace(batches iter.Seq[*Batch]) {
	j.err = cmp.Or(j.err, fmt.Errorf("there is no room to write %s", j.path+newSuffix))
	j.BeginRewrite()
	for batch := range batches {
		j.CommitCopy(batch)
	}
	j.FinishRewrite()
}

// Close leaves the log for the next agent.
func (j *Journal) Close() {
	if j.Rewriting() {
		j.abandonRewrite()
	}
	j.closing.Wait()
	j.current.close()
}

// Remove closes and deletes the log of a pod that is gone.
func (j *Journal) Remove() {
	j.Close()
	// What stays on a read-only disk matches no later pod, and the next agent removes it.
	_ = os.Remove(j.path)
	_ = os.Remove(j.path + damagedSuffix)
}
