package claims

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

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
