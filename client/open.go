package client

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podmark"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// restartWait is how long a new session waits for an agent that is restarting.
const restartWait = 2 * time.Minute

// Open starts a session. In a pod that has no agent it fails at once with ErrNoAgent.
// It waits for one that is restarting, for two minutes at most.
func Open(cfg Config) (*Client, error) { return OpenContext(context.Background(), cfg) }

// OpenContext is Open that gives up when ctx ends. The session outlives ctx.
func OpenContext(ctx context.Context, cfg Config) (*Client, error) {
	if cfg.Within == nil {
		cfg.Within = func(f func() error) error { return f() }
	}
	c := &Client{cfg: cfg, token: podproto.Token(rand.Uint64()), slots: make(chan struct{}, podproto.MaxInFlight),
		wake: make(chan struct{}, 1), done: make(chan struct{}), calls: map[uint32]*call{}, endpoints: map[cm.Handle]*Endpoint{},
		routes: newRouteCache()}
	err := cfg.Within(func() (err error) {
		c.eventSocket, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: c.token.EventSocket()})
		return err
	})
	if err != nil {
		return nil, err
	}
	socket, err := c.attachFirst(ctx)
	if err != nil {
		_ = c.eventSocket.Close()
		return nil, err
	}
	c.tasks.Go(func() { c.read(socket) })
	c.tasks.Go(c.write)
	return c, nil
}

// attachPace is for a client that waits for an agent.
var attachPace = retry.Pace{First: time.Millisecond, Longest: 50 * time.Millisecond, Limit: retry.NoLimit}

func (c *Client) attachFirst(ctx context.Context) (socket net.Conn, err error) {
	waiting, cancel := context.WithTimeout(ctx, restartWait)
	defer cancel()
	isRestarting := func(err error) bool { return errors.Is(err, ErrNoAgent) && c.expectsAgent() }
	err = attachPace.While(waiting, isRestarting, func() error {
		socket, err = c.attach(waiting, false)
		return err
	})
	if errors.Is(err, ErrNoAgent) && ctx.Err() != nil {
		return nil, fmt.Errorf("%w while the node's agent did not answer", ctx.Err())
	}
	return socket, err
}

// attachAgain waits for the next agent for as long as the session lasts.
func (c *Client) attachAgain() (socket net.Conn, err error) {
	isRestarting := func(err error) bool { return errors.Is(err, ErrNoAgent) && c.Err() == nil }
	err = attachPace.While(context.Background(), isRestarting, func() error {
		socket, err = c.attach(context.Background(), true)
		return err
	})
	return socket, err
}

func (c *Client) expectsAgent() (served bool) {
	_ = c.cfg.Within(func() error { // a namespace that cannot be entered has no agent for us
		served = podmark.IsSet()
		return nil
	})
	return served
}

// shared is the process's own client. opening is held to read or replace it.
var shared = struct {
	opening chan struct{}
	client  *Client
}{opening: make(chan struct{}, 1)}

// orShared gives the process's own client in place of nil.
func orShared(ctx context.Context, c *Client) (_ *Client, err error) {
	if c != nil {
		return c, nil
	}
	select {
	case shared.opening <- struct{}{}:
		defer func() { <-shared.opening }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if shared.client == nil || shared.client.Err() != nil {
		shared.client, err = OpenContext(ctx, Config{})
	}
	return shared.client, err
}

// attach connects and greets. Only the agent's own refusal is not ErrNoAgent.
func (c *Client) attach(ctx context.Context, resume bool) (socket net.Conn, err error) {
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
	if err == nil {
		err = greet(ctx, socket, &hello)
	}
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	c.resend()
	return socket, nil
}

func greet(ctx context.Context, socket net.Conn, hello *podproto.Hello) (err error) {
	const responseTimeout = 30 * time.Second
	ctx, cancel := context.WithTimeout(ctx, responseTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	defer func() {
		if !stop() {
			err = ErrNoAgent
		}
	}()
	w, at := podproto.Begin(nil)
	hello.Walk(&w)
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
	return cmp.Or(r.Err(), answer.Err())
}

// read serves the session's sockets, one after another, until the session ends.
func (c *Client) read(socket net.Conn) {
	for c.Err() == nil {
		err := c.consume(socket)
		_ = socket.Close()
		if err == nil || errors.Is(err, ErrNoAgent) {
			socket, err = c.attachAgain()
		}
		// ErrNoAgent is left only if the session has ended meanwhile.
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
			f.Walk(&r)
			if r.Err() != nil {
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
