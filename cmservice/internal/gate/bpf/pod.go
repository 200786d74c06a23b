package bpf

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"golang.org/x/sync/errgroup"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Pod is one pod's part of the maps. Its methods are safe for concurrent use, but for TakeCounts.
type Pod struct {
	maps                   *Maps
	id                     PodID
	open, approvals, named *ebpf.Map
	// counts is replaced by TakeCounts.
	counts *ebpf.Map
}

// Device is what the programs know of one that some of a pod's attachments are on. src/maps.h has the meanings.
type Device struct {
	Index           rdmadev.Index
	InfiniBandPorts []uint8

	IsRestricted, BySource, RefusesDatagramQPs, RefusesDEVX bool
}

// Entry makes a namespace a pod's, and says what the gate does there.
type Entry struct {
	Namespace     netns.ID
	IsQuarantined bool
	Devices       []Device
}

// Find reports whether the programs know a pod, and whether they refuse it anything.
func (m *Maps) Find(id PodID) (isKnown, isRestricted bool) {
	var entry GatePod
	err := m.byName[GateMapPods].Lookup(&id, &entry)
	return err == nil, entry.IsRestricted
}

// OpenPod finds a pod's tables, or makes them. Making them waits for the kernel's readers, which takes milliseconds.
func (m *Maps) OpenPod(id PodID) (*Pod, error) {
	p := &Pod{maps: m, id: id}
	var opening errgroup.Group
	tables := map[string]**ebpf.Map{GateMapOpenPeers: &p.open, GateMapApprovals: &p.approvals, GateMapNamedPeers: &p.named, GateMapCounts: &p.counts}
	for name, table := range tables {
		opening.Go(func() (err error) {
			*table, err = m.openTable(name, id)
			return err
		})
	}
	if err := opening.Wait(); err != nil {
		p.Close()
		return nil, fmt.Errorf("making the pod's tables in the kernel: %w", err)
	}
	return p, nil
}

func (m *Maps) openTable(name string, id PodID) (table *ebpf.Map, err error) {
	err = m.byName[name].Lookup(&id, &table)
	if !errors.Is(err, ebpf.ErrKeyNotExist) {
		return table, err
	}
	table, err = ebpf.NewMap(m.spec.Maps[name].InnerMap)
	if err != nil {
		return nil, err
	}
	return table, m.byName[name].Put(&id, table)
}

// Close leaves the pod in the maps.
func (p *Pod) Close() {
	for _, table := range []*ebpf.Map{p.open, p.approvals, p.named, p.counts} {
		_ = table.Close() // nothing is written on close
	}
}

// SetEntry takes effect at once, and as a whole.
func (p *Pod) SetEntry(e *Entry) error {
	entry := GatePod{Inode: uint64(e.Namespace), IsQuarantined: e.IsQuarantined, IsRestricted: e.IsQuarantined, DeviceCount: uint16(len(e.Devices))}
	if len(e.Devices) > len(entry.Devices) {
		return fmt.Errorf("the pod has %d RDMA devices, and the gate takes %d", len(e.Devices), len(entry.Devices))
	}
	for i, d := range e.Devices {
		entry.IsRestricted = entry.IsRestricted || d.IsRestricted
		entry.Devices[i] = GateDevice{Index: uint32(d.Index), IsRestricted: d.IsRestricted, BySource: d.BySource,
			RefusesDatagramQps: d.RefusesDatagramQPs, RefusesDevx: d.RefusesDEVX}
		for _, port := range d.InfiniBandPorts {
			entry.Devices[i].InfinibandPorts |= 1 << port
		}
	}
	return p.maps.byName[GateMapPods].Put(&p.id, &entry)
}

// MadeNamespaces has the network namespaces that the pod's processes have made, and that still exist.
func (p *Pod) MadeNamespaces() (all []netns.ID, err error) {
	err = each(p.maps.byName[GateMapMadeNamespaces], func(_ *netns.Cookie, made *GateMadeNamespace) {
		if PodID(made.Pod) == p.id {
			all = append(all, netns.ID(made.Inode))
		}
	})
	return all, err
}
