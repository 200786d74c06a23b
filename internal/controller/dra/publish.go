package dra

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/dynamic-resource-allocation/deviceattribute"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// publish keeps the node's ResourceSlices equal to the agent's offers. While the agent is away they stay as they are.
func (d *Driver) publish(ctx context.Context, helper *kubeletplugin.Helper) {
	const interval = 2 * time.Second
	var published []nodeapi.Offer
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		offers, err := nodeapi.Get[[]nodeapi.Offer](ctx, d.cfg.Agent, "offers", nil)
		if err != nil || published != nil && slices.Equal(offers, published) {
			return
		}
		resources := resourceslice.DriverResources{Pools: map[string]resourceslice.Pool{d.cfg.Node: poolOf(offers)}}
		if err := helper.PublishResources(ctx, resources); err != nil {
			d.stop(err)
		}
		published = offers
	}, interval)
}

// poolOf lists each port's first VF, then each one's second, and so on. The scheduler takes the first that are free, and so spreads a claim.
func poolOf(offers []nodeapi.Offer, machine ...deviceattribute.MachineModifier) resourceslice.Pool {
	var devices []resourceapi.Device
	byIndex := func(a, b nodeapi.Offer) int { return cmp.Compare(a.VFIndex, b.VFIndex) }
	for _, offer := range slices.SortedStableFunc(slices.Values(offers), byIndex) {
		devices = append(devices, resourceapi.Device{Name: deviceName(offer), Attributes: attributesOf(offer, machine)})
	}
	var pool resourceslice.Pool
	for chunk := range slices.Chunk(devices, resourceapi.ResourceSliceMaxDevices) {
		pool.Slices = append(pool.Slices, resourceslice.Slice{Devices: chunk})
	}
	// An empty slice shows that the driver runs, and has nothing.
	if len(pool.Slices) == 0 {
		pool.Slices = []resourceslice.Slice{{}}
	}
	return pool
}

type attributes = map[resourceapi.QualifiedName]resourceapi.DeviceAttribute

func attributesOf(o nodeapi.Offer, machine []deviceattribute.MachineModifier) attributes {
	word := func(s string) resourceapi.DeviceAttribute { return resourceapi.DeviceAttribute{StringValue: &s} }
	number := func(n int) resourceapi.DeviceAttribute { return resourceapi.DeviceAttribute{IntValue: new(int64(n))} }
	// A selector that reads an attribute which some device lacks is an error, so every device has all of ours.
	all := attributes{"pool": word(o.Pool), "software": {BoolValue: &o.Software}, "rdma": {BoolValue: &o.RDMA},
		"pf": word(o.PF), "pfAddress": word(o.PFAddress), "vfIndex": number(o.VFIndex), "vendor": word(o.Vendor),
		"linkType": word(o.LinkType), "speedMbps": number(o.SpeedMbps), "numaNode": number(o.NUMANode)}
	// A device that lacks a standard one matches no GPU.
	if root, err := deviceattribute.GetPCIeRootAttributeByPCIBusID(o.ID, machine...); err == nil {
		all[root.Name] = root.Value
	}
	if address, err := deviceattribute.GetPCIBusIDAttribute(o.ID); err == nil {
		all[address.Name] = address.Value
	}
	if node, err := deviceattribute.GetNUMANodeAttribute(o.NUMANode, deviceattribute.ScalarAttribute); err == nil {
		all[node.Name] = node.Value
	}
	return all
}

const vfPrefix = "vf-"

// deviceName is a DNS label: vf-0000-3b-00-4. A software VF's ID is one already.
func deviceName(o nodeapi.Offer) string {
	if o.Software {
		return o.ID
	}
	return vfPrefix + strings.NewReplacer(":", "-", ".", "-").Replace(o.ID)
}

// deviceID undoes deviceName.
func deviceID(name string) string {
	address, isVF := strings.CutPrefix(name, vfPrefix)
	if !isVF {
		return name
	}
	return strings.Replace(strings.Replace(address, "-", ":", 2), "-", ".", 1)
}
