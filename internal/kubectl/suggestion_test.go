package kubectl

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/netpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/suggest"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/workload"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// randomFlows are between six workloads of two namespaces, and a few other addresses. Each call with a seed gives
// the same workloads, as a later rollout would make them: with other names, addresses and passing labels.
func randomFlows(seed uint64, rollout int) (flows []workload.Flow) {
	r := rand.New(rand.NewPCG(seed, 0))
	pod := func() (*corev1.Pod, netip.Addr) {
		kind, rank := r.IntN(6), r.IntN(3)
		key := []string{"app", "tier", "job-name"}[kind%3]
		return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: []string{"team", "other"}[kind/3], Name: fmt.Sprint("pod-", kind, rollout, rank),
			Labels: map[string]string{key: fmt.Sprint("work", kind), "pod-template-hash": fmt.Sprint(rollout), "rank": fmt.Sprint(rank)}}}, netip.AddrFrom4([4]byte{10, byte(rollout), byte(kind), byte(rank)})
	}
	for range 12 {
		f := workload.Flow{Flow: &nodeapi.Flow{Verdict: nodeapi.Allowed, Interface: "net1", Network: nodeapi.NetworkName(fmt.Sprint("team/rail-", r.IntN(2)))}}
		f.Own, f.Local = pod()
		f.Other, f.PeerIP = pod()
		f.Identity = nodeapi.Identity{Namespace: f.Own.Namespace, Pod: f.Own.Name}
		if r.IntN(4) == 0 {
			f.Other, f.PeerIP = nil, netip.AddrFrom4([4]byte{198, 51, 100, byte(r.IntN(2))})
		}
		services := []mad.ServiceID{0, 0, mad.SpaceTCP.Service(4420), mad.SpaceTCP.Service(4421), mad.SpaceUDP.Service(0), mad.SpaceIB.Service(uint16(40000 + rollout)), 1 << 60}
		f.ServiceID = services[r.IntN(len(services))]
		if f.ServiceID != 0 {
			f.UsedCM, f.Direction = true, []string{"in", "out"}[r.IntN(2)]
		}
		flows = append(flows, f)
	}
	return flows
}

func countRefused(t *testing.T, policies []networkingv1.NetworkPolicy, flows []workload.Flow) (count int) {
	var namespaces []corev1.Namespace
	for _, name := range []string{"team", "other"} {
		namespaces = append(namespaces, corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelMetadataName: name}}})
	}
	list := Must(json.Marshal(map[string]any{"kind": "List", "items": policies}))(t)
	trial := Must(netpolicy.NewTrial(nil, Must(parsePolicies(list))(t), namespaces, []nodeapi.NetworkName{"team/rail-0", "team/rail-1"}))(t)
	for _, f := range flows {
		if Must(refusalOf(trial, f))(t) != "" {
			count++
		}
	}
	return count
}

// The judge is the controller's compiler and the agent's evaluator.
func TestSuggestionsOutlastARolloutAndHaveNothingToSpare(t *testing.T) {
	for seed := range uint64(40) {
		flows := randomFlows(seed, 1)
		result := suggest.For(flows, false)
		Equal(t, "the problems", result.Problems, nil)
		Equal(t, fmt.Sprint("what seed ", seed, " refuses after a rollout"), countRefused(t, result.Policies, randomFlows(seed, 2)), 0)

		for i := range result.Policies {
			spec := &result.Policies[i].Spec
			whole := *spec
			for n := range len(whole.Ingress) + len(whole.Egress) {
				if n < len(whole.Ingress) {
					spec.Ingress = slices.Delete(slices.Clone(whole.Ingress), n, n+1)
				} else {
					spec.Egress = slices.Delete(slices.Clone(whole.Egress), n-len(whole.Ingress), n-len(whole.Ingress)+1)
				}
				Equal(t, fmt.Sprint("whether seed ", seed, " needs each rule"), countRefused(t, result.Policies, flows) > 0, true)
				*spec = whole
			}
		}
	}
}
