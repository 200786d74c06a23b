package mad

// PathInfo is a path as a REQ or LAP carries it. Local is the sender's end.
type PathInfo struct {
	LocalLID, RemoteLID LID
	LocalGID, RemoteGID GID
	FlowLabel           uint32
	Rate                Rate
	TrafficClass        uint8
	HopLimit            uint8
	SL                  uint8
	SubnetLocal         bool
	AckTimeout          Timeout
}

// layout covers both messages, which order three of the fields differently.
func (p *PathInfo) layout(f fields, rate, class, hops int) {
	whole(f, 0, &p.LocalLID)
	whole(f, 2, &p.RemoteLID)
	f.bytes(4, p.LocalGID[:])
	f.bytes(20, p.RemoteGID[:])
	field(f, 36, 0, 20, &p.FlowLabel)
	field(f, rate, 2, 6, &p.Rate)
	whole(f, class, &p.TrafficClass)
	whole(f, hops, &p.HopLimit)
	field(f, 42, 0, 4, &p.SL)
	f.flag(42, 4, &p.SubnetLocal)
	field(f, 43, 0, 5, &p.AckTimeout)
}

// REQ asks for a connection.
type REQ struct {
	LocalID               CommID
	VendorID              uint32
	ServiceID             ServiceID
	CAGUID                GUID
	QKey                  QKey
	QPN                   QPN
	ResponderResources    uint8
	InitiatorDepth        uint8
	LocalEECN, RemoteEECN uint32
	// RemoteResponseTimeout is how long the sender waits for the REP, and
	// LocalResponseTimeout how long it may take to answer that.
	RemoteResponseTimeout, LocalResponseTimeout Timeout
	TransportType                               Transport
	ExtendedTransport                           uint8
	FlowControl                                 bool
	StartingPSN                                 PSN
	RetryCount, RNRRetryCount                   uint8
	PKey                                        PKey
	MTU                                         MTU
	RDCExists                                   bool
	MaxCMRetries                                uint8
	SRQ                                         bool
	Primary, Alternate                          PathInfo
	SAPSupported                                bool
	PrivateData                                 [92]byte
}

// Transport joins the two transport fields.
func (r *REQ) Transport() Transport {
	switch {
	case r.TransportType != ReservedTransport:
		return r.TransportType
	case r.ExtendedTransport == 1:
		return XRC
	default:
		return ReservedTransport
	}
}

// SetTransport is the inverse of Transport.
func (r *REQ) SetTransport(t Transport) {
	r.TransportType, r.ExtendedTransport = t, 0
	if t == XRC {
		r.TransportType, r.ExtendedTransport = ReservedTransport, 1
	}
}

func (r *REQ) layout(f fields) {
	whole(f, 0, &r.LocalID)
	field(f, 5, 0, 24, &r.VendorID)
	whole(f, 8, &r.ServiceID)
	whole(f, 16, &r.CAGUID)
	whole(f, 28, &r.QKey)
	field(f, 32, 0, 24, &r.QPN)
	whole(f, 35, &r.ResponderResources)
	field(f, 36, 0, 24, &r.LocalEECN)
	whole(f, 39, &r.InitiatorDepth)
	field(f, 40, 0, 24, &r.RemoteEECN)
	field(f, 43, 0, 5, &r.RemoteResponseTimeout)
	field(f, 43, 5, 2, &r.TransportType)
	f.flag(43, 7, &r.FlowControl)
	field(f, 44, 0, 24, &r.StartingPSN)
	field(f, 47, 0, 5, &r.LocalResponseTimeout)
	field(f, 47, 5, 3, &r.RetryCount)
	whole(f, 48, &r.PKey)
	field(f, 50, 0, 4, &r.MTU)
	f.flag(50, 4, &r.RDCExists)
	field(f, 50, 5, 3, &r.RNRRetryCount)
	field(f, 51, 0, 4, &r.MaxCMRetries)
	f.flag(51, 4, &r.SRQ)
	field(f, 51, 5, 3, &r.ExtendedTransport)
	r.Primary.layout(f.from(52), 39, 40, 41)
	r.Alternate.layout(f.from(96), 39, 40, 41)
	f.flag(139, 5, &r.SAPSupported)
	f.bytes(140, r.PrivateData[:])
}

