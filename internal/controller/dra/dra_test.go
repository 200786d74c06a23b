package dra

import (
	"fmt"
	"io/fs"
	"net/netip"
	"testing"
	"testing/fstest"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/dynamic-resource-allocation/deviceattribute"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra/published"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// A real scheduler and kubelet check the rest, in make e2e. Its node has one port under one PCIe root.

func TestPublishedDevices(t *testing.T) {
	sys := fstest.MapFS{}
	var offers []nodeapi.Offer
	for _, bus := range []string{"3b", "d8"} {
		for index := range 100 {
			address := fmt.Sprintf("0000:%s:%02x.%d", bus, index/8, index%8)
			sys["bus/pci/devices/"+address] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("../../../devices/pci0000:" + bus + "/0000:00:02.0/" + address)}
			offers = append(offers, nodeapi.Offer{ID: address, VFIndex: index, SpeedMbps: 400000, NUMANode: 1 - 2*index})
		}
	}
	pool := poolOf(offers, deviceattribute.WithFS(sys))
	Equal(t, "the slices", fmt.Sprint(len(pool.Slices[0].Devices), len(pool.Slices[1].Devices)), "128 72")
	second := pool.Slices[0].Devices[1]
	Equal(t, "the second device, which is the other port's", deviceID(second.Name), "0000:d8:00.0")
	Equal(t, "its root", *second.Attributes["resource.kubernetes.io/pcieRoot"].StringValue, "pci0000:d8")
	Equal(t, "its NUMA node", *second.Attributes["resource.kubernetes.io/numaNode"].IntValue, 1)
	Equal(t, "that of a device without one", pool.Slices[0].Devices[2].Attributes["resource.kubernetes.io/numaNode"].IntValue, nil)
	Equal(t, "its speed", *second.Attributes["speedMbps"].IntValue, 400000)
	Equal(t, "a software VF", deviceID(deviceName(nodeapi.Offer{ID: "soft-0a-1", Software: true})), "soft-0a-1")
}

func allocatedClaim(configs ...resourceapi.DeviceAllocationConfiguration) *resourceapi.ResourceClaim {
	results := []resourceapi.DeviceRequestAllocationResult{{Request: "gpu", Driver: "gpu.example", Device: "gpu-0"}, {Request: "nic/first", Driver: published.DriverName, Device: "vf-0000-3b-00-4"}}
	return &resourceapi.ResourceClaim{Status: resourceapi.ResourceClaimStatus{
		Allocation: &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{Results: results, Config: configs}}}}
}

func config(source resourceapi.AllocationConfigSource, driver, network string, requests ...string) resourceapi.DeviceAllocationConfiguration {
	opaque := &resourceapi.OpaqueDeviceConfiguration{Driver: driver, Parameters: runtime.RawExtension{Raw: fmt.Appendf(nil, `{"network": %q}`, network)}}
	return resourceapi.DeviceAllocationConfiguration{Source: source, Requests: requests, DeviceConfiguration: resourceapi.DeviceConfiguration{Opaque: opaque}}
}

func TestOnlyTheClassNamesTheNetwork(t *testing.T) {
	class := config("FromClass", published.DriverName, "a/rdma", "nic/first")
	claim := allocatedClaim(class, config("FromClass", published.DriverName, "b/rdma", "gpu"), config("FromClaim", "gpu.example", "b/rdma"))
	Equal(t, "the devices", Must(readClaim(claim))(t).Devices, []nodeapi.ClaimedDevice{{ID: "0000:3b:00.4", Network: "a/rdma"}})
	Fails(t, Err(readClaim(allocatedClaim(class, config("FromClaim", published.DriverName, "b/rdma")))), "a claim cannot configure its VFs")
	Fails(t, Err(readClaim(allocatedClaim(class, config("FromClaim", published.DriverName, "b/rdma", "nic")))), "a claim cannot configure its VFs")
	Fails(t, Err(readClaim(allocatedClaim())), "names no network")
	claim.Status.Allocation.Devices.Results[1].AdminAccess = new(true)
	Fails(t, Err(readClaim(claim)), "no adminAccess")
}

func TestStatus(t *testing.T) {
	claim, address := allocatedClaim(), netip.MustParsePrefix("192.0.2.2/24")
	claim.Status.Devices = []resourceapi.AllocatedDeviceStatus{{Driver: "gpu.example", Device: "gpu-0"}}
	ours := &nodeapi.Claim{Holder: "pod", Devices: []nodeapi.ClaimedDevice{{ID: "0000:3b:00.4", Network: "a/rdma", Interface: &nodeapi.Interface{Name: "rdma0", Addresses: []netip.Prefix{address}}}}}
	setStatuses(claim, ours)
	Equal(t, "what another node reads", fmt.Sprint(published.AddressesIn(claim)), "[{pod a/rdma 192.0.2.2}]")
	ours.Holder, ours.Problem, ours.Devices[0].Interface = "", "no address is left", nil
	setStatuses(claim, ours)
	Equal(t, "the devices", len(claim.Status.Devices), 2)
	Equal(t, "the condition", claim.Status.Devices[1].Conditions[0].Message, "no address is left")
	Equal(t, "the addresses of a VF that is in no pod", len(published.AddressesIn(claim)), 0)
}
