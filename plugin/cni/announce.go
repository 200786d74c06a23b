package cni

import (
	"net"
	"net/netip"
	"os"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/ndp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// announce tells the link's neighbours, which may remember an address under its last
// pod's MAC. They would find out by themselves in time, so errors are ignored.
func announce(link netlink.Link, lease *current.Result) {
	attrs := link.Attrs()
	// With these set, the kernel announces the addresses whenever the link comes up.
	for _, setting := range []string{"ipv4/conf/" + attrs.Name + "/arp_notify", "ipv6/conf/" + attrs.Name + "/ndisc_notify"} {
		_ = os.WriteFile("/proc/sys/net/"+setting, []byte("1"), 0)
	}
	if !isLiveEthernet(attrs) {
		return
	}
	nic := nicOf(attrs)
	for _, address := range addressesOf(lease) {
		if address.Is4() {
			_ = sendGratuitousARP(nic, address)
		} else {
			_ = sendNeighbourAdvertisement(nic, address)
		}
	}
}

func isLiveEthernet(attrs *netlink.LinkAttrs) bool {
	return attrs.RawFlags&unix.IFF_LOWER_UP != 0 && attrs.EncapType == "ether"
}

func nicOf(attrs *netlink.LinkAttrs) *net.Interface {
	return &net.Interface{Index: attrs.Index, Name: attrs.Name, HardwareAddr: attrs.HardwareAddr}
}

func addressesOf(lease *current.Result) (all []netip.Addr) {
	for _, ip := range lease.IPs {
		address, _ := netip.AddrFromSlice(ip.Address.IP)
		all = append(all, address.Unmap())
	}
	return all
}

func sendGratuitousARP(nic *net.Interface, address netip.Addr) error {
	unknown := make(net.HardwareAddr, len(nic.HardwareAddr))
	request, err := arp.NewPacket(arp.OperationRequest, nic.HardwareAddr, address, unknown, address)
	if err != nil {
		return err
	}
	socket, err := arp.Dial(nic)
	if err != nil {
		return err
	}
	err = socket.WriteTo(request, ethernet.Broadcast)
	// Closing a packet socket waits for the kernel's readers, which takes milliseconds.
	go socket.Close()
	return err
}

func sendNeighbourAdvertisement(nic *net.Interface, address netip.Addr) error {
	socket, _, err := ndp.Listen(nic, ndp.Addr(address.String()))
	if err != nil {
		return err
	}
	defer socket.Close()
	advertisement := &ndp.NeighborAdvertisement{Override: true, TargetAddress: address,
		Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Target, Addr: nic.HardwareAddr}}}
	return socket.WriteTo(advertisement, nil, netip.IPv6LinkLocalAllNodes())
}
