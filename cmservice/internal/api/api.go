// Package api is the agent's HTTP side: the node API, each pod's own view of it, the
// metrics and the probes. docs/node-api.md has the routes. It reads the agent through
// Node and Pod, and holds no state of its own.
package api

import (
	"context"
	"errors"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// ErrStopping ends work that the agent will no longer do.
var ErrStopping = errors.New("the agent is stopping")

// Node is the agent. No method waits for a pod, but those about one attachment or pod.
type Node interface {
	Pods() []Pod
	// EachPod calls visit for every pod, and until ctx ends for each new one before it has an attachment.
	EachPod(ctx context.Context, visit func(Pod))

	Attach(context.Context, *record.Attachment) (nodeapi.Scope, error)
	Detach(record.Key) error
	// SetQuarantine returns once the pod's QPs have stopped, or may be made again.
	SetQuarantine(ctx context.Context, id nodeapi.Identity, isOn bool) (nodeapi.Quarantine, error)
	// PodOf is nil for an attachment that is not served.
	PodOf(record.Key) Pod

	Status() nodeapi.Status
	Storage() nodeapi.Storage
	// Unchecked counts the QPs that may be missing from any pod's flows.
	Unchecked() nodeapi.Flow
	// CheckAlive says why the agent should be restarted, and CheckReady why a rollout should stop.
	CheckAlive() error
	CheckReady() error
	// Counters has those of pods that are gone, and of MADs that were nobody's.
	Counters(reset bool) cep.Counters
}

// Pod is one pod's worker. A call fails once the pod is gone.
type Pod interface {
	Identity() nodeapi.Identity
	// Inspect lets a function see the core. It holds the pod up, so it must be brief.
	Inspect(context.Context, func(*pod.Pod)) error
	// Update gives the core the input that a function returns, if any.
	Update(context.Context, func(*pod.Pod) pod.Input) error
	// Watch and Capture call a function until the context ends. It must not wait, nor keep its argument.
	Watch(context.Context, func(*history.Sighting)) error
	Capture(context.Context, func(*nodeapi.Packet)) error
	DataPath() datapath.Reader
	Flows() *flows.Pod
	EvidenceOwner() evidence.Owner
	RailProblems() map[string][]string
	// ServiceLevel is that of an interface's network, or nil if it cannot be learnt. It blocks.
	ServiceLevel(ctx context.Context, ifName string) *uint8
	SocketProblem() string
	AddGates(context.Context, []nodeapi.Scope)
	// StuckFor is how long the pod's work has not moved. It does not wait.
	StuckFor() time.Duration
	// Done is closed when the pod is gone.
	Done() <-chan struct{}
}

// Config says what to serve, and where.
type Config struct {
	Node     Node
	Evidence *evidence.Store
	Flows    *flows.Store
	// Socket is the node socket's path. TCP, if set, is an address for the metrics and probes.
	Socket, TCP string
	// MetricsToken, if set, is a file with the bearer token that opens the pods' series on TCP.
	MetricsToken string
	Pprof        bool
	// Devices, if set, lists the device IDs that the kubelet gave a pod.
	Devices func(ctx context.Context, namespace, pod, resource string) ([]string, error)
	// MoreRoutes adds those of the node socket that are not about pods' connections.
	MoreRoutes   func(*http.ServeMux)
	MaxEndpoints int
	// MaxMemory is in bytes.
	MaxMemory int
	Log       *zap.Logger
}
