package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// Ready is the work that the inputs so far have left for the caller, who must do it in
// this order. Records go first: a peer or a client must never learn something that a
// restart would take back.
type Ready struct {
	Records journal.Batch
	// IDs let a port that is shared on InfiniBand tell whose a message is.
	IDs []IDChange
	// The gate must have these before a program hears of what they are for.
	Approvals         []access.Approval
	DatagramApprovals []access.DatagramApproval
	Packets           []Packet
	KernelOps         []kernelcm.Op
	// Links come after Packets, so that a scope's last DREQs still have their port.
	Links []LinkChange
	// SendEvents comes next.
	// Writable have output, for Write. Closed are to be closed after that.
	Writable, Closed []ConnID
	// Signals are the event sockets to make readable.
	Signals []podproto.Token
	// Released are no longer the core's.
	Released []*podqueue.Shared
	// Checks are clients without a socket. Answer with EventSocketGone for each that has no event socket either.
	Checks []podproto.Token
	// Answer each of LookUps with Resolved.
	LookUps    []resolver.LookUp
	StalePaths []StalePath
	// HasNewPlan means that Plan may have changed.
	HasNewPlan bool
	// Answer Stops with Stopped.
	Stops []Stop

	// Changes and Captured are filled only while Overhead asks for them.
	Changes  []history.Sighting
	Captured []nodeapi.Packet
	// Flows has the connections, queries and joins that have been made or denied.
	Flows []nodeapi.Flow
	// History has audit lines only if Settings ask for them.
	History history.Ready
	// Requests counts what the pod's clients have asked for.
	Requests int
}

// IDChange says that an endpoint has taken a communication ID, or has let go of it.
type IDChange struct {
	ID    mad.CommID
	Taken bool
}

// Packet is a MAD and the scope that it passes.
type Packet struct {
	Port cep.PortID
	gsi.Datagram
}

// LinkChange asks for the ports that a link needs. Answer with PortsOpened, unless Link is nil.
type LinkChange struct {
	Port cep.PortID
	// Link is nil if the scope is to have no ports.
	Link *gsi.Link
	// Removed means that the scope is gone for good.
	Removed bool
}

// StalePath is a peer that has stopped answering, perhaps because its LID has changed.
type StalePath struct {
	Port cep.PortID
	Peer mad.GID
}
