package cm

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Route is a path together with what the local adapter needs to use it.
type Route struct {
	// Path is the part that the peer knows too.
	Path
	// PKeyIndex is the partition's place in the port's table.
	PKeyIndex uint16 `json:"pkeyIndex"`
	// GIDIndex is the local address's place in the port's table.
	GIDIndex uint8 `json:"gidIndex"`
	// PortNum is the adapter's port, counted from 1.
	PortNum uint8 `json:"portNum"`
	// AckTimeout is how long the QP waits for an acknowledgement before it sends again.
	AckTimeout mad.Timeout `json:"ackTimeout"`
	// Global means that packets carry a global route header.
	Global bool `json:"global"`
}

// Connection is what the two sides have agreed so far, seen from this end.
type Connection struct {
	// ServiceID is what the request asked for.
	ServiceID mad.ServiceID `json:"serviceID"`
	// LocalGUID names this side's adapter.
	LocalGUID mad.GUID `json:"localGUID"`
	// RemoteGUID names the peer's.
	RemoteGUID mad.GUID `json:"remoteGUID"`
	// LocalID is this side's name for the connection in every message, and its ID on the command line.
	LocalID mad.CommID `json:"localCommID"`
	// RemoteID is the peer's name for it.
	RemoteID mad.CommID `json:"remoteCommID"`
	// LocalQPN is the number of this side's QP.
	LocalQPN mad.QPN `json:"localQPN"`
	// RemoteQPN is that of the peer's.
	RemoteQPN mad.QPN `json:"remoteQPN"`
	// ReceivePSN is the packet sequence number that we expect first, and have announced.
	ReceivePSN mad.PSN `json:"receivePSN"`
	// SendPSN is the one that the peer expects first.
	SendPSN mad.PSN `json:"sendPSN"`
	// Primary is the path in use.
	Primary Route `json:"primary"`
	// Alternate is the one to fail over to, or zero.
	Alternate Route `json:"alternate,omitzero"`

	// Transport is the kind of both QPs.
	Transport mad.Transport `json:"transport"`
	// ResponderResources is how many of the peer's RDMA reads and atomics this side serves at once.
	ResponderResources uint8 `json:"responderResources"`
	// InitiatorDepth is how many of its own it may have under way.
	InitiatorDepth uint8 `json:"initiatorDepth"`
	// RetryCount is how often this side's QP sends an unacknowledged packet again.
	RetryCount uint8 `json:"retryCount"`
	// RNRRetryCount is how often it retries while the peer has no receive buffer; 7 is for ever.
	RNRRetryCount uint8 `json:"rnrRetryCount"`
	// Active means that this side sent the request.
	Active bool `json:"active"`
}

// Info is an endpoint as a consumer reads it.
type Info struct {
	// State is where the endpoint is in the protocol.
	State State
	// Connection fills up as the handshake goes on.
	Connection
	// Local and Remote are the two ends' IP addresses and ports. They are valid if the request had an IP
	// addressing header, as those of librdmacm and of the client's Dial do.
	Local, Remote netip.AddrPort
}

// Access is the set of operations that a QP allows, with libibverbs' values.
type Access uint32

// The access flags.
const (
	// AccessRemoteWrite lets the peer write to registered memory.
	AccessRemoteWrite Access = 2 << iota
	// AccessRemoteRead lets it read.
	AccessRemoteRead
	// AccessRemoteAtomic lets it use atomic operations.
	AccessRemoteAtomic
)

// InitAttr takes a QP to INIT, the first of three steps. Receive buffers can be posted from then on.
type InitAttr struct {
	// PortNum is the adapter's port, counted from 1.
	PortNum uint8
	// PKeyIndex is the partition's place in that port's table.
	PKeyIndex uint16
	// Access is what the peer may do.
	Access Access
}

// RTRAttr takes a QP to ready-to-receive.
type RTRAttr struct {
	// Route gives the QP's address vector and MTU.
	Route Route
	// RemoteQPN is the peer's QP.
	RemoteQPN mad.QPN
	// ReceivePSN is the packet sequence number to expect first.
	ReceivePSN mad.PSN
	// ResponderResources is as in [Connection]. MinRNRTimer is the pause that a peer is asked for when
	// there is no receive buffer, in the spec's encoding, where zero is 655 ms. Both apply to reliable
	// transports.
	ResponderResources, MinRNRTimer uint8
	// Alternate is zero if there is no alternate path.
	Alternate Route
}

// RTSAttr takes a QP to ready-to-send.
type RTSAttr struct {
	// SendPSN is the packet sequence number to send first.
	SendPSN mad.PSN
	// AckTimeout is as in [Route], and zero unless the transport is reliable.
	AckTimeout mad.Timeout
	// InitiatorDepth, RetryCount and RNRRetryCount are as in [Connection], and zero unless the transport
	// is reliable.
	InitiatorDepth, RetryCount, RNRRetryCount uint8
	// Rearm is set if there is an alternate path, so that the QP gets ready to fail over.
	Rearm bool
}

// Init gives the attributes for INIT.
func (c *Connection) Init() InitAttr {
	a := InitAttr{PortNum: c.Primary.PortNum, PKeyIndex: c.Primary.PKeyIndex, Access: AccessRemoteWrite}
	if c.ResponderResources > 0 {
		a.Access |= AccessRemoteRead | AccessRemoteAtomic
	}
	return a
}

// RTR gives the attributes for RTR, once the peer's REQ or REP has arrived.
func (c *Connection) RTR() RTRAttr {
	return RTRAttr{Route: c.Primary, RemoteQPN: c.RemoteQPN, ReceivePSN: c.ReceivePSN,
		ResponderResources: c.ResponderResources, Alternate: c.Alternate}
}

// RTS gives the attributes for RTS, once the peer's REQ or REP has arrived.
func (c *Connection) RTS() RTSAttr {
	a := RTSAttr{SendPSN: c.SendPSN, Rearm: !c.Alternate.IsZero()}
	if c.Transport.Reliable() {
		a.AckTimeout, a.InitiatorDepth = c.Primary.AckTimeout, c.InitiatorDepth
		a.RetryCount, a.RNRRetryCount = c.RetryCount, c.RNRRetryCount
	}
	return a
}

// Event is something that happened to an endpoint.
type Event struct {
	// Kind is what happened.
	Kind EventKind
	// Endpoint is the one that it happened to.
	Endpoint Handle
	// Listener is set on a request that came to one; Endpoint is then new.
	Listener Handle
	// Info is the endpoint after the event. On EventAltPathRequest its Alternate
	// is the path on offer.
	Info Info
	// MAD is the message that caused the event, or zero.
	MAD mad.MAD
}

// PrivateData is the message's whole room for private data, zero-padded.
func (e *Event) PrivateData() []byte { return e.MAD.PrivateData() }

// Rejection decodes an EventRejected.
func (e *Event) Rejection() Rejection {
	var rej mad.REJ
	rej.Decode(&e.MAD)
	return Rejection{rej.Reason, rej.Info[:min(rej.InfoLength, mad.InfoSize)], rej.PrivateData[:]}
}

// Resolution decodes an EventSIDRReply.
func (e *Event) Resolution() Resolution {
	var rep mad.SIDRRep
	rep.Decode(&e.MAD)
	return Resolution{rep.Status, rep.QPN, rep.QKey, ECE{rep.VendorID, e.MAD.Header().AttrMod}, rep.PrivateData[:]}
}

// AltPathStatus decodes an EventAltPathReply.
func (e *Event) AltPathStatus() mad.APStatus {
	var apr mad.APR
	apr.Decode(&e.MAD)
	return apr.Status
}
