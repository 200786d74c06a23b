package harness

import (
	"encoding/binary"
	"math/bits"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

var le = binary.LittleEndian

// Command is a write of rdma_user_cm.h: a body of some size, with 32-bit fields at their offsets.
func Command(number uint32, size, room int, fields map[int]uint32) []byte {
	b := le.AppendUint16(le.AppendUint16(le.AppendUint32(nil, number), uint16(size)), uint16(room))
	body := make([]byte, size)
	for at, value := range fields {
		le.PutUint32(body[at:], value)
	}
	return append(b, body...)
}

// sockaddr is the first two fields of a struct sockaddr_in.
func sockaddr(a netip.AddrPort) (familyAndPort, ip uint32) {
	return unix.AF_INET | uint32(bits.ReverseBytes16(a.Port()))<<16, le.Uint32(a.Addr().AsSlice())
}

// CreateID is in the TCP port space.
func CreateID() []byte { return Command(0, 24, 4, map[int]uint32{0: 1, 16: uint32(mad.SpaceTCP)}) }

// DestroyID destroys an ID.
func DestroyID(id uint32) []byte { return Command(1, 16, 4, map[int]uint32{8: id}) }

// BindID binds to an IPv4 address and a port.
func BindID(id uint32, address netip.AddrPort) []byte {
	head, ip := sockaddr(address)
	return Command(2, 40, 0, map[int]uint32{8: head, 12: ip, 36: id})
}

// ResolveID resolves an IPv4 address, with a timeout of two seconds.
func ResolveID(id uint32, address netip.AddrPort) []byte {
	head, ip := sockaddr(address)
	return Command(3, 64, 0, map[int]uint32{28: head, 32: ip, 56: id, 60: 2000})
}

// ResolveRoute follows ResolveID.
func ResolveRoute(id uint32) []byte { return Command(4, 8, 0, map[int]uint32{0: id, 4: 2000}) }

// ConnectID makes up a QP number.
func ConnectID(id uint32) []byte {
	const qpnAt, validAt, idAt = 0, 268, 272
	return Command(6, 288, 0, map[int]uint32{qpnAt: id + 2, validAt: 1 << 24, idAt: id})
}
