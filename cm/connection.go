package cm

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Route is a path together with what the local adapter needs to use it.
type Route struct {
	Path
	PKeyIndex  uint16      `json:"pkeyIndex"`
	GIDIndex   uint8       `json:"gidIndex"`
	PortNum    uint8       `json:"portNum"`
	AckTimeout mad.Timeout `json:"ackTimeout"`
	// Global means that packets carry a global route header.
	Global bool `json:"global"`
}

// Connection is what the two sides have agreed so far, seen from this end.
type Connection struct {
	ServiceID  mad.ServiceID `json:"serviceID"`
	LocalGUID  mad.GUID      `json:"localGUID"`
	RemoteGUID mad.GUID      `json:"remoteGUID"`
	LocalID    mad.CommID    `json:"localCommID"`
	RemoteID   mad.CommID    `json:"remoteCommID"`
	LocalQPN   mad.QPN       `json:"localQPN"`
	RemoteQPN  mad.QPN       `json:"remoteQPN"`
	// ReceivePSN is the starting PSN that we announced, and SendPSN the peer's.
	ReceivePSN mad.PSN `json:"receivePSN"`
	SendPSN    mad.PSN `json:"sendPSN"`
	Primary    Route   `json:"primary"`
	Alternate  Route   `json:"alternate,omitzero"`

	Transport          mad.Transport `json:"transport"`
	ResponderResources uint8         `json:"responderResources"`
	InitiatorDepth     uint8         `json:"initiatorDepth"`
	RetryCount         uint8         `json:"retryCount"`
	RNRRetryCount      uint8         `json:"rnrRetryCount"`
	Active             bool          `json:"active"`
}

// Info is an endpoint as a consumer reads it.
type Info struct {
	State State
	Connection
	// Local and Remote are valid if the request had an IP addressing header.
	Local, Remote netip.AddrPort
}

// Access is the set of operations that a QP allows, with libibverbs' values.
type Access uint32

// The access flags.
const (
	AccessRemoteWrite Access = 2 << iota
	AccessRemoteRead
	AccessRemoteAtomic
)

// InitAttr takes a QP to INIT.
type InitAttr struct {
	PortNum   uint8
	PKeyIndex uint16
	Access    Access
}

// RTRAttr takes a QP to ready-to-receive.
type RTRAttr struct {
	Route      Route
	RemoteQPN  mad.QPN
	ReceivePSN mad.PSN
	// ResponderResources and MinRNRTimer apply to reliable transports.
	ResponderResources, MinRNRTimer uint8
	// Alternate is zero if there is no alternate path.
	Alternate Route
}

// RTSAttr takes a QP to ready-to-send.
type RTSAttr struct {
	SendPSN mad.PSN
	// These four apply to reliable transports.
	AckTimeout                                mad.Timeout
	InitiatorDepth, RetryCount, RNRRetryCount uint8
	// Rearm is set if there is an alternate path.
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
	Kind     EventKind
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
