// Package client makes RDMA connections from inside a pod, through its node's
// agent. It negotiates; data moves over the program's own QPs.
//
// Dial and Listen read like package net. Client, Queue and Endpoint have every
// verb and event of the connection manager. A restart of the agent is invisible:
// calls made meanwhile wait for it.
package client

import (
	"errors"
	"net"
	"sync"
	"syscall"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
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
	cfg         Config
	token       podproto.Token
	eventSocket net.Conn
	slots       chan struct{}
	wake        chan struct{}
	done        chan struct{}
	tasks       sync.WaitGroup
	routes      *routeCache

	mu        sync.Mutex
	err       error
	socket    net.Conn
	raw       syscall.RawConn
	calls     map[uint32]*call
	endpoints map[cm.Handle]*Endpoint
	outbox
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
		_ = c.eventSocket.Close()
		if c.socket != nil {
			_ = c.socket.Close()
		}
	}
}
