package datapath

import (
	"cmp"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netstack"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/vfadmin"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// stackOf lists an interface of the calling thread's namespace, and those under it as far as they
// are in that namespace. outside is the index of the next, or zero.
func stackOf(ifIndex int) (layers []netstack.Layer, outside int, err error) {
	stack, err := netstack.Here()
	top := stack.At(ifIndex)
	if top == nil {
		return nil, 0, cmp.Or(err, errNoLink)
	}
	layers = stack.Beneath(top)
	outside, _ = netstack.Outside(layers)
	return layers, outside, nil
}

// vlanOfStack is the outermost tag that the kernel gives the interface's frames, or zero.
func vlanOfStack(ns *netns.NS, ifIndex int) (vlan uint16, err error) {
	var stack, onNode []netstack.Layer
	var outside int
	err = ns.Do(func() (err error) {
		stack, outside, err = stackOf(ifIndex)
		return err
	})
	// A parent in any other namespace than the node's is not found, and so adds no VLAN.
	if outside != 0 {
		onNode, _, _ = stackOf(outside)
	}
	for _, nic := range slices.Concat(stack, onNode) {
		if tagged, ok := nic.Link.(*netlink.Vlan); ok {
			vlan = uint16(tagged.VlanId)
		}
	}
	return vlan, err
}

// vlanOfVF is the tag that the physical function gives a VF's frames, or zero.
func vlanOfVF(vf sysfs.PCI) (uint16, error) {
	if sysfs.Host.PF(vf) == "" {
		return 0, nil
	}
	found, err := vfadmin.Find(sysfs.Host, vf)
	if err != nil {
		return 0, err
	}
	settings, _ := found.Settings() // a driver that tells none gives no tag
	return uint16(settings.Vlan), nil
}

func (m *Meter) vlanOf(link *gsi.Link) (uint16, error) {
	function, err := sysfs.ParsePCI(m.attachment.DeviceID)
	if err != nil {
		function = m.attachment.RDMAFunction
	}
	if function != "" {
		if vlan, err := vlanOfVF(function); vlan != 0 || err != nil {
			return vlan, err
		}
	}
	return vlanOfStack(m.ns, link.IfIndex)
}

// Isolation reads how things stand now, whoever has set them up.
func (m *Meter) Isolation(link *gsi.Link) (found nodeapi.Isolation, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.learnSharing(link); err != nil {
		return found, err
	}
	found.SharedDevice = m.shared
	found.Exclusive, err = netns.ExclusiveRDMA()
	if err == nil && link.Ethernet {
		found.VLAN, err = m.vlanOf(link)
	}
	return found, err
}
