package cni

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/plugin"
)

// call is one run of the plugin.
type call struct {
	*config
	args    *skel.CmdArgs
	log     *zap.Logger
	host    *plugin.Host
	standIn StandIn
}

// ours lists this network's records, but for damaged ones, whose network is not known.
func (c *call) ours() ([]*record.Record, error) {
	records, err := c.store.Readable()
	return slices.DeleteFunc(records, func(r *record.Record) bool { return r.Network != c.Name }), err
}

// keys lists the attachments that the runtime's ADD made: one, or with
// resourceName, one for each VF.
func (c *call) keys() ([]record.Key, error) {
	if c.resourceName == "" || c.deviceID != "" {
		return []record.Key{{ContainerID: c.args.ContainerID, IfName: c.args.IfName}}, nil
	}
	records, err := c.ours()
	var keys []record.Key
	for _, r := range records {
		if r.ContainerID == c.args.ContainerID && r.CNIIfName == c.args.IfName {
			keys = append(keys, r.Key)
		}
	}
	for i := range maxAttachments {
		key := record.Key{ContainerID: c.args.ContainerID, IfName: c.interfacePrefix + strconv.Itoa(i)}
		if _, err := c.store.Read(key); err != nil {
			keys = append(keys, key)
		}
	}
	return keys, err
}

// agentWait is how long ADD waits for an agent that is starting.
const agentWait = 3 * time.Second

// agentPace is for an agent that may be starting, or stopping.
var agentPace = retry.Pace{First: 20 * time.Millisecond, Longest: 20 * time.Millisecond, Limit: agentWait}

func (c *call) withAgent(f func() error) error {
	err := agentPace.While(context.Background(), retry.Is(nodeapi.ErrNoAgent), f)
	if errors.Is(err, nodeapi.ErrNoAgent) {
		return fmt.Errorf("try again later: %w", err)
	}
	return err
}

// isUnwritable reports a state directory in which no ADD can be under way either.
func isUnwritable(err error) bool { return errors.Is(err, unix.EROFS) || errors.Is(err, unix.ENOSPC) }
