package cmservice

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

const (
	readSize = 8 << 10
	// maxAPIConns bounds one pod's inspection requests in progress.
	maxAPIConns = 8
)

// conn is a client's socket. Its session outlives it if the agent restarts.
type conn struct {
	pod     *pod
	fd      int
	process nodeapi.Process
	session *session
	line    *line
	partial []byte
	// out has the greeting and command replies; a Verbs session keeps its own.
	out               []byte
	queued, congested bool
	// outdated means that the library has been told so since its last reply.
	outdated bool
	// last closes the socket once out is written.
	last bool
}

// listen opens the pod's sockets, unless they are open.
func (p *pod) listen() error {
	open := func(fd *int, name string, accepted func(int)) error {
		if *fd >= 0 {
			return nil
		}
		err := p.ns.Do(func() (err error) {
			if *fd, err = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|socketFlags, 0); err != nil {
				return err
			}
			return cmp.Or(unix.Bind(*fd, &unix.SockaddrUnix{Name: name}), unix.Listen(*fd, 1024))
		})
		if err == nil {
			err = p.agent.watch(*fd, func() { p.accept(fd, accepted) })
		}
		if err != nil {
			p.agent.discard(fd)
			return fmt.Errorf("listening on %s in the pod (does another agent serve it?): %w", name, err)
		}
		return nil
	}
	return cmp.Or(open(&p.listener, podproto.Socket, p.welcome), open(&p.apiListener, podproto.APISocket, p.welcomeAPI))
}

func (p *pod) accept(listener *int, accepted func(int)) {
	if p.mustWait(listener, func() { p.agent.interest(*listener, unix.EPOLLIN) }) {
		return
	}
	p.charge(socketAccept)
	if fd, _, err := unix.Accept4(*listener, socketFlags); err == nil {
		accepted(fd)
	} else if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) {
		p.log.Error("cannot accept a client", zap.Error(err))
		p.charge(p.rate() / 10) // it stays readable, so rest
	}
}

func (p *pod) welcome(fd int) {
	c := &conn{pod: p, fd: fd}
	if cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
		command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", cred.Pid))
		c.process = nodeapi.Process{PID: cred.Pid, UID: cred.Uid, Command: strings.TrimSuffix(string(command), "\n")}
	}
	if p.agent.watch(fd, c.ready) != nil {
		_ = unix.Close(fd)
		return
	}
	p.conns[c] = struct{}{}
	if len(p.conns) > p.agent.cfg.podClients {
		p.touch()
		c.greet(p.tooManyClients())
	}
}

func (p *pod) tooManyClients() error {
	return cm.ErrLimit.With("the pod has its %d client sockets (setting pod-clients)", p.agent.cfg.podClients)
}

func (p *pod) welcomeAPI(fd int) {
	p.charge(apiConnection)
	file := os.NewFile(uintptr(fd), podproto.APISocket)
	defer file.Close()
	if p.apiConns >= maxAPIConns {
		_, _ = fmt.Fprintf(file, "HTTP/1.0 429 Too Many Requests\r\n\r\n{\"error\":\"the pod has its %d inspection requests open\"}\n", maxAPIConns)
		return
	}
	if c, err := net.FileConn(file); err == nil {
		p.apiConns++
		p.agent.podAPI.push(&podConn{Conn: c, pod: p, release: sync.OnceFunc(func() { p.agent.post(func() { p.apiConns-- }) })})
	}
}

func (c *conn) watchAgain() {
	if c.congested {
		c.pod.agent.interest(c.fd, unix.EPOLLIN|unix.EPOLLOUT)
	} else {
		c.pod.agent.interest(c.fd, unix.EPOLLIN)
	}
}

func (c *conn) ready() {
	p := c.pod
	if p.mustWait(&c.fd, c.watchAgain) {
		return
	}
	if p.touch(); c.congested {
		c.queue()
	}
	buf := append(p.agent.input[:0], c.partial...)
	n, errno := rawRead(c.fd, buf[len(buf):len(buf)+p.helping()])
	if errno == unix.EAGAIN || errno == unix.EINTR {
		return
	}
	if errno != 0 || n == 0 {
		c.close()
		return
	}
	stream := buf[:len(buf)+n]
	for c.fd >= 0 && !c.last {
		frame, rest, err := podproto.Next(stream)
		if err == nil && frame == nil {
			c.partial = append(c.partial[:0], stream...)
			return
		}
		p.charge(1)
		if stream = rest; err != nil || c.handle(frame) != nil {
			p.log.Warn("a client does not speak the protocol", zap.Int32("pid", c.process.PID))
			c.close()
		}
	}
}

func (c *conn) handle(frame []byte) error {
	switch {
	case c.session == nil:
		return c.hello(frame)
	case c.line != nil:
		return c.command(frame)
	default:
		return c.session.request(frame)
	}
}

// greet answers the hello. A refusal ends the connection.
func (c *conn) greet(refusal error) {
	w, at := podproto.Begin(c.out)
	failure := podproto.FailureOf(refusal)
	failure.Walk(&w)
	c.out, c.last = podproto.End(&w, at), refusal != nil
	c.queue()
}

// queue has flush write to the socket.
func (c *conn) queue() {
	if !c.queued {
		c.queued = true
		c.pod.writable = append(c.pod.writable, c)
	}
}

func (p *pod) writeClients() {
	for _, c := range p.writable {
		if c.queued = false; c.fd >= 0 {
			c.write()
		}
	}
	p.writable = p.writable[:0]
}

func (c *conn) write() {
	// Listening is not done until the kernel's CM listens too; that queues us again.
	if c.session != nil && c.pod.kernel.bridge.Starting(c.session.owner) {
		return
	}
	// An error other than a full socket shows at the next read.
	c.out = c.out[:copy(c.out, c.out[rawSendTo(c.fd, c.out, nil):])]
	congested := len(c.out) > 0
	if s := c.session; s != nil && c.line == nil && !congested {
		s.written += rawSendTo(c.fd, s.frames.bytes[s.written:], nil)
		congested = s.written < len(s.frames.bytes)
	}
	if c.last {
		c.close()
	} else if congested != c.congested {
		c.congested = congested
		c.watchAgain()
	}
}

func (c *conn) close() {
	c.pod.touch()
	c.pod.agent.discard(&c.fd)
	delete(c.pod.conns, c)
	if s := c.session; s != nil {
		c.session = nil
		s.lose(c)
	}
}
