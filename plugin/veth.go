package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func (j *job) planVeth() error {
	if len(j.AdminKeys) > 0 {
		return misconfigured(`%s: a software VF has no such setting; remove it, or use "deviceID" or "master"`, j.AdminKeys[0])
	}
	if bridge, err := netlink.LinkByName(j.Bridge); err != nil && !j.CreateBridge {
		return misconfigured(`bridge: this node has no interface %q; make it with "ip link add %s up type bridge", or set createBridge`, j.Bridge, j.Bridge)
	} else if err == nil && bridge.Type() != "bridge" {
		return misconfigured("bridge: %s is a %s, not a bridge", j.Bridge, bridge.Type())
	}
	j.rec.Veth = j.shortName(vethPrefix)
	return nil
}

func (j *job) addVeth() error {
	if j.CreateBridge {
		bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs()}
		bridge.Name, bridge.MTU, bridge.Flags = j.Bridge, j.MTU, net.FlagUp
		if err := ignore(netlink.LinkAdd(bridge), unix.EEXIST); err != nil {
			return fmt.Errorf("bridge %s: %w", j.Bridge, err)
		}
	}
	bridge, err := netlink.LinkByName(j.Bridge)
	if err != nil {
		return fmt.Errorf("bridge %s: %w", j.Bridge, err)
	}
	pod, err := os.Open(j.rec.Netns)
	if err != nil {
		return err
	}
	defer pod.Close()
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.Flags, attrs.MasterIndex = j.rec.Veth, cmp.Or(j.MTU, bridge.Attrs().MTU), net.FlagUp, bridge.Attrs().Index
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = j.rec.IfName, j.MAC, netlink.NsFd(pod.Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return err
	}
	if err := j.inPod(j.raise); err != nil {
		return err
	}
	// The kernel tells the bridge of the new carrier within a second, or as soon as someone looks.
	_, err = netlink.LinkByName(j.rec.Veth)
	return err
}

func (j *job) deleteVeth() error {
	link, err := netlink.LinkByName(j.rec.Veth)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil
	} else if err != nil {
		return err
	}
	return ignore(netlink.LinkDel(link), unix.ENODEV)
}
