package bpf

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/gatedir"
)

// Pins is a folder of the BPF file system. What is pinned there works on while no agent runs.
//
//	v1/maps/NAME         the maps, which outlive any programs
//	v1/links-HASH/NAME   the attached programs of one object file
type Pins struct{ gatedir.Dir }

func (p Pins) maps() string { return filepath.Join(p.Current(), "maps") }

func (p Pins) links() string {
	hash := sha256.Sum256(_GateBytes)
	return filepath.Join(p.Current(), fmt.Sprintf("links-%x", hash[:8]))
}

// AreWhole reports whether this release's programs are pinned, and their maps.
func (p Pins) AreWhole() bool { return exists(p.maps()) && exists(p.links()) }

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (p Pins) checkFileSystem() error {
	root := filepath.Dir(string(p.Dir))
	var info unix.Statfs_t
	err := unix.Statfs(root, &info)
	if err == nil && info.Type == unix.BPF_FS_MAGIC {
		return nil
	}
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("no BPF file system is mounted at %s; on the node, run: mount -t bpf bpf /sys/fs/bpf", root)
	}
	return fmt.Errorf("looking at %s: %w", root, err)
}

// fillAtomically makes a folder that appears whole, or not at all.
func fillAtomically(dir string, fill func(dir string) error) error {
	draft := dir + "-draft"
	if err := os.RemoveAll(draft); err != nil {
		return err
	}
	if err := os.MkdirAll(draft, 0o700); err != nil {
		return err
	}
	if err := fill(draft); err != nil {
		return errors.Join(err, os.RemoveAll(draft))
	}
	return os.Rename(draft, dir)
}

// removeOtherLinks detaches the programs of other object files.
func (p Pins) removeOtherLinks() error {
	all, err := filepath.Glob(filepath.Join(p.Current(), "links-*"))
	for _, dir := range all {
		if dir != p.links() {
			err = errors.Join(err, os.RemoveAll(dir))
		}
	}
	return err
}
