package cni

import (
	"context"
	"encoding/json"
	"errors"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

func (c *call) del(ctx context.Context) error {
	keys, err := c.keys()
	for _, key := range keys {
		err = errors.Join(err, c.release(ctx, key))
	}
	return err
}

// release touches a device only while a record says that it is this attachment's.
func (c *call) release(ctx context.Context, key record.Key) error {
	unlock, err := c.store.Lock(key, true)
	if err == nil {
		defer unlock()
	} else if !isUnwritable(err) {
		return err
	}
	switch rec, err := c.store.Read(key); {
	case errors.Is(err, record.ErrDamaged):
		return c.releaseDamaged(ctx, key, err)
	case err != nil:
		return err
	case rec == nil:
		// A power cut can lose the record and keep the lease.
		if c.IPAM.Type != "" {
			if _, err := c.runIPAM(ctx, "DEL", key); err != nil {
				c.log.Info("IPAM had nothing to release", zap.Error(err))
			}
		}
		return c.removeRecord(key)
	case rec.Network != c.Name:
		return nil
	default:
		return c.undo(ctx, rec)
	}
}

// removeRecord lets a pod go though its record cannot. GC, or the next ADD of its VF, undoes it again.
func (c *call) removeRecord(key record.Key) error {
	err := c.store.Remove(key)
	if isUnwritable(err) {
		c.log.Warn("the attachment is undone, but its record stays", zap.Error(err))
		return nil
	}
	return err
}

// releaseDamaged does what it can. It does not fail for the rest, which no later DEL could do better.
func (c *call) releaseDamaged(ctx context.Context, key record.Key, damage error) error {
	rec := c.host.Salvage(key)
	if rec.Network != "" && rec.Network != c.Name {
		return nil
	}
	c.log.Warn("undoing what is left of a damaged record; a VF may keep the network's settings", zap.Error(damage))
	rec.IPAM = true
	if err := c.disconnect(ctx, rec); err != nil {
		return err
	}
	c.withdraw(ctx, rec)
	if err := c.undoChanges(ctx, rec); err != nil {
		c.log.Warn("not all could be undone", zap.Error(err))
	}
	return c.removeRecord(key)
}

// undo disconnects first, while peers can still be told. The record goes last,
// and only if all else has, so that the next DEL tries again.
func (c *call) undo(ctx context.Context, rec *record.Record) error {
	if rec.Served {
		if err := c.disconnect(ctx, rec); err != nil {
			return err
		}
	}
	return c.dismantle(ctx, rec)
}

// dismantle is for an attachment that has no connections.
func (c *call) dismantle(ctx context.Context, rec *record.Record) error {
	if rec.Served {
		// The plugin may be killed, and then no agent must take the attachment up again.
		rec.Served = false
		_ = c.store.Write(rec) // a full disk must not stop a DEL
	}
	// An agent may have read the record just before that, or still be at work for a DEL that was killed.
	c.withdraw(ctx, rec)
	if err := c.undoChanges(ctx, rec); err != nil {
		return err
	}
	return c.removeRecord(rec.Key)
}

func (c *call) undoChanges(ctx context.Context, rec *record.Record) error {
	err := errors.Join(c.leaveRails(rec), c.host.Undo(rec))
	if rec.IPAM && c.IPAM.Type != "" {
		// A plugin that is not there has leased nothing.
		if _, failure := c.runIPAM(ctx, "DEL", rec.Key); !errors.Is(failure, errNoIPAM) {
			err = errors.Join(err, failure)
		}
	}
	if rec.DeviceInfo != "" {
		err = errors.Join(err, atomicfile.Remove(rec.DeviceInfo))
	}
	return err
}

func (c *call) gc(ctx context.Context) error {
	valid := c.ValidAttachments
	if v := c.raw["cni.dev/attachments"]; valid == nil && v != nil { // the first libcni with GC spelt it so
		_ = json.Unmarshal(v, &valid)
	}
	records, err := c.ours()
	var leases []types.GCAttachment
	for _, r := range records {
		if !slices.Contains(valid, types.GCAttachment{ContainerID: r.ContainerID, IfName: r.CNIIfName}) {
			err = errors.Join(err, c.release(ctx, r.Key))
		} else if r.IfName != r.CNIIfName {
			leases = append(leases, types.GCAttachment{ContainerID: r.ContainerID, IfName: r.IfName})
		}
	}
	// IPAM knows our extra interfaces by their own names, which the runtime has not heard of.
	c.raw["cni.dev/valid-attachments"], _ = json.Marshal(append(leases, valid...))
	return errors.Join(err, c.forward(ctx, "GC"))
}
