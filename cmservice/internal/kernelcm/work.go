// Package kernelcm drives the kernel's connection manager, for ports whose standard CM class the
// kernel has taken. A Driver runs Ops on /dev/infiniband/rdma_cm, on a thread of its own inside the
// pod, and answers with Reports. Package bridge decides on the Ops; this one knows nothing of endpoints.
package kernelcm

import (
	"errors"
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Key names a kernel ID between bridge and driver, also before the ID exists.
// The kernel hands it back in each event, after a restart too. It is never zero.
type Key = ucmabi.UserID

// ID is the kernel's number for an rdma_cm_id. The kernel reuses it at once.
type ID = ucmabi.ID

// Keeper names a client's socket that holds a copy of the file that its IDs are
// on, which keeps them alive while no agent runs. Zero is a client without one.
type Keeper = podproto.Token

// OpKind says what an Op asks for.
type OpKind uint8

// The kinds of Op. The first three make an ID.
const (
	OpDial OpKind = iota + 1
	OpListen
	OpJoin
	// OpAccept sends a REP or a SIDR_REP, and OpConfirm an RTU.
	OpAccept
	OpConfirm
	// OpEstablish says that data came before the RTU.
	OpEstablish
	OpReject
	OpDisconnect
	// OpMove puts an ID on another keeper's file.
	OpMove
	OpDestroy
	// OpCloseFile closes a keeper's file once its last ID is gone.
	OpCloseFile
	// OpAdopt takes back what the last agent left with the keepers.
	OpAdopt
)

// Op is work for the driver. Each kind uses only some of the fields.
type Op struct {
	Kind   OpKind
	Key    Key
	Keeper Keeper

	// Service is what to dial or listen on; for a join, it gives the port space.
	Service mad.ServiceID
	// Local is the ID's own address; a listener without one hears all. Remote is the peer, or the multicast group.
	Local  netip.AddrPort
	Remote netip.Addr
	Path   cm.Path
	// ByGID dials the end of Path, without Local and Remote.
	ByGID bool
	// IfIndex is the interface that has Local.
	IfIndex int
	// SendOnly joins a group without receiving from it.
	SendOnly bool

	Transport  mad.Transport
	Offer      cm.Offer
	RetryCount uint8
	Reason     mad.RejectReason
	// Again means that the last agent may already have done this.
	Again bool

	Kept []KeptFile
}

// KeptFile is a file that the last agent left with a client.
type KeptFile struct {
	Keeper Keeper
	// PID is the likeliest process to hold the keeper.
	PID int32
	IDs []KeptID
}

// KeptID is an ID that should be on a KeptFile.
type KeptID struct {
	Key     Key
	ID      ID
	Role    Role
	Service mad.ServiceID
	// Datagram means SIDR, where there is no connection.
	Datagram bool
}

// Role is what an ID is for. The values are stored.
type Role uint8

// The roles.
const (
	Connection Role = iota + 1
	Listener
	Member
)

// ReportKind says what a Report tells.
type ReportKind uint8

// The kinds of Report.
const (
	// Created gives the ID of a dial, a listener or a member.
	Created ReportKind = iota + 1
	// Failed means that the ID is of no more use. The bridge must still destroy it.
	Failed
	// Requested comes with a new Key, and an ID that the bridge must destroy.
	Requested
	Replied
	Established
	Rejected
	// Resolved is a SIDR_REP, whatever its status.
	Resolved
	TimedOut
	Disconnected
	Joined
	// Adopted says how far a kept ID had got. Its waiting events come before it.
	Adopted
	// Unkept means that a keeper did not get its copy, for the reason in Err.
	Unkept
)

// Progress is how far a connection has got, as its QP attributes show.
type Progress uint8

// The stages of a connection.
const (
	// NotAsked is an ID that has sent no REQ.
	NotAsked Progress = iota + 1
	Asking
	// Agreeing lasts from the peer's REQ or REP until either side disconnects.
	Agreeing
	Over
)

// Report is news from the driver. Each kind uses only some of the fields.
type Report struct {
	Kind   ReportKind
	Key    Key
	ID     ID
	Keeper Keeper
	Err    error

	// Local and Remote are a request's addresses, and Service what it asks for. An adopted listener has a Local too.
	Local, Remote netip.AddrPort
	Service       mad.ServiceID
	Transport     mad.Transport
	// Offer is the peer's, as its message had it.
	Offer      cm.Offer
	RetryCount uint8
	Agreed     cep.Agreed

	Reason   mad.RejectReason
	Status   mad.SIDRStatus
	QKey     mad.QKey
	Progress Progress
}

// FailAll gives the reports for Ops that no driver could be started for.
func FailAll(ops []Op, err error) (reports []Report) {
	for i := range ops {
		if key := ops[i].Key; key != 0 {
			reports = append(reports, Report{Kind: Failed, Key: key, Err: err})
		}
		for _, kept := range ops[i].Kept {
			for _, id := range kept.IDs {
				reports = append(reports, Report{Kind: Failed, Key: id.Key, Err: err})
			}
		}
	}
	return reports
}

// ErrNotKept is why an ID of the last agent's could not be taken back.
var ErrNotKept = errors.New("no client kept it while the agent was away")
