package budget

import (
	"testing"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// fill has one pod after another take all that it may, and returns what each got.
func fill(n *Budget, pods int, allowed func(*Account, int) bool, usage func(int) Usage) (held []int) {
	for range pods {
		a, count := n.Open(), 0
		for allowed(a, count) {
			count++
		}
		a.Report(usage(count))
		held = append(held, count)
	}
	return held
}

func TestGreedyPodsLeaveSomeForTheNext(t *testing.T) {
	n := New(Limits{Pods: 4, Endpoints: 100, Memory: 3200, Descriptors: ownDescriptors + 800})
	endpoints := fill(n, 3, func(a *Account, held int) bool { return a.CheckEndpoints(held) == nil }, func(held int) Usage { return Usage{Endpoints: held} })
	Equal(t, "the endpoints", endpoints, []int{100, 25, 25})
	memory := fill(n, 4, (*Account).HasMemory, func(held int) Usage { return Usage{Memory: held} })
	Equal(t, "the memory", memory, []int{2800, 100, 100, 100})
	Equal(t, "overdrawn", n.Overdrawn(), false)
	descriptors := fill(n, 3, func(a *Account, held int) bool { return a.CheckDescriptors(held) == nil }, func(held int) Usage { return Usage{Descriptors: held} })
	Equal(t, "the descriptors", descriptors, []int{400, 200, 100})
}

func TestOnlyAnotherPodsClientsMakeANeighbourBusy(t *testing.T) {
	n := New(Limits{})
	a, b := n.Open(), n.Open()
	a.Report(Usage{WithClients: 1, Memory: 7})
	Equal(t, "with one pod's clients", [2]bool{a.HasBusyNeighbour(), b.HasBusyNeighbour()}, [2]bool{false, true})
	a.Close()
	Equal(t, "when it has gone", n.Usage(), Usage{})
}
