package kernelcm

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/borrow"
)

// A keeper is a datagram socket that its client never reads. A file that is sent
// to it stays open, in its queue, for as long as the client lives. The next agent
// borrows the socket from the client's process, and finds the file there.

// maxKept bounds what is read from a keeper, which its client can fill with anything.
const maxKept = 16

// giveToKeeper runs inside the pod. A file that no agent could take back is not
// given: its IDs would live on with nobody to serve them.
func giveToKeeper(keeper Keeper, f file) error {
	if keeper == 0 {
		return errors.New("the agent cannot see its process")
	}
	if !borrow.Possible() {
		return errors.New("the agent may not call pidfd_getfd, which takes Linux 5.6")
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	err = unix.Sendmsg(fd, []byte{0}, unix.UnixRights(int(f)), &unix.SockaddrUnix{Name: keeper.EventSocket()}, 0)
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil // the client has just gone
	}
	return err
}

// borrowed is our copy of a keeper's socket.
type borrowed int

// peek copies the files in the queue, and leaves them there in case this agent is killed too.
func (b borrowed) peek() (files []file, messages int) {
	_ = unix.SetsockoptInt(int(b), unix.SOL_SOCKET, unix.SO_PEEK_OFF, 0)
	for ; messages < maxKept; messages++ {
		control := make([]byte, unix.CmsgSpace(4))
		_, size, _, _, err := unix.Recvmsg(int(b), make([]byte, 1), control, unix.MSG_PEEK|unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
		if err != nil {
			break
		}
		headers, _ := unix.ParseSocketControlMessage(control[:size])
		for i := range headers {
			fds, _ := unix.ParseUnixRights(&headers[i])
			for _, fd := range fds {
				files = append(files, file(fd))
			}
		}
	}
	return files, messages
}

// discard takes messages out of the queue, which closes their files.
func (b borrowed) discard(messages int) {
	for range messages {
		_, _, _ = unix.Recvfrom(int(b), make([]byte, 1), unix.MSG_DONTWAIT)
	}
}

// borrowKeepers runs inside the pod.
func borrowKeepers(kept []KeptFile) map[Keeper]borrowed {
	var wanted []borrow.Wanted
	for _, k := range kept {
		wanted = append(wanted, borrow.Wanted{Token: k.Keeper, PID: k.PID})
	}
	keepers := map[Keeper]borrowed{}
	for keeper, found := range borrow.Sockets(wanted) {
		keepers[keeper] = borrowed(found.Socket)
	}
	return keepers
}
