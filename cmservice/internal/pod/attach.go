package pod

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// Attach adds a scope, which is down until it is Surveyed. An attachment that is put
// again keeps its connections if its network is the same.
type Attach struct {
	Attachment *record.Attachment
	// Stored is what the last agent knew of the link, if anything.
	Stored *StoredScope
}

func (in Attach) apply(p *Pod) {
	at := in.Attachment
	s := p.scopes.find(PortOf(at.Key))
	if s != nil && (s.state == draining || !s.sameNetwork(at)) {
		p.removeScope(s)
		s = nil
	}
	if s == nil {
		s = &scope{id: PortOf(at.Key), standard: true, classes: map[netip.Addr]qos.Classes{}}
		p.scopes.all = append(p.scopes.all, s)
	}
	s.Attachment, s.judge = *at, policy.NewJudge(at.Policy)
	if warning := s.withoutRDMA(); warning != "" {
		p.cfg.Log.Warn(warning)
		p.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseNoDevice, Interface: s.IfName, PKey: s.PKey, Reason: warning})
	}
	if in.Stored != nil && in.Stored.Link != nil {
		s.link, s.limits, s.standard, s.state = in.Stored.Link, in.Stored.limits, in.Stored.standard, suspended
		p.usePort(s)
	}
	p.carrier.SetPort(s.ways())
	p.scopes.save(s)
	p.turn.ready.HasNewPlan = true
}
