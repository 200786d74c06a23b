package cni

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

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
	if err != nil {
		return err
	}
	defer unlock()
	switch rec, err := c.store.Read(key); {
	case err != nil:
		return err
	case rec == nil:
		// A power cut can lose the record and keep the lease.
		if c.IPAM.Type != "" {
			if _, err := c.runIPAM(ctx, "DEL", key); err != nil {
				c.log.Info("IPAM had nothing to release", zap.Error(err))
			}
		}
		return c.store.Remove(key)
	case rec.Network != c.Name:
		return nil
	default:
		return c.undo(ctx, rec)
	}
}

// undo disconnects first, while peers can still be told. The record goes last,
// and only if all else has, so that the next DEL tries again.
func (c *call) undo(ctx context.Context, rec *record.Record) error {
	if rec.Served {
		// The plugin may be killed, and then no agent must take the attachment up again.
		rec.Served = false
		_ = c.store.Write(rec) // a full disk must not stop a DEL
		limited, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		if err := c.agent.Detach(limited, rec.Key); err != nil {
			c.log.Warn("the agent could not disconnect the pod's connections", zap.Error(err))
		}
	}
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
	if err != nil {
		return err
	}
	return c.store.Remove(rec.Key)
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
