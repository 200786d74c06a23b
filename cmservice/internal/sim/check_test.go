package sim

import (
	"bytes"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Each failure starts with the name that docs/testing.md gives its check. The programs
// and the wire have more checks, of what they see.

// check follows every step.
func (w *world) check() {
	for _, a := range w.agents {
		if a.running && !a.stalled {
			a.check()
		}
	}
}

func (a *agent) check() {
	endpoints := 0
	for _, p := range a.pods {
		if p.core == nil {
			continue
		}
		p.checkPolicy()
		if p.changed {
			p.changed, p.endpoints = false, p.core.View().Endpoints
			p.checkJournal()
			p.checkClients()
			p.checkApprovals()
		}
		endpoints += p.endpoints
	}
	if counted := a.budget.Usage().Endpoints; counted != endpoints {
		fail("clean-up: node %d has %d endpoints, and its budget counts %d", a.lid, endpoints, counted)
	}
}

// checkJournal requires that a kill now would lose nothing.
func (p *simPod) checkJournal() {
	var live journal.Records
	for batch := range p.core.Snapshot() {
		live.Apply(batch)
	}
	for kind := range live {
		if len(live[kind]) != len(p.journal[kind]) {
			fail("replay: %v has %d records of kind %d, and its journal %d", p, len(live[kind]), kind, len(p.journal[kind]))
		}
		for n, record := range live[kind] {
			if stored := p.journal[kind][n]; !sameRecord(journal.Kind(kind), record, stored) {
				fail("replay: record %x of kind %d of %v is\n%x, and in its journal\n%x", n, kind, p, record, stored)
			}
		}
	}
}

// sameRecord overlooks what a restore works out anew.
func sameRecord(kind journal.Kind, live, stored []byte) bool {
	if len(live) != len(stored) {
		return false
	}
	live = bytes.Clone(live)
	switch kind {
	case journal.Session:
		const nextFrameAt = 13
		copy(live[nextFrameAt:nextFrameAt+4], stored[nextFrameAt:])
	case journal.Endpoint:
		const inWindowAt, inWindow = 10, 1
		const tableIndexesAt, tableIndexesEnd = 112, 115 // of the P_Key and the GID
		if len(live) > tableIndexesEnd {
			copy(live[tableIndexesAt:tableIndexesEnd], stored[tableIndexesAt:])
		}
		live[inWindowAt] = live[inWindowAt]&^inWindow | stored[inWindowAt]&inWindow
	default:
	}
	return bytes.Equal(live, stored)
}

// checkClients requires that a session goes with its program, once the agent can know.
func (p *simPod) checkClients() {
	programs := 0
	for _, program := range p.agent.world.programs {
		if program.pod == p {
			programs++
		}
	}
	// An exit shows on its socket, or at the next look for its event socket.
	if clients := p.core.View().Clients; clients > programs && len(p.sockets) == 0 && p.deadline() == cep.Never {
		fail("clean-up: %v has %d sessions for %d programs, and waits for nothing", p, clients, programs)
	}
}

func (p *simPod) conns() []history.Sighting {
	all, _ := p.core.Conns(nil, 1, 1000)
	return all
}

// checkApprovals requires that the gate is open to each established connection, and to no QP without a connection.
func (p *simPod) checkApprovals() {
	approved, inUse := map[mad.QPN]int{}, map[mad.QPN]int{}
	for qp, count := range p.approved {
		approved[qp.QPN] += count
	}
	for _, c := range p.conns() {
		if c.Info.State != cm.TimeWait {
			inUse[c.Info.RemoteQPN]++
		}
		hasDevice := !p.udp && p.open != nil
		if hasDevice && c.Info.State == cm.Established && approved[c.Info.RemoteQPN] == 0 {
			fail("gate: %v is connected to QP %v, which is not approved", p, c.Info.RemoteQPN)
		}
	}
	for qpn, count := range approved {
		if qpn != access.AlternatePath && count > inUse[qpn] {
			fail("gate: %v has %d approvals of QP %v, and %d connections to it", p, count, qpn, inUse[qpn])
		}
	}
}

// checkPolicy allows the time that a pass takes.
func (p *simPod) checkPolicy() {
	if p.agent.deniedPort == 0 || p.agent.world.now-p.policySince < cep.Time(100*time.Millisecond) {
		return
	}
	for _, c := range p.conns() {
		closing := c.Info.State == cm.DREQSent || c.Info.State == cm.DREQRcvd || c.Info.State == cm.SimDREQRcvd || c.Info.State == cm.TimeWait
		if c.Info.ServiceID == mad.SpaceTCP.Service(p.agent.deniedPort) && !closing {
			fail("policy: %v has a connection in %v on port %d, which is denied", p, c.Info.State, p.agent.deniedPort)
		}
	}
}

// checkAddressee requires that a shared port gives no pod what is another's.
func (a *agent) checkAddressee(in *packet, to *simPod) {
	if !a.world.infiniBand {
		if in.to != to.gid() {
			fail("isolation: %v is given a %v for %v", to, in.Attr(), in.to)
		}
		return
	}
	_, id := in.IDs()
	for _, p := range a.pods {
		if p == to || p.open == nil || p.pkey != in.pkey {
			continue
		}
		if d, found := p.core.Describe(id); found && d.State != cm.Idle {
			fail("isolation: %v is given a %v for a connection of %v", to, in.Attr(), p)
		}
	}
}

// checkAgreement requires, once all is quiet, that each agent has just what its programs think.
func (w *world) checkAgreement() {
	for _, p := range w.pods {
		if p.core == nil {
			continue
		}
		var ends, up, ids int
		for _, program := range w.programs {
			if program.pod != p {
				continue
			}
			for _, e := range program.ends {
				ends++
				if e.phase == established {
					up++
				} else if e.phase != listening {
					fail("replay: %v still waits on %x, which is %s", program, e.name, e.phase)
				}
			}
			if program.kind != "native" {
				ids += len(program.ends)
			}
		}
		// A librdmacm listener has no endpoint while the pod has no port.
		have := p.core.Metrics().Census
		if have[cm.Established] != up || p.core.View().Endpoints > ends || len(p.journal[journal.CMID]) != ids {
			fail("replay: %v has %d endpoints, %d established, and %d IDs; its programs have %d, %d and %d",
				p, p.core.View().Endpoints, have[cm.Established], len(p.journal[journal.CMID]), ends, up, ids)
		}
	}
}

// checkTold requires that both programs have heard of the end of a deleted pod's connections.
func (w *world) checkTold(standing []*connection) {
	for _, c := range standing {
		if c.ends[0].phase != over || c.ends[1].phase != over {
			fail("clean-up: after DEL the ends of tag %d are %s and %s", c.tag, c.ends[0].phase, c.ends[1].phase)
		}
		w.reached["told by DEL"]++
	}
}

// checkEmpty requires, once every program has gone, that nothing is left but scopes.
func (w *world) checkEmpty() {
	for _, p := range w.pods {
		if p.kernel != nil && len(p.kernel.ids) > 0 {
			fail("clean-up: %v has left %d IDs in the kernel", p, len(p.kernel.ids))
		}
		if p.core == nil {
			continue
		}
		records := 0
		for _, table := range p.journal {
			records += len(table)
		}
		if view := p.core.View(); p.attachment == nil || view.Endpoints+view.Clients > 0 || records != 1 || p.deadline() != cep.Never {
			fail("clean-up: %v is left with %+v, %d records, and a deadline of %d", p, view, records, p.deadline())
		}
	}
	if usage := w.agents[0].budget.Usage(); usage != (budget.Usage{}) {
		fail("clean-up: a node without pods still counts %+v", usage)
	}
}
