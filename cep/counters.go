package cep

import "github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"

// Kind is a message as the counters tell them apart.
type Kind uint8

// The kinds of message.
const (
	// KindClassPortInfo asks what a port's CM can do.
	KindClassPortInfo Kind = iota
	// KindClassPortInfoResponse answers that.
	KindClassPortInfoResponse
	// KindREQ asks for a connection.
	KindREQ
	// KindREP accepts a REQ.
	KindREP
	// KindRTU accepts a REP.
	KindRTU
	// KindMRAOfREQ asks for more time to answer a REQ.
	KindMRAOfREQ
	// KindMRAOfREP does so for a REP.
	KindMRAOfREP
	// KindMRAOfLAP does so for a LAP.
	KindMRAOfLAP
	// KindLAP offers an alternate path.
	KindLAP
	// KindAPRAccepted takes the offer.
	KindAPRAccepted
	// KindAPRRejected declines it.
	KindAPRRejected
	// KindREJOfREQ refuses a REQ.
	KindREJOfREQ
	// KindREJOfREP refuses a REP.
	KindREJOfREP
	// KindREJOther gives an attempt up, in answer to nothing.
	KindREJOther
	// KindDREQ disconnects, or probes a peer.
	KindDREQ
	// KindDREP answers a DREQ.
	KindDREP
	// KindSIDRReq asks for a datagram service's QP.
	KindSIDRReq
	// KindSIDRRep answers that.
	KindSIDRRep
	// KindFailed counts MADs that could not be sent, or made no sense.
	KindFailed
	// KindInquiry asks another agent which messages have arrived.
	KindInquiry
	// KindReceipt answers that.
	KindReceipt

	// NumKinds is how many kinds there are.
	NumKinds = iota
)

func (k Kind) String() string {
	return [NumKinds]string{"class_port_info", "class_port_info_response", "req", "rep", "rtu", "mra_req", "mra_rep",
		"mra_lap", "lap", "apr_accepted", "apr_rejected", "rej_req", "rej_rep", "rej_other", "dreq", "drep",
		"sidr_req", "sidr_rep", "failed", "inquiry", "receipt"}[k]
}

// KindOf classifies a MAD.
func KindOf(msg *mad.MAD) Kind {
	const subjectAt, statusAt = 32, 33
	subject := Kind(msg[subjectAt] >> 6)
	switch attr := msg.Attr(); {
	case attr == mad.AttrClassPortInfo && msg.Header().Method == mad.MethodGetResp:
		return KindClassPortInfoResponse
	case attr == mad.AttrClassPortInfo:
		return KindClassPortInfo
	case attr < mad.AttrREQ || attr > mad.AttrAPR, attr == mad.AttrMRA && subject > 2:
		return KindFailed
	case attr == mad.AttrMRA:
		return KindMRAOfREQ + subject
	case attr == mad.AttrREJ:
		return KindREJOfREQ + min(subject, 2)
	case attr == mad.AttrAPR && msg[statusAt] != 0:
		return KindAPRRejected
	case msg.IsInquiry():
		return KindInquiry
	case msg.IsReceipt():
		return KindReceipt
	default:
		return [...]Kind{KindREQ, 0, 0, KindREP, KindRTU, KindDREQ, KindDREP, KindSIDRReq, KindSIDRRep, KindLAP, KindAPRAccepted}[attr-mad.AttrREQ]
	}
}

// DropReason says why a message had no effect, or a request was turned away.
type DropReason uint8

// The reasons.
const (
	// DropMalformed is a packet that is damaged, or no valid message.
	DropMalformed DropReason = iota
	// DropUnsupported asks for a class, a transport, an MTU or a path that the port does not have.
	DropUnsupported
	// DropNotQP1 was not sent between the two ports' management QPs.
	DropNotQP1
	// DropNoScope came to a shared port, and was for none of its pods.
	DropNoScope
	// DropUnknownID names no connection that exists.
	DropUnknownID
	// DropWrongSource names a connection, and did not come from its peer to its port.
	DropWrongSource
	// DropWrongQP names a connection, and another QP than that one's.
	DropWrongQP
	// DropWrongPartition is a request from a partition that may not talk to the port's.
	DropWrongPartition
	// DropForgedAddress claims addresses that are not those of its packet.
	DropForgedAddress
	// DropUnexpected means nothing in its connection's state.
	DropUnexpected
	// DropNoListener is a request for a service that nothing listens on.
	DropNoListener
	// DropBacklog is a request whose listener's backlog is full.
	DropBacklog
	// DropQuota found a quota or the pod's queue of MADs full.
	DropQuota
	// DropPolicy is a request that the policy denies.
	DropPolicy
	// DropStale is a request from a QP that has a connection here already.
	DropStale

	// NumDropReasons is how many reasons there are.
	NumDropReasons = iota
)

func (r DropReason) String() string {
	return [NumDropReasons]string{"malformed", "unsupported", "not_qp1", "no_scope", "unknown_id", "wrong_source",
		"wrong_qp", "wrong_partition", "forged_address", "unexpected", "no_listener", "backlog", "quota", "policy", "stale"}[r]
}

// Counters count one scope's traffic.
type Counters struct {
	// Sent and Received are indexed by [Kind].
	Sent, Received [NumKinds]uint64
	// Drops is indexed by [DropReason].
	Drops [NumDropReasons]uint64
	// Retries counts messages that were sent again for want of an answer, and Duplicates those that were
	// received again.
	Retries, Duplicates uint64
}

// Add adds other to c.
func (c *Counters) Add(other *Counters) {
	for k := range NumKinds {
		c.Sent[k] += other.Sent[k]
		c.Received[k] += other.Received[k]
	}
	for r := range NumDropReasons {
		c.Drops[r] += other.Drops[r]
	}
	c.Retries += other.Retries
	c.Duplicates += other.Duplicates
}

// Counters returns a port's live counters, for the caller to read, add to or
// clear. An unknown port gets ones that nobody else sees.
func (m *Manager) Counters(id PortID) *Counters {
	if p := m.port(id); p != nil {
		return &p.counters
	}
	return &Counters{}
}

func (m *Manager) countSent(d *Datagram) { m.Counters(d.Port).Sent[KindOf(&d.MAD)]++ }
