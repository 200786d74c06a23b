// Package announce tells a link's neighbours of an interface's addresses, which they may remember
// under an earlier pod's hardware address, and hears of theirs. It works on Ethernet and on IPoIB.
package announce

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ndp"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Addresses runs inside the interface's namespace. Without a carrier nothing leaves.
func Addresses(link netlink.Link, addresses []netip.Addr) error {
	attrs := link.Attrs()
	nic := &net.Interface{Index: attrs.Index, Name: attrs.Name, HardwareAddr: attrs.HardwareAddr}
	var failures []error
	for _, address := range addresses {
		if address.Is4() {
			failures = append(failures, sendGratuitousARP(nic, address))
		} else {
			failures = append(failures, sendNeighbourAdvertisement(nic, address))
		}
	}
	return errors.Join(failures...)
}

// linkAddress is struct sockaddr_ll, with room for IPoIB's 20 bytes.
type linkAddress struct {
	family       uint16
	protocol     [2]byte
	ifIndex      int32
	hardwareType uint16
	_            uint8
	length       uint8
	address      [20]byte
}

func sendGratuitousARP(nic *net.Interface, address netip.Addr) error {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	// Closing a packet socket waits for the kernel's readers, which takes milliseconds.
	defer func() { go unix.Close(fd) }()
	to, err := broadcastOf(nic)
	if err != nil {
		return err
	}
	return sendRequest(fd, nic, &to, address, address)
}

func sendRequest(fd int, nic *net.Interface, to *linkAddress, sender, target netip.Addr) error {
	request, err := arp.NewPacket(arp.OperationRequest, nic.HardwareAddr, sender, make(net.HardwareAddr, len(nic.HardwareAddr)), target)
	if err != nil {
		return err
	}
	request.HardwareType = to.hardwareType
	payload, err := request.MarshalBinary()
	if err != nil {
		return err
	}
	_, _, errno := unix.Syscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&payload[0])), uintptr(len(payload)),
		unix.MSG_DONTWAIT, uintptr(unsafe.Pointer(to)), unsafe.Sizeof(*to))
	if errno != 0 {
		return errno
	}
	return nil
}

// broadcastOf is where ARP requests go. It asks the kernel, since on IPoIB the address has the partition in it.
func broadcastOf(nic *net.Interface) (to linkAddress, err error) {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(nic.Index)
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK)
	request.AddData(header)
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil || len(replies) == 0 {
		return to, cmp.Or(err, error(unix.ENODEV))
	}
	to = linkAddress{family: unix.AF_PACKET, ifIndex: header.Index, hardwareType: nl.DeserializeIfInfomsg(replies[0]).Type}
	binary.BigEndian.PutUint16(to.protocol[:], unix.ETH_P_ARP)
	attributes, err := nl.ParseRouteAttrAsMap(replies[0][unix.SizeofIfInfomsg:])
	to.length = uint8(copy(to.address[:], attributes[unix.IFLA_BROADCAST].Value))
	return to, err
}

func sendNeighbourAdvertisement(nic *net.Interface, address netip.Addr) error {
	socket, _, err := ndp.Listen(nic, ndp.Addr(address.String()))
	if err != nil {
		return err
	}
	defer socket.Close()
	advertisement := &ndp.NeighborAdvertisement{Override: true, TargetAddress: address, Options: []ndp.Option{targetOption(nic.HardwareAddr)}}
	return socket.WriteTo(advertisement, nil, netip.IPv6LinkLocalAllNodes())
}

// targetOption pads an IPoIB address at the front (RFC 4391), so that the option is whole units of 8 bytes.
func targetOption(hardware net.HardwareAddr) ndp.Option {
	const headerSize, unit = 2, 8
	units := (headerSize + len(hardware) + unit - 1) / unit
	padding := make([]byte, units*unit-headerSize-len(hardware))
	return &ndp.RawOption{Type: uint8(ndp.Target), Length: uint8(units), Value: slices.Concat(padding, hardware)}
}
