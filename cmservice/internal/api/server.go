package api

import (
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Server has three listeners: all routes on the node socket, inspection inside the
// pods, and metrics and probes on TCP.
type Server struct {
	cfg     Config
	inPods  *connQueue
	callers callers
	// publicListener is nil without Config.TCP.
	nodeListener, publicListener net.Listener
	servers                      []*http.Server
	running                      sync.WaitGroup
}

// NewServer makes a server that already queues what ServePod is given.
func NewServer(cfg Config) *Server { return &Server{cfg: cfg, inPods: newConnQueue()} }

// Listen opens the sockets. Callers wait there until Start.
func (s *Server) Listen() (err error) {
	if s.cfg.MetricsToken != "" {
		_, err = readToken(s.cfg.MetricsToken)
		if err != nil {
			return fmt.Errorf("setting metrics-token-file: %w", err)
		}
	}
	s.nodeListener, err = nodeapi.Listen(s.cfg.Socket)
	if err != nil || s.cfg.TCP == "" {
		return err
	}
	s.publicListener, err = net.Listen("tcp", s.cfg.TCP)
	if err != nil {
		_ = s.nodeListener.Close()
		return fmt.Errorf("setting http: %w", err)
	}
	return nil
}

// Start serves until Close.
func (s *Server) Start() {
	node, inPod, public := http.NewServeMux(), http.NewServeMux(), http.NewServeMux()
	s.inspectionRoutes(node)
	s.inspectionRoutes(inPod)
	s.nodeRoutes(node)
	s.probeRoutes(node, withPods)
	s.probeRoutes(public, nodeOnly)
	everything := s.metricsHandler(withPods)
	node.Handle("GET /metrics", everything)
	public.Handle("GET /metrics", s.byToken(everything, s.metricsHandler(nodeOnly)))
	if s.cfg.Pprof {
		node.HandleFunc("/debug/pprof/", pprof.Index)
		node.HandleFunc("/debug/pprof/profile", pprof.Profile)
		node.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	s.serve(s.nodeListener, node, 0)
	s.serve(s.inPods, untrusted(inPod), 0)
	if s.publicListener != nil {
		s.serve(newFairListener(s.publicListener), untrusted(public), publicWriteTimeout)
	}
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
