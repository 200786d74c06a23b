package pod

import (
	"cmp"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// Policies are those that apply to all of a pod's scopes.
type Policies struct {
	// Agent is nil without a policy file, and Labels if policy by label is off.
	Agent         *policy.Judge
	Labels        *labelpolicy.Judge
	IsQuarantined bool
}

// rulesOf has no link if the scope has never had one.
func (ps *Policies) rulesOf(s *scope) access.Rules {
	rules := access.Rules{Port: s.id, Pod: nodeapi.IdentityOf(&s.Attachment), IfName: s.IfName, PKey: s.PKey, Link: cmp.Or(s.link, s.lastLink),
		Agent: ps.Agent, Network: s.judge, IsQuarantined: ps.IsQuarantined, AllowsDEVX: s.AllowDEVX, AllowsCMOnly: s.AllowCMOnly}
	// As with NetworkPolicy, a container that is no pod has no policy by label.
	if s.Pod.Name != "" {
		rules.Labels = ps.Labels
	}
	return rules
}

// Plan is what the gate is to hold the pod to. It has the scopes that are down too: a pod
// that takes its interface away may still have the RDMA device.
func (p *Pod) Plan() access.Plan {
	plan := access.Plan{IsQuarantined: p.policies.IsQuarantined}
	for _, s := range p.scopes.all {
		rules := p.policies.rulesOf(s)
		if rules.Link == nil && s.RDMAIndex != nil {
			rules.Link = &gsi.Link{DeviceIndex: uint32(*s.RDMAIndex)}
		}
		if s.RDMADevice != "" && rules.Link != nil {
			plan.Interfaces = append(plan.Interfaces, rules)
		}
	}
	return plan
}

// NewPolicy replaces the agent's policy.
type NewPolicy struct{ Judge *policy.Judge }

func (in NewPolicy) apply(p *Pod) {
	p.policies.Agent = in.Judge
	p.router.forget() // a route's partition can come from the policy
	p.followPolicies()
}

// NewLabelPolicy replaces the policy by label.
type NewLabelPolicy struct{ Judge *labelpolicy.Judge }

func (in NewLabelPolicy) apply(p *Pod) {
	p.policies.Labels = in.Judge
	p.followPolicies()
}

// Quarantine begins one, or with false ends it.
type Quarantine bool

func (in Quarantine) apply(p *Pod) {
	p.policies.IsQuarantined = bool(in)
	p.followPolicies()
}

func (p *Pod) followPolicies() {
	p.queued.Revoke() // programs were told whom they may dial
	p.turn.ready.HasNewPlan = true
	p.admissions.startPass()
}
