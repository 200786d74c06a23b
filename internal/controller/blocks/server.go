package blocks

import (
	"context"
	"errors"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"k8s.io/client-go/kubernetes"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/fault"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Config is all that a Server is given.
type Config struct {
	Node string
	// Namespace has the Leases.
	Namespace string
	Socket    string
	Client    kubernetes.Interface
}

// Server answers one node's CNI plugin.
type Server struct {
	cfg Config
	// allocating keeps two pods that start together from getting the node a block each.
	allocating sync.Mutex
	answering  fault.Last
}

// New starts nothing.
func New(cfg Config) *Server { return &Server{cfg: cfg} }

// Run serves until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	listener, err := nodeapi.Listen(s.cfg.Socket)
	if err != nil {
		return err
	}
	routes := http.NewServeMux()
	routes.Handle("PUT /v1/block", nodeapi.Handler(s.putBlock))
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 5 * time.Second}
	context.AfterFunc(ctx, func() { _ = server.Close() }) // Serve says how it ends
	err = server.Serve(listener)
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

func (s *Server) putBlock(r *http.Request) (netip.Prefix, error) {
	const patience = 20 * time.Second
	want, err := nodeapi.ReadBody[nodeapi.BlockRequest](r, "the request")
	if err != nil {
		return netip.Prefix{}, err
	}
	if err := want.Check(); err != nil {
		return netip.Prefix{}, nodeapi.Errorf(http.StatusBadRequest, "%v", err)
	}
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	block, err := s.blockOf(ctx, &want)
	s.answering.Set("finding the node's address block", err)
	if err != nil && !errors.As(err, new(*nodeapi.Error)) {
		err = nodeapi.Errorf(http.StatusServiceUnavailable, "try again later: %v", err)
	}
	return block, err
}

// Findings are for doctor.
func (s *Server) Findings() (found nodeapi.Findings) {
	if err := s.answering.Err(); err != nil {
		found.Add(nodeapi.Warn, "address blocks", "put that right; the kubelet tries again", "the last pod got no address: %v", err)
	}
	return found
}
