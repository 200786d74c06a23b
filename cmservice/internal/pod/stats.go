package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// ScopeCounters are one scope's.
type ScopeCounters struct {
	Interface string
	PKey      mad.PKey
	cep.Counters
}

// Viewer is who reads counters. Each clears only its own view, and nobody clears the metrics.
type Viewer uint8

// The viewers: the node socket's, and the pod itself.
const (
	Operator Viewer = iota
	Tenant

	NumViewers = iota
)

func since(now cep.Counters, then *cep.Counters) cep.Counters {
	for k := range cep.NumKinds {
		now.Sent[k] -= then.Sent[k]
		now.Received[k] -= then.Received[k]
	}
	for r := range cep.NumDropReasons {
		now.Drops[r] -= then.Drops[r]
	}
	now.Retries -= then.Retries
	now.Duplicates -= then.Duplicates
	return now
}

// Counters has each scope's, since the viewer last cleared them.
func (p *Pod) Counters(viewer Viewer) (scopes []ScopeCounters) {
	for _, s := range p.scopes.all {
		scopes = append(scopes, ScopeCounters{s.IfName, s.PKey, since(p.scopes.countersOf(s), &s.cleared[viewer])})
	}
	return scopes
}

// Total is the pod's part of the node's totals.
func (p *Pod) Total() cep.Counters { return since(p.scopes.allCounters(), &p.scopes.clearedTotal) }

// ClearCounters clears a viewer's, of the scopes whose partition matches.
type ClearCounters struct {
	Viewer Viewer
	Match  func(mad.PKey) bool
	// Totals clears the pod's part of the node's totals too, which no pod may do.
	Totals bool
}

func (in ClearCounters) apply(p *Pod) {
	for _, s := range p.scopes.all {
		if in.Match(s.PKey) {
			s.cleared[in.Viewer] = p.scopes.countersOf(s)
		}
	}
	if in.Totals {
		p.scopes.clearedTotal = p.scopes.allCounters()
	}
}

// Metrics are those of one pod, or the sum of several.
type Metrics struct {
	Counters cep.Counters
	Census   [cm.NumStates]int
	history.Counts
	// KernelEndpoints counts those that the kernel's CM carries.
	KernelEndpoints int
	Groups          int
	// These count scopes.
	Scopes, Down, AgentsOnly, WithoutRDMA, Audited int
}

// Metrics reads the pod's.
func (p *Pod) Metrics() Metrics {
	m := Metrics{Counters: p.scopes.allCounters(), Census: p.cm.Census(), Counts: p.history.Counts(),
		KernelEndpoints: p.carrier.KernelConnections(), Groups: len(p.ids.Memberships()), Scopes: len(p.scopes.all)}
	for _, s := range p.scopes.all {
		if s.link == nil || !s.link.Up || s.state == suspended || s.qp1Failed {
			m.Down++
		}
		if s.ways().OtherPeers() == nodeapi.NoCM {
			m.AgentsOnly++
		}
		if s.withoutRDMA() != "" {
			m.WithoutRDMA++
		}
		if rules := p.policies.rulesOf(s); len(rules.Audited()) > 0 {
			m.Audited++
		}
	}
	return m
}

// Add adds other to m.
func (m *Metrics) Add(other *Metrics) {
	m.Counters.Add(&other.Counters)
	for state, n := range other.Census {
		m.Census[state] += n
	}
	m.Counts.Add(&other.Counts)
	m.KernelEndpoints += other.KernelEndpoints
	m.Groups += other.Groups
	m.Scopes += other.Scopes
	m.Down += other.Down
	m.AgentsOnly += other.AgentsOnly
	m.WithoutRDMA += other.WithoutRDMA
	m.Audited += other.Audited
}
