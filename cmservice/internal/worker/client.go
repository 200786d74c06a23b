package worker

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/borrow"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// readBuffer is what one socket gives in one turn.
type readBuffer struct {
	bytes [8 << 10]byte
	input pod.Received
}

// Pooled, so that idle pods hold no buffers.
var readBuffers = sync.Pool{New: func() any { return new(readBuffer) }}

func processAt(fd int) nodeapi.Process {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return nodeapi.Process{}
	}
	command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", cred.Pid))
	return nodeapi.Process{PID: cred.Pid, UID: cred.Uid, Command: strings.TrimSuffix(string(command), "\n")}
}

func (w *Worker) welcomeClient(fd int) {
	process := processAt(fd)
	c := &client{fd: fd, pid: process.PID}
	if w.poller.watchFor(fd, c.events(), func(events uint32) { w.serveClient(c, events) }) != nil {
		_ = unix.Close(fd)
		return
	}
	w.sockets.clients[pod.ConnID(fd)] = c
	w.step(pod.Connected{Conn: pod.ConnID(fd), Process: process})
}

func (w *Worker) serveClient(c *client, events uint32) {
	id := pod.ConnID(c.fd)
	if w.meter.isOverRate(w.now) {
		w.meter.pause(w.now, c)
		return
	}
	if events&unix.EPOLLOUT != 0 {
		c.full = false
		w.poller.change(c.fd, c.events())
		w.step(pod.Writable(id))
	}
	buffer := readBuffers.Get().(*readBuffer)
	defer readBuffers.Put(buffer)
	switch n, errno := w.readClient(c, buffer.bytes[:]); {
	case errno == unix.EAGAIN || errno == unix.EINTR:
	case errno != 0 || n == 0:
		w.step(pod.Disconnected(id))
		// Its ports must be free for the next request, which may be another socket's.
		w.flush()
	default:
		buffer.input = pod.Received{Conn: id, Bytes: buffer.bytes[:n]}
		w.step(&buffer.input)
	}
}

func (w *Worker) readClient(c *client, b []byte) (int, unix.Errno) {
	if !c.hasSpoken {
		return w.readFirst(c, b)
	}
	return rawRead(c.fd, b)
}

// readFirst reads a client's first bytes, which the preload library's sender and memory come with.
func (w *Worker) readFirst(c *client, b []byte) (int, unix.Errno) {
	control := make([]byte, unix.CmsgSpace(2*4))
	n, controlSize, _, _, err := unix.Recvmsg(c.fd, b, control, unix.MSG_CMSG_CLOEXEC)
	if errno, failed := errors.AsType[unix.Errno](err); failed {
		return 0, errno
	}
	c.hasSpoken = true
	var fds []int
	if headers, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(headers) > 0 {
		fds, _ = unix.ParseUnixRights(&headers[0])
	}
	if len(fds) != 2 {
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
		return n, 0
	}
	if shared := w.sockets.share(fds[0], fds[1], borrow.PossibleFrom(c.pid)); shared != nil {
		w.step(pod.Offered{Conn: pod.ConnID(c.fd), Shared: shared})
	}
	return n, 0
}