// Encode implements Message.
func (r *REQ) Encode(m *MAD) { r.layout(m.writer(AttrREQ)) }

// Decode implements Message.
func (r *REQ) Decode(m *MAD) { r.layout(m.reader()) }

// IDPair opens every message about an existing connection. Local is the sender's.
type IDPair struct{ LocalID, RemoteID CommID }

func (p *IDPair) layout(f fields) {
	whole(f, 0, &p.LocalID)
	whole(f, 4, &p.RemoteID)
}

// MRA says that a message arrived and that its answer will take a while.
type MRA struct {
	IDPair
	Subject        Subject
	ServiceTimeout Timeout
	PrivateData    [222]byte
}

func (r *MRA) layout(f fields) {
	r.IDPair.layout(f)
	field(f, 8, 0, 2, &r.Subject)
	field(f, 9, 0, 5, &r.ServiceTimeout)
	f.bytes(10, r.PrivateData[:])
}

// Encode implements Message.
func (r *MRA) Encode(m *MAD) { r.layout(m.writer(AttrMRA)) }

// Decode implements Message.
func (r *MRA) Decode(m *MAD) { r.layout(m.reader()) }

// InfoSize is the room for additional information in a REJ, APR or SIDR_REP.
const InfoSize = 72

// REJ refuses a connection.
type REJ struct {
	IDPair
	Subject     Subject
	InfoLength  uint8
	Reason      RejectReason
	Info        [InfoSize]byte
	PrivateData [148]byte
}

func (r *REJ) layout(f fields) {
	r.IDPair.layout(f)
	field(f, 8, 0, 2, &r.Subject)
	field(f, 9, 0, 7, &r.InfoLength)
	whole(f, 10, &r.Reason)
	f.bytes(12, r.Info[:])
	f.bytes(84, r.PrivateData[:])
}

// Encode implements Message.
func (r *REJ) Encode(m *MAD) { r.layout(m.writer(AttrREJ)) }

// Decode implements Message.
func (r *REJ) Decode(m *MAD) { r.layout(m.reader()) }

// REP accepts a REQ.
type REP struct {
	IDPair
	QKey               QKey
	QPN                QPN
	VendorID           uint32
	EECN               uint32
	StartingPSN        PSN
	ResponderResources uint8
	InitiatorDepth     uint8
	TargetAckDelay     Timeout
	Failover           Failover
	FlowControl        bool
	RNRRetryCount      uint8
	SRQ                bool
	CAGUID             GUID
	PrivateData        [196]byte
}

func (r *REP) layout(f fields) {
	r.IDPair.layout(f)
	whole(f, 8, &r.QKey)
	field(f, 12, 0, 24, &r.QPN)
	field(f, 16, 0, 24, &r.EECN)
	field(f, 20, 0, 24, &r.StartingPSN)
	f.scattered(&r.VendorID, 15, 19, 23)
	whole(f, 24, &r.ResponderResources)
	whole(f, 25, &r.InitiatorDepth)
	field(f, 26, 0, 5, &r.TargetAckDelay)
	field(f, 26, 5, 2, &r.Failover)
	f.flag(26, 7, &r.FlowControl)
	field(f, 27, 0, 3, &r.RNRRetryCount)
	f.flag(27, 3, &r.SRQ)
	whole(f, 28, &r.CAGUID)
	f.bytes(36, r.PrivateData[:])
}

// Encode implements Message.
func (r *REP) Encode(m *MAD) { r.layout(m.writer(AttrREP)) }

// Decode implements Message.
func (r *REP) Decode(m *MAD) { r.layout(m.reader()) }

// RTU completes the handshake.
type RTU struct {
	IDPair
	PrivateData [224]byte
}

func (r *RTU) layout(f fields) {
	r.IDPair.layout(f)
	f.bytes(8, r.PrivateData[:])
}

// Encode implements Message.
func (r *RTU) Encode(m *MAD) { r.layout(m.writer(AttrRTU)) }

// Decode implements Message.
func (r *RTU) Decode(m *MAD) { r.layout(m.reader()) }
