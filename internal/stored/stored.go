// Package stored guards the JSON files of the state directory. Each begins with an object that
// has its format's "version". A file of a later version belongs to a release that the node was
// rolled back from, and is neither replaced nor removed.
package stored

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
)

// ErrNewer marks the error of a file that only a later release can read.
var ErrNewer = errors.New("written by a newer release")

// Version is that of a stored format.
type Version int

// NewerError says that a file is left alone, and what to do about it.
func NewerError(path string, found Version) error {
	return fmt.Errorf("%s has version %d, %w, and is left as it is; upgrade this node again, "+
		"or delete the file to give up what it holds", path, found, ErrNewer)
}

// Check fails only for a file whose version is later than newest.
func Check(path string, newest Version) error {
	f, err := os.Open(path)
	if err != nil {
		return nil // whoever goes on to use the path meets the same error
	}
	defer f.Close()
	if found := versionIn(f); found > newest {
		return NewerError(path, found)
	}
	return nil
}

// versionIn reads no further than it must. It is zero for a file without a version.
func versionIn(file io.Reader) Version {
	d := json.NewDecoder(file)
	start, _ := d.Token()
	if start != json.Delim('{') {
		return 0
	}
	for d.More() {
		key, _ := d.Token() // after an error, Decode fails too
		var value json.RawMessage
		if d.Decode(&value) != nil {
			return 0
		}
		if key == "version" {
			var version Version
			_ = json.Unmarshal(value, &version) // what is no number is no version
			return version
		}
	}
	return 0
}

// Write replaces a file atomically, unless it is of a later version.
func Write(path string, newest Version, content []byte) error {
	if err := Check(path, newest); err != nil {
		return err
	}
	return atomicfile.Write(path, content, 0o600)
}

// Remove deletes a file, unless it is of a later version.
func Remove(path string, newest Version) error {
	if err := Check(path, newest); err != nil {
		return err
	}
	return atomicfile.Remove(path)
}
