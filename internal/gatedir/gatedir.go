// Package gatedir is the folder in which an agent pins its gate. The CNI plugin removes that
// with a node's last pod if no agent does, and so need not know what is in it.
package gatedir

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

// DefaultRoot is where systemd mounts the BPF file system.
const DefaultRoot = "/sys/fs/bpf"

// Version is that of the maps' layouts.
const Version = 1

// Dir has a folder for each version.
type Dir string

// Of is under the BPF file system's root. Each state directory has its own, as each has an agent of its own.
func Of(root, stateDir string) Dir {
	hash := sha256.Sum256([]byte(filepath.Clean(stateDir)))
	return Dir(filepath.Join(root, fmt.Sprintf("rdma-cm-plugin-%x", hash[:4])))
}

// Current is this release's folder.
func (d Dir) Current() string { return filepath.Join(string(d), "v"+strconv.Itoa(Version)) }

// CheckVersion fails for the gate of a release that the node was rolled back from.
func (d Dir) CheckVersion() error {
	entries, _ := os.ReadDir(string(d)) // there are none before the first load
	for _, entry := range entries {
		version, _ := strconv.Atoi(strings.TrimPrefix(entry.Name(), "v"))
		if version > Version {
			return stored.NewerError(filepath.Join(string(d), entry.Name()), stored.Version(version))
		}
	}
	return nil
}

// Remove leaves nothing pinned, but for a later release's gate.
func (d Dir) Remove() error {
	// Whoever may not look into the file system cannot have pinned anything there.
	_, err := os.Lstat(string(d))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	if err := d.CheckVersion(); err != nil {
		return err
	}
	return os.RemoveAll(string(d))
}
