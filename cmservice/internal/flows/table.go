// Package flows remembers whom each pod has talked to, beyond the QP, the pod and the agent.
// It is told of flows, and knows neither of policy nor of the kernel.
package flows

import (
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// These hold for each pod. Denials have a limit of their own, since any peer can cause them.
const (
	maxPassed, maxDenied = 16384, 1024
	// maxDeniedServices is for each peer. Its other denials share one flow, so that a scan of ports pushes out nothing.
	maxDeniedServices = 16
	// flowBytes estimates the memory of one.
	flowBytes = 700
)

const (
	lostToLimit  = "their flows were the oldest when the pod had too many"
	lostToMemory = "their flows were the oldest when the agent was short of memory (setting max-memory)"
)

// table has one pod's flows, within the limits. It is not safe for concurrent use.
type table struct {
	byKey map[nodeapi.FlowKey]*nodeapi.Flow
	// denied counts the flows with that verdict, and deniedServices the same by peer.
	denied         int
	deniedServices map[string]int
	// labels are the pod's latest. No flow here has any.
	labels map[string]string
	// dropped counts the QPs of the flows that were pushed out.
	dropped uint64
}

func newTable() table {
	return table{byKey: map[nodeapi.FlowKey]*nodeapi.Flow{}, deniedServices: map[string]int{}}
}

// add reports whether the flow is new.
func (t *table) add(f nodeapi.Flow) (isNew bool) {
	if f.Labels != nil {
		t.labels, f.Labels = f.Labels, nil
	}
	if f.Verdict == nodeapi.Denied && t.byKey[f.Key()] == nil && t.deniedServices[f.Peer] >= maxDeniedServices {
		f.ServiceID = 0
	}
	if known := t.byKey[f.Key()]; known != nil {
		merge(known, &f)
		return false
	}

	t.byKey[f.Key()] = new(f)
	if f.Verdict == nodeapi.Denied {
		t.denied++
		t.deniedServices[f.Peer]++
	}
	t.keepLimits()
	return true
}

func merge(known, f *nodeapi.Flow) {
	qps, first := known.QPs+f.QPs, known.First
	if f.First.Before(first) {
		first = f.First
	}
	if !f.Last.Before(known.Last) {
		*known = *f
	}
	known.QPs, known.First = qps, first
}

// keepLimits drops an eighth at a time, so that it seldom has to sort.
func (t *table) keepLimits() {
	if t.denied > maxDenied {
		t.dropOldest(maxDenied/8, lostToLimit, func(f *nodeapi.Flow) bool { return f.Verdict == nodeapi.Denied })
	}
	if len(t.byKey)-t.denied > maxPassed {
		t.dropOldest(maxPassed/8, lostToLimit, (*nodeapi.Flow).HasPassed)
	}
}

// dropOldest leaves a count of the dropped QPs in their place.
func (t *table) dropOldest(count int, why string, mayGo func(*nodeapi.Flow) bool) {
	going := slices.DeleteFunc(slices.Collect(maps.Values(t.byKey)), func(f *nodeapi.Flow) bool { return !mayGo(f) })
	slices.SortFunc(going, func(a, b *nodeapi.Flow) int { return a.Last.Compare(b.Last) })
	going = going[:min(count, len(going))]
	if len(going) == 0 {
		return
	}

	lost := nodeapi.Flow{Identity: going[0].Identity, Verdict: nodeapi.Lost, Rule: why, First: going[0].First, Last: going[len(going)-1].Last}
	for _, f := range going {
		lost.QPs += f.QPs
		t.remove(f)
	}
	t.dropped += lost.QPs
	t.add(lost)
}

func (t *table) remove(f *nodeapi.Flow) {
	delete(t.byKey, f.Key())
	if f.Verdict != nodeapi.Denied {
		return
	}
	t.denied--
	t.deniedServices[f.Peer]--
	if t.deniedServices[f.Peer] == 0 {
		delete(t.deniedServices, f.Peer)
	}
}

// list copies those that match, in no order.
func (t *table) list(match func(*nodeapi.Flow) bool) (all []nodeapi.Flow) {
	for _, f := range t.byKey {
		if match(f) {
			all = append(all, *f)
			all[len(all)-1].Labels = t.labels
		}
	}
	return all
}
