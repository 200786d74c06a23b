package worker

import (
	"errors"
	"unsafe"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// sharedFiles is the worker's side of a podqueue.Shared.
type sharedFiles struct {
	mapping []byte
	sender  int
	// room is the last podqueue.Delivery.Room that the sender was given.
	room int
}

// mapMemory takes only what cannot fault later: ordinary memory, which cannot shrink.
func mapMemory(fd int) ([]byte, error) {
	// Only a memfd has seals, so no other file system gets to answer the calls that follow.
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return nil, errors.New("its memory is not sealed against shrinking")
	}
	var file unix.Stat_t
	var system unix.Statfs_t
	if unix.Fstat(fd, &file) != nil || unix.Fstatfs(fd, &system) != nil || system.Type != unix.TMPFS_MAGIC {
		return nil, errors.New("its memory is of huge pages")
	}
	// A process under RLIMIT_FSIZE leaves the size to us.
	if file.Size == 0 && unix.Ftruncate(fd, int64(podqueue.Size)) == nil {
		file.Size = int64(podqueue.Size)
	}
	if file.Size < int64(podqueue.Size) {
		return nil, errors.New("its memory is too small")
	}
	return unix.Mmap(fd, 0, podqueue.Size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

func isDatagramSocket(fd int) bool {
	family, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
	kind, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	return family == unix.AF_UNIX && kind == unix.SOCK_DGRAM
}

// share takes over two descriptors from the pod. It returns nil if they will not do.
func (s *sockets) share(sender, memory int, recoverable bool) *podqueue.Shared {
	defer unix.Close(memory)
	mapping, err := []byte(nil), errors.New("its sender is not a datagram socket")
	if isDatagramSocket(sender) {
		mapping, err = mapMemory(memory)
	}
	if err != nil {
		s.log.Debug("cannot use a client's queue", zap.Error(err))
		_ = unix.Close(sender)
		return nil
	}
	shared := &podqueue.Shared{Memory: podqueue.At(mapping), Recoverable: recoverable}
	s.shared[shared] = &sharedFiles{mapping: mapping, sender: sender}
	return shared
}

// message is the kernel's struct mmsghdr.
type message struct {
	unix.Msghdr
	length uint32
}

func (s *sockets) deliver(d *podqueue.Delivery) (sent int, gone bool) {
	// The kernel doubles this, and charges a datagram for more than its bytes.
	const eachDatagram = 1280
	if len(d.Events) == 0 {
		return 0, false
	}
	files := s.shared[d.From]
	if d.Room > files.room {
		files.room = d.Room
		// The forced size needs CAP_NET_ADMIN on the host; the other is capped by a sysctl.
		if unix.SetsockoptInt(files.sender, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, d.Room*eachDatagram) != nil {
			_ = unix.SetsockoptInt(files.sender, unix.SOL_SOCKET, unix.SO_SNDBUF, d.Room*eachDatagram)
		}
	}
	address := abstractAddress(d.To.EventSocket())
	vectors, messages := make([]unix.Iovec, len(d.Events)), make([]message, len(d.Events))
	for i, event := range d.Events {
		vectors[i].Base = &event[0]
		vectors[i].SetLen(len(event))
		messages[i].Msghdr = unix.Msghdr{Name: &address[0], Namelen: uint32(len(address)), Iov: &vectors[i], Iovlen: 1}
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(files.sender), uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	if errno != 0 {
		return 0, errno == unix.ECONNREFUSED
	}
	return int(n), false
}
