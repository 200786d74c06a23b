// Package workload groups pods by the labels that outlast them, and holds flows together with their pods. It asks nobody.
package workload

import (
	"cmp"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// Flow is one with the pods at its ends, which may have gone.
type Flow struct {
	*nodeapi.Flow
	Own *corev1.Pod
	// Other is nil unless the peer is a known pod. PeerIP is invalid if only its LID is known.
	Other  *corev1.Pod
	PeerIP netip.Addr
}

// IsWithItself reports a flow that no policy has a say in.
func (f *Flow) IsWithItself() bool {
	return f.Own == f.Other || (f.PeerIP.IsValid() && f.PeerIP == f.Local)
}

// Service is the one that policy takes the flow for.
func (f *Flow) Service() mad.ServiceID {
	if f.UsedCM {
		return f.ServiceID
	}
	return labelpolicy.RoCEService
}

// Directions has those in which policy must allow it.
func (f *Flow) Directions() []policy.Direction {
	if f.Direction == "" {
		return []policy.Direction{policy.In, policy.Out}
	}
	return []policy.Direction{policy.Direction(f.Direction)}
}

// nameKeys are the labels by which people and operators name a workload, in the order of a name's parts.
var nameKeys = []string{"app.kubernetes.io/name", "app", "k8s-app", "app.kubernetes.io/instance",
	"training.kubeflow.org/job-name", "jobset.sigs.k8s.io/jobset-name", "leaderworkerset.sigs.k8s.io/name", "ray.io/cluster", "volcano.sh/job-name",
	"app.kubernetes.io/component", "component", "role"}

// jobKeys are the last resort, since a Job's name often has its run in it.
var jobKeys = []string{"batch.kubernetes.io/job-name", "job-name"}

// passingKey matches the labels that differ from pod to pod, or from one rollout to the next.
var passingKey = regexp.MustCompile(`(?i)(^|[-_./])(hash|uid|id|index|rank|ordinal|revision|generation|version|attempt|chart|pod-name|timestamp)$`)

// LabelsOf has those of a pod that its successors will have too. It is empty if there are none.
func LabelsOf(pod *corev1.Pod) labels.Set {
	isNaming := func(key string) bool { return slices.Contains(nameKeys, key) }
	isOther := func(key string) bool { return !passingKey.MatchString(key) && !slices.Contains(jobKeys, key) }
	isJobs := func(key string) bool { return slices.Contains(jobKeys, key) }
	lasting := labels.Set{}
	for _, isWanted := range []func(string) bool{isNaming, isOther, isJobs} {
		for key, value := range pod.Labels {
			// A controller gives the next pod another name.
			isPodsName := value == pod.Name && metav1.GetControllerOf(pod) != nil
			if isWanted(key) && !isPodsName {
				lasting[key] = value
			}
		}
		if len(lasting) > 0 {
			break
		}
	}
	return lasting
}

// NameOf makes a short name of a workload's labels.
func NameOf(lasting labels.Set) string {
	keys := slices.Sorted(maps.Keys(lasting))
	slices.SortStableFunc(keys, func(a, b string) int { return slices.Index(nameKeys, a) - slices.Index(nameKeys, b) })
	var parts []string
	for _, key := range keys {
		if part := cmp.Or(lasting[key], key); !slices.Contains(parts, part) {
			parts = append(parts, part)
		}
	}
	return strings.Join(parts, "-")
}

var (
	rankKeys    = []string{"batch.kubernetes.io/job-completion-index", "apps.kubernetes.io/pod-index", "training.kubeflow.org/replica-index", "rank"}
	numberAtEnd = regexp.MustCompile(`-(\d+)$`)
)

// CompareRanks orders the pods of one workload: by the label or the end of the name that numbers them, and else by name.
func CompareRanks(a, b *corev1.Pod) int {
	return cmp.Or(cmp.Compare(rankOf(a), rankOf(b)), cmp.Compare(a.Name, b.Name))
}

// rankOf is -1 for a pod without a number.
func rankOf(pod *corev1.Pod) int {
	for _, key := range rankKeys {
		if rank, err := strconv.Atoi(pod.Labels[key]); err == nil {
			return rank
		}
	}
	if match := numberAtEnd.FindStringSubmatch(pod.Name); match != nil {
		rank, _ := strconv.Atoi(match[1]) // one that is too large comes last
		return rank
	}
	return -1
}
