package journal

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
)

const newSuffix, damagedSuffix = ".new", ".damaged"

// ErrLocked means that another process has the state directory.
var ErrLocked = errors.New("another agent is using it")

// Name is a pod's namespace's inode. That is reused, so only a log's Scope records
// say whose it is.
type Name uint32

// Dir is a state directory that this process has to itself.
type Dir struct {
	path, bootID string
	lock         *os.File
}

// Lock takes a state directory. One that has been used before may be read-only.
func Lock(path, bootID string) (*Dir, error) {
	err := os.MkdirAll(path, 0o700)
	d := &Dir{path: path, bootID: bootID}
	if err == nil {
		d.lock, err = os.OpenFile(filepath.Join(path, "agent.lock"), os.O_RDONLY|os.O_CREATE, 0o600)
	}
	if err != nil {
		return nil, fmt.Errorf("the state directory cannot be written; make room there, mount it read-write, or give another --state-dir: %w", err)
	}
	if unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		d.Unlock()
		return nil, fmt.Errorf("state directory %s: %w; stop that one, or give this one its own --state-dir", path, ErrLocked)
	}
	return d, nil
}

// Unlock lets the next agent in.
func (d *Dir) Unlock() { _ = d.lock.Close() }

func (d *Dir) folder() string { return filepath.Join(d.path, "journals") }

func (n Name) String() string { return strconv.FormatUint(uint64(n), 10) }

// Journal names a pod's log. Load or Clear opens it.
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

// KeepOnly deletes the logs of pods that went while no agent ran.
func (d *Dir) KeepOnly(names []Name) {
	entries, _ := os.ReadDir(d.folder())
	for _, e := range entries {
		n, err := strconv.ParseUint(strings.TrimSuffix(e.Name(), filepath.Ext(e.Name())), 10, 32)
		if err == nil && !slices.Contains(names, Name(n)) {
			_ = os.Remove(filepath.Join(d.folder(), e.Name())) // what stays matches no later pod
		}
	}
}

func (d *Dir) sharedPath() string { return filepath.Join(d.path, "journal") }

// ReadShared reads the one log that earlier releases kept for all pods. The error
// says what was lost; the records are usable all the same.
func (d *Dir) ReadShared() (map[Name]*Records, error) {
	c, err := read(d.sharedPath(), d.bootID)
	if err != nil {
		_ = os.Rename(d.sharedPath(), d.sharedPath()+damagedSuffix)
		return nil, fmt.Errorf("journal %s was set aside: %w", d.sharedPath()+damagedSuffix, err)
	}
	pods := map[Name]*Records{}
	for inode, records := range c.pods {
		pods[Name(inode)] = records
	}
	if c.damage != nil {
		return pods, fmt.Errorf("journal %s: %w", d.sharedPath(), c.damage)
	}
	return pods, nil
}

// RetireShared follows once every pod has its own log. It leaves a header, so that an
// earlier agent refuses to start, where it would have dropped every connection.
func (d *Dir) RetireShared() error { return atomicfile.Write(d.sharedPath(), header(d.bootID), 0o600) }
