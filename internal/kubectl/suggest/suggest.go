// Package suggest makes the smallest MultiNetworkPolicies that allow some flows. It asks nobody.
package suggest

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/netpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/workload"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// Result is what can be said of some flows.
type Result struct {
	// Policies has one for each workload, or more if its networks need different rules.
	Policies []networkingv1.NetworkPolicy
	// ByAddress has the peers that are no known pod, and so are allowed by their address.
	ByAddress []string
	// Problems say which flows the policies lack, and what to do about it.
	Problems []string
}

// subject is a workload's interfaces on one network. selector is its labels as text.
type subject struct {
	namespace, selector string
	network             nodeapi.NetworkName
}

// need is what a subject's flows ask for.
type need struct {
	labels          labels.Set
	ingress, egress portsByPeer
}

type builder struct {
	Result
	needs map[subject]*need
}

// For passes over the flows that were denied.
func For(flows []workload.Flow, isAudited bool) Result {
	b := &builder{needs: map[subject]*need{}}
	for i := range flows {
		if flows[i].HasPassed() && !flows[i].IsWithItself() {
			b.add(&flows[i])
		}
	}
	subjects := slices.SortedFunc(maps.Keys(b.needs), func(x, y subject) int {
		return cmp.Or(cmp.Compare(x.namespace, y.namespace), cmp.Compare(x.selector, y.selector), cmp.Compare(x.network, y.network))
	})
	for _, s := range subjects {
		b.addPolicy(s, isAudited)
	}
	slices.Sort(b.ByAddress)
	slices.Sort(b.Problems)
	return Result{b.Policies, slices.Compact(b.ByAddress), slices.Compact(b.Problems)}
}

func (b *builder) add(f *workload.Flow) {
	own := workload.LabelsOf(f.Own)
	switch {
	case len(own) == 0:
		b.Problems = append(b.Problems, lacksLabels(f.Own))
		return
	case f.Network == "":
		b.Problems = append(b.Problems, fmt.Sprintf("the network of %v is not known: set the chart's networkPolicy.enabled, and run it again", f.Identity))
		return
	}
	s := subject{f.Namespace, own.String(), f.Network}
	if b.needs[s] == nil {
		b.needs[s] = &need{labels: own, ingress: portsByPeer{}, egress: portsByPeer{}}
	}
	peer, isNamed := b.peerOf(f)
	if !isNamed {
		return
	}
	for _, direction := range f.Directions() {
		if direction == policy.In {
			b.needs[s].ingress.add(peer, f.Service())
		} else {
			b.needs[s].egress.add(peer, f.Service())
		}
	}
}

func lacksLabels(pod *corev1.Pod) string {
	return fmt.Sprintf("%s/%s has no label that would outlast it: give its workload one, such as app", pod.Namespace, pod.Name)
}

// peerOf never gives a pod's address, which its next holder would be let in by.
func (b *builder) peerOf(f *workload.Flow) (peer networkingv1.NetworkPolicyPeer, isNamed bool) {
	switch {
	case f.Other != nil && len(workload.LabelsOf(f.Other)) == 0:
		b.Problems = append(b.Problems, lacksLabels(f.Other))
	case f.Other != nil:
		peer.PodSelector = &metav1.LabelSelector{MatchLabels: workload.LabelsOf(f.Other)}
		if f.Other.Namespace != f.Namespace {
			peer.NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: f.Other.Namespace}}
		}
		return peer, true
	case f.PeerPod != "" || !f.PeerIP.IsValid():
		b.Problems = append(b.Problems, fmt.Sprintf("nothing is known of the peer %s: add a rule for it, or leave old flows out with --since", cmp.Or(f.PeerPod, f.Peer)))
	default:
		if f.Kind != nodeapi.Multicast {
			b.ByAddress = append(b.ByAddress, f.PeerIP.String())
		}
		peer.IPBlock = &networkingv1.IPBlock{CIDR: netip.PrefixFrom(f.PeerIP, f.PeerIP.BitLen()).String()}
		return peer, true
	}
	return peer, false
}

// addPolicy adds the subject's network to an earlier policy, if that has the same rules.
func (b *builder) addPolicy(s subject, isAudited bool) {
	n := b.needs[s]
	spec := networkingv1.NetworkPolicySpec{PodSelector: metav1.LabelSelector{MatchLabels: n.labels},
		PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress}}
	for _, r := range n.ingress.rules() {
		spec.Ingress = append(spec.Ingress, networkingv1.NetworkPolicyIngressRule{From: r.peers, Ports: r.ports})
	}
	for _, r := range n.egress.rules() {
		spec.Egress = append(spec.Egress, networkingv1.NetworkPolicyEgressRule{To: r.peers, Ports: r.ports})
	}
	for _, earlier := range b.Policies {
		if earlier.Namespace == s.namespace && reflect.DeepEqual(earlier.Spec, spec) {
			earlier.Annotations[netpolicy.PolicyForAnnotation] += "," + string(s.network)
			return
		}
	}

	p := networkingv1.NetworkPolicy{Spec: spec}
	p.APIVersion, p.Kind = "k8s.cni.cncf.io/v1beta1", "MultiNetworkPolicy"
	p.Namespace, p.Name = s.namespace, b.newName(s.namespace, n.labels)
	p.Annotations = map[string]string{netpolicy.PolicyForAnnotation: string(s.network)}
	if isAudited {
		p.Annotations[netpolicy.AuditAnnotation] = "true"
	}
	b.Policies = append(b.Policies, p)
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

func (b *builder) newName(namespace string, lasting labels.Set) string {
	const longest = 56
	base := notInName.ReplaceAllString(strings.ToLower("rdma-"+workload.NameOf(lasting)), "-")
	base = strings.TrimRight(base[:min(len(base), longest)], "-")
	name := base
	isTaken := func(p networkingv1.NetworkPolicy) bool { return p.Namespace == namespace && p.Name == name }
	for number := 2; slices.ContainsFunc(b.Policies, isTaken); number++ {
		name = fmt.Sprint(base, "-", number)
	}
	return name
}
