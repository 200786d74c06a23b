package cni

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/gatedir"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podmark"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// StandIn tells an attachment's peers in the agent's place. Unless that has declined, it
// fails with record.ErrAgentRuns while there is one.
type StandIn func(store record.Store, rec *record.Record, agentDeclined bool, log *zap.Logger) error

// detachWait is longer than the agent goes on disconnecting.
const detachWait = 50 * time.Second

func (c *call) detach(ctx context.Context, key record.Key) error {
	ctx, cancel := context.WithTimeout(ctx, detachWait)
	defer cancel()
	return c.agent.Detach(ctx, key)
}

// disconnect has the peers told, by the agent or else by this process. It fails only while an agent
// has the pod and does not answer: the runtime then calls DEL again, and nothing has been taken apart.
func (c *call) disconnect(ctx context.Context, rec *record.Record) error {
	var silence error
	tell := func() error {
		silence = c.detach(ctx, rec.Key)
		if silence == nil {
			return nil
		}
		refusal, _ := errors.AsType[*nodeapi.Error](silence)
		declined := refusal != nil && refusal.Status == http.StatusConflict
		return c.standIn(c.store, rec, declined, c.log)
	}
	// The wait starts after the first try, which a stalled agent makes long.
	err := tell()
	if errors.Is(err, record.ErrAgentRuns) {
		err = agentPace.While(context.Background(), retry.Is(record.ErrAgentRuns), tell)
	}
	if errors.Is(err, record.ErrAgentRuns) {
		return fmt.Errorf("try again later: an agent is running, and has yet to disconnect the pod's connections: %w", silence)
	}
	if err != nil {
		c.log.Warn("the pod's peers cannot be told", zap.NamedError("agent", silence), zap.Error(err))
	}
	return nil
}

// withdraw has any agent let go of an attachment whose peers need not be told.
func (c *call) withdraw(ctx context.Context, rec *record.Record) {
	if c.detach(ctx, rec.Key) == nil {
		return
	}
	if err := c.unmark(rec); err != nil {
		c.log.Warn("programs in the pod will wait for an agent, though none serves it", zap.Error(err))
	}
	if err := c.unpinGate(rec); err != nil {
		c.log.Warn("the gate stays in the kernel until an agent runs", zap.Error(err))
	}
}

// unpinGate does what the agent would have done with the node's last RDMA device.
func (c *call) unpinGate(rec *record.Record) error {
	records, err := c.store.All()
	needsGate := func(other *record.Record) bool {
		return other.Key != rec.Key && other.Served && other.RDMADevice != "" && other.BootID == record.BootID()
	}
	// A record that cannot be read may be of a pod that does.
	if err != nil || slices.ContainsFunc(records, needsGate) {
		return nil //nolint:nilerr // doctor tells of such a record
	}
	return gatedir.Of(gatedir.DefaultRoot, string(c.store)).Remove()
}

// unmark does what the agent would have done with the pod's last attachment.
func (c *call) unmark(rec *record.Record) error {
	records, _ := c.store.Readable()
	if slices.ContainsFunc(records, func(other *record.Record) bool {
		return other.Key != rec.Key && other.ContainerID == rec.ContainerID && other.Served
	}) {
		return nil
	}
	pod, err := rec.OpenNetns()
	if err != nil {
		return nil // the mark has gone with the namespace
	}
	defer pod.Close()
	return pod.Do(podmark.Clear)
}
