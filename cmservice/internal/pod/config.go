package pod

import (
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Settings are the same for every pod of a node.
type Settings struct {
	CM        cep.Config
	Discovery discovery.Config
	// MaxClients bounds a pod's sockets and its sessions, and MaxUnread what those keep for their clients.
	MaxClients, MaxUnread int
	// PeerTimeout is zero if silent peers are left alone.
	PeerTimeout time.Duration
	// Slice is how many endpoints or IDs a long job takes in one turn.
	Slice int
	// Audit asks for Ready.Audit.
	Audit bool
}

// Config is all that a core is given.
type Config struct {
	Settings
	Identity nodeapi.Identity
	// V6Only is the namespace's net.ipv6.bindv6only.
	V6Only bool
	// Policies are those at the start.
	Policies Policies
	Routes   Routes
	// HasEventSocket reports whether any process still has a client's.
	HasEventSocket func(podproto.Token) bool
	Budget         *budget.Account
	Rand           cep.Rand
	Log            *zap.Logger
	// Epoch is the wall clock's reading at cep.Time zero.
	Epoch time.Time

	// debug is Log if each message is to be logged, and else nil.
	debug *zap.Logger
}

// Routes is the pod's routing table, which answers at once.
type Routes interface {
	// FindHop's source and interface are optional.
	FindHop(from, to netip.Addr, ifIndex int) (gsi.Hop, error)
	InterfaceName(ifIndex int) string
}
