package claims

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	storedfile "github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// version is the stored format's.
const version = 1

// Sandbox is one run of a pod.
type Sandbox struct {
	ID  string           `json:"id"`
	Pod nodeapi.Identity `json:"pod"`
	// Netns is empty for a pod in the host's network.
	Netns string `json:"netns"`
}

// exists is false only on proof: a namespace that cannot be opened just now may still have its VFs.
func (s *Sandbox) exists() bool {
	ns, err := netns.Open(s.Netns)
	if err == nil {
		ns.Close()
	}
	return !errors.Is(err, netns.ErrGone)
}

// stored is a prepared claim. Nobody changes one that others can see.
type stored struct {
	Version int `json:"version"`
	nodeapi.Claim
	// Prepared orders a pod's claims, and so its interfaces.
	Prepared time.Time `json:"prepared"`
	// Configs has each device's network as it was offered, so that DEL gets what ADD got.
	Configs []json.RawMessage `json:"configs"`
	// Sandbox and IfNames are stored before the first ADD, and stay until the last DEL.
	Sandbox *Sandbox `json:"sandbox,omitempty"`
	IfNames []string `json:"ifNames,omitempty"`
}

func (s *stored) clone() *stored {
	c := *s
	c.Devices = slices.Clone(s.Devices)
	return &c
}

func (s *stored) String() string { return s.Namespace + "/" + s.Name }

func (s *stored) isIn(sandboxID string) bool { return s.Sandbox != nil && s.Sandbox.ID == sandboxID }

// isAttached means that every ADD has succeeded.
func (s *stored) isAttached() bool { return s.Sandbox != nil && s.Devices[0].Interface != nil }

func (s *stored) write(path string) error {
	b, err := json.Marshal(s)
	if err != nil {
		return err
	}
	return atomicfile.Write(path, b, 0o600)
}

func read(path string) (*stored, error) {
	b, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	s, err := parseStored(b)
	if err != nil {
		return nil, fmt.Errorf("the claim in %s cannot be used: %w", path, err)
	}
	return s, nil
}

func parseStored(b []byte) (*stored, error) {
	var s stored
	err := json.Unmarshal(b, &s)
	switch {
	case s.Version > version:
		return nil, fmt.Errorf("version %d was %w: upgrade this node again", s.Version, storedfile.ErrNewer)
	case err != nil:
		return nil, err
	case len(s.Devices) == 0 || len(s.Configs) != len(s.Devices) || s.Sandbox != nil && len(s.IfNames) != len(s.Devices):
		return nil, fmt.Errorf("it has %d devices, %d configs and %d interfaces", len(s.Devices), len(s.Configs), len(s.IfNames))
	}
	return &s, nil
}

// Path is the file that has a claim.
func (m *Manager) Path(uid nodeapi.UID) string {
	return filepath.Join(m.cfg.Dir, string(uid)+".json")
}
