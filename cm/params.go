package cm

import (
	"net/netip"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Path is a way between two ports, seen from this end.
type Path struct {
	// LocalGID is this port's address. On RoCE it is an IP address.
	LocalGID mad.GID `json:"localGID"`
	// RemoteGID is the peer's.
	RemoteGID mad.GID `json:"remoteGID"`
	// FlowLabel is the 20 bits of that name in each packet's IPv6 or global route header.
	FlowLabel uint32 `json:"flowLabel"`
	// LocalLID is this port's address in an InfiniBand subnet. It is zero on RoCE.
	LocalLID mad.LID `json:"localLID"`
	// RemoteLID is the peer's.
	RemoteLID mad.LID `json:"remoteLID"`
	// PKey is the partition.
	PKey mad.PKey `json:"pkey"`
	// MTU is the largest payload of a packet on the whole way.
	MTU mad.MTU `json:"mtu"`
	// Rate is the speed to send at, in the spec's encoding. Zero is the port's own.
	Rate mad.Rate `json:"rate"`
	// SL is the service level, 0 to 15, by which switches choose a queue.
	SL uint8 `json:"sl"`
	// TrafficClass goes in each packet's header. On RoCE it is the IP type of service.
	TrafficClass uint8 `json:"trafficClass"`
	// HopLimit is how many routers a packet may pass. On InfiniBand, zero means no global route header.
	HopLimit uint8 `json:"hopLimit"`
	// PacketLife is the longest that a packet can be on its way. Timeouts and time-wait follow from it.
	PacketLife mad.Timeout `json:"packetLife"`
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
	// LocalGID and RemoteGID are the addresses that a request must come to and from.
	LocalGID, RemoteGID mad.GID
	// LocalLID and RemoteLID are the same by InfiniBand's subnet addresses.
	LocalLID, RemoteLID mad.LID
	// Adapter is the RDMA device that it must arrive on.
	Adapter mad.GUID
	// LocalIP is matched against the IP addressing header. An unspecified
	// address matches its whole family.
	LocalIP netip.Addr
	// Discriminator is bytes that the request's private data must have.
	Discriminator []byte
	// Offset is where in the private data they stand.
	Offset uint8
}

// Listening describes a listener or a SIDR registration.
type Listening struct {
	// ServiceID is what requests ask for. [mad.PortSpace.Service] makes one from a port number.
	ServiceID mad.ServiceID
	// Filter lets several listeners share a service. The most specific one gets a request.
	Filter
	// Backlog bounds the requests that await an answer; zero is the agent's maximum.
	Backlog uint32
	// DropWhenFull leaves a request over the backlog to the peer's retry, as
	// Linux does, instead of rejecting it.
	DropWhenFull bool

	// Datagram makes this a SIDR registration, which hears queries and no requests.
	Datagram bool
	// Notify hands each query to the consumer. Without it the agent answers.
	Notify bool
	// QPN is the datagram QP that the agent answers with.
	QPN mad.QPN
	// QKey is the key that datagrams to that QP must carry.
	QKey mad.QKey
}

// ECE is the vendor data of enhanced connection establishment, by which two adapters
// of one make agree on features. The CM only carries it.
type ECE struct {
	// VendorID is the maker's IEEE number, of 24 bits. Zero is no data.
	VendorID uint32
	// Options mean what that maker says.
	Options uint32
}

// Offer is one side's terms, in a REQ or a REP.
type Offer struct {
	// QPN is the number of this side's QP.
	QPN mad.QPN
	// NewQP says that the QP has never been connected. An adapter may give it the number of one that has
	// just been destroyed, whose connection is still closing.
	NewQP bool
	// StartingPSN is the packet sequence number that this side expects first. Zero picks a random one.
	StartingPSN mad.PSN
	// ResponderResources is how many of the peer's RDMA reads and atomics this side serves at once.
	ResponderResources uint8
	// InitiatorDepth is how many of its own it wants to have under way.
	InitiatorDepth uint8
	// RNRRetryCount is how often the peer is to retry when we have no receive buffer: 0 to 6, or 7 for
	// ever.
	RNRRetryCount uint8
	// FlowControl says that the QP tells the peer how many receive buffers it has.
	FlowControl bool
	// SRQ says that the QP takes its buffers from a shared receive queue.
	SRQ bool
	// ECE is optional.
	ECE ECE
	// PrivateData goes to the peer's consumer: up to 92 bytes in a REQ, and 196 in a REP.
	PrivateData []byte
}

// Request is the active side's terms. Preparing one fills in the defaults.
type Request struct {
	// Offer describes the QP.
	Offer
	// ServiceID is the peer's service.
	ServiceID mad.ServiceID
	// Transport is the kind of both QPs: RC, UC or XRC.
	Transport mad.Transport
	// Path leads to the peer.
	Path Path
	// Alternate is a second path to fail over to, on the same adapter, or zero.
	Alternate Path
	// RetryCount is how often each QP sends an unacknowledged packet again, 0 to 7.
	RetryCount uint8
	// Peer makes this one half of a peer-to-peer connect, in which both sides send a request and none
	// listens.
	Peer bool
}

// Rejection is the content of a REJ.
type Rejection struct {
	// Reason is the spec's code. A program's own refusal is [mad.RejectConsumer].
	Reason mad.RejectReason
	// Info is up to 72 bytes, whose meaning depends on Reason.
	Info []byte
	// PrivateData is up to 148 bytes from the consumer that refuses.
	PrivateData []byte
}

// Query asks which datagram QP serves a service ID.
type Query struct {
	// ServiceID is the service to look up.
	ServiceID mad.ServiceID
	// Path leads to the peer that is asked.
	Path Path
	// PrivateData is up to 216 bytes for the peer's consumer.
	PrivateData []byte
}

// Resolution answers a Query.
type Resolution struct {
	// Status is [mad.SIDRSuccess], which is zero, or why there is no QP.
	Status mad.SIDRStatus
	// QPN is the QP to send the service's datagrams to.
	QPN mad.QPN
	// QKey is the key that they must carry.
	QKey mad.QKey
	// ECE is optional.
	ECE ECE
	// PrivateData is up to 136 bytes for the consumer that asked.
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
