package record

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

// Store is a state directory.
type Store string

// ErrDamaged marks a record that is there, and cannot be used. A later release's is stored.ErrNewer instead.
var ErrDamaged = errors.New("cannot be used")

func (s Store) dir() string { return filepath.Join(string(s), "attachments") }

// Hash stands for the key wherever a name must be short and safe.
func (k Key) Hash() [sha256.Size]byte {
	return sha256.Sum256([]byte(k.ContainerID + "\x00" + k.IfName))
}

func (k Key) fileName() string {
	hash := k.Hash()
	return hex.EncodeToString(hash[:12]) + ".json"
}

func (s Store) path(k Key) string { return filepath.Join(s.dir(), k.fileName()) }

// Write replaces a record atomically. It does not sync: a power cut also undoes
// all that a record describes.
func (s Store) Write(r *Record) error {
	r.Version = Version
	b, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return s.explain(stored.Write(s.path(r.Key), Version, b))
}

// Remove deletes a record, and what a killed writer left of one.
func (s Store) Remove(k Key) error { return s.explain(stored.Remove(s.path(k), Version)) }

// Read returns nil if there is no record.
func (s Store) Read(k Key) (*Record, error) { return read(s.path(k)) }

func read(path string) (*Record, error) {
	var r Record
	found, err := readFile(path, "attachment record", &r, Version)
	if !found {
		return nil, err
	}
	r.upgrade()
	return &r, nil
}

// versioned is a stored format.
type versioned interface{ storedVersion() int }

func (r *Record) storedVersion() int { return r.Version }

// readFile reports whether it has filled in the record. kind names it in errors.
func readFile(path, kind string, into versioned, newest int) (found bool, err error) {
	b, err := os.ReadFile(path)
	// An empty record is what a power cut leaves.
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(b) == 0 {
		return false, nil
	} else if err != nil {
		return false, err
	}
	err = json.Unmarshal(b, into)
	if version := into.storedVersion(); version > newest {
		return false, fmt.Errorf("%s %w", kind, stored.NewerError(path, stored.Version(version)))
	}
	if err != nil {
		return false, fmt.Errorf("%s %s %w: %w", kind, path, ErrDamaged, err)
	}
	return true, nil
}

// All returns the records that can be read, and the errors of the rest.
func (s Store) All() ([]*Record, error) {
	records, damaged, err := s.scan()
	return records, errors.Join(append(damaged, err)...)
}

// Readable is All for a caller that another pod's damaged record must not stop.
func (s Store) Readable() ([]*Record, error) {
	records, _, err := s.scan()
	return records, err
}

func (s Store) scan() (records []*Record, damaged []error, err error) {
	entries, err := os.ReadDir(s.dir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	}
	for _, e := range entries {
		if filepath.Ext(e.Name()) != ".json" {
			continue
		}
		switch r, err := read(filepath.Join(s.dir(), e.Name())); {
		case err != nil:
			damaged = append(damaged, err)
		case r != nil:
			records = append(records, r)
		}
	}
	return records, damaged, err
}

// CheckWritable says why a new record could not be stored, or is nil.
func (s Store) CheckWritable() error {
	const recordSize = 4 << 10
	err := os.MkdirAll(s.dir(), 0o755)
	var f *os.File
	if err == nil {
		f, err = os.CreateTemp(s.dir(), ".check")
	}
	if err == nil {
		defer f.Close()
		_ = os.Remove(f.Name())
		_, err = f.Write(make([]byte, recordSize))
	}
	return s.explain(err)
}

// explain adds the way out to an error of writing.
func (s Store) explain(err error) error {
	switch {
	case errors.Is(err, unix.EROFS):
		return fmt.Errorf("the state directory %s is read-only; mount it read-write: %w", s, err)
	case errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT):
		return fmt.Errorf("the state directory %s is full; make room there: %w", s, err)
	}
	return err
}

// ErrBusy means that another process holds a lock.
var ErrBusy = errors.New("another CNI call is working on it")

// RebindKey names, for Lock, the binding of any VF to its driver.
var RebindKey = Key{IfName: "rebind"}

// Lock takes one attachment, or with the zero key the choice of VFs. Each lock
// is a byte of one file, so none leaves anything behind, even after a kill.
func (s Store) Lock(k Key, wait bool) (unlock func(), err error) {
	if err := os.MkdirAll(string(s), 0o700); err != nil {
		return nil, s.explain(err)
	}
	f, err := os.OpenFile(filepath.Join(string(s), "cni.lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, s.explain(err)
	}
	hash, how := k.Hash(), unix.F_OFD_SETLK
	if wait {
		how = unix.F_OFD_SETLKW
	}
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(binary.BigEndian.Uint64(hash[:]) >> 2), Len: 1}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.FcntlFlock(f.Fd(), how, &lock)
	}
	if err != nil {
		_ = f.Close()
		if errors.Is(err, unix.EAGAIN) {
			return nil, ErrBusy
		}
		return nil, fmt.Errorf("locking %s: %w", f.Name(), err)
	}
	return func() { _ = f.Close() }, nil
}

// ErrAgentRuns means that an agent has the state directory, though it may not answer.
var ErrAgentRuns = errors.New("an agent is running")
