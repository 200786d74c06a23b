// Package atomicfile replaces files so that no reader sees half of one. Each
// path must have one writer at a time.
package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// The temporary name is fixed, so that a killed writer's leftovers can be found.
func temporary(path string) string {
	return filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".new")
}

// Write replaces a file, and makes its directory if need be.
func Write(path string, data []byte, mode fs.FileMode) error {
	err := os.MkdirAll(filepath.Dir(path), 0o755)
	if err == nil {
		err = os.WriteFile(temporary(path), data, mode)
	}
	if err == nil {
		err = os.Rename(temporary(path), path)
	}
	if err != nil {
		_ = os.Remove(temporary(path))
	}
	return err
}

// Remove deletes a file, if it is there, and any unfinished replacement.
func Remove(path string) error {
	_ = os.Remove(temporary(path))
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
