package worker

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rails"
)

const (
	// maxAPIConns bounds one pod's inspection requests in progress.
	maxAPIConns = 8
	// apiConnMemory is for a connection whose stream is as far behind as it may get.
	apiConnMemory = 640 << 10
)

// apiConn is an inspection connection from inside a pod.
type apiConn struct {
	net.Conn
	release func()
}

// Close gives the pod its place back.
func (c *apiConn) Close() error {
	c.release()
	return c.Conn.Close()
}

func (w *Worker) welcomeAPI(fd int) {
	s, file := w.sockets, os.NewFile(uintptr(fd), podproto.APISocket)
	defer file.Close()
	// A pod can always ask what is wrong, one request at a time.
	short := cmp.Or(w.core.CheckMemory(), w.core.CheckDescriptors()) != nil
	if s.apiConns >= maxAPIConns || short && s.apiConns > 0 {
		_, _ = fmt.Fprintf(file, "HTTP/1.0 429 Too Many Requests\r\n\r\n{\"error\":\"the pod has its %d inspection requests open\"}\n", s.apiConns)
		return
	}
	conn, err := net.FileConn(file)
	if err != nil {
		return
	}
	memory := apiConnMemory
	if short {
		memory = 0
	}
	s.apiConns++
	s.apiMemory += memory
	release := func() {
		s.apiConns--
		s.apiMemory -= memory
	}
	counted := &apiConn{Conn: conn, release: sync.OnceFunc(func() { w.mail.post(release) })}
	w.node.ServeAPI(w, counted, short)
}

// observers follow this pod alone, so that no pod pays for another's.
type observers struct {
	watchers []*func(*history.Sighting)
	captures []*func(*nodeapi.Packet)
}

func (o *observers) notify(r *pod.Ready) {
	for _, watcher := range o.watchers {
		for i := range r.Changes {
			(*watcher)(&r.Changes[i])
		}
	}
	for _, capture := range o.captures {
		for i := range r.Captured {
			(*capture)(&r.Captured[i])
		}
	}
}

// observe keeps f in a list until ctx ends.
func observe[T any](ctx context.Context, w *Worker, list *[]*func(*T), f func(*T)) error {
	err := w.do(ctx, func() { *list = append(*list, &f) })
	if err != nil {
		return err
	}
	go func() {
		select {
		case <-ctx.Done():
			w.mail.post(func() { *list = slices.DeleteFunc(*list, func(other *func(*T)) bool { return other == &f }) })
		case <-w.done:
		}
	}()
	return nil
}

// Watch calls f with each change to a connection, until ctx ends. f runs on the pod's
// goroutine, and so must not wait, nor keep its argument.
func (w *Worker) Watch(ctx context.Context, f func(*history.Sighting)) error {
	return observe(ctx, w, &w.observers.watchers, f)
}

// Capture is Watch for each MAD that is sent or received.
func (w *Worker) Capture(ctx context.Context, f func(*nodeapi.Packet)) error {
	return observe(ctx, w, &w.observers.captures, f)
}

// RailProblems says, for each interface, how it gets in the way of another. It blocks.
func (w *Worker) RailProblems() map[string][]string { return rails.Diagnose(w.ns) }
