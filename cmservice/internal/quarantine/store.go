// Package quarantine remembers which pods are in quarantine, and holds their VFs' links down.
// It knows nothing of QPs or of policy.
package quarantine

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// version is the stored format's.
const version = 1

// keptFor is how long a quarantine outlasts its pod's last attachment. A DEL does not prove
// that a pod is gone: the kubelet may make its sandbox anew, also after a reboot.
const keptFor = 30 * 24 * time.Hour

// Store has a file for each pod in quarantine. Its methods must not run at once, but for Has.
type Store struct{ dir string }

// NewStore keeps its files in a state directory.
func NewStore(stateDir string) Store { return Store{filepath.Join(stateDir, "quarantine")} }

type file struct {
	Version int `json:"version"`
	nodeapi.Identity
	// BootID is that of Links, which a reboot undoes.
	BootID string `json:"bootID"`
	// Links has the state that each VF had before it was taken down.
	Links map[sysfs.PCI]linkState `json:"links,omitempty"`
}

// path has the pod's UID in it, so that a later pod of the same name is not in quarantine.
func (s Store) path(pod nodeapi.Identity) string {
	hash := sha256.Sum256(fmt.Appendf(nil, "%q %q %q", pod.Namespace, pod.Pod, pod.UID))
	return filepath.Join(s.dir, fmt.Sprintf("%x.json", hash[:16]))
}

func (s Store) paths() []string {
	paths, _ := filepath.Glob(filepath.Join(s.dir, "*.json")) // the pattern is well formed
	return paths
}

// Has goes by the file's name alone, so that one which is damaged, or a later release's, still holds.
func (s Store) Has(pod nodeapi.Identity) bool {
	_, err := os.Stat(s.path(pod))
	return err == nil
}

// read gives an empty file for one that is missing or damaged.
func (s Store) read(path string) (*file, error) {
	if err := stored.Check(path, version); err != nil {
		return nil, err
	}
	content, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var f file
	if json.Unmarshal(content, &f) != nil || f.BootID != record.BootID() || f.Links == nil {
		f.Links = map[sysfs.PCI]linkState{}
	}
	return &f, nil
}

func (s Store) write(pod nodeapi.Identity, f *file) error {
	f.Version, f.Identity, f.BootID = version, pod, record.BootID()
	content, err := json.Marshal(f)
	if err != nil {
		return err
	}
	return stored.Write(s.path(pod), version, content)
}

// Begin stores a quarantine. Repeating it is harmless.
func (s Store) Begin(pod nodeapi.Identity) error {
	f, err := s.read(s.path(pod))
	if err != nil {
		return err
	}
	return s.write(pod, f)
}

// End puts the pod's links back, and then forgets its quarantine. Repeating it is harmless.
func (s Store) End(pod nodeapi.Identity) error {
	f, err := s.read(s.path(pod))
	if err != nil {
		return err
	}
	for vf, state := range f.Links {
		err = errors.Join(err, restoreLink(vf, state))
	}
	if err != nil {
		return err
	}
	return stored.Remove(s.path(pod), version)
}

// Tidy takes the pods that the node has. It forgets the quarantines of those that it has not had for long.
func (s Store) Tidy(present []nodeapi.Identity) {
	now := time.Now()
	for _, pod := range present {
		_ = os.Chtimes(s.path(pod), now, now) // most pods have no file
	}
	for _, path := range s.paths() {
		info, err := os.Stat(path)
		if err == nil && now.Sub(info.ModTime()) > keptFor {
			_ = stored.Remove(path, version) // the next call tries again
		}
	}
}
