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
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

const socketFlags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC

// routingGroups are the netlink groups that tell of anything which decides a route.
// The later ones have no mask in the kernel's headers; group n is bit n-1.
const routingGroups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |

	unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE | unix.RTMGRP_IPV4_RULE |
	1<<(unix.RTNLGRP_IPV6_RULE-1) | 1<<(unix.RTNLGRP_NEXTHOP-1)

// sockets are those that the agent has inside the pod. A descriptor is -1 while it is not open.
type sockets struct {
	ns     *netns.NS
	poller *poller
	mail   *mailbox
	log    *zap.Logger
	// welcomeClient and welcomeAPI take over a new connection to each listener.
	welcomeClient, welcomeAPI func(fd int)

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

func (s *sockets) open(maxClients int, readChanges func()) (v6Only bool, err error) {
	s.listener, s.apiListener, s.signals, s.changes = -1, -1, -1, -1
	s.clients, s.shared = map[pod.ConnID]*client{}, map[*podqueue.Shared]*sharedFiles{}
	err = s.ns.Do(func() (err error) {
		setting, _ := os.ReadFile("/proc/sys/net/ipv6/bindv6only")
		v6Only = bytes.HasPrefix(setting, []byte("1"))
		s.signals, err = unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|socketFlags, 0)
		if err != nil {
			return err
		}
		// A signal counts against the sender until it is read, and each client can have one.
		_ = unix.SetsockoptInt(s.signals, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, max(maxClients, 256)<<10)
		s.changes, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|socketFlags, unix.NETLINK_ROUTE)
		if err != nil {
			return err
		}
		return unix.Bind(s.changes, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: routingGroups})
	})
	if err != nil {
		return false, err
	}
	return v6Only, s.poller.Watch(s.changes, readChanges)
}

// mark tells the pod's programs that an agent which is not there is worth waiting for.
func (s *sockets) mark() {
	if err := s.ns.Do(podmark.Set); err != nil {
		s.log.Warn("programs that start while the agent restarts will not wait for it", zap.Error(err))
	}
}

func (s *sockets) unmark() {
	if err := s.ns.Do(podmark.Clear); err != nil {
		s.log.Warn("programs in the pod will wait for an agent, though none serves it", zap.Error(err))
	}
}

func (s *sockets) close() {
	for id := range s.clients {
		s.closeClient(id)
	}
	for shared := range s.shared {
		s.release(shared)
	}
	for _, fd := range []*int{&s.listener, &s.apiListener, &s.signals, &s.changes} {
		s.discard(fd)
	}
}

func (s *sockets) discard(fd *int) {
	if *fd >= 0 {
		s.poller.Unwatch(*fd)
		_ = unix.Close(*fd)
		*fd = -1
	}
}

func (s *sockets) whyUnreachable() string {
	if problem := s.problem.Load(); problem != nil {
		return *problem
	}
	return ""
}

// listen opens the pod's listeners, unless they are open. It keeps trying after a failure.
func (s *sockets) listen() error {
	const retryAfter = time.Second
	clientErr := s.openListener(&s.listener, podproto.Socket, s.welcomeClient)
	apiErr := s.openListener(&s.apiListener, podproto.APISocket, s.welcomeAPI)
	err := cmp.Or(clientErr, apiErr)
	if err == nil {
		s.problem.Store(nil)
		return nil
	}
	if problem := err.Error(); problem != s.whyUnreachable() {
		s.problem.Store(&problem)
		s.log.Warn("cannot serve the pod yet", zap.Error(err))
	}
	if !s.retrying {
		s.retrying = true
		s.mail.after(retryAfter, func() {
			s.retrying = false
			_ = s.listen() // SocketProblem has it
		})
	}
	return err
}

func (s *sockets) openListener(fd *int, name string, welcome func(fd int)) error {
	if *fd >= 0 {
		return nil
	}
	err := s.ns.Do(func() (err error) {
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
		err = s.poller.Watch(*fd, func() { s.accept(*fd, welcome) })
	}
	if err == nil {
		return nil
	}
	s.discard(fd)
	if errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("a program in the pod, or another agent, holds the socket name %s: %w", name, err)
	}
	return fmt.Errorf("listening on %s in the pod: %w", name, err)
}

func (s *sockets) accept(listener int, welcome func(fd int)) {
	const rest = 100 * time.Millisecond
	fd, _, err := unix.Accept4(listener, socketFlags)
	if err == nil {
		welcome(fd)
		return
	}
	if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) {
		s.log.Error("cannot accept a client", zap.Error(err))
		s.poller.change(listener, 0) // it stays readable
		s.mail.after(rest, func() { s.poller.change(listener, unix.EPOLLIN) })
	}
}

// signal fails only if the event socket is gone, or is full of signals already.
func (s *sockets) signal(token podproto.Token) {
	rawSendTo(s.signals, []byte{0}, abstractAddress(token.EventSocket()))
}

func (s *sockets) hasEventSocket(token podproto.Token) bool {
	err := unix.Connect(s.signals, &unix.SockaddrUnix{Name: token.EventSocket()})
	return !errors.Is(err, unix.ECONNREFUSED)
}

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

// writeClient leaves an error other than a full socket to show at the next read.
func (s *sockets) writeClient(id pod.ConnID, b []byte) int {
	c := s.clients[id]
	n := rawSendTo(c.fd, b, nil)
	if n < len(b) && !c.full {
		c.full = true
		s.poller.change(c.fd, c.events())
	}
	return n
}

func (s *sockets) closeClient(id pod.ConnID) {
	s.discard(&s.clients[id].fd)
	delete(s.clients, id)
}

func (s *sockets) release(shared *podqueue.Shared) {
	files := s.shared[shared]
	delete(s.shared, shared)
	_ = unix.Munmap(files.mapping)
	_ = unix.Close(files.sender)
}
