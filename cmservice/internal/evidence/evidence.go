// Package evidence keeps what why and describe tell of a pod, so that it outlives the pod and
// the agent. Each pod has a file for each agent that has served it.
package evidence

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Beyond either bound, the oldest files go.
const (
	maxFiles = 1024
	maxBytes = 64 << 20
)

// Store is a node's. It is safe for concurrent use.
type Store struct {
	dir string
	// retention is zero if nothing is to be kept.
	retention time.Duration

	mu sync.Mutex
	// open has the names of the files whose pods are being served, and so can tell more themselves.
	open map[string]bool
}

// NewStore keeps its files in a state directory.
func NewStore(stateDir string, retention time.Duration) *Store {
	return &Store{dir: filepath.Join(stateDir, "evidence"), retention: retention, open: map[string]bool{}}
}

// Owner tells a pod from every other, even from a later one of the same name.
type Owner string

// OwnerOf is the same for each agent that serves the pod.
func OwnerOf(id nodeapi.Identity, ns netns.ID) Owner {
	hash := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %d", id.Namespace, id.Pod, id.UID, ns))
	return Owner(fmt.Sprintf("%x", hash[:12]))
}

// File is where one pod's evidence goes. One goroutine at a time may use it.
type File struct {
	store    *Store
	name     string
	identity nodeapi.Identity
	exists   bool
}

// Open writes nothing yet. It returns nil if nothing is to be kept.
func (s *Store) Open(id nodeapi.Identity, ns netns.ID) *File {
	if s.retention == 0 {
		return nil
	}
	f := &File{store: s, name: fmt.Sprintf("%s-%d.json", OwnerOf(id, ns), time.Now().UnixNano()), identity: id}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open[f.name] = true
	return f
}

// Save replaces the file's content.
func (f *File) Save(failures []nodeapi.Failure, connections []nodeapi.Description) error {
	content, err := encode(f.identity, failures, connections)
	if err != nil {
		return err
	}
	if err := atomicfile.Write(filepath.Join(f.store.dir, f.name), content, 0o600); err != nil {
		return err
	}
	if !f.exists {
		f.exists = true
		f.store.Prune()
	}
	return nil
}

// Close lets searches find the file, and starts its retention.
func (f *File) Close() {
	if f.exists {
		_ = os.Chtimes(filepath.Join(f.store.dir, f.name), time.Time{}, time.Now()) // it may have been pruned
	}
	f.store.mu.Lock()
	defer f.store.mu.Unlock()
	delete(f.store.open, f.name)
}

func (s *Store) isOpen(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.open[name]
}

// files lists those whose name has a prefix, newest first.
func (s *Store) files(prefix Owner) (all []fs.FileInfo) {
	entries, _ := os.ReadDir(s.dir) // there may be none yet
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), string(prefix)) {
			continue
		}
		if info, err := entry.Info(); err == nil {
			all = append(all, info)
		}
	}
	slices.SortFunc(all, func(a, b fs.FileInfo) int {
		return cmp.Or(b.ModTime().Compare(a.ModTime()), cmp.Compare(b.Name(), a.Name()))
	})
	return all
}

// Prune removes what is too old or too much. The file of a pod that is being served is never too old.
func (s *Store) Prune() {
	var count, size int64
	for _, file := range s.files("") {
		count++
		size += file.Size()
		expired := time.Since(file.ModTime()) > s.retention && !s.isOpen(file.Name())
		if expired || count > maxFiles || size > maxBytes {
			// A later release's stays; for the rest, the next call tries again.
			_ = stored.Remove(filepath.Join(s.dir, file.Name()), version)
		}
	}
}

// Search says which files to read.
type Search struct {
	// Owner, if set, is the only pod.
	Owner Owner
	Match func(nodeapi.Identity) bool
	// Since, if set, spares the files that have nothing newer.
	Since time.Time
}

// each lets read go on with each file that matches, newest first. It passes over those that are damaged.
func (s *Store) each(search Search, read func(*reader)) {
	for _, file := range s.files(search.Owner) {
		if s.isOpen(file.Name()) || time.Since(file.ModTime()) > s.retention || !MayHaveNews(file, search.Since) {
			continue
		}
		_ = readFile(filepath.Join(s.dir, file.Name()), func(r *reader) error { // Damaged tells of a failure
			if search.Match(r.Identity) {
				read(r)
			}
			return nil
		})
	}
}

// Failures lists those of pods that are gone, and those that earlier agents saw.
func (s *Store) Failures(search Search) (all []nodeapi.Failure) {
	s.each(search, func(r *reader) {
		failures, _ := r.failures() // Damaged tells of it
		all = append(all, failures...)
	})
	return all
}

// Describe lists the connections that had an ID, newest first.
func (s *Store) Describe(search Search, id string) (all []nodeapi.Description) {
	s.each(search, func(r *reader) {
		found, _ := r.connections(id) // Damaged tells of it
		all = append(all, found...)
	})
	return all
}

// Damaged names each file that cannot be read whole, and says how.
func (s *Store) Damaged() (problems []string) {
	for _, file := range s.files("") {
		if isUnfinished(file) {
			continue
		}
		path := filepath.Join(s.dir, file.Name())
		err := readFile(path, func(r *reader) error {
			_, err := r.connections("")
			return err
		})
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			problems = append(problems, fmt.Sprintf("%s: %v", path, err))
		}
	}
	return problems
}

// MayHaveNews reports a file that is whole, and was written after a time.
func MayHaveNews(file fs.FileInfo, since time.Time) bool {
	// File systems round times down.
	const rounding = 2 * time.Second
	return !isUnfinished(file) && !file.ModTime().Add(rounding).Before(since)
}

// isUnfinished reports a file that atomicfile is writing, or was when its agent was killed.
func isUnfinished(file fs.FileInfo) bool { return strings.HasPrefix(file.Name(), ".") }

// readFile reads the header, and lets read go on.
func readFile(path string, read func(*reader) error) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	r, err := newReader(f)
	if err != nil {
		return err
	}
	return read(r)
}
