package journal

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

const newSuffix, damagedSuffix, lockName = ".new", ".damaged", "agent.lock"

// ErrLocked means that another process has the state directory.
var ErrLocked = errors.New("another agent is using it")

// Name is a pod's namespace's inode. That is reused, so only a log's Scope records
// say whose it is.
type Name uint32

// Dir is a state directory that this process has locked.
type Dir struct {
	path, bootID string
	lock         *os.File
}

// Lock takes a state directory for an agent. One that has been used before may be read-only.
func Lock(path, bootID string) (*Dir, error) {
	err := os.MkdirAll(path, 0o700)
	d := &Dir{path: path, bootID: bootID}
	if err == nil {
		d.lock, err = os.OpenFile(filepath.Join(path, lockName), os.O_RDONLY|os.O_CREATE, 0o600)
	}
	if err != nil {
		return nil, fmt.Errorf("the state directory cannot be written; make room there, mount it read-write, or give another --state-dir: %w", err)
	}
	// A plugin that stands in for the agent has the pods' ports, for a short while.
	turn, err := Visit(path, bootID)
	if err != nil {
		d.Unlock()
		return nil, err
	}
	defer turn.Unlock()
	if unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		d.Unlock()
		return nil, fmt.Errorf("state directory %s: %w; stop that one, or give this one its own --state-dir", path, ErrLocked)
	}
	return d, nil
}

// Visit takes a state directory for reading. It waits for any other visitor, and no agent starts until Unlock.
func Visit(path, bootID string) (*Dir, error) {
	folder, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	// Go's signal handlers restart the call.
	if err := unix.Flock(int(folder.Fd()), unix.LOCK_EX); err != nil {
		_ = folder.Close()
		return nil, fmt.Errorf("locking the state directory %s: %w", path, err)
	}
	return &Dir{path: path, bootID: bootID, lock: folder}, nil
}

// HasAgent tells a visitor whether an agent runs.
func (d *Dir) HasAgent() bool {
	lock, err := os.Open(filepath.Join(d.path, lockName))
	if err != nil {
		return false
	}
	defer lock.Close()
	return unix.Flock(int(lock.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil
}

// Unlock lets the next agent in.
func (d *Dir) Unlock() { _ = d.lock.Close() }

func (d *Dir) folder() string { return filepath.Join(d.path, "journals") }

func (n Name) String() string { return strconv.FormatUint(uint64(n), 10) }

// Journal names a pod's log. Resume, Replace or Clear opens it.
func (d *Dir) Journal(name Name) *Journal {
	return &Journal{path: filepath.Join(d.folder(), name.String()), bootID: d.bootID}
}

// Size is that of a pod's log on disk.
func (d *Dir) Size(name Name) int64 {
	info, err := os.Stat(d.Journal(name).path)
	if err != nil {
		return 0
	}
	return info.Size()
}

// Has reports whether a pod has a log.
func (d *Dir) Has(name Name) bool {
	_, err := os.Stat(d.Journal(name).path)
	return !errors.Is(err, fs.ErrNotExist)
}

// CheckVersion fails if a later release has written the log of that name.
func (d *Dir) CheckVersion(name Name) error { return checkVersion(d.Journal(name).path) }

func checkVersion(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return nil // whoever goes on to use the path meets the same error
	}
	defer f.Close()
	head := make([]byte, len(magic)+4)
	_, err = io.ReadFull(f, head)
	version := le.Uint32(head[len(magic):])
	if err == nil && bytes.HasPrefix(head, []byte(magic)) && version > Version {
		return fmt.Errorf("journal %w", stored.NewerError(path, stored.Version(version)))
	}
	return nil
}

// KeepOnly deletes the logs of pods that are gone, but for a later release's. names must have every pod that may not be.
func (d *Dir) KeepOnly(names []Name) {
	entries, _ := os.ReadDir(d.folder())
	for _, e := range entries {
		path := filepath.Join(d.folder(), e.Name())
		n, err := strconv.ParseUint(strings.TrimSuffix(e.Name(), filepath.Ext(e.Name())), 10, 32)
		if err == nil && !slices.Contains(names, Name(n)) && checkVersion(path) == nil {
			_ = os.Remove(path) // what stays matches no later pod
		}
	}
}

func (d *Dir) sharedPath() string { return filepath.Join(d.path, "journal") }

// Shared is the one log that earlier releases kept for all pods.
type Shared struct {
	Pods map[Name]*Records
	// Damage says what was lost, if anything was.
	Damage error
}

// ReadShared changes nothing. After an error the log must be left alone.
func (d *Dir) ReadShared() (Shared, error) {
	c, err := read(d.sharedPath())
	if err != nil {
		return Shared{}, fmt.Errorf("journal %w", err)
	}
	if c.bootID != "" && c.bootID != d.bootID {
		return Shared{}, nil
	}
	shared := Shared{Pods: map[Name]*Records{}, Damage: c.damage}
	for inode, records := range c.pods {
		shared.Pods[Name(inode)] = records
	}
	return shared, nil
}

// KeepDamagedShared is Journal.KeepDamaged for the shared log.
func (d *Dir) KeepDamagedShared(why error) error {
	return (&Journal{path: d.sharedPath()}).KeepDamaged(why)
}

// RetireShared follows once every pod has its own log. It leaves a header, so that an
// earlier agent refuses to start, where it would have dropped every connection.
func (d *Dir) RetireShared() error { return atomicfile.Write(d.sharedPath(), header(d.bootID), 0o600) }
