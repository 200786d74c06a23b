package cni

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"go4.org/netipx"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// nodeBlocks is the IPAM type that is built in. The controller gives the node a
// block of the subnet, and the plugin host-local keeps the leases within that.
const nodeBlocks, hostLocal = "node-blocks", "host-local"

// readNodeBlocks leaves an ipam that is host-local's for the whole subnet, which serves every verb but ADD.
func (c *config) readNodeBlocks(top *object) {
	if c.IPAM.Type != nodeBlocks {
		return
	}
	c.IPAM.Type = hostLocal
	c.block, c.blockIPAM = &nodeapi.BlockRequest{}, map[string]json.RawMessage{}
	source := top.raw("ipam")
	err := errors.Join(json.Unmarshal(source, &c.blockIPAM), json.Unmarshal(source, c.block))
	if err == nil {
		err = c.block.Check()
	}
	if err != nil {
		top.fail("ipam", "%v", err)
	}
	keys := []string{"type", "subnet", "addressesPerNode", "exclude", "gateway", "routes", "dataDir", "resolvConf"}
	for _, key := range slices.Sorted(maps.Keys(c.blockIPAM)) {
		if !slices.Contains(keys, key) {
			top.fail("ipam", "%s has no key %q; it takes %v", nodeBlocks, key, keys[1:])
		}
	}
	c.setIPAM("type", hostLocal)
}

func (c *config) setIPAM(key, value string) {
	c.blockIPAM[key], _ = json.Marshal(value)    // a string always encodes
	c.raw["ipam"], _ = json.Marshal(c.blockIPAM) // and so does what was decoded
}

// confineToBlock narrows the ipam to this node's block, if the network has blocks.
func (c *call) confineToBlock(ctx context.Context) error {
	if c.block == nil {
		return nil
	}
	var block netip.Prefix
	err := c.withAgent(func() (err error) {
		block, err = nodeapi.Put[netip.Prefix](ctx, c.agent.BlockServer(), "block", c.block)
		return err
	})
	if errors.Is(err, nodeapi.ErrNoAgent) {
		return types.NewError(types.ErrTryAgainLater, fmt.Sprintf("try again later: ipam: no controller answers on %s; "+
			"for a network that is not among the chart's, set nodeBlocks.enabled", c.agent.BlockServer()), "")
	}
	if err != nil {
		return fmt.Errorf("ipam: %w", err)
	}
	// A subnet's first and last addresses are no host's.
	first, last := block.Addr(), netipx.PrefixLastIP(block)
	if first == c.block.Subnet.Addr() {
		first = first.Next()
	}
	if last == netipx.PrefixLastIP(c.block.Subnet) {
		last = last.Prev()
	}
	c.setIPAM("rangeStart", first.String())
	c.setIPAM("rangeEnd", last.String())
	return nil
}
