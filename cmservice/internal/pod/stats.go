package pod

import (
	"maps"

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

// Viewer is who reads counters. Each clears only its own view, and nobody clears the metrics.
type Viewer uint8

// The viewers: the node socket's, and the pod itself.
const (
	Operator Viewer = iota
	Tenant

	NumViewers = iota
)

// countersOf has all that a scope has counted.
func (p *Pod) countersOf(s *scope) cep.Counters {
	counters := s.retired
	counters.Add(p.cm.Counters(s.id))
	return counters
}

// allCounters has all that the pod has counted.
func (p *Pod) allCounters() cep.Counters {
	all := p.retired
	for _, s := range p.scopes {
		counters := p.countersOf(s)
		all.Add(&counters)
	}
	return all
}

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
	for _, s := range p.scopes {
		scopes = append(scopes, ScopeCounters{s.IfName, s.PKey, since(p.countersOf(s), &s.cleared[viewer])})
	}
	return scopes
}

// Total is the pod's part of the node's totals.
func (p *Pod) Total() cep.Counters { return since(p.allCounters(), &p.clearedTotal) }

// ClearCounters clears a viewer's, of the scopes whose partition matches.
type ClearCounters struct {
	Viewer Viewer
	Match  func(mad.PKey) bool
	// Totals clears the pod's part of the node's totals too, which no pod may do.
	Totals bool
}

func (in ClearCounters) apply(p *Pod) {
	for _, s := range p.scopes {
		if in.Match(s.PKey) {
			s.cleared[in.Viewer] = p.countersOf(s)
		}
	}
	if in.Totals {
		p.clearedTotal = p.allCounters()
	}
}

// Metrics are those of one pod, or the sum of several.
type Metrics struct {
	Counters cep.Counters
	Census   [cm.NumStates]int
	Setups   Histogram
	Failures map[nodeapi.Cause]uint64
	// The kernel's CM carries these of the endpoints, and has made these of the set-ups.
	KernelEndpoints int
	KernelSetups    uint64
	Groups          int
	// These count scopes.
	Scopes, Down, AgentsOnly, WithoutRDMA int
}

// Metrics reads the pod's.
func (p *Pod) Metrics() Metrics {
	m := Metrics{Counters: p.allCounters(), Failures: maps.Clone(p.history.causes),
		Census: p.cm.Census(), Setups: p.history.setups, KernelEndpoints: p.kernel.bridge.Connections(),
		KernelSetups: p.history.kernelSetups, Groups: len(p.ids.Memberships()), Scopes: len(p.scopes)}
	for _, s := range p.scopes {
		if s.link == nil || !s.link.Up || s.state == suspended || s.qp1Failed {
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
	if m.Failures == nil {
		m.Failures = map[nodeapi.Cause]uint64{}
	}
	for cause, n := range other.Failures {
		m.Failures[cause] += n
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
