package gsi

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/roce"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// socketBuffer holds some 3,000 MADs, a storm from dozens of peers at once.
const socketBuffer = 4 << 20

type udpPort struct {
	fd      int
	local   netip.AddrPort
	ifindex int
	pool    *Pool
}

// OpenUDP opens the RoCEv2 port of one address of an interface in ns.
func OpenUDP(ns *netns.NS, ifindex int, addr netip.Addr, pool *Pool) (Port, error) {
	p := &udpPort{fd: -1, local: netip.AddrPortFrom(addr, roce.UDPPort), ifindex: ifindex, pool: pool}
	err := ns.Do(p.open)
	if errors.Is(err, unix.EADDRINUSE) {
		err = fmt.Errorf(`%w; if a Soft-RoCE device has it, set "softRoCE" so that the plugin makes the device`, err)
	}
	if err != nil {
		p.Close()
		return nil, fmt.Errorf("opening UDP %v in the pod: %w", p.local, err)
	}
	return p, nil
}

func (p *udpPort) open() (err error) {
	family, sa := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: roce.UDPPort, Addr: p.local.Addr().As16(), ZoneId: uint32(p.ifindex)})
	if p.local.Addr().Is4() {
		family, sa = unix.AF_INET, &unix.SockaddrInet4{Port: roce.UDPPort, Addr: p.local.Addr().As4()}
	}
	p.fd, err = unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	// The forced sizes need CAP_NET_ADMIN on the host; the others are capped by sysctls.
	for _, option := range []int{unix.SO_RCVBUF, unix.SO_SNDBUF, unix.SO_RCVBUFFORCE, unix.SO_SNDBUFFORCE} {
		_ = unix.SetsockoptInt(p.fd, unix.SOL_SOCKET, option, socketBuffer)
	}
	return cmp.Or(
		unix.SetsockoptInt(p.fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, p.ifindex),
		// This fixes the IP ID at zero, without which the ICRC could not be computed.
		unix.SetsockoptInt(p.fd, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO),
		// RoCE senders leave the UDP checksum zero, on IPv6 too: the ICRC covers more.
		unix.SetsockoptInt(p.fd, unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1),
		// An IPv6 address may still be in duplicate address detection.
		unix.SetsockoptInt(p.fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1),
		unix.Bind(p.fd, sa))
}

func (p *udpPort) Fd() int        { return p.fd }
func (p *udpPort) Standard() bool { return true }
func (p *udpPort) Close()         { _ = unix.Close(p.fd) }

// vector is the argument of recvmmsg and sendmmsg. It is pooled, so that idle
// pods hold no buffers.
type vector struct {
	headers [Batch]struct {
		unix.Msghdr
		length uint32
	}
	iovecs [Batch]unix.Iovec
	// One byte more than a packet, to tell a longer datagram from one that fits.
	buffers [Batch][roce.Size + 1]byte
	names   [Batch][unix.SizeofSockaddrInet6]byte
	classes [Batch]struct {
		unix.Cmsghdr
		value int32
	}
}

var vectors = sync.Pool{New: func() any { return new(vector) }}

func (v *vector) point(i, size int) {
	v.iovecs[i].Base = &v.buffers[i][0]
	v.iovecs[i].SetLen(size)
	v.headers[i].Msghdr = unix.Msghdr{Name: &v.names[i][0], Namelen: unix.SizeofSockaddrInet6, Iov: &v.iovecs[i], Iovlen: 1}
}

// call never blocks, so it can skip the scheduler's bookkeeping.
func (v *vector) call(trap uintptr, fd, from, to int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(&v.headers[from])), uintptr(to-from), 0, 0, 0)
	return int(n), errno
}

func (p *udpPort) Receive(batch []Datagram) (int, error) {
	v := vectors.Get().(*vector)
	defer vectors.Put(v)
	batch = batch[:min(len(batch), Batch)]
	for i := range batch {
		v.point(i, roce.Size+1)
	}
	n, errno := v.call(unix.SYS_RECVMMSG, p.fd, 0, len(batch))
	if errno != 0 {
		return 0, nil // nothing there, or the echo of an ICMP error
	}
	for i := range n {
		name := &v.names[i]
		ip := netip.AddrFrom16([16]byte(name[8:]))
		if p.local.Addr().Is4() {
			ip = netip.AddrFrom4([4]byte(name[4:]))
		}
		d := &batch[i]
		*d = Datagram{LocalGID: mad.GIDFromIP(p.local.Addr()), RemoteGID: mad.GIDFromIP(ip), Global: true}
		switch msg, err := roce.Decode(v.buffers[i][:v.headers[i].length], netip.AddrPortFrom(ip, binary.BigEndian.Uint16(name[2:])), p.local); {
		case err == nil:
			d.MAD = *msg
		case errors.Is(err, roce.ErrNotQP1):
			d.Fault = NotQP1
		default:
			d.Fault = Malformed
		}
	}
	return n, nil
}

func (p *udpPort) Send(batch []*Datagram) (failed int) {
	v := vectors.Get().(*vector)
	defer vectors.Put(v)
	defer p.pool.Put(batch...)
	for part := range slices.Chunk(batch, Batch) {
		for i, d := range part {
			p.frame(v, i, d)
		}
		for sent := 0; sent < len(part); {
			n, errno := v.call(unix.SYS_SENDMMSG, p.fd, sent, len(part))
			// One destination's failure must not cost the others their turn.
			if errno != 0 {
				n, failed = 1, failed+1
			}
			sent += n
		}
	}
	return failed
}

func (p *udpPort) frame(v *vector, i int, d *Datagram) {
	to, name, class := d.RemoteGID.IP(), &v.names[i], &v.classes[i]
	(*roce.Packet)(v.buffers[i][:]).Encode(&d.MAD, p.local, netip.AddrPortFrom(to, roce.UDPPort))
	v.point(i, roce.Size)
	clear(name[:])
	binary.BigEndian.PutUint16(name[2:], roce.UDPPort)
	if to.Is4() {
		binary.NativeEndian.PutUint16(name[:], unix.AF_INET)
		copy(name[4:], d.RemoteGID[12:])
		class.Level, class.Type = unix.IPPROTO_IP, unix.IP_TOS
	} else {
		binary.NativeEndian.PutUint16(name[:], unix.AF_INET6)
		copy(name[8:], d.RemoteGID[:])
		class.Level, class.Type = unix.IPPROTO_IPV6, unix.IPV6_TCLASS
	}
	if d.TrafficClass != 0 {
		class.SetLen(unix.CmsgLen(4))
		class.value = int32(d.TrafficClass)
		v.headers[i].Control = (*byte)(unsafe.Pointer(class))
		v.headers[i].SetControllen(unix.CmsgSpace(4))
	}
}
