package cm

import (
	"net/netip"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Path is a way between two ports, seen from this end.
type Path struct {
	LocalGID     mad.GID     `json:"localGID"`
	RemoteGID    mad.GID     `json:"remoteGID"`
	FlowLabel    uint32      `json:"flowLabel"`
	LocalLID     mad.LID     `json:"localLID"`
	RemoteLID    mad.LID     `json:"remoteLID"`
	PKey         mad.PKey    `json:"pkey"`
	MTU          mad.MTU     `json:"mtu"`
	Rate         mad.Rate    `json:"rate"`
	SL           uint8       `json:"sl"`
	TrafficClass uint8       `json:"trafficClass"`
	HopLimit     uint8       `json:"hopLimit"`
	PacketLife   mad.Timeout `json:"packetLife"`
}

// IsZero reports the absence of a path.
func (p Path) IsZero() bool { return p.RemoteGID.IsZero() }

// Options tune an endpoint. A listener's requests inherit them.
type Options struct {
	// TimeWaitEvent asks for EventTimeWaitOver.
	TimeWaitEvent bool
	// NoFailover refuses alternate paths, on the passive side.
	NoFailover bool
	// Turnaround is how long this consumer takes to answer, for the MRAs that
	// the agent sends unasked. Zero leaves it to the agent's measurement.
	Turnaround time.Duration
}

// Filter narrows what a listener hears. A zero field matches everything.
type Filter struct {
	LocalGID, RemoteGID mad.GID
	LocalLID, RemoteLID mad.LID
	Adapter             mad.GUID
	// LocalIP is matched against the IP addressing header. An unspecified
	// address matches its whole family.
	LocalIP netip.Addr
	// Discriminator must stand at Offset in the request's private data.
	Discriminator []byte
	Offset        uint8
}

// Listening describes a listener or a SIDR registration.
type Listening struct {
	ServiceID mad.ServiceID
	Filter
	// Backlog bounds the requests that await an answer; zero is the agent's maximum.
	Backlog uint32
	// DropWhenFull leaves a request over the backlog to the peer's retry, as
	// Linux does, instead of rejecting it.
	DropWhenFull bool

	// Datagram makes this a SIDR registration. The agent answers queries with
	// QPN and QKey, unless Notify hands each one to the consumer.
	Datagram bool
	Notify   bool
	QPN      mad.QPN
	QKey     mad.QKey
}

// ECE is the vendor data of enhanced connection establishment.
type ECE struct{ VendorID, Options uint32 }

// Offer is one side's terms, in a REQ or a REP.
type Offer struct {
	QPN                mad.QPN
	StartingPSN        mad.PSN
	ResponderResources uint8
	InitiatorDepth     uint8
	// RNRRetryCount is how often the peer is to retry when we have no buffer.
	RNRRetryCount uint8
	FlowControl   bool
	SRQ           bool
	ECE           ECE
	PrivateData   []byte
}

// Request is the active side's terms. Preparing one fills in the defaults.
type Request struct {
	Offer
	ServiceID  mad.ServiceID
	Transport  mad.Transport
	Path       Path
	Alternate  Path
	RetryCount uint8
	// Peer makes this one half of a peer-to-peer connect.
	Peer bool
}

// Rejection is the content of a REJ.
type Rejection struct {
	Reason      mad.RejectReason
	Info        []byte
	PrivateData []byte
}

// Query asks which datagram QP serves a service ID.
type Query struct {
	ServiceID   mad.ServiceID
	Path        Path
	PrivateData []byte
}

// Resolution answers a Query.
type Resolution struct {
	Status      mad.SIDRStatus
	QPN         mad.QPN
	QKey        mad.QKey
	ECE         ECE
	PrivateData []byte
}

// Record is the inverse of PathFromRecord.
func (p Path) Record() mad.PathRecord {
	return mad.PathRecord{DGID: p.RemoteGID, SGID: p.LocalGID, DLID: p.RemoteLID, SLID: p.LocalLID, FlowLabel: p.FlowLabel,
		HopLimit: p.HopLimit, TrafficClass: p.TrafficClass, Reversible: true, PKey: p.PKey, SL: p.SL,
		MTU: p.MTU, Rate: p.Rate, PacketLife: p.PacketLife,
		MTUSelector: mad.SelectorExactly, RateSelector: mad.SelectorExactly, LifeSelector: mad.SelectorExactly}
}

// PathFromRecord takes a path as the subnet administrator describes it.
func PathFromRecord(r *mad.PathRecord) Path {
	return Path{LocalGID: r.SGID, RemoteGID: r.DGID, LocalLID: r.SLID, RemoteLID: r.DLID, PKey: r.PKey, MTU: r.MTU,
		Rate: r.Rate, SL: r.SL, FlowLabel: r.FlowLabel, TrafficClass: r.TrafficClass, HopLimit: r.HopLimit, PacketLife: r.PacketLife}
}

// MaxMTU is the largest path MTU that the rejecting side takes. It is zero unless that was the reason, and the side has said.
func (r Rejection) MaxMTU() mad.MTU {
	if r.Reason != mad.RejectInvalidMTU || len(r.Info) == 0 {
		return 0
	}
	if offered := mad.MTU(r.Info[0] >> 4); offered.Valid() {
		return offered
	}
	return 0
}
