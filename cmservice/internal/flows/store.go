package flows

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

// SaveInterval is how often Save is to be called.
const SaveInterval = 5 * time.Second

// These bound the files of pods that are gone.
const maxFiles, maxBytes = 4096, 256 << 20

// Store is a node's. Each pod has one file. It is safe for concurrent use.
type Store struct {
	dir string
	// retention is zero if nothing is to be stored.
	retention time.Duration
	log       *zap.Logger

	mu sync.Mutex
	// open has the pods that are being served, by the name of their file.
	open map[string]*Pod
}

// NewStore keeps its files in a state directory.
func NewStore(stateDir string, retention time.Duration, log *zap.Logger) *Store {
	return &Store{dir: filepath.Join(stateDir, "flows"), retention: retention, log: log, open: map[string]*Pod{}}
}

func (s *Store) path(name string) string { return filepath.Join(s.dir, name) }

// Open takes up a pod's flows. It does no I/O.
func (s *Store) Open(id nodeapi.Identity, owner evidence.Owner) *Pod {
	// A name begins with the namespace's hash, so that Prune need read no file.
	namespace := sha256.Sum256([]byte(id.Namespace))
	p := &Pod{store: s, name: fmt.Sprintf("%x-%s.json", namespace[:8], owner), identity: id, table: newTable(), totals: map[nodeapi.Verdict]uint64{}}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open[p.name] = p
	return p
}

func (s *Store) openPods() map[string]*Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.open)
}

// Save stores what is due.
func (s *Store) Save() {
	for _, p := range s.openPods() {
		p.save(time.Now())
	}
}

// closedFiles lists all but those of some pods, oldest first.
func (s *Store) closedFiles(open map[string]*Pod) (all []fs.FileInfo) {
	entries, _ := os.ReadDir(s.dir) // there may be none yet
	for _, entry := range entries {
		info, err := entry.Info()
		if err == nil && open[entry.Name()] == nil {
			all = append(all, info)
		}
	}
	slices.SortFunc(all, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	return all
}

func (s *Store) isExpired(file fs.FileInfo) bool { return time.Since(file.ModTime()) > s.retention }

// Search says which flows to list.
type Search struct {
	HasPod  func(nodeapi.Identity) bool
	HasFlow func(*nodeapi.Flow) bool
	// Since, if set, spares the files that have nothing newer.
	Since time.Time
}

// Each visits the flows of one pod after another, also of those that are gone, until visit fails.
func (s *Store) Each(search Search, visit func([]nodeapi.Flow) error) error {
	open := s.openPods()
	for _, p := range open {
		if !search.HasPod(p.identity) {
			continue
		}
		if err := visit(p.List(search.HasFlow)); err != nil {
			return err
		}
	}
	for _, file := range s.closedFiles(open) {
		if s.isExpired(file) || !evidence.MayHaveNews(file, search.Since) {
			continue
		}
		if err := visit(s.readClosed(file, search)); err != nil {
			return err
		}
	}
	return nil
}

// readClosed tells of a file without a header only if the search is for every pod.
func (s *Store) readClosed(file fs.FileInfo, search Search) []nodeapi.Flow {
	var owner nodeapi.Identity
	flows, err := readFile(s.path(file.Name()), func(id nodeapi.Identity) bool {
		owner = id
		return search.HasPod(id)
	})
	if err != nil && !errors.Is(err, fs.ErrNotExist) && search.HasPod(owner) {
		flows = append(flows, unreadable(owner, file.ModTime(), fmt.Errorf("%s: %w", file.Name(), err)))
	}
	return slices.DeleteFunc(flows, func(f nodeapi.Flow) bool { return !search.HasFlow(&f) })
}

// Prune removes the files of gone pods that are too old or too many.
func (s *Store) Prune() {
	var kept, going []fs.FileInfo
	for _, file := range s.closedFiles(s.openPods()) {
		if s.isExpired(file) {
			going = append(going, file)
		} else {
			kept = append(kept, file)
		}
	}
	for _, file := range append(going, overLimits(kept)...) {
		// A later release's stays; for the rest, the next call tries again.
		_ = stored.Remove(s.path(file.Name()), version)
	}
}

// overLimits takes files oldest first. Those to go are always of the namespace that has
// the most, so that no tenant's pods push out another's. Of those it is the oldest, or for room the largest.
func overLimits(files []fs.FileInfo) (going []fs.FileInfo) {
	byNamespace := map[string][]fs.FileInfo{}
	for _, file := range files {
		namespace, _, _ := strings.Cut(file.Name(), "-")
		byNamespace[namespace] = append(byNamespace[namespace], file)
	}
	takeFromLargest := func(measure func([]fs.FileInfo) int64, choose func([]fs.FileInfo) fs.FileInfo) {
		largest := slices.MaxFunc(slices.Sorted(maps.Keys(byNamespace)), func(a, b string) int {
			return cmp.Compare(measure(byNamespace[a]), measure(byNamespace[b]))
		})
		file := choose(byNamespace[largest])
		isChosen := func(other fs.FileInfo) bool { return other.Name() == file.Name() }
		byNamespace[largest], files = slices.DeleteFunc(byNamespace[largest], isChosen), slices.DeleteFunc(files, isChosen)
		going = append(going, file)
	}
	for sizeOf(files) > maxBytes {
		takeFromLargest(sizeOf, largestOf)
	}
	for len(files) > maxFiles {
		takeFromLargest(func(some []fs.FileInfo) int64 { return int64(len(some)) }, func(some []fs.FileInfo) fs.FileInfo { return some[0] })
	}
	return going
}

func sizeOf(files []fs.FileInfo) (size int64) {
	for _, file := range files {
		size += file.Size()
	}
	return size
}

func largestOf(files []fs.FileInfo) fs.FileInfo {
	return slices.MaxFunc(files, func(a, b fs.FileInfo) int { return cmp.Compare(a.Size(), b.Size()) })
}
