package worker

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podmark"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

const socketFlags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC

// routingGroups are the netlink groups that tell of anything which decides a route.
// The later ones have no mask in the kernel's headers; group n is bit n-1.
const routingGroups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |
	unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE | unix.RTMGRP_IPV4_RULE |
	1<<(unix.RTNLGRP_IPV6_RULE-1) | 1<<(unix.RTNLGRP_NEXTHOP-1)

// sockets are those that the agent has inside the pod. A descriptor is -1 while it is not open.
type sockets struct {
	listener, apiListener int
	// signals sends to the clients' event sockets, and changes hears of links, addresses and routes.
	signals, changes int
	// problem says why a listener is not open.
	problem atomic.Pointer[string]
	// retrying means that listen is to run again.
	retrying bool

	clients map[pod.ConnID]*client
	shared  map[*podqueue.Shared]*sharedFiles
	// apiConns counts the inspection connections, and apiMemory what is set aside for them.
	apiConns, apiMemory int
}

func (w *Worker) openSockets() (v6Only bool, err error) {
	s := &w.sockets
	s.listener, s.apiListener, s.signals, s.changes = -1, -1, -1, -1
	s.clients, s.shared = map[pod.ConnID]*client{}, map[*podqueue.Shared]*sharedFiles{}
	err = w.ns.Do(func() (err error) {
		setting, _ := os.ReadFile("/proc/sys/net/ipv6/bindv6only")
		v6Only = bytes.HasPrefix(setting, []byte("1"))
		s.signals, err = unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|socketFlags, 0)
		if err != nil {
			return err
		}
		// A signal counts against the sender until it is read, and each client can have one.
		_ = unix.SetsockoptInt(s.signals, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, max(w.node.MaxClients, 256)<<10)
		s.changes, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|socketFlags, unix.NETLINK_ROUTE)
		if err != nil {
			return err
		}
		return unix.Bind(s.changes, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: routingGroups})
	})
	if err != nil {
		return false, err
	}
	return v6Only, w.poller.Watch(s.changes, w.readChanges)
}

// mark tells the pod's programs that an agent which is not there is worth waiting for.
func (w *Worker) mark() {
	if err := w.ns.Do(podmark.Set); err != nil {
		w.log.Warn("programs that start while the agent restarts will not wait for it", zap.Error(err))
	}
}

func (w *Worker) unmark() {
	if err := w.ns.Do(podmark.Clear); err != nil {
		w.log.Warn("programs in the pod will wait for an agent, though none serves it", zap.Error(err))
	}
}

func (w *Worker) closeSockets() {
	s := &w.sockets
	for id := range s.clients {
		w.closeClient(id)
	}
	for shared := range s.shared {
		w.release(shared)
	}
	for _, fd := range []*int{&s.listener, &s.apiListener, &s.signals, &s.changes} {
		w.discard(fd)
	}
}

func (w *Worker) discard(fd *int) {
	if *fd >= 0 {
		w.poller.Unwatch(*fd)
		_ = unix.Close(*fd)
		*fd = -1
	}
}

// SocketProblem says why the pod's programs cannot reach the agent, or is empty.
func (w *Worker) SocketProblem() string {
	if problem := w.sockets.problem.Load(); problem != nil {
		return *problem
	}
	return ""
}

// listen opens the pod's listeners, unless they are open. It keeps trying after a failure.
func (w *Worker) listen() error {
	const retryAfter = time.Second
	s := &w.sockets
	clientErr := w.openListener(&s.listener, podproto.Socket, w.welcomeClient)
	apiErr := w.openListener(&s.apiListener, podproto.APISocket, w.welcomeAPI)
	err := cmp.Or(clientErr, apiErr)
	if err == nil {
		s.problem.Store(nil)
		return nil
	}
	if problem := err.Error(); problem != w.SocketProblem() {
		s.problem.Store(&problem)
		w.log.Warn("cannot serve the pod yet", zap.Error(err))
	}
	if !s.retrying {
		s.retrying = true
		w.after(retryAfter, func() {
			s.retrying = false
			_ = w.listen() // SocketProblem has it
		})
	}
	return err
}

func (w *Worker) openListener(fd *int, name string, welcome func(fd int)) error {
	if *fd >= 0 {
		return nil
	}
	err := w.ns.Do(func() (err error) {
		*fd, err = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|socketFlags, 0)
		if err == nil {
			err = unix.Bind(*fd, &unix.SockaddrUnix{Name: name})
		}
		if err == nil {
			err = unix.Listen(*fd, 1024)
		}
		return err
	})
	if err == nil {
		err = w.poller.Watch(*fd, func() { w.accept(*fd, welcome) })
	}
	if err == nil {
		return nil
	}
	w.discard(fd)
	if errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("a program in the pod, or another agent, holds the socket name %s: %w", name, err)
	}
	return fmt.Errorf("listening on %s in the pod: %w", name, err)
}

func (w *Worker) accept(listener int, welcome func(fd int)) {
	const rest = 100 * time.Millisecond
	fd, _, err := unix.Accept4(listener, socketFlags)
	if err == nil {
		welcome(fd)
		return
	}
	if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) {
		w.log.Error("cannot accept a client", zap.Error(err))
		w.poller.change(listener, 0) // it stays readable
		w.after(rest, func() { w.poller.change(listener, unix.EPOLLIN) })
	}
}

// signal fails only if the event socket is gone, or is full of signals already.
func (w *Worker) signal(token podproto.Token) {
	rawSendTo(w.sockets.signals, []byte{0}, abstractAddress(token.EventSocket()))
}

func (w *Worker) hasEventSocket(token podproto.Token) bool {
	err := unix.Connect(w.sockets.signals, &unix.SockaddrUnix{Name: token.EventSocket()})
	return !errors.Is(err, unix.ECONNREFUSED)
}
