package history

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// Opened takes a connection that has been established, and its flow. Only the audit log needs it.
func (h *History) Opened(now cep.Time, info *cm.Info, side *Side, flow *nodeapi.Flow) {
	if h.cfg.Audit {
		e := h.connectionEntry(now, nodeapi.AuditOpened, info, side)
		e.PeerPod, e.Verdict, e.Rule = flow.PeerPod, flow.Verdict, flow.Rule
		h.ready.Audit = append(h.ready.Audit, e)
	}
}

// Denied takes a request that a rule has refused, for the audit log. The failure comes to Failed or Ended.
func (h *History) Denied(now cep.Time, a *cep.Admission, side *Side, flow *nodeapi.Flow) {
	if h.cfg.Audit {
		e := h.newEntry(now, nodeapi.AuditDenied, side)
		e.PKey, e.Direction, e.Service = a.PKey, string(policy.DirectionOf(a.Inbound)), a.ServiceID.String()
		e.Peer, e.PeerPod, e.Rule = a.PeerGID.String(), flow.PeerPod, flow.Rule
		h.ready.Audit = append(h.ready.Audit, e)
	}
}

// Gated takes a call that the gate has refused, or a QP that it has stopped. The failure comes to Failed as well.
func (h *History) Gated(now cep.Time, event nodeapi.AuditEvent, f *nodeapi.Failure, what, rule string) {
	if h.cfg.Audit {
		e := h.newEntry(now, event, &Side{IfName: f.Interface, Process: f.Process})
		e.PKey, e.Peer, e.PeerPod, e.Count = f.PKey, f.Peer, f.PeerPod, uint64(f.Count)
		e.Outcome, e.Rule = what, rule
		h.ready.Audit = append(h.ready.Audit, e)
	}
}

// auditClosing passes over an attempt that never was a connection.
func (h *History) auditClosing(s *cep.Snapshot, side *Side, peerPod string) {
	if s.Info.State < cm.Established || s.Info.State > cm.SimDREQRcvd {
		return
	}
	e := h.connectionEntry(s.At, nodeapi.AuditClosed, &s.Info, side)
	e.PeerPod, e.Outcome = peerPod, h.Explain(s, side)
	h.ready.Audit = append(h.ready.Audit, e)
}

func (h *History) newEntry(now cep.Time, event nodeapi.AuditEvent, side *Side) nodeapi.AuditEntry {
	return nodeapi.AuditEntry{Time: h.cfg.wallClock(now), Event: event, Identity: h.cfg.Identity,
		Interface: side.IfName, Process: side.Process}
}

func (h *History) connectionEntry(now cep.Time, event nodeapi.AuditEvent, i *cm.Info, side *Side) nodeapi.AuditEntry {
	e := h.newEntry(now, event, side)
	e.ID, e.PKey = nodeapi.ConnID(i.LocalID), i.Primary.PKey
	e.Direction, e.Service = string(policy.DirectionOf(!i.Active)), i.ServiceID.String()
	e.Local, e.Peer = addressOf(i.Local, i.Primary.LocalGID), addressOf(i.Remote, i.Primary.RemoteGID)
	return e
}

// AuditLineOf tells of the new QPs of a flow that has no connections.
func AuditLineOf(f *nodeapi.Flow) nodeapi.AuditEntry {
	e := nodeapi.AuditEntry{Time: f.Last, Event: nodeapi.AuditFlow, Identity: f.Identity, Interface: f.Interface, PKey: f.PKey, Process: f.Process,
		Direction: f.Direction, Peer: f.Peer, PeerPod: f.PeerPod, Kind: f.Kind, Verdict: f.Verdict, Rule: f.Rule, Count: f.QPs}
	if f.UsedCM {
		e.Service = f.ServiceID.String()
	}
	return e
}
