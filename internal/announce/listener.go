package announce

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"

	"github.com/mdlayher/arp"
	"golang.org/x/sys/unix"
)

// Listener hears who has which IPv4 address on a link, and can ask. It uses no entry of
// the kernel's neighbour table, which is small and is shared by all namespaces.
type Listener struct {
	socket    *os.File
	nic       *net.Interface
	broadcast linkAddress
}

// Listen runs inside the interface's namespace.
func Listen(nic *net.Interface) (*Listener, error) {
	broadcast, err := broadcastOf(nic)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	err = unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: binary.NativeEndian.Uint16(broadcast.protocol[:]), Ifindex: nic.Index})
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return &Listener{os.NewFile(uintptr(fd), "arp"), nic, broadcast}, nil
}

// Ask sends a probe (RFC 5227). That has no sender's address, and so makes no entry in the neighbours' tables either.
func (l *Listener) Ask(address netip.Addr) error {
	raw, err := l.socket.SyscallConn()
	if err != nil {
		return err
	}
	var sending error
	err = raw.Control(func(fd uintptr) {
		sending = sendRequest(int(fd), l.nic, &l.broadcast, netip.IPv4Unspecified(), address)
	})
	return errors.Join(err, sending)
}

// Next waits until a neighbour gives its address, in an answer, a request or an announcement. It fails after Close.
func (l *Listener) Next() (netip.Addr, net.HardwareAddr, error) {
	var buffer [128]byte
	for {
		n, err := l.socket.Read(buffer[:])
		// The socket says so once, and works again when the interface is up.
		if errors.Is(err, unix.ENETDOWN) {
			continue
		}
		if err != nil {
			return netip.Addr{}, nil, err
		}
		var packet arp.Packet
		isValid := packet.UnmarshalBinary(buffer[:n]) == nil
		if isValid && packet.SenderIP.Is4() && !packet.SenderIP.IsUnspecified() {
			return packet.SenderIP, packet.SenderHardwareAddr, nil
		}
	}
}

// Close ends a Next that waits.
func (l *Listener) Close() { _ = l.socket.Close() }
