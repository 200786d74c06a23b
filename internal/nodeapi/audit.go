package nodeapi

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// AuditVersion is the format's. Fields may be added within it.
const AuditVersion = 1

// AuditEvent is what a line of the audit log tells of.
type AuditEvent string

// The events. AuditStopped is for a QP without a connection. AuditLost stands for lines that came faster than they could be written.
const (
	AuditOpened  AuditEvent = "opened"
	AuditClosed  AuditEvent = "closed"
	AuditDenied  AuditEvent = "denied"
	AuditStopped AuditEvent = "stopped"
	AuditLost    AuditEvent = "lost"
)

// AuditEntry is one line of the audit log.
type AuditEntry struct {
	Version int        `json:"version"`
	Time    time.Time  `json:"time"`
	Event   AuditEvent `json:"event"`
	Identity
	Interface string   `json:"interface,omitempty"`
	PKey      mad.PKey `json:"pkey,omitempty"`
	// Process is absent for an inbound denial, which no program hears of.
	Process Process `json:"process,omitzero"`
	// Direction is "in" or "out".
	Direction string `json:"direction,omitempty"`
	ID        string `json:"id,omitempty"`
	Local     string `json:"local,omitempty"`
	Peer      string `json:"peer,omitempty"`
	Service   string `json:"service,omitempty"`
	// Rule is what allowed or denied the connection.
	Rule string `json:"rule,omitempty"`
	// Outcome is how a closed connection ended, or what the gate did.
	Outcome string `json:"outcome,omitempty"`
	// Count is how many lines were lost, or how many of the gate's refusals this one stands for.
	Count uint64 `json:"count,omitempty"`
}
