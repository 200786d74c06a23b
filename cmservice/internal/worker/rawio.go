package worker

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A worker's sockets never block, so these calls skip the scheduler's bookkeeping.

func rawRead(fd int, b []byte) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)))
	return int(n), errno
}

// rawSendTo returns how much it sent. A connected socket needs no address.
func rawSendTo(fd int, b, address []byte) int {
	if len(b) == 0 {
		return 0
	}
	n, _, _ := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), unix.MSG_NOSIGNAL,
		uintptr(unsafe.Pointer(unsafe.SliceData(address))), uintptr(len(address)))
	return max(int(n), 0)
}

// abstractAddress is the struct sockaddr_un of a name that starts with "@".
func abstractAddress(name string) []byte {
	return append(append(binary.NativeEndian.AppendUint16(nil, unix.AF_UNIX), 0), name[1:]...)
}
