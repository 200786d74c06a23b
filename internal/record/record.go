// Package record stores what the CNI plugin has done, or is about to do, for
// each attachment. DEL and GC undo from it, and the agent rebuilds its pods from
// it. The package knows nothing of how any of that is done.
package record

import (
	"os"
	"path"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Version is the stored format's. Version 2 only adds fields to version 1.
const Version = 2

// DefaultDir holds the records and the agent's journal.
const DefaultDir = "/var/lib/rdma-cm-plugin"

// Key names an attachment.
type Key struct {
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifName"`
}

// Pod is a pod's identity in Kubernetes, as far as the runtime told it.
type Pod struct {
	Name      string `json:"name,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	UID       string `json:"uid,omitempty"`
}

// Attachment is what the agent needs to serve one interface of a pod.
type Attachment struct {
	Key
	Pod     Pod      `json:"pod"`
	Network string   `json:"network"`
	Netns   string   `json:"netns"`
	NetnsID netns.ID `json:"netnsID"`
	// Nonce is random, and new with each ADD. The agent's journal names the attachment by
	// it, since namespace inodes are reused. Version 1 has none.
	Nonce string `json:"nonce,omitempty"`
	// DeviceID is the ID that a device plugin allocated, or the VF's address.
	DeviceID string `json:"deviceID,omitempty"`
	// RDMADevice is empty for the udp transport. It is the name that the device had
	// at ADD, which can change: RDMAIndex and RDMAFunction say which device it is.
	RDMADevice string         `json:"rdmaDevice,omitempty"`
	RDMAIndex  *rdmadev.Index `json:"rdmaIndex,omitempty"`
	// RDMAFunction is the PCI function that the device belongs to, if there is one.
	RDMAFunction sysfs.PCI `json:"rdmaFunction,omitempty"`
	PKey         mad.PKey  `json:"pkey"`
	// OwnPKey means that the network names no partition, so that on InfiniBand the interface's counts.
	OwnPKey      bool  `json:"ownPKey,omitempty"`
	TrafficClass uint8 `json:"trafficClass,omitempty"`
	// HasTrafficClass tells a class of zero from none, which leaves the device's default.
	HasTrafficClass bool           `json:"hasTrafficClass,omitempty"`
	HopLimit        uint8          `json:"hopLimit,omitempty"`
	Policy          *policy.Policy `json:"policy,omitempty"`
	// AllowDEVX and AllowCMOnly are the network's keys. A record from before them has the default.
	AllowDEVX   bool `json:"allowDEVX,omitempty"`
	AllowCMOnly bool `json:"allowCMOnly,omitempty"`
}

// Owner names the attachment's pod to people.
func (a *Attachment) Owner() string {
	if a.Pod.Name == "" {
		return a.ContainerID
	}
	return path.Join(a.Pod.Namespace, a.Pod.Name)
}

// Record is written before the first change. Each part that is present names a
// step that may have been taken, and holds what it takes to undo it.
type Record struct {
	Version int    `json:"version"`
	BootID  string `json:"bootID"`
	Attachment
	// CNIIfName is the interface that the runtime named, which can differ from
	// IfName when the plugin is chained in the cluster's own network.
	CNIIfName string `json:"cniIfName"`

	VF       *VF       `json:"vf,omitempty"`
	Veth     string    `json:"veth,omitempty"`
	SoftRoCE string    `json:"softRoCE,omitempty"`
	RDMAMove *RDMAMove `json:"rdmaMove,omitempty"`
	// IPoIBParent is the name of the VF in the pod, if IfName has to be a child of it.
	IPoIBParent string `json:"ipoibParent,omitempty"`
	IPAM        bool   `json:"ipam,omitempty"`
	// DeviceInfo is the file written for Multus.
	DeviceInfo string `json:"deviceInfo,omitempty"`
	// Served means that the interface is complete, and the agent is to serve it. A DEL
	// clears it only when the peers have been told.
	Served bool `json:"served,omitempty"`
}

// VF is a virtual function as it was before the first change.
type VF struct {
	PCI      sysfs.PCI `json:"pci"`
	Driver   string    `json:"driver"`
	Name     string    `json:"name"`
	AltNames []string  `json:"altNames,omitempty"`
	Alias    string    `json:"alias,omitempty"`
	MAC      string    `json:"mac,omitempty"`
	MTU      int       `json:"mtu"`
	Up       bool      `json:"up,omitempty"`
	Admin    VFAdmin   `json:"admin"`
	// IPoIBMode is empty on Ethernet, and in the records of releases that did not note it.
	IPoIBMode IPoIBMode `json:"ipoibMode,omitempty"`
	// GUIDs is present if they are to be changed.
	GUIDs *GUIDs `json:"guids,omitempty"`
}

// IPoIBMode is how an IPoIB interface carries its packets, in the kernel's word.
type IPoIBMode string

// The modes.
const (
	Datagram  IPoIBMode = "datagram"
	Connected IPoIBMode = "connected"
)

// VFAdmin is what the physical function holds for a VF.
type VFAdmin struct {
	MAC        string `json:"mac,omitempty"`
	VLAN       int    `json:"vlan"`
	QoS        int    `json:"qos"`
	VLANProto  int    `json:"vlanProto"`
	SpoofCheck bool   `json:"spoofCheck"`
	Trust      bool   `json:"trust"`
	LinkState  uint32 `json:"linkState"`
	MinTxRate  int    `json:"minTxRate"`
	MaxTxRate  int    `json:"maxTxRate"`
}

// GUIDs are an InfiniBand VF's.
type GUIDs struct {
	Node mad.GUID `json:"node"`
	Port mad.GUID `json:"port"`
}

// RDMAMove is an RDMA device on its way into the pod.
type RDMAMove struct {
	HostName string `json:"hostName"`
	PodName  string `json:"podName"`
}

// upgrade completes a record of an earlier version.
func (r *Record) upgrade() {
	if r.Version == 1 && r.VF != nil && r.RDMADevice != "" && r.SoftRoCE == "" {
		r.RDMAFunction = r.VF.PCI
	}
}

// BootID changes with every boot.
func BootID() string {
	b, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(b))
}

// OpenNetns opens the pod's namespace, if it is still the same one.
func (r *Record) OpenNetns() (*netns.NS, error) {
	if r.BootID != BootID() {
		return nil, netns.ErrGone
	}
	ns, err := netns.Open(r.Netns)
	if err == nil && ns.ID() != r.NetnsID {
		ns.Close()
		return nil, netns.ErrGone
	}
	return ns, err
}
