package record

import (
	"encoding/json"
	"path/filepath"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rails"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

// RailsVersion is the version of a rails record.
const RailsVersion = 1

// railsRecord is what was set up in one pod for its overlapping interfaces. It
// is the pod's and no attachment's, since adding one changes another.
type railsRecord struct {
	Version int           `json:"version"`
	Changes rails.Changes `json:"changes"`
}

func (r *railsRecord) storedVersion() int { return r.Version }

// PodKey names a whole pod, for Lock.
func PodKey(containerID string) Key { return Key{ContainerID: containerID} }

func (s Store) railsPath(containerID string) string {
	return filepath.Join(string(s), "rails", PodKey(containerID).fileName())
}

// ReadRails returns nil if nothing was set up.
func (s Store) ReadRails(containerID string) (rails.Changes, error) {
	return readRails(s.railsPath(containerID))
}

func readRails(path string) (rails.Changes, error) {
	var r railsRecord
	found, err := readFile(path, "rails record", &r, RailsVersion)
	if !found {
		return nil, err
	}
	return r.Changes, nil
}

// WriteRails replaces the record, or with no changes removes it.
func (s Store) WriteRails(containerID string, changes rails.Changes) error {
	if len(changes) == 0 {
		return stored.Remove(s.railsPath(containerID), RailsVersion)
	}
	b, err := json.Marshal(railsRecord{RailsVersion, changes})
	if err != nil {
		return err
	}
	return s.explain(stored.Write(s.railsPath(containerID), RailsVersion, b))
}
