package gsi

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// The kernel's ib_user_mad.h.

type umadHeader struct {
	agent, status, timeoutMS, retries, length    uint32
	qpn, qkey                                    [4]byte
	lid                                          [2]byte
	sl, pathBits                                 uint8
	grhPresent, gidIndex, hopLimit, trafficClass uint8
	gid                                          mad.GID
	flowLabel                                    [4]byte
	pkeyIndex                                    uint16
	_                                            [6]byte
}

type umadPacket struct {
	umadHeader
	mad mad.MAD
}

func (p *umadPacket) bytes() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))
}

func (p *umadPacket) pack(agent uint32, d *Datagram) {
	p.umadHeader = umadHeader{agent: agent, sl: d.SL, pkeyIndex: d.PKeyIndex}
	binary.BigEndian.PutUint32(p.qpn[:], uint32(mad.GSIQPN))
	binary.BigEndian.PutUint32(p.qkey[:], uint32(mad.GSIQKey))
	binary.BigEndian.PutUint16(p.lid[:], uint16(d.RemoteLID))
	if d.Global {
		p.grhPresent, p.gid, p.gidIndex = 1, d.RemoteGID, d.GIDIndex
		p.hopLimit, p.trafficClass = cmp.Or(d.HopLimit, DefaultHopLimit), d.TrafficClass
		binary.BigEndian.PutUint32(p.flowLabel[:], d.FlowLabel)
	}
	p.mad = d.MAD
}

func (p *umadPacket) unpack(d *Datagram, size int) {
	*d = Datagram{RemoteLID: mad.LID(binary.BigEndian.Uint16(p.lid[:])), SL: p.sl, PKeyIndex: p.pkeyIndex, MAD: p.mad}
	if p.grhPresent != 0 {
		d.Global, d.RemoteGID, d.GIDIndex, d.TrafficClass = true, p.gid, p.gidIndex, p.trafficClass
	}
	if size != len(p.bytes()) || p.status != 0 {
		d.Fault = Malformed
	} else if mad.QPN(binary.BigEndian.Uint32(p.qpn[:])) != mad.GSIQPN {
		d.Fault = NotQP1
	}
}

// register claims the given methods of a class version; with none, it only
// receives the answers to its own requests.
func register(fd int, class mad.Class, version mad.Version, methods ...mad.Method) (agent uint32, err error) {
	const registerAgent2 = 0xc0281b04
	req := struct {
		agent, qpn uint32
		class      mad.Class
		version    mad.Version
		_          [6]byte
		methods    [2]uint64
		vendor     oui
		_          [4]byte
	}{qpn: uint32(mad.GSIQPN), class: class, version: version}
	if class == questionClass {
		req.vendor = questionOUI
	}
	for _, m := range methods {
		req.methods[0] |= 1 << m
	}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), registerAgent2, uintptr(unsafe.Pointer(&req))); errno != 0 {
		return 0, errno
	}
	return req.agent, nil
}

// openNode opens a file under /dev/infiniband from inside ns, which is the
// only place it can be opened from in exclusive mode. A nil ns is the caller's own.
func openNode(ns *netns.NS, name string) (fd int, err error) {
	path := "/dev/infiniband/" + name
	open := func() (err error) {
		fd, err = unix.Open(path, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		return err
	}
	if ns == nil {
		err = open()
	} else {
		err = ns.Do(open)
	}
	if err != nil {
		return -1, fmt.Errorf("opening %s: %w", path, err)
	}
	return fd, nil
}
