package ucma

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Some programs bind every ID to port 0 before they dial. A bind must return its port, so it could
// not be queued. But in a burst of them the agent reserves ports ahead, and the library hands those out.
//
// A reserved port counts as expected, like one that a bind has chosen: a request may
// come for it before the agent has read the bind.

const (
	// A reservation has twice as many ports as were used of the last, within these limits.
	leastReserved, mostReserved = 16, 128
	// crowded is how many ports a pod may use before none is reserved: half the ephemeral ones.
	crowded = 14_000
)

// Reservation is ports that one process may bind IDs to, as it has just bound one. None of it is stored.
type Reservation struct {
	// claim lacks its port.
	claim ports.Claim
	ports []uint16
	used  int
}

// Reserve follows a command whose result has MayReserve. It ends the process's previous reservation, which may be nil.
func (s *Space) Reserve(like IDNumber, previous *Reservation) *Reservation {
	count := leastReserved
	if previous != nil {
		count = min(max(2*previous.used, leastReserved), mostReserved)
		s.Unreserve(previous)
	}
	b := s.binder
	r := &Reservation{claim: s.ids.find(like).claim()}
	for len(r.ports) < count && b.ports.Count() < crowded {
		port := b.ports.Ephemeral(r.claim, b.rand.Uint64())
		b.ports.Add(r.claimOf(port))
		b.reserved[r.claim.Space.Service(port)] = r
		r.ports = append(r.ports, port)
	}
	return r
}

func (r *Reservation) claimOf(port uint16) ports.Claim {
	c := r.claim
	c.Port = port
	return c
}

// Unreserve frees the ports that have not been used.
func (s *Space) Unreserve(r *Reservation) {
	for _, port := range r.ports {
		if service := r.claim.Space.Service(port); s.binder.reserved[service] == r {
			s.binder.unreserve(service)
		}
	}
}

func (b *binder) unreserve(service mad.ServiceID) {
	_, port, _ := service.Port()
	b.ports.Remove(b.reserved[service].claimOf(port))
	delete(b.reserved, service)
}

// mayReserveLike reports an ID that is bound just as any new one would be by the same command.
func mayReserveLike(i *id) bool { return !i.reuseAddr && !i.afOnlySet && i.src.family != unix.AF_IB }

// bindReserved runs a queued bind. The program already has its port, so it gets that even if the
// reservation has ended, as after a restart. At worst it then shares the port, as with REUSEADDR.
func (b *binder) bindReserved(i *id, a sockaddr, port uint16) unix.Errno {
	if a.port != 0 || a.family == unix.AF_IB {
		return unix.EINVAL
	}
	device, errno := b.deviceFor(i, &a)
	if errno != 0 {
		return errno
	}
	service := i.space.Service(port)
	if r := b.reserved[service]; r != nil {
		r.used++
		b.unreserve(service)
	}
	a.port = port
	b.setFamilyOnly(i, &a)
	b.settle(i, a, device)
	b.chosenPorts[service] = i.number
	return 0
}

// Where the port is in the answers of a bound ID's grant, which are to the questions addr and gid.
const (
	answerHeaderSize = 12
	answerSize       = answerHeaderSize + unsafe.Sizeof(ucmabi.AddrResponse{})
	localAt          = answerHeaderSize + unsafe.Offsetof(ucmabi.AddrResponse{}.Local)
	portInAddrAt     = localAt + unsafe.Offsetof(ucmabi.Inet4{}.Port)
	// A service ID ends with its port.
	portInGIDAt = answerSize + localAt + unsafe.Offsetof(ucmabi.InfiniBand{}.ServiceMask) - unsafe.Sizeof(ucmabi.Net16{})
)

// AppendTo adds the ports to the answers of the grant for the ID that they were reserved like. docs/pod-protocol.md has the form.
func (r *Reservation) AppendTo(answers []byte) []byte {
	le := binary.LittleEndian
	list := append([]uint16{uint16(portInAddrAt), uint16(portInGIDAt)}, r.ports...)
	for _, word := range [...]uint32{uint32(ucmabi.Bind), 0, uint32(2 * len(list))} {
		answers = le.AppendUint32(answers, word)
	}
	for _, number := range list {
		answers = le.AppendUint16(answers, number)
	}
	return answers
}
