package cni

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/ndp"
	"github.com/mdlayher/packet"
	"github.com/vishvananda/netlink"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// A probe asks the link whether somebody has an address, as RFC 5227 and RFC 4862 do, and
// leaves no trace in its neighbours' tables. A kernel answers within a round trip, so it
// need not wait for the seconds that those allow.
const probeRounds, probePause = 3, 5 * time.Millisecond

var errDuplicate = errors.New("is already in use")

// probe is the search for other holders of an interface's new addresses.
type probe struct {
	socket    *packet.Conn
	nic       *net.Interface
	addresses []netip.Addr
	// ownMACs are those of the pod's interfaces, which answer for each other's addresses.
	ownMACs []net.HardwareAddr
}

// startProbe runs inside the pod, and returns a function that waits for the outcome. Only an
// Ethernet link that has a carrier can be asked.
func startProbe(link netlink.Link, lease *current.Result) (outcome func() error, err error) {
	attrs := link.Attrs()
	if !isLiveEthernet(attrs) || len(lease.IPs) == 0 {
		return func() error { return nil }, nil
	}
	p := &probe{nic: nicOf(attrs), addresses: addressesOf(lease)}
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, other := range interfaces {
		p.ownMACs = append(p.ownMACs, other.HardwareAddr)
	}
	p.socket, err = packet.Listen(p.nic, packet.Datagram, unix.ETH_P_ALL, nil)
	if err != nil {
		return nil, fmt.Errorf(`probing for duplicate addresses, which "probeAddresses": false leaves out: %w`, err)
	}
	done := make(chan error, 1)
	go func() {
		done <- p.run()
		_ = p.socket.Close() // this waits for the kernel's readers, which takes milliseconds
	}()
	return func() error { return <-done }, nil
}

func (p *probe) run() error {
	for range probeRounds {
		for _, address := range p.addresses {
			_ = p.ask(address) // it counts as lost, like one that the link drops
		}
		if err := p.listen(time.Now().Add(probePause)); err != nil {
			return err
		}
	}
	return nil
}

func (p *probe) ask(address netip.Addr) error {
	frame, err := p.question(address)
	if err != nil {
		return err
	}
	raw, err := p.socket.SyscallConn()
	if err != nil {
		return err
	}
	// The socket is bound to every protocol, so each frame must name its own.
	to := &unix.SockaddrLinklayer{Ifindex: p.nic.Index, Halen: uint8(len(frame.Destination)), Protocol: htons(frame.EtherType)}
	copy(to.Addr[:], frame.Destination)
	closed := raw.Control(func(fd uintptr) { err = unix.Sendto(int(fd), frame.Payload, 0, to) })
	return errors.Join(closed, err)
}

func htons(t ethernet.EtherType) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, uint16(t)))
}

// question comes from the unspecified address.
func (p *probe) question(address netip.Addr) (frame ethernet.Frame, err error) {
	if address.Is6() {
		return neighbourSolicitation(address)
	}
	unknown := make(net.HardwareAddr, len(p.nic.HardwareAddr))
	request, err := arp.NewPacket(arp.OperationRequest, p.nic.HardwareAddr, netip.IPv4Unspecified(), unknown, address)
	if err != nil {
		return frame, err
	}
	payload, err := request.MarshalBinary()
	return ethernet.Frame{Destination: ethernet.Broadcast, EtherType: ethernet.EtherTypeARP, Payload: payload}, err
}

// neighbourSolicitation has its own IPv6 header, since no socket sends from the unspecified address.
func neighbourSolicitation(address netip.Addr) (frame ethernet.Frame, err error) {
	group, err := ndp.SolicitedNodeMulticast(address)
	if err != nil {
		return frame, err
	}
	source := netip.IPv6Unspecified()
	message, err := ndp.MarshalMessageChecksum(&ndp.NeighborSolicitation{TargetAddress: address}, source, group)
	header := []byte{ipv6.Version << 4, 0, 0, 0, 0, byte(len(message)), unix.IPPROTO_ICMPV6, ndp.HopLimit}
	return ethernet.Frame{
		Destination: append(net.HardwareAddr{0x33, 0x33}, group.AsSlice()[12:]...),
		EtherType:   ethernet.EtherTypeIPv6,
		Payload:     slices.Concat(header, source.AsSlice(), group.AsSlice(), message),
	}, err
}

// listen fails as soon as somebody claims one of the addresses.
func (p *probe) listen(until time.Time) error {
	buffer := make([]byte, 512)
	_ = p.socket.SetReadDeadline(until) // the socket is open, and pollable
	for {
		n, from, err := p.socket.ReadFrom(buffer)
		if err != nil {
			return p.readQueued(buffer, err)
		}
		if err := p.check(buffer[:n], from.(*packet.Addr).HardwareAddr); err != nil {
			return err
		}
	}
}

// readQueued takes what had arrived by the deadline. On a busy node that can pass before the first read.
func (p *probe) readQueued(buffer []byte, ended error) (found error) {
	const most = 256
	raw, err := p.socket.SyscallConn()
	if err != nil || !errors.Is(ended, os.ErrDeadlineExceeded) {
		return nil // the link has gone down, and nobody can answer
	}
	_ = raw.Control(func(fd uintptr) { // the socket is open
		for i := 0; i < most && found == nil; i++ {
			n, from, err := unix.Recvfrom(int(fd), buffer, unix.MSG_DONTWAIT)
			sender, ok := from.(*unix.SockaddrLinklayer)
			if err != nil || !ok {
				return
			}
			found = p.check(buffer[:n], sender.Addr[:len(p.nic.HardwareAddr)])
		}
	})
	return found
}

func (p *probe) check(payload []byte, sender net.HardwareAddr) error {
	address := claimedBy(payload)
	isOwn := slices.ContainsFunc(p.ownMACs, func(own net.HardwareAddr) bool { return bytes.Equal(own, sender) })
	if isOwn || !slices.Contains(p.addresses, address) {
		return nil
	}
	return fmt.Errorf("the address %v, which IPAM gave %s, %w by %v; give the network an IPAM plugin that knows "+
		"every node, such as node-blocks", address, p.nic.Name, errDuplicate, sender)
}

// claimedBy is the address that an ARP packet or a neighbour advertisement says its sender has. For anything else it is zero.
func claimedBy(payload []byte) netip.Addr {
	header, err := ipv6.ParseHeader(payload)
	if err == nil && header.Version == ipv6.Version && header.NextHeader == unix.IPPROTO_ICMPV6 {
		message, _ := ndp.ParseMessage(payload[ipv6.HeaderLen:min(len(payload), ipv6.HeaderLen+header.PayloadLen)])
		if advertisement, ok := message.(*ndp.NeighborAdvertisement); ok {
			return advertisement.TargetAddress
		}
		return netip.Addr{}
	}
	// The library trusts the lengths that follow the two types.
	ethernetAndIPv4 := []byte{0, 1, 8, 0, 6, 4}
	var p arp.Packet
	if !bytes.HasPrefix(payload, ethernetAndIPv4) || p.UnmarshalBinary(payload) != nil {
		return netip.Addr{}
	}
	return p.SenderIP
}

func isLiveEthernet(attrs *netlink.LinkAttrs) bool {
	return attrs.RawFlags&unix.IFF_LOWER_UP != 0 && attrs.EncapType == "ether"
}

func nicOf(attrs *netlink.LinkAttrs) *net.Interface {
	return &net.Interface{Index: attrs.Index, Name: attrs.Name, HardwareAddr: attrs.HardwareAddr}
}
