package cep

import "github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"

// Kind is a message as the counters tell them apart.
type Kind uint8

// The kinds of message.
const (
	KindClassPortInfo Kind = iota
	KindClassPortInfoResponse
	KindREQ
	KindREP
	KindRTU
	KindMRAOfREQ
	KindMRAOfREP
	KindMRAOfLAP
	KindLAP
	KindAPRAccepted
	KindAPRRejected
	KindREJOfREQ
	KindREJOfREP
	KindREJOther
	KindDREQ
	KindDREP
	KindSIDRReq
	KindSIDRRep
	// KindFailed counts MADs that could not be sent, or made no sense.
	KindFailed

	// NumKinds is how many kinds there are.
	NumKinds = iota
)

func (k Kind) String() string {
	return [NumKinds]string{"class_port_info", "class_port_info_response", "req", "rep", "rtu", "mra_req", "mra_rep",
		"mra_lap", "lap", "apr_accepted", "apr_rejected", "rej_req", "rej_rep", "rej_other", "dreq", "drep",
		"sidr_req", "sidr_rep", "failed"}[k]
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
	default:
		return [...]Kind{KindREQ, 0, 0, KindREP, KindRTU, KindDREQ, KindDREP, KindSIDRReq, KindSIDRRep, KindLAP, KindAPRAccepted}[attr-mad.AttrREQ]
	}
}

// DropReason says why a message had no effect, or a request was turned away.
type DropReason uint8

// The reasons.
const (
	DropMalformed DropReason = iota
	DropUnsupported
	DropNotQP1
	DropNoScope
	DropUnknownID
	DropWrongSource
	DropWrongQP
	DropWrongPartition
	DropForgedAddress
	DropUnexpected
	DropNoListener
	DropBacklog
	DropQuota
	DropPolicy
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
	Sent, Received      [NumKinds]uint64
	Drops               [NumDropReasons]uint64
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
