// Package claims keeps the DRA claims that are prepared on a node, and gives their VFs to pods.
// It does that by running the network's CNI plugins, so a claim has the plan and undo of any ADD.
// It knows neither the Kubernetes API nor the kubelet.
package claims

import (
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	storedfile "github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

// Config is all that a Manager is given.
type Config struct {
	// Dir has the stored claims, and libcni's results.
	Dir string
	// Networks is the file that ReadNetworks reads, anew for each claim.
	Networks string
	// CNIDir has the plugins. It is in the mount namespace HostMounts, or if that is empty, in this process's.
	CNIDir, HostMounts string
	Log                *zap.Logger
}

// Manager has a node's claims.
type Manager struct {
	cfg Config
	// Changes follows List.
	Changes nodeapi.Changes
	// attaching has one job for each sandbox.
	attaching singleflight.Group

	mu     sync.Mutex
	claims map[nodeapi.UID]*claim
	// damaged has, by claim, why its file could not be read.
	damaged map[nodeapi.UID]error
}

// claim is one that is prepared.
type claim struct {
	// busy is held by whoever changes the claim, for as long as its plugins run.
	busy sync.Mutex
	// now is replaced under both busy and Manager.mu. It is nil once the claim is released.
	now *stored
}

// New reads what an earlier agent has stored.
func New(cfg Config) *Manager {
	m := &Manager{cfg: cfg, claims: map[nodeapi.UID]*claim{}, damaged: map[nodeapi.UID]error{}}
	paths, _ := filepath.Glob(filepath.Join(cfg.Dir, "*.json")) // the pattern is valid
	for _, path := range paths {
		uid := nodeapi.UID(strings.TrimSuffix(filepath.Base(path), ".json"))
		s, err := read(path)
		if err != nil {
			m.damaged[uid] = err
			continue
		}
		m.claims[uid] = &claim{now: s}
	}
	return m
}

// Damaged has an error for each claim whose file could not be read.
func (m *Manager) Damaged() []error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.damaged))
}

// checkNotNewer keeps a later release's file from being replaced or removed, with VFs that only that release can give back.
func (m *Manager) checkNotNewer(uid nodeapi.UID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if errors.Is(m.damaged[uid], storedfile.ErrNewer) {
		return m.damaged[uid]
	}
	return nil
}

// matching lists claims in the order that they were prepared.
func (m *Manager) matching(matches func(*stored) bool) (found []*stored) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.claims {
		if matches(c.now) {
			found = append(found, c.now)
		}
	}
	slices.SortFunc(found, func(a, b *stored) int { return a.Prepared.Compare(b.Prepared) })
	return found
}

// List has every claim.
func (m *Manager) List() (all []nodeapi.Claim) {
	for _, s := range m.matching(func(*stored) bool { return true }) {
		all = append(all, s.Claim)
	}
	return all
}

// NetworkOf is empty for an interface that no claim has made.
func (m *Manager) NetworkOf(sandboxID, ifName string) nodeapi.NetworkName {
	for _, s := range m.matching(func(s *stored) bool { return s.isIn(sandboxID) }) {
		if i := slices.Index(s.IfNames, ifName); i >= 0 {
			return s.Devices[i].Network
		}
	}
	return ""
}

var errNotPrepared = errors.New("the claim is not prepared")

// change runs edit on a claim that nobody else is changing.
func (m *Manager) change(uid nodeapi.UID, edit func(*claim) error) error {
	m.mu.Lock()
	c := m.claims[uid]
	m.mu.Unlock()
	if c == nil {
		return errNotPrepared
	}
	c.busy.Lock()
	defer c.busy.Unlock()
	if c.now == nil {
		return errNotPrepared
	}
	return edit(c)
}

// save stores a claim's next state, and then lets others see it.
func (m *Manager) save(c *claim, next *stored) error {
	if err := next.write(m.Path(next.UID)); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	c.now, m.claims[next.UID] = next, c
	delete(m.damaged, next.UID)
	m.Changes.Note()
	return nil
}
