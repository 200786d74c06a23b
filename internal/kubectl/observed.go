package kubectl

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/netpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/workload"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// observed is some flows, and what is known of their pods.
type observed struct {
	*report[flow]
	// pods is by namespace/name. One that has gone has only its name and labels.
	pods map[string]*corev1.Pod
}

// observe looks for the pods at both ends of each flow: in the API, and for those that are gone, in their own flows.
func (s *session) observe(ctx context.Context, filters []string) (*observed, error) {
	all, err := s.gatherFlows(ctx, append(slices.Clone(filters), "--show-labels"))
	if err != nil {
		return nil, err
	}
	o := &observed{report: all, pods: map[string]*corev1.Pod{}}
	addLive := func(pod *corev1.Pod) { o.pods[pod.Namespace+"/"+pod.Name] = pod }
	if err := s.cluster.eachPod(ctx, s.selection.namespace, "", addLive); err != nil {
		return nil, err
	}
	for i := range all.Items {
		o.addGone(&all.Items[i].Flow)
	}
	for _, namespace := range o.namespacesOfUnknownPeers() {
		// A peer that stays unknown is reported wherever it matters.
		_ = s.cluster.eachPod(ctx, namespace, "", addLive)
	}
	for _, namespace := range o.namespacesOfUnknownPeers() {
		q := question[[]nodeapi.Flow]{what: "the peers' labels", args: []string{"flows", "--show-labels"}}
		for _, r := range ask(ctx, &s.asker, everyAgent(s.plan.agents, &selection{namespace: namespace}), q) {
			for i := range r.answer {
				o.addGone(&r.answer[i])
			}
		}
	}
	return o, ctx.Err()
}

func (o *observed) addGone(f *nodeapi.Flow) {
	if f.Verdict != nodeapi.Lost && o.pods[f.String()] == nil {
		o.pods[f.String()] = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: f.Namespace, Name: f.Pod, Labels: f.Labels}}
	}
}

func (o *observed) namespacesOfUnknownPeers() []string {
	namespaces := map[string]bool{}
	for i := range o.Items {
		f := &o.Items[i]
		if namespace, _, isPod := strings.Cut(f.PeerPod, "/"); isPod && o.pods[f.PeerPod] == nil {
			namespaces[namespace] = true
		}
	}
	return slices.Sorted(maps.Keys(namespaces))
}

// withPods gives one of the flows its pods. It is not for a count of lost QPs.
func (o *observed) withPods(f *flow) workload.Flow {
	own, other := o.pods[f.String()], o.pods[f.PeerPod]
	if f.Network == "" {
		f.Network = netpolicy.NetworkOf(own, f.Interface)
	}
	// A pod that is younger than the flow has only got the peer's address since.
	if f.PeerInferred && other != nil && other.CreationTimestamp.After(f.Last.Add(clockSlack)) {
		other, f.PeerPod = nil, "that had "+f.Peer
	}
	return workload.Flow{Flow: &f.Flow, Own: own, Other: other, PeerIP: f.PeerIP}
}

// flows leaves out containers that are no pods, and the counts of lost QPs.
func (o *observed) flows() (all []workload.Flow) {
	for i := range o.Items {
		if f := &o.Items[i]; f.Verdict != nodeapi.Lost && f.Namespace != "" {
			all = append(all, o.withPods(f))
		}
	}
	return all
}

// gaps say what the flows are known to lack.
func (o *observed) gaps() (lines []string) {
	lost := map[string]uint64{}
	for i := range o.Items {
		if f := &o.Items[i]; f.Verdict == nodeapi.Lost {
			lost[f.Rule] += f.QPs
		}
	}
	for _, why := range slices.Sorted(maps.Keys(lost)) {
		lines = append(lines, fmt.Sprintf("the flows are not whole, and lack at least %d QPs: %s", lost[why], why))
	}
	if o.hasDEVX {
		lines = append(lines, view.DEVXNote)
	}
	return lines
}

// observeAll is for an answer that would be wrong without some node's flows.
func (s *session) observeAll(ctx context.Context, filters []string) (*observed, error) {
	o, err := s.observe(ctx, filters)
	if err != nil {
		return nil, err
	}
	if err := o.incomplete(); err != nil {
		return nil, err
	}
	for _, gap := range o.gaps() {
		s.note("%s", gap)
	}
	if !slices.ContainsFunc(o.Items, func(f flow) bool { return f.HasPassed() }) {
		return nil, errors.New("no flow is known of these pods: run the workload first, or check the namespace and --since")
	}
	return o, nil
}
