package mad

// RejectReason says why a REJ was sent.
type RejectReason uint16

// The reasons that this CM sends or acts on. Others decode and print too.
const (
	RejectNoQP               RejectReason = 1
	RejectNoResources        RejectReason = 3
	RejectTimeout            RejectReason = 4
	RejectUnsupported        RejectReason = 5
	RejectInvalidCommID      RejectReason = 6
	RejectInvalidServiceID   RejectReason = 8
	RejectInvalidTransport   RejectReason = 9
	RejectStaleConnection    RejectReason = 10
	RejectInvalidGID         RejectReason = 12
	RejectInvalidLID         RejectReason = 13
	RejectInvalidAltGID      RejectReason = 18
	RejectInvalidMTU         RejectReason = 26
	RejectInsufficientDepth  RejectReason = 27
	RejectConsumer           RejectReason = 28
	RejectVendorOptionAbsent RejectReason = 35
)

func (r RejectReason) String() string {
	return nameOf(int(r), "reason", "",
		"no QP available", "no EE context available", "no resources", "timeout", "unsupported request",
		"invalid communication ID", "invalid communication instance", "invalid service ID",
		"invalid transport type", "stale connection", "RDC does not exist",
		"invalid GID", "invalid LID", "invalid SL", "invalid traffic class", "invalid hop limit", "invalid packet rate",
		"invalid alternate GID", "invalid alternate LID", "invalid alternate SL", "invalid alternate traffic class",
		"invalid alternate hop limit", "invalid alternate packet rate",
		"port and CM redirect", "port redirect", "invalid MTU", "insufficient responder resources",
		"consumer reject", "invalid RNR retry count", "duplicate local communication ID", "unsupported class version",
		"invalid flow label", "invalid alternate flow label", "", "vendor option not supported")
}

// Subject names the message that an MRA or REJ answers.
type Subject uint8

// A REJ uses SubjectOther where an MRA uses SubjectLAP.
const (
	SubjectREQ   Subject = 0
	SubjectREP   Subject = 1
	SubjectLAP   Subject = 2
	SubjectOther Subject = 2
)

// APStatus is an APR's verdict on an alternate path.
type APStatus uint8

// The statuses that this CM sends.
const (
	APLoaded        APStatus = 0
	APInvalidCommID APStatus = 1
	APUnsupported   APStatus = 2
	APRejected      APStatus = 3
	APSameAsPrimary APStatus = 5
	APQPNMismatch   APStatus = 6
	APInvalidGID    APStatus = 8
)

func (s APStatus) String() string {
	return nameOf(int(s), "status", "loaded", "invalid communication ID", "unsupported", "rejected", "redirect",
		"same as the primary path", "QP number mismatch", "invalid LID", "invalid GID", "invalid flow label",
		"invalid traffic class", "invalid hop limit", "invalid packet rate", "invalid SL")
}

// SIDRStatus is the outcome of a service ID resolution.
type SIDRStatus uint8

// The statuses that this CM sends.
const (
	SIDRSuccess SIDRStatus = iota
	SIDRUnsupported
	SIDRRejected
	SIDRNoQP
)

func (s SIDRStatus) String() string {
	return nameOf(int(s), "status", "success", "service ID not supported", "rejected", "no QP available",
		"redirect", "unsupported class version")
}

// Failover is a REP's answer to the REQ's alternate path.
type Failover uint8

// The three answers.
const (
	FailoverAccepted Failover = iota
	FailoverUnsupported
	FailoverRejected
)
