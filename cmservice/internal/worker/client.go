package worker

import (
	"fmt"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// client is a client's socket. Its descriptor is its pod.ConnID.
type client struct {
	fd  int
	pid int32
	// hasSpoken means that its first bytes have been read.
	hasSpoken bool
	// full means that a write has found no room, and paused that the pod is over its rate.
	full, paused bool
}

func (c *client) events() (events uint32) {
	if !c.paused {
		events |= unix.EPOLLIN
	}
	if c.full && !c.paused {
		events |= unix.EPOLLOUT
	}
	return events
}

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
	if w.isOverRate() {
		w.pause(c)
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

// writeClient leaves an error other than a full socket to show at the next read.
func (w *Worker) writeClient(id pod.ConnID, b []byte) int {
	c := w.sockets.clients[id]
	n := rawSendTo(c.fd, b, nil)
	if n < len(b) && !c.full {
		c.full = true
		w.poller.change(c.fd, c.events())
	}
	return n
}

func (w *Worker) closeClient(id pod.ConnID) {
	w.discard(&w.sockets.clients[id].fd)
	delete(w.sockets.clients, id)
}
