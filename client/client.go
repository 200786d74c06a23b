// Package client makes RDMA connections from inside a pod, through its node's
// agent. It negotiates; data moves over the program's own QPs.
//
// Dial and Listen read like package net. Client, Queue and Endpoint have every
// verb and event of the connection manager. A restart of the agent is invisible:
// calls made meanwhile wait for it.
package client

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// ErrNoAgent means that no agent serves this network namespace.
var ErrNoAgent = errors.New("no agent serves this pod: attach it to an rdma-cm-plugin network, and check that the node's agent runs")

// Config tunes a Client.
type Config struct {
	// Within, if set, runs the opening of each socket, for a program that works
	// in a network namespace other than its own.
	Within func(func() error) error
}

// Client is a session with the agent. It is safe for concurrent use. Closing it,
// or exiting, ends all its connections.
type Client struct {
	cfg    Config
	token  podproto.Token
	beacon net.Conn
	slots  chan struct{}
	wake   chan struct{}
	done   chan struct{}
	tasks  sync.WaitGroup

	mu        sync.Mutex
	err       error
	socket    net.Conn
	raw       syscall.RawConn
	calls     map[uint32]*call
	endpoints map[cm.Handle]*Endpoint
	routes    map[routeKey]*cachedRoute
	outbox
}

// Open starts a session. It fails at once with ErrNoAgent if there is none.
func Open(cfg Config) (*Client, error) {
	if cfg.Within == nil {
		cfg.Within = func(f func() error) error { return f() }
	}
	c := &Client{cfg: cfg, token: podproto.Token(rand.Uint64()), slots: make(chan struct{}, podproto.MaxInFlight),
		wake: make(chan struct{}, 1), done: make(chan struct{}), calls: map[uint32]*call{}, endpoints: map[cm.Handle]*Endpoint{}}
	err := cfg.Within(func() (err error) {
		c.beacon, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: c.token.Beacon()})
		return err
	})
	if err != nil {
		return nil, err
	}
	socket, err := c.attach(false)
	if err != nil {
		_ = c.beacon.Close()
		return nil, err
	}
	c.tasks.Go(func() { c.read(socket) })
	c.tasks.Go(c.write)
	return c, nil
}

var shared struct {
	sync.Mutex
	client *Client
}

// orShared gives the process's own client in place of nil.
func orShared(c *Client) (_ *Client, err error) {
	if c != nil {
		return c, nil
	}
	shared.Lock()
	defer shared.Unlock()
	if shared.client == nil || shared.client.Err() != nil {
		shared.client, err = Open(Config{})
	}
	return shared.client, err
}

// Close ends the session.
func (c *Client) Close() error {
	c.fail(net.ErrClosed)
	c.tasks.Wait()
	return nil
}

// Err says why the session has ended, or is nil.
func (c *Client) Err() error {
	select {
	case <-c.done:
		return c.err
	default:
		return nil
	}
}

func (c *Client) fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = err
		close(c.done)
		_ = c.beacon.Close()
		if c.socket != nil {
			_ = c.socket.Close()
		}
	}
}

// attach connects and greets. Only the agent's own refusal is not ErrNoAgent.
func (c *Client) attach(resume bool) (socket net.Conn, err error) {
	if c.cfg.Within(func() (err error) {
		socket, err = net.Dial("unix", podproto.Socket)
		return err
	}) != nil {
		return nil, ErrNoAgent
	}
	c.mu.Lock()
	c.socket, c.written, err = socket, -1, c.err
	c.raw, _ = socket.(*net.UnixConn).SyscallConn() // it fails only for a nil socket
	hello := podproto.Hello{Version: podproto.Version, Dialect: podproto.Verbs, Resume: resume, Token: c.token, Position: c.received}
	c.mu.Unlock()
	if err = cmp.Or(err, greet(socket, &hello)); err != nil {
		_ = socket.Close()
		return nil, err
	}
	c.resend()
	return socket, nil
}

func greet(socket net.Conn, hello *podproto.Hello) error {
	const patience = 30 * time.Second
	w, at := podproto.Begin(nil)
	hello.Walk(&w)
	_ = socket.SetDeadline(time.Now().Add(patience))
	_, _ = socket.Write(podproto.End(&w, at)) // a refusal can be there to read even if this fails
	var size uint16
	if binary.Read(socket, binary.LittleEndian, &size) != nil {
		return ErrNoAgent
	}
	frame := make([]byte, size)
	if _, err := io.ReadFull(socket, frame); err != nil {
		return ErrNoAgent
	}
	var answer podproto.Failure
	r := codec.Reader(frame)
	answer.Walk(&r)
	return cmp.Or(r.Err(), answer.Err(), socket.SetDeadline(time.Time{}))
}

// read serves the session's sockets, one after another, until the session ends.
func (c *Client) read(socket net.Conn) {
	var err error
	for pause := time.Millisecond; c.Err() == nil; pause = min(2*pause, 50*time.Millisecond) {
		if socket != nil {
			err, pause = c.consume(socket), time.Millisecond
			_ = socket.Close()
		} else {
			time.Sleep(pause)
		}
		if err == nil || errors.Is(err, ErrNoAgent) {
			socket, err = c.attach(true)
		}
		if err != nil && !errors.Is(err, ErrNoAgent) {
			c.fail(err)
		}
	}
	c.mu.Lock()
	orphans := slices.Collect(maps.Values(c.endpoints))
	c.mu.Unlock()
	for _, e := range orphans {
		e.deliver(&Event{Endpoint: e, lost: c.err})
	}
}

// consume returns nil when the socket closes.
func (c *Client) consume(socket net.Conn) error {
	buf, have := make([]byte, 64<<10), 0
	var f podproto.Frame
	for {
		n, err := socket.Read(buf[have:])
		if err != nil {
			return nil //nolint:nilerr // the agent is restarting
		}
		stream, frames := buf[:have+n], 0
		for {
			frame, rest, err := podproto.Next(stream)
			if err != nil {
				return err
			} else if frame == nil {
				break
			}
			r := codec.Reader(frame)
			f, stream = podproto.Frame{}, rest
			if f.Walk(&r); r.Err() != nil {
				return r.Err()
			}
			c.dispatch(&f)
			frames++
		}
		have = copy(buf, stream)
		c.acknowledge(frames)
	}
}

func (c *Client) dispatch(f *podproto.Frame) {
	c.mu.Lock()
	c.received++
	if f.Kind != podproto.Event {
		c.replied(f)
		c.mu.Unlock()
		return
	}
	ev := Event{Kind: f.Event.Kind, Info: f.Event.Info, MAD: f.Event.MAD, detail: f.Detail,
		Endpoint: c.endpoints[f.Event.Endpoint], Listener: c.endpoints[f.Event.Listener]}
	if f.Event.Listener != 0 && ev.Listener == nil {
		c.enqueue(&podproto.Request{Op: podproto.OpDestroy, Handle: f.Event.Endpoint, Quiet: true})
	} else if ev.Listener != nil {
		ev.Endpoint = &Endpoint{client: c, handle: f.Event.Endpoint, sink: ev.Listener.sink}
		c.endpoints[f.Event.Endpoint] = ev.Endpoint
	}
	c.mu.Unlock()
	if ev.Endpoint != nil {
		ev.Endpoint.deliver(&ev)
	}
}
