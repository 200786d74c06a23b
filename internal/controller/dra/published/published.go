// Package published reads what the DRA driver and its chart have put in the Kubernetes API. Unlike the driver, it builds on a laptop.
package published

import (
	"encoding/json"
	"net/netip"
	"strings"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// DriverName is also the domain of the devices' attributes.
const DriverName = "rdma-cm-plugin.io"

// StatusData is what a device's status has beyond the standard fields.
type StatusData struct {
	Network nodeapi.NetworkName `json:"network"`
	Pod     nodeapi.UID         `json:"podUID,omitempty"`
}

// Held is an address that a pod has through a claim.
type Held struct {
	Pod     nodeapi.UID
	Network nodeapi.NetworkName
	IP      netip.Addr
}

// AddressesIn reads back what any node's driver has written in a claim's status.
func AddressesIn(claim *resourceapi.ResourceClaim) (all []Held) {
	for _, device := range claim.Status.Devices {
		var data StatusData
		if device.Driver != DriverName || device.Data == nil || device.NetworkData == nil || json.Unmarshal(device.Data.Raw, &data) != nil {
			continue
		}
		for _, cidr := range device.NetworkData.IPs {
			if address, err := netip.ParsePrefix(cidr); err == nil {
				all = append(all, Held{data.Pod, data.Network, address.Addr()})
			}
		}
	}
	return all
}

// NetworkOfClass reads the chart's name for a DeviceClass, NAME.NAMESPACE.DRIVER. It is empty for any other.
func NetworkOfClass(class string) nodeapi.NetworkName {
	network, isOurs := strings.CutSuffix(class, "."+DriverName)
	name, namespace, hasBoth := strings.Cut(network, ".")
	if !isOurs || !hasBoth {
		return ""
	}
	return nodeapi.NetworkName(namespace + "/" + name)
}
