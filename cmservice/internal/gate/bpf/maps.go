package bpf

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/cilium/ebpf"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// PodID is the cookie of a pod's network namespace. Unlike an inode, it is never given out again.
type PodID netns.Cookie

// Maps are a node's. Their methods are safe for concurrent use.
type Maps struct {
	byName map[string]*ebpf.Map
	spec   *ebpf.CollectionSpec
}

var mapNames = []string{GateMapPods, GateMapMadeNamespaces, GateMapOpenPeers, GateMapApprovals, GateMapNamedPeers,
	GateMapCounts, GateMapQpPeers, GateMapPasses, GateMapReports, GateMapTallies}

// OpenMaps finds those that an earlier agent has pinned, or gives nil. It loads nothing, and so is quick.
func OpenMaps(pins Pins) (*Maps, error) {
	if err := pins.CheckVersion(); err != nil {
		return nil, err
	}
	if !exists(pins.maps()) {
		return nil, nil
	}
	return makeMaps(func(spec *ebpf.MapSpec) (*ebpf.Map, error) {
		return ebpf.LoadPinnedMap(filepath.Join(pins.maps(), spec.Name), nil)
	})
}

func makeMaps(open func(*ebpf.MapSpec) (*ebpf.Map, error)) (*Maps, error) {
	spec, err := LoadGate()
	if err != nil {
		return nil, err
	}
	m := &Maps{byName: map[string]*ebpf.Map{}, spec: spec}
	for _, name := range mapNames {
		m.byName[name], err = open(spec.Maps[name])
		if err != nil {
			m.Close()
			return nil, fmt.Errorf("map %s: %w", name, err)
		}
	}
	return m, nil
}

func (m *Maps) pinIn(dir string) error {
	for name, original := range m.byName {
		// A map that has been pinned would try to move that pin, which may be gone.
		clone, err := original.Clone()
		if err != nil {
			return err
		}
		err = errors.Join(clone.Pin(filepath.Join(dir, name)), clone.Close())
		if err != nil {
			return err
		}
	}
	return nil
}

// Close leaves what is pinned as it is.
func (m *Maps) Close() {
	for _, one := range m.byName {
		_ = one.Close() // nothing is written on close
	}
}

// Pods has the inode of each pod's namespace.
func (m *Maps) Pods() (map[PodID]netns.ID, error) {
	all := map[PodID]netns.ID{}
	err := each(m.byName[GateMapPods], func(id *PodID, entry *GatePod) { all[*id] = netns.ID(entry.Inode) })
	return all, err
}

// RemovePod lifts all that the gate holds a pod to.
func (m *Maps) RemovePod(id PodID) error {
	// The tables go last, so that no call finds the pod restricted and without them.
	err := remove(m.byName[GateMapPods], &id)
	for _, name := range []string{GateMapOpenPeers, GateMapApprovals, GateMapNamedPeers, GateMapCounts, GateMapTallies} {
		err = errors.Join(err, remove(m.byName[name], &id))
	}
	return err
}

// remove takes an entry that is not there for removed.
func remove[K any](m *ebpf.Map, key *K) error {
	err := m.Delete(key)
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil
	}
	return err
}

// each may visit an entry twice if another is deleted meanwhile.
func each[K, V any](m *ebpf.Map, visit func(*K, *V)) error {
	var key K
	var value V
	entries := m.Iterate()
	for entries.Next(&key, &value) {
		visit(&key, &value)
	}
	return entries.Err()
}
