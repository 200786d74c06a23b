package api

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// caller is a pod that asks about itself. The socket that a request came through
// decides what it may see; nothing that it says does.
type caller struct {
	pod Pod
	// turn is held while one of the pod's requests uses a processor, so that all of them together use one.
	turn  chan struct{}
	conns int
}

// callers has the pods that have a connection open.
type callers struct {
	mu    sync.Mutex
	byPod map[Pod]*caller
}

func (c *callers) acquire(p Pod) *caller {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byPod == nil {
		c.byPod = map[Pod]*caller{}
	}
	if c.byPod[p] == nil {
		c.byPod[p] = &caller{pod: p, turn: make(chan struct{}, 1)}
	}
	c.byPod[p].conns++
	return c.byPod[p]
}

func (c *callers) release(from *caller) {
	c.mu.Lock()
	defer c.mu.Unlock()
	from.conns--
	if from.conns == 0 {
		delete(c.byPod, from.pod)
	}
}

// podConn is a connection from inside a pod.
type podConn struct {
	net.Conn
	*caller
	// short means that the agent is short of memory.
	short   bool
	release func()
}

func (c *podConn) Close() error {
	c.release()
	return c.Conn.Close()
}

// ServePod takes a connection from inside a pod, and does not wait. short means that the agent is short of memory.
func (s *Server) ServePod(p Pod, conn net.Conn, short bool) {
	from := s.callers.acquire(p)
	s.inPods.push(&podConn{Conn: conn, caller: from, short: short, release: sync.OnceFunc(func() { s.callers.release(from) })})
}

type podConnKey struct{}

func withCaller(ctx context.Context, c net.Conn) context.Context {
	if from, ok := c.(*podConn); ok {
		return context.WithValue(ctx, podConnKey{}, from)
	}
	return ctx
}

// podConnOf is nil for a request on the node's own sockets.
func podConnOf(r *http.Request) *podConn {
	c, _ := r.Context().Value(podConnKey{}).(*podConn)
	return c
}

// leastTurn makes a pod's turns at most 1,000 a second. A request takes two, and a stream one for each batch.
const leastTurn = time.Millisecond

// inTurn runs work that takes a processor and does not wait for the caller.
func inTurn(r *http.Request, work func()) {
	c := podConnOf(r)
	if c == nil {
		work()
		return
	}
	c.turn <- struct{}{}
	began := time.Now()
	defer func() { time.AfterFunc(leastTurn-time.Since(began), func() { <-c.turn }) }()
	work()
}

// connQueue is a net.Listener for connections that the pods' workers have accepted.
type connQueue struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newConnQueue() *connQueue {
	return &connQueue{conns: make(chan net.Conn, 256), closed: make(chan struct{})}
}

func (q *connQueue) push(c net.Conn) {
	select {
	case q.conns <- c:
	default:
		_ = c.Close()
	}
}

func (q *connQueue) Accept() (net.Conn, error) {
	select {
	case c := <-q.conns:
		return c, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

func (q *connQueue) Close() error {
	q.once.Do(func() { close(q.closed) })
	return nil
}

func (q *connQueue) Addr() net.Addr { return &net.UnixAddr{Name: podproto.APISocket, Net: "unix"} }
