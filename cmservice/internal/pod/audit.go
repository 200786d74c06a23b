package pod

import (
	"fmt"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

func (p *Pod) newAuditEntry(event nodeapi.AuditEvent, ifName string, owner cep.Owner) nodeapi.AuditEntry {
	return nodeapi.AuditEntry{Time: p.wallClock(p.now), Event: event, Identity: p.cfg.Identity, Interface: ifName, Process: p.processOf(owner)}
}

func addConnection(e *nodeapi.AuditEntry, i *cm.Info) {
	e.ID, e.PKey, e.Direction, e.Service = nodeapi.ConnID(i.LocalID), i.Primary.PKey, string(directionOf(!i.Active)), i.ServiceID.String()
	e.Local, e.Peer = addressOf(i.Local, i.Primary.LocalGID), addressOf(i.Remote, i.Primary.RemoteGID)
}

// auditOpening names the rules that apply now. They are those that admitted it, unless the policy changed during the handshake.
func (p *Pod) auditOpening(d *cep.Delivery) {
	snap, _ := p.cm.Lookup(d.Info.LocalID)
	e := p.newAuditEntry(nodeapi.AuditOpened, p.snapshotScope(snap.Port).ifName, d.Owner)
	addConnection(&e, &d.Info)
	if s := p.linkedScope(snap.Port); s != nil {
		request := s.requestOf(s.admissionOf(&d.Info))
		e.Rule = fmt.Sprintf("%s of the agent's policy", p.cfg.Policy.Decide(&request).By())
		if s.Policy != nil {
			e.Rule += fmt.Sprintf(", and %s of the network's", s.judge.Decide(&request).By())
		}
		if r := p.labelRequestOf(s, s.admissionOf(&d.Info)); r != nil {
			if verdict := p.cfg.Labels.Decide(r); verdict.By != "" {
				e.Rule += ", and MultiNetworkPolicy " + verdict.By
			}
		}
	}
	p.ready.Audit = append(p.ready.Audit, e)
}

// auditClosing passes over an attempt that never was a connection.
func (p *Pod) auditClosing(s *cep.Snapshot) {
	if s.Info.State < cm.Established || s.Info.State > cm.SimDREQRcvd {
		return
	}
	e := p.newAuditEntry(nodeapi.AuditClosed, p.snapshotScope(s.Port).ifName, s.Owner)
	addConnection(&e, &s.Info)
	e.Outcome = p.explainNow(s)
	p.ready.Audit = append(p.ready.Audit, e)
}

func (p *Pod) auditDenial(s *scope, a cep.Admission, denial error) {
	if !p.cfg.Audit {
		return
	}
	e := p.newAuditEntry(nodeapi.AuditDenied, s.IfName, a.Owner)
	e.PKey, e.Direction, e.Service, e.Rule = a.PKey, string(directionOf(a.Inbound)), a.ServiceID.String(), podproto.FailureOf(denial).Detail
	e.Peer = a.PeerGID.String()
	p.ready.Audit = append(p.ready.Audit, e)
}
