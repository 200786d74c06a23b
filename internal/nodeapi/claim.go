package nodeapi

import "net/netip"

// UID is a Kubernetes object's.
type UID string

// NetworkName is namespace/name, as Multus and MultiNetworkPolicy write it.
type NetworkName string

// Offer is a VF that may be claimed through Dynamic Resource Allocation.
type Offer struct {
	// ID is the PCI address, or a software VF's name.
	ID       string `json:"id"`
	Pool     string `json:"pool"`
	Software bool   `json:"software,omitempty"`

	// The rest is unset for a software VF. PF is the physical function's interface.
	PF        string `json:"pf,omitempty"`
	PFAddress string `json:"pfAddress,omitempty"`
	VFIndex   int    `json:"vfIndex,omitempty"`
	Vendor    string `json:"vendor,omitempty"`
	LinkType  string `json:"linkType,omitempty"`
	// SpeedMbps is zero if the driver does not say, and NUMANode negative if the platform does not.
	SpeedMbps int  `json:"speedMbps,omitempty"`
	NUMANode  int  `json:"numaNode"`
	RDMA      bool `json:"rdma,omitempty"`
}

// Claim is a ResourceClaim's VFs on this node.
type Claim struct {
	UID       UID    `json:"uid"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Pods are those that it is reserved for. The first to start gets the VFs.
	Pods    []UID           `json:"pods"`
	Devices []ClaimedDevice `json:"devices"`
	// The agent sets these two. Holder is the pod that has the VFs, and Problem why the last attempt to attach them failed.
	Holder  UID    `json:"holder,omitempty"`
	Problem string `json:"problem,omitempty"`
}

// ClaimedDevice is one VF of a claim.
type ClaimedDevice struct {
	ID      string      `json:"id"`
	Network NetworkName `json:"network"`
	// Interface is set by the agent, while the VF is in a pod.
	Interface *Interface `json:"interface,omitempty"`
}

// Interface is what a VF has become in its pod.
type Interface struct {
	Name      string         `json:"name"`
	MAC       string         `json:"mac,omitempty"`
	Addresses []netip.Prefix `json:"addresses,omitempty"`
}

// Prepared has, by device ID, the CDI devices that a claim's containers are to get.
type Prepared map[string][]string
