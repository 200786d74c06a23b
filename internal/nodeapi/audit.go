package nodeapi

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// AuditVersion is the format's. Fields may be added within it.
const AuditVersion = 1

// AuditEvent is what a line of the audit log tells of.
type AuditEvent string

// The events. AuditFlow and AuditStopped are for QPs that the agent's CM has not connected.
// AuditLost stands for lines that came faster than they could be written.
const (
	AuditOpened  AuditEvent = "opened"
	AuditClosed  AuditEvent = "closed"
	AuditDenied  AuditEvent = "denied"
	AuditStopped AuditEvent = "stopped"
	AuditFlow    AuditEvent = "flow"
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
	PeerPod   string `json:"peerPod,omitempty"`
	Service   string `json:"service,omitempty"`
	// Kind is set for a flow, and Verdict for that and for a connection that is opened.
	Kind    FlowKind `json:"kind,omitempty"`
	Verdict Verdict  `json:"verdict,omitempty"`
	// Rule is what allowed or denied the connection.
	Rule string `json:"rule,omitempty"`
	// Outcome is how a closed connection ended, or what the gate did.
	Outcome string `json:"outcome,omitempty"`
	// Count is how many lines were lost, or how many of the gate's refusals or a flow's QPs this one stands for.
	Count uint64 `json:"count,omitempty"`
}
