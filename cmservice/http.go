package cmservice

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/pprof"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// podConn is an inspection request from inside a pod. The socket that it came
// through decides what it may see; nothing that it says does.
type podConn struct {
	net.Conn
	pod     *pod
	release func()
}

func (c *podConn) Close() error {
	c.release()
	return c.Conn.Close()
}

// connQueue is a net.Listener for connections that the loop has accepted.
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

type podKey struct{}

func listenNode(path string) (net.Listener, error) {
	if c, err := net.Dial("unix", path); err == nil {
		_ = c.Close()
		return nil, fmt.Errorf("another agent answers on %s; stop that one, or give this one its own --socket", path)
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return nil, fmt.Errorf("%s exists and is not a socket; give --socket another path", path)
	}
	_ = os.Remove(path)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	// The file takes the socket's mode, so there is no moment when others may connect.
	private := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		closed := c.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) })
		return cmp.Or(closed, err)
	}}
	return private.Listen(context.Background(), "unix", path)
}

// serveHTTP starts three servers: all routes on the node socket, inspection
// inside the pods, and metrics and probes on TCP.
func (a *agent) serveHTTP() (stop func(), err error) {
	node, inPod, public := http.NewServeMux(), http.NewServeMux(), http.NewServeMux()
	a.inspectionRoutes(node)
	a.inspectionRoutes(inPod)
	a.nodeRoutes(node)
	a.monitoringRoutes(node)
	a.monitoringRoutes(public)
	if a.cfg.pprof {
		node.HandleFunc("/debug/pprof/", pprof.Index)
		node.HandleFunc("/debug/pprof/profile", pprof.Profile)
		node.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	var servers []*http.Server
	serve := func(l net.Listener, routes *http.ServeMux) {
		s := &http.Server{Handler: routes, ReadHeaderTimeout: 5 * time.Second, IdleTimeout: 5 * time.Second, MaxHeaderBytes: 8 << 10,
			ErrorLog: zap.NewStdLog(a.log), ConnContext: func(ctx context.Context, c net.Conn) context.Context {
				if from, ok := c.(*podConn); ok {
					return context.WithValue(ctx, podKey{}, from.pod)
				}
				return ctx
			}}
		servers = append(servers, s)
		a.background.Go(func() { _ = s.Serve(l) })
	}
	stop = func() {
		for _, s := range servers {
			_ = s.Close()
		}
	}
	l, err := listenNode(a.cfg.socket)
	if err != nil {
		return nil, err
	}
	serve(l, node)
	serve(a.podAPI, inPod)
	if a.cfg.httpAddress != "" {
		if l, err = net.Listen("tcp", a.cfg.httpAddress); err != nil {
			stop()
			return nil, fmt.Errorf("setting http: %w", err)
		}
		serve(netutil.LimitListener(l, 32), public)
	}
	return stop, nil
}

func failure(status int, format string, args ...any) error {
	return &nodeapi.Error{Status: status, Message: fmt.Sprintf(format, args...)}
}

func writeError(w http.ResponseWriter, err error) {
	e := &nodeapi.Error{Status: http.StatusInternalServerError, Message: err.Error()}
	if errors.Is(err, errStopping) || errors.Is(err, gsi.ErrNotReady) {
		e.Status = http.StatusServiceUnavailable
	}
	errors.As(err, &e)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(e.Status)
	_ = json.NewEncoder(w).Encode(e)
}

// answer makes a handler of a function that returns one JSON value.
func answer[T any](f func(*http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		v, err := f(r)
		if err != nil {
			writeError(w, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(v)
	}
}

// onLoop is answer for a function that reads the agent's state.
func onLoop[T any](a *agent, f func(*http.Request, *filter) (T, error)) http.HandlerFunc {
	return answer(func(r *http.Request) (T, error) { return callOnLoop(a, r, f) })
}

func callOnLoop[T any](a *agent, r *http.Request, f func(*http.Request, *filter) (T, error)) (T, error) {
	var v, none T
	only, err := parseFilter(r)
	if err == nil {
		err = a.do(func() (err error) {
			v, err = f(r, only)
			return err
		})
	}
	if err != nil {
		return none, err
	}
	return v, nil
}

// array writes a JSON array, an element on each line, as the elements come.
type array[T any] struct {
	w         http.ResponseWriter
	encoder   *json.Encoder
	separator string
}

func beginArray[T any](w http.ResponseWriter) *array[T] {
	w.Header().Set("Content-Type", "application/json")
	_, _ = io.WriteString(w, "[\n")
	return &array[T]{w: w, encoder: json.NewEncoder(w)}
}

func (a *array[T]) add(v *T) error {
	_, _ = io.WriteString(a.w, a.separator)
	a.separator = ","
	return a.encoder.Encode(v)
}

func (a *array[T]) flush() { _ = http.NewResponseController(a.w).Flush() }
func (a *array[T]) end()   { _, _ = io.WriteString(a.w, "]\n") }

func (a *agent) nodeRoutes(mux *http.ServeMux) {
	const attachment = " /v1/attachments/{container}/{interface}"
	key := func(r *http.Request) record.Key {
		return record.Key{ContainerID: r.PathValue("container"), IfName: r.PathValue("interface")}
	}
	mux.Handle("PUT"+attachment, answer(func(r *http.Request) (nodeapi.Scope, error) {
		var at record.Attachment
		body, err := io.ReadAll(io.LimitReader(r.Body, text.MaxFile))
		if err = cmp.Or(err, json.Unmarshal(body, &at)); err != nil {
			return nodeapi.Scope{}, failure(http.StatusBadRequest, "the attachment: %v", err)
		}
		at.Key, at.PKey = key(r), cmp.Or(at.PKey, mad.DefaultPKey)
		return a.attach(r.Context(), &at)
	}))
	mux.Handle("DELETE"+attachment, answer(func(r *http.Request) (struct{}, error) { return struct{}{}, a.detach(key(r)) }))
	mux.Handle("GET"+attachment, onLoop(a, func(r *http.Request, _ *filter) (nodeapi.Scope, error) {
		if s := a.scopeFor(key(r)); s != nil {
			return s.view(), nil
		}
		return nodeapi.Scope{}, failure(http.StatusNotFound, "the agent does not serve this attachment")
	}))
	mux.Handle("GET /v1/devices", answer(func(r *http.Request) ([]string, error) {
		if a.cfg.Devices == nil {
			return nil, failure(http.StatusNotImplemented, "the agent does not know the kubelet; start it with --kubelet-dir")
		}
		return a.cfg.Devices(r.Context(), r.FormValue("namespace"), r.FormValue("pod"), r.FormValue("resource"))
	}))
	mux.Handle("GET /v1/status", answer(func(r *http.Request) (nodeapi.Status, error) {
		s, err := callOnLoop(a, r, func(*http.Request, *filter) (nodeapi.Status, error) { return a.status(), nil })
		s.AgentsOnly = a.cfg.whyAgentsOnly()
		return s, err
	}))
}

func (a *agent) status() nodeapi.Status {
	heap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(heap)
	s := nodeapi.Status{Version: a.cfg.Version, Pods: len(a.pods), Endpoints: a.budget.Used, Goroutines: runtime.NumGoroutine(),
		HeapBytes: heap[0].Value.Uint64(), JournalBytes: a.journal.Size(), PolicyError: a.policy.problem}
	_, s.Datagrams = a.pool.Usage()
	if err := a.journal.Err(); err != nil {
		s.JournalError = err.Error()
	}
	return s
}
