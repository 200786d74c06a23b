// Package claims keeps the DRA claims that are prepared on a node, and gives their VFs to pods.
// It does that by running the network's CNI plugins, so a claim has the plan and undo of any ADD.
// It knows neither the Kubernetes API nor the kubelet.
package claims

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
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

// maxDevices is what Kubernetes allows one claim.
const maxDevices = 32

var uidForm = regexp.MustCompile(`^[0-9a-zA-Z-]{1,64}$`)

// CheckUID refuses what could not be part of a file's name.
func CheckUID(uid nodeapi.UID) error {
	if !uidForm.MatchString(string(uid)) {
		return nodeapi.Errorf(http.StatusBadRequest, "%q is not a claim's UID", uid)
	}
	return nil
}

// Reserve says which pods a claim is for now. It reports false if the claim is not prepared.
func (m *Manager) Reserve(uid nodeapi.UID, pods []nodeapi.UID) (known bool, err error) {
	err = m.change(uid, func(c *claim) error {
		if slices.Equal(c.now.Pods, pods) {
			return nil
		}
		next := c.now.clone()
		next.Pods = pods
		return m.save(c, next)
	})
	if errors.Is(err, errNotPrepared) {
		return false, nil
	}
	return true, err
}

// Prepare stores a new claim, if the administrator has offered what it asks for.
// poolOf has the pool of each VF that may be claimed. Calls must not overlap.
func (m *Manager) Prepare(ctx context.Context, want nodeapi.Claim, poolOf map[string]string) error {
	if len(want.Devices) == 0 || len(want.Devices) > maxDevices {
		return nodeapi.Errorf(http.StatusBadRequest, "the claim has %d VFs; the allowed range is 1 to %d", len(want.Devices), maxDevices)
	}
	if err := m.checkNotNewer(want.UID); err != nil {
		return err
	}
	networks, err := ReadNetworks(m.cfg.Networks)
	if err != nil {
		return err
	}
	s := &stored{Version: version, Claim: nodeapi.Claim{UID: want.UID, Namespace: want.Namespace, Name: want.Name, Pods: want.Pods}, Prepared: time.Now()}
	for _, device := range want.Devices {
		config, err := offeredConfig(networks, want.Namespace, device, poolOf[device.ID])
		if err != nil {
			return err
		}
		s.Devices = append(s.Devices, nodeapi.ClaimedDevice{ID: device.ID, Network: device.Network})
		s.Configs = append(s.Configs, config)
	}
	if err := m.releaseEarlier(ctx, s); err != nil {
		return err
	}
	return m.save(&claim{}, s)
}

func offeredConfig(networks []Network, namespace string, device nodeapi.ClaimedDevice, pool string) (json.RawMessage, error) {
	i := slices.IndexFunc(networks, func(n Network) bool { return n.Name == device.Network })
	switch {
	case i < 0:
		return nil, nodeapi.Errorf(http.StatusNotFound, "this node has no network %q for claims; a new one takes a minute to arrive", device.Network)
	case !networks[i].isOfferedTo(namespace):
		return nil, nodeapi.Errorf(http.StatusForbidden, "network %s is not offered to namespace %q: use one of its own, or have it added to the network's sharedWith", device.Network, namespace)
	case pool != networks[i].Pool:
		return nil, nodeapi.Errorf(http.StatusConflict, "VF %q is not on offer in %s, the pool of network %s; doctor says why", device.ID, networks[i].Pool, device.Network)
	}
	return networks[i].Config, networks[i].CheckIPAM()
}

// releaseEarlier frees VFs from claims that Kubernetes has forgotten sooner than the kubelet, as after a forced deletion.
func (m *Manager) releaseEarlier(ctx context.Context, wanted *stored) error {
	isWanted := func(d nodeapi.ClaimedDevice) bool {
		return slices.ContainsFunc(wanted.Devices, func(w nodeapi.ClaimedDevice) bool { return w.ID == d.ID })
	}
	for _, earlier := range m.matching(func(s *stored) bool { return slices.ContainsFunc(s.Devices, isWanted) }) {
		if earlier.Sandbox != nil && earlier.Sandbox.exists() {
			return nodeapi.Errorf(http.StatusServiceUnavailable, "try again later: pod %v still has one of the VFs, through the claim %v", earlier.Sandbox.Pod, earlier)
		}
		if err := m.Release(ctx, earlier.UID); err != nil {
			return err
		}
	}
	return nil
}

// Release takes a claim's VFs back, and forgets it. Repeating it is harmless.
func (m *Manager) Release(ctx context.Context, uid nodeapi.UID) error {
	if err := m.checkNotNewer(uid); err != nil {
		return err
	}
	err := m.change(uid, func(c *claim) error {
		if err := m.detach(ctx, c); err != nil {
			return err
		}
		return m.forget(uid, c)
	})
	if errors.Is(err, errNotPrepared) {
		return m.forget(uid, &claim{}) // it may have left a damaged file
	}
	return err
}

func (m *Manager) forget(uid nodeapi.UID, c *claim) error {
	if err := atomicfile.Remove(m.Path(uid)); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	c.now = nil
	delete(m.claims, uid)
	delete(m.damaged, uid)
	m.Changes.Note()
	return nil
}
