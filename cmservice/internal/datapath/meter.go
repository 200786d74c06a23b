package datapath

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Meter reads the device of one attachment. It is safe for concurrent use. Its methods
// take the link as it was last seen, which is nil while there is none.
type Meter struct {
	node       *Node
	ns         *netns.NS
	attachment record.Attachment
	log        *zap.Logger

	mu sync.Mutex
	// finished means that the device may be another pod's by now.
	finished bool
	// shared holds for the device of sharingOf, which is nil until it is known.
	shared    bool
	sharingOf *gsi.Link
	// tally is nil until it has been loaded.
	tally *tally
	// These are the totals at each viewer's last clearing.
	clearedByOperator, clearedByTenant nodeapi.Counts
	// sharedReading is the last reading of a shared device.
	sharedReading nodeapi.Traffic
	// failedQPs were in the error state at the last look.
	failedQPs map[mad.QPN]bool
}

// NewMeter reads nothing, and so does not block.
func (n *Node) NewMeter(ns *netns.NS, at *record.Attachment, log *zap.Logger) *Meter {
	return &Meter{node: n, ns: ns, attachment: *at, log: log}
}

var errNoLink = errors.New("the interface or its RDMA device is gone")

func (m *Meter) path() string { return filepath.Join(m.node.dir, tallyName(&m.attachment)) }

func (m *Meter) load() {
	if m.tally == nil {
		content, _ := os.ReadFile(m.path()) // without one, counting starts now
		m.tally = new(parseTally(content))
	}
}

func (m *Meter) save() {
	if err := m.tally.save(m.path()); err != nil {
		m.log.Warn("cannot store the traffic counts; a restart would count from zero", zap.Error(err))
	}
}

// learnSharing finds out whether the link's device is shared, once for each device.
func (m *Meter) learnSharing(link *gsi.Link) error {
	switch {
	case link == nil || m.finished:
		return errNoLink
	case m.sharingOf != nil && m.sharingOf.DeviceIndex == link.DeviceIndex:
		return nil
	}
	own, err := isOwnDevice(m.ns, link)
	if err == nil {
		m.shared, m.sharingOf = !own, link
	}
	return err
}

// update brings the tally of a device that is the pod's own up to date. It says what has been lost since the last time, if anything.
func (m *Meter) update(link *gsi.Link, maxAge time.Duration) (loss nodeapi.Failure, err error) {
	m.load()
	err = m.learnSharing(link)
	if err != nil || m.shared || time.Since(m.tally.Read).Abs() < maxAge {
		return loss, err
	}
	counts, err := readDevice(m.ns, link)
	if err != nil {
		return loss, err
	}
	before, now := m.tally.Read, time.Now()
	risen := m.tally.add(rdmadev.Index(link.DeviceIndex), counts, now)
	loss = explainLoss(link.IfName, risen, now.Sub(before))
	// Any stored tally leads to the same totals. It is stored again so that no loss is told twice.
	if before.IsZero() || loss.Reason != "" {
		m.save()
	}
	return loss, nil
}

// Start notes where the device's counters stand, unless an earlier agent has.
func (m *Meter) Start(link *gsi.Link) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.load()
	if m.tally.Read.IsZero() {
		_, _ = m.update(link, 0) // the first Read tries again, and tells of a failure
	}
}

// Read has what the attachment has moved since it was made. loss is for why, and is zero unless there is news.
func (m *Meter) Read(link *gsi.Link) (traffic nodeapi.Traffic, loss nodeapi.Failure) {
	m.mu.Lock()
	defer m.mu.Unlock()
	loss, err := m.update(link, leastAge)
	traffic = nodeapi.Traffic{RDMADevice: m.attachment.RDMADevice, Shared: m.shared, Counts: maps.Clone(m.tally.Total), Read: m.tally.Read}
	if link != nil {
		traffic.RDMADevice, traffic.Port, traffic.DEVX = link.Device, link.PortNum, link.HasDEVX()
	}
	if err != nil {
		traffic.Problem = err.Error()
	}
	return traffic, loss
}

// ReadShared has all that a shared device has counted, whoever's it was. No pod may see it.
func (m *Meter) ReadShared(link *gsi.Link) nodeapi.Traffic {
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.sharedReading.Read) < leastAge {
		return m.sharedReading
	}
	counts, err := readDevice(m.ns, link)
	m.sharedReading.RDMADevice, m.sharedReading.Port, m.sharedReading.Shared, m.sharedReading.Problem = link.Device, link.PortNum, true, ""
	m.sharedReading.DEVX = link.HasDEVX()
	if err != nil {
		m.sharedReading.Problem = err.Error()
	} else {
		m.sharedReading.Counts, m.sharedReading.Read = counts, time.Now()
	}
	return m.sharedReading
}

// Finish takes a last look, so that a pod's losses outlive it, and forgets the attachment.
func (m *Meter) Finish(link *gsi.Link) (loss nodeapi.Failure) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.finished {
		return loss
	}
	loss, _ = m.update(link, 0) // a device that has gone has nothing more to tell
	m.finished = true
	_ = stored.Remove(m.path(), tallyVersion) // the next start tries again
	return loss
}

// Reading is one interface's traffic.
type Reading struct {
	Interface string
	nodeapi.Traffic
	Meter *Meter
	// ReadShared is set for a shared device, and calls Meter.ReadShared.
	ReadShared func() nodeapi.Traffic
}

// SinceCleared is the part of some counts of Read's that has come since a viewer last cleared them.
// With clearing, it then clears them. The viewers are the pod itself, and everybody else.
func (m *Meter) SinceCleared(counts nodeapi.Counts, tenant, clearing bool) nodeapi.Counts {
	m.mu.Lock()
	defer m.mu.Unlock()
	cleared := &m.clearedByOperator
	if tenant {
		cleared = &m.clearedByTenant
	}
	since := nodeapi.Counts{}
	for counter, n := range counts {
		since[counter] = n - min(n, (*cleared)[counter])
	}
	if clearing {
		*cleared = counts
	}
	return since
}

// isOwnDevice reports whether the interface that a link's port is built on is in the pod.
// Else the pod has only a macvlan, a VLAN or an IPoIB child of it, as others may.
func isOwnDevice(ns *netns.NS, link *gsi.Link) (own bool, err error) {
	err = ns.Do(func() (err error) {
		if link.Ethernet {
			ifIndex, err := rdmadev.InterfaceOf(rdmadev.Index(link.DeviceIndex), link.PortNum)
			own = ifIndex != 0
			return err
		}
		_, outside, err := stackOf(link.IfIndex)
		own = outside == 0
		return err
	})
	return own, err
}
