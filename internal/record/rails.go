package record

import (
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rails"
)

// RailsVersion is the version of a rails record.
const RailsVersion = 1

// railsRecord is what was set up in one pod for its overlapping interfaces. It
// is the pod's and no attachment's, since adding one changes another.
type railsRecord struct {
	Version int           `json:"version"`
	Changes rails.Changes `json:"changes"`
}

// PodKey names a whole pod, for Lock.
func PodKey(containerID string) Key { return Key{ContainerID: containerID} }

func (s Store) railsPath(containerID string) string {
	hash := PodKey(containerID).Hash()
	return filepath.Join(string(s), "rails", hex.EncodeToString(hash[:12])+".json")
}

// ReadRails returns nil if nothing was set up.
func (s Store) ReadRails(containerID string) (rails.Changes, error) {
	path := s.railsPath(containerID)
	b, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(b) == 0 {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var r railsRecord
	err = json.Unmarshal(b, &r)
	if r.Version > RailsVersion {
		err = fmt.Errorf("version %d was %w: upgrade this node again", r.Version, ErrNewer)
	}
	if err != nil {
		return nil, fmt.Errorf("rails record %s: %w", path, err)
	}
	return r.Changes, nil
}

// WriteRails replaces the record, or with no changes removes it.
func (s Store) WriteRails(containerID string, changes rails.Changes) error {
	if len(changes) == 0 {
		return atomicfile.Remove(s.railsPath(containerID))
	}
	b, err := json.Marshal(railsRecord{RailsVersion, changes})
	if err != nil {
		return err
	}
	return atomicfile.Write(s.railsPath(containerID), b, 0o600)
}
