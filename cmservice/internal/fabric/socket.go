package fabric

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// socket is the UDP socket of one address's tunnels. Its calls never block, so they
// skip the scheduler's bookkeeping.
type socket struct {
	fd      int
	local   netip.AddrPort
	ifIndex int
	// trafficClass is what the socket is set to.
	trafficClass uint8
}

// openSocket runs inside the namespace. The kernel picks the port, so none that a program needs is taken.
func openSocket(ip netip.Addr, ifIndex int) (*socket, error) {
	const buffer = 1 << 20
	family, name := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: ip.As16(), ZoneId: uint32(ifIndex)})
	if ip.Is4() {
		family, name = unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	// The forced sizes need CAP_NET_ADMIN on the host; the others are capped by sysctls.
	for _, option := range []int{unix.SO_RCVBUF, unix.SO_SNDBUF, unix.SO_RCVBUFFORCE, unix.SO_SNDBUFFORCE} {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, buffer)
	}
	err = cmp.Or(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, ifIndex), unix.Bind(fd, name))
	if err == nil {
		name, err = unix.Getsockname(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	var port int
	switch bound := name.(type) {
	case *unix.SockaddrInet4:
		port = bound.Port
	case *unix.SockaddrInet6:
		port = bound.Port
	}
	return &socket{fd: fd, local: netip.AddrPortFrom(ip, uint16(port)), ifIndex: ifIndex}, nil
}

// socketName is a struct sockaddr_in or sockaddr_in6.
type socketName [unix.SizeofSockaddrInet6]byte

const portAt, ipv4At, ipv6At = 2, 4, 8

func nameOf(a netip.AddrPort) (name socketName) {
	family, at := uint16(unix.AF_INET6), ipv6At
	if a.Addr().Is4() {
		family, at = unix.AF_INET, ipv4At
	}
	binary.NativeEndian.PutUint16(name[:], family)
	binary.BigEndian.PutUint16(name[portAt:], a.Port())
	copy(name[at:], a.Addr().AsSlice())
	return name
}

func (name *socketName) address() netip.AddrPort {
	ip := netip.AddrFrom16([16]byte(name[ipv6At:]))
	if binary.NativeEndian.Uint16(name[:]) == unix.AF_INET {
		ip = netip.AddrFrom4([4]byte(name[ipv4At:]))
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(name[portAt:]))
}

// send loses a packet that the kernel refuses, as the wire might.
func (s *socket) send(to netip.AddrPort, trafficClass uint8, packet []byte) {
	if trafficClass != s.trafficClass {
		s.trafficClass = trafficClass
		level, option := unix.IPPROTO_IPV6, unix.IPV6_TCLASS
		if s.local.Addr().Is4() {
			level, option = unix.IPPROTO_IP, unix.IP_TOS
		}
		_ = unix.SetsockoptInt(s.fd, level, option, int(trafficClass)) // any byte is valid
	}
	name := nameOf(to)
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(s.fd), uintptr(unsafe.Pointer(&packet[0])), uintptr(len(packet)), 0,
		uintptr(unsafe.Pointer(&name)), uintptr(len(name)))
}

func (s *socket) receive(buffer []byte) (packet []byte, from netip.AddrPort, ok bool) {
	var name socketName
	nameSize := uint32(len(name))
	size, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(s.fd), uintptr(unsafe.Pointer(&buffer[0])), uintptr(len(buffer)), 0,
		uintptr(unsafe.Pointer(&name)), uintptr(unsafe.Pointer(&nameSize)))
	if errno != 0 {
		return nil, from, false
	}
	return buffer[:size], name.address(), true
}

func (s *socket) close() { _ = unix.Close(s.fd) }
