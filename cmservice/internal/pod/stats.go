package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// ScopeCounters are one scope's.
type ScopeCounters struct {
	Interface string
	PKey      mad.PKey
	cep.Counters
}

// Counters has each scope's, and those of scopes that are gone or were cleared.
func (p *Pod) Counters() (scopes []ScopeCounters, retired cep.Counters) {
	for _, s := range p.scopes {
		scopes = append(scopes, ScopeCounters{s.IfName, s.PKey, *p.cm.Counters(s.id)})
	}
	return scopes, p.retired
}

// ClearCounters clears those of the scopes whose partition matches.
type ClearCounters struct {
	Match func(mad.PKey) bool
	// Totals takes them out of the node's totals too, which no pod may do.
	Totals bool
}

func (in ClearCounters) apply(p *Pod) {
	for _, s := range p.scopes {
		if counters := p.cm.Counters(s.id); in.Match(s.PKey) {
			p.retired.Add(counters)
			*counters = cep.Counters{}
		}
	}
	if in.Totals {
		p.retired = cep.Counters{}
	}
}

// Metrics are those of one pod, or the sum of several.
type Metrics struct {
	Counters cep.Counters
	Census   [cm.NumStates]int
	Setups   Histogram
	// The kernel's CM carries these of the endpoints, and has made these of the set-ups.
	KernelEndpoints int
	KernelSetups    uint64
	Groups          int
	// These count scopes.
	Scopes, Down, AgentsOnly, WithoutRDMA int
}

// Metrics reads the pod's.
func (p *Pod) Metrics() Metrics {
	m := Metrics{Census: p.cm.Census(), Setups: p.history.setups, KernelEndpoints: p.kernel.bridge.Connections(),
		KernelSetups: p.history.kernelSetups, Groups: len(p.ids.Memberships()), Scopes: len(p.scopes)}
	for _, s := range p.scopes {
		m.Counters.Add(p.cm.Counters(s.id))
		if s.link == nil || !s.link.Up || s.state == suspended {
			m.Down++
		}
		if s.otherPeers() == nodeapi.NoCM {
			m.AgentsOnly++
		}
		if s.fallback() != "" {
			m.WithoutRDMA++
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
	for i, n := range other.Setups.Buckets {
		m.Setups.Buckets[i] += n
	}
	m.Setups.Sum += other.Setups.Sum
	m.KernelEndpoints += other.KernelEndpoints
	m.KernelSetups += other.KernelSetups
	m.Groups += other.Groups
	m.Scopes += other.Scopes
	m.Down += other.Down
	m.AgentsOnly += other.AgentsOnly
	m.WithoutRDMA += other.WithoutRDMA
}
