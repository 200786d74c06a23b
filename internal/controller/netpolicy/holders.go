package netpolicy

import (
	"cmp"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
)

// holders has the pod that each address belongs to. Any other pod that reports it has a duplicate.
type holders map[labelpolicy.Address]types.UID

// findHolders leaves an address with the running pod that had it before. Otherwise
// it goes by the kubelets' times, so that every node comes to the same answer.
func findHolders(pods []*pod, addressesOf func(*pod) []labelpolicy.Address, before holders) holders {
	best := map[labelpolicy.Address]*pod{}
	for _, p := range pods {
		for _, address := range addressesOf(p) {
			if best[address] == nil || comparePrecedence(p, best[address], before[address]) < 0 {
				best[address] = p
			}
		}
	}
	now := make(holders, len(best))
	for address, p := range best {
		now[address] = p.UID
	}
	return now
}

// comparePrecedence is negative if a has the better right to an address.
func comparePrecedence(a, b *pod, earlier types.UID) int {
	trueFirst := func(x, y bool) int {
		order := []bool{true, false}
		return slices.Index(order, x) - slices.Index(order, y)
	}
	return cmp.Or(
		trueFirst(!a.hasNoSandbox, !b.hasNoSandbox),
		trueFirst(a.UID == earlier, b.UID == earlier),
		trueFirst(a.sandboxSince != 0, b.sandboxSince != 0),
		cmp.Compare(a.sandboxSince, b.sandboxSince),
		a.CreationTimestamp.Compare(b.CreationTimestamp.Time),
		byName(a, b))
}

func byName[T metav1.Object](a, b T) int {
	return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
}
