package cni

import (
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rails"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// joinRails keeps a new interface apart from the pod's others of ours that it overlaps.
func (c *call) joinRails(rec *record.Record, pod *netns.NS) error {
	var overlaps bool
	err := pod.Do(func() (err error) {
		overlaps, err = rails.Overlaps(rec.IfName)
		return err
	})
	if err == nil && overlaps {
		err = c.reconcileRails(rec, pod, []string{rec.IfName})
	}
	if err != nil {
		return fmt.Errorf("setting up ARP and source routing for overlapping interfaces: %w", err)
	}
	return nil
}

// leaveRails undoes what was set up for an interface, and for those that overlapped only it.
func (c *call) leaveRails(rec *record.Record) error {
	err := c.undoRails(rec)
	// All of it is inside the pod, and goes with the namespace at the latest.
	if errors.Is(err, record.ErrDamaged) || errors.Is(err, stored.ErrNewer) || isUnwritable(err) {
		c.log.Warn("the pod keeps its ARP settings and source routes", zap.Error(err))
		_ = c.store.WriteRails(rec.ContainerID, nil) // a later release's record stays
		return nil
	}
	return err
}

func (c *call) undoRails(rec *record.Record) error {
	if done, err := c.store.ReadRails(rec.ContainerID); len(done) == 0 {
		return err
	}
	pod, err := rec.OpenNetns()
	if errors.Is(err, netns.ErrGone) {
		return c.store.WriteRails(rec.ContainerID, nil)
	} else if err != nil {
		return err
	}
	defer pod.Close()
	return c.reconcileRails(rec, pod, nil)
}

// reconcileRails works on the named interfaces, and on the pod's attachments other than rec.
func (c *call) reconcileRails(rec *record.Record, pod *netns.NS, names []string) error {
	unlock, err := c.store.Lock(record.PodKey(rec.ContainerID), true)
	if err != nil {
		return err
	}
	defer unlock()
	records, _ := c.store.All() // a damaged record must not stop the others
	for _, other := range records {
		if other.ContainerID == rec.ContainerID && other.IfName != rec.IfName && other.Served {
			names = append(names, other.IfName)
		}
	}
	done, err := c.store.ReadRails(rec.ContainerID)
	if err != nil {
		return err
	}
	return pod.Do(func() error {
		return rails.Reconcile(names, done, func(changes rails.Changes) error { return c.store.WriteRails(rec.ContainerID, changes) })
	})
}
