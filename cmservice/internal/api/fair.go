package api

import (
	"net"
	"slices"
	"sync"
)

// maxPublicConns bounds the connections to the TCP port, which anyone can reach.
const maxPublicConns = 64

// fairListener never makes a new connection wait, since that may be the kubelet's probe.
// When it is full, it closes the oldest connection of the address that has the most.
type fairListener struct {
	net.Listener
	mu sync.Mutex
	// open is oldest first.
	open []*fairConn
}

type fairConn struct {
	net.Conn
	listener *fairListener
	host     string
}

func newFairListener(l net.Listener) *fairListener { return &fairListener{Listener: l} }

func (l *fairListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &fairConn{Conn: conn, listener: l}
	c.host, _, _ = net.SplitHostPort(conn.RemoteAddr().String())
	if evicted := l.add(c); evicted != nil {
		_ = evicted.Close()
	}
	return c, nil
}

// add returns the connection that must make room, if one must.
func (l *fairListener) add(c *fairConn) *fairConn {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open = append(l.open, c)
	if len(l.open) <= maxPublicConns {
		return nil
	}
	counts := map[string]int{}
	for _, other := range l.open {
		counts[other.host]++
	}
	return slices.MaxFunc(l.open, func(a, b *fairConn) int { return counts[a.host] - counts[b.host] })
}

func (c *fairConn) Close() error {
	l := c.listener
	l.mu.Lock()
	l.open = slices.DeleteFunc(l.open, func(other *fairConn) bool { return other == c })
	l.mu.Unlock()
	return c.Conn.Close()
}
