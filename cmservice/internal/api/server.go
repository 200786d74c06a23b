package api

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/http/pprof"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// Server has three listeners: all routes on the node socket, inspection inside the
// pods, and metrics and probes on TCP.
type Server struct {
	cfg     Config
	inPods  *connQueue
	callers callers
	servers []*http.Server
	running sync.WaitGroup
}

// NewServer makes a server that already queues what ServePod is given.
func NewServer(cfg Config) *Server { return &Server{cfg: cfg, inPods: newConnQueue()} }

// Start listens, and serves until Close.
func (s *Server) Start() error {
	node, inPod, public := http.NewServeMux(), http.NewServeMux(), http.NewServeMux()
	s.inspectionRoutes(node)
	s.inspectionRoutes(inPod)
	s.nodeRoutes(node)
	s.monitoringRoutes(node)
	s.monitoringRoutes(public)
	if s.cfg.Pprof {
		node.HandleFunc("/debug/pprof/", pprof.Index)
		node.HandleFunc("/debug/pprof/profile", pprof.Profile)
		node.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	l, err := listenNode(s.cfg.Socket)
	if err != nil {
		return err
	}
	s.serve(l, node, 0)
	s.serve(s.inPods, untrusted(inPod), 0)
	if s.cfg.TCP == "" {
		return nil
	}
	l, err = net.Listen("tcp", s.cfg.TCP)
	if err != nil {
		return fmt.Errorf("setting http: %w", err)
	}
	s.serve(newFairListener(l), untrusted(public), publicWriteTimeout)
	return nil
}

// publicWriteTimeout is longer than Prometheus waits by default.
const publicWriteTimeout = 30 * time.Second

func (s *Server) serve(l net.Listener, routes http.Handler, writeTimeout time.Duration) {
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 5 * time.Second, IdleTimeout: 5 * time.Second, WriteTimeout: writeTimeout,
		MaxHeaderBytes: 8 << 10, ErrorLog: zap.NewStdLog(s.cfg.Log), ConnContext: withCaller, DisableGeneralOptionsHandler: true}
	s.servers = append(s.servers, server)
	s.running.Go(func() { _ = server.Serve(l) }) // it ends only with Close
}

// Close ends every request.
func (s *Server) Close() {
	for _, server := range s.servers {
		_ = server.Close()
	}
	s.running.Wait()
}

// untrusted is for pods, and for whoever reaches the TCP port.
func untrusted(routes http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// None of these routes takes a body, and net/http would wait for one, to throw it away.
		if r.ContentLength != 0 {
			w.Header().Set("Connection", "close")
			_ = http.NewResponseController(w).SetReadDeadline(time.Now()) // every connection here has deadlines
		}
		inTurn(r, func() {}) // every request takes its turn, even one that comes to nothing
		routes.ServeHTTP(w, r)
	})
}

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
