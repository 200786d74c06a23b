package kubectl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

const (
	agentSelector, agentContainer = "app.kubernetes.io/name=rdma-cm-plugin", "agent"
	// usualAgentNamespace is tried by a user who may not list every namespace's pods.
	usualAgentNamespace = "kube-system"
	// The program is on an agent's PATH, and mounted in a pod that has RDMA.
	agentProgram, podProgram = "rdma-cm-plugin", "/opt/rdma-cm-plugin/rdma-cm-plugin"
)

// target is one place to ask: a node's agent, or a pod about itself.
type target struct {
	node string
	container
	inPod bool
	// unavailable says why it cannot be asked, if that is known beforehand.
	unavailable error
	// filter has the flags that narrow its answer.
	filter []string
	// only, unless nil, has the pods whose answers count, by namespace/name.
	only map[string]bool
}

func (t *target) wants(id nodeapi.Identity) bool { return t.only == nil || t.only[id.String()] }

func (t *target) command(args ...string) []string {
	if t.inPod {
		return append([]string{podProgram}, args...)
	}
	return append([]string{agentProgram}, args...)
}

// selection is what the user has asked about.
type selection struct {
	// namespace is empty for all of them.
	namespace string
	names     []string
	labels    string
	node      string
	// withGone includes pods that no longer exist, of which only the agents know.
	withGone bool
}

// plan is whom to ask.
type plan struct {
	targets []*target
	// agents has every node's, without a filter. It is empty for a user who may not ask them.
	agents []*target
}

// isAgent takes more than the label, which any tenant could give a pod, to feed us its own answers.
func isAgent(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOf(pod)
	return owner != nil && owner.Kind == "DaemonSet" && pod.Spec.HostNetwork && pod.Spec.HostPID && pod.Spec.NodeName != ""
}

func isRunning(pod *corev1.Pod, container string) bool {
	return slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool { return s.Name == container && s.State.Running != nil })
}

var errNoAccess = errors.New("you may not exec into the agents' pods")

// findAgents has one for each node that has any. It fails with errNoAccess if the user cannot ask them.
func (c *cluster) findAgents(ctx context.Context, namespace string) ([]*target, error) {
	byNode := map[string]*target{}
	visit := func(pod *corev1.Pod) {
		if known := byNode[pod.Spec.NodeName]; !isAgent(pod) || known != nil && known.unavailable == nil {
			return
		}
		t := &target{node: pod.Spec.NodeName, container: container{pod.Namespace, pod.Name, agentContainer}}
		if !isRunning(pod, agentContainer) {
			t.unavailable = fmt.Errorf("its agent is not running; see kubectl -n %s describe pod %s", pod.Namespace, pod.Name)
		}
		byNode[t.node] = t
	}
	err := c.eachPod(ctx, namespace, agentSelector, visit)
	if apierrors.IsForbidden(err) && namespace == "" {
		err = c.eachPod(ctx, usualAgentNamespace, agentSelector, visit)
	}
	agents := sortedByNode(byNode)
	switch {
	case apierrors.IsForbidden(err):
		return nil, errNoAccess
	case err != nil:
		return nil, fmt.Errorf("looking for the agents: %w", err)
	case len(agents) == 0:
		return nil, fmt.Errorf("no DaemonSet has pods with the label %s: install the chart, or give its namespace as --agent-namespace", agentSelector)
	}
	allowed, err := c.mayExec(ctx, agents[0].namespace)
	if err == nil && !allowed {
		err = errNoAccess
	}
	return agents, err
}

func sortedByNode(byNode map[string]*target) []*target {
	return slices.SortedFunc(maps.Values(byNode), func(a, b *target) int { return cmp.Compare(a.node, b.node) })
}

// podPlace is as much of a pod as it takes to ask about it.
type podPlace struct {
	container
	node    string
	running bool
}

func (p *podPlace) key() string { return p.namespace + "/" + p.pod }

// placeOf prefers a container that has a device, since without NRI only that one has the program.
func placeOf(pod *corev1.Pod) podPlace {
	hasDevice := func(c corev1.Container) bool {
		return slices.ContainsFunc(slices.Collect(maps.Keys(c.Resources.Limits)), func(r corev1.ResourceName) bool { return strings.Contains(string(r), "/") })
	}
	place := podPlace{container: container{namespace: pod.Namespace, pod: pod.Name}, node: pod.Spec.NodeName}
	if len(pod.Spec.Containers) > 0 {
		place.name = pod.Spec.Containers[max(slices.IndexFunc(pod.Spec.Containers, hasDevice), 0)].Name
	}
	place.running = isRunning(pod, place.name)
	return place
}

// findPods lists the selected pods that are on a node. gone has the names that no pod has.
func (c *cluster) findPods(ctx context.Context, s *selection) (pods []podPlace, gone []string, err error) {
	if len(s.names) == 0 {
		err = c.eachPod(ctx, s.namespace, s.labels, func(pod *corev1.Pod) {
			if pod.Spec.NodeName != "" && !pod.Spec.HostNetwork {
				pods = append(pods, placeOf(pod))
			}
		})
		return pods, nil, err
	}
	for _, name := range s.names {
		switch pod, err := c.pod(ctx, s.namespace, name); {
		case apierrors.IsNotFound(err) && s.withGone:
			gone = append(gone, name)
		case err != nil:
			return nil, nil, err
		case pod.Spec.NodeName == "":
			return nil, nil, fmt.Errorf("pod %s is on no node yet; kubectl describe pod says why", name)
		default:
			pods = append(pods, placeOf(pod))
		}
	}
	return pods, gone, nil
}

// makePlan asks the agents if the user may, and else the pods themselves.
func (c *cluster) makePlan(ctx context.Context, s *selection, agentNamespace string) (p plan, err error) {
	p.agents, err = c.findAgents(ctx, agentNamespace)
	switch {
	case errors.Is(err, errNoAccess):
		p.agents = nil
		p.targets, err = c.podsThemselves(ctx, s)
	case err == nil:
		p.targets, err = c.agentsOf(ctx, s, p.agents)
	}
	if err != nil {
		return p, err
	}
	p.targets = slices.DeleteFunc(p.targets, func(t *target) bool { return s.node != "" && t.node != s.node })
	if len(p.targets) == 0 && s.node != "" {
		return p, fmt.Errorf("node %q has no agent, or none of the pods", s.node)
	}
	return p, nil
}

func (c *cluster) podsThemselves(ctx context.Context, s *selection) (targets []*target, err error) {
	pods, gone, err := c.findPods(ctx, s)
	if err != nil {
		return nil, err
	}
	if len(gone) > 0 {
		return nil, fmt.Errorf("pod %s does not exist; only the agents remember pods that are gone, and %w", gone[0], errNoAccess)
	}
	for _, pod := range pods {
		t := &target{node: pod.node, container: pod.container, inPod: true, only: map[string]bool{pod.key(): true}}
		if !pod.running {
			t.unavailable = fmt.Errorf("it is not running, and %w", errNoAccess)
		}
		if pod.running || len(s.names) > 0 {
			targets = append(targets, t)
		}
	}
	return targets, nil
}

// everyAgent has each agent answer for a namespace, or for all.
func everyAgent(agents []*target, s *selection) (targets []*target) {
	var only map[string]bool
	for _, name := range s.names {
		if only == nil {
			only = map[string]bool{}
		}
		only[s.namespace+"/"+name] = true
	}
	for _, agent := range agents {
		targets = append(targets, narrowed(agent, s.namespace, only))
	}
	return targets
}

func narrowed(agent *target, namespace string, only map[string]bool) *target {
	t := *agent
	t.only = only
	if len(only) == 1 {
		t.filter = []string{"--pod=" + slices.Collect(maps.Keys(only))[0]}
	} else if namespace != "" {
		t.filter = []string{"--namespace=" + namespace}
	}
	return &t
}

func (c *cluster) agentsOf(ctx context.Context, s *selection, agents []*target) (targets []*target, err error) {
	if s.labels == "" && len(s.names) == 0 && (s.namespace == "" || s.withGone) {
		return everyAgent(agents, s), nil
	}
	pods, gone, err := c.findPods(ctx, s)
	if err != nil {
		return nil, err
	}
	if len(gone) > 0 {
		return everyAgent(agents, s), nil
	}
	onNode := map[string]map[string]bool{}
	for _, pod := range pods {
		if onNode[pod.node] == nil {
			onNode[pod.node] = map[string]bool{}
		}
		onNode[pod.node][pod.key()] = true
	}
	for _, agent := range agents {
		if only := onNode[agent.node]; only != nil {
			targets = append(targets, narrowed(agent, s.namespace, only))
			delete(onNode, agent.node)
		}
	}
	// Most clusters have nodes without RDMA, so only a pod that was named is missed on one.
	if len(s.names) > 0 {
		for _, node := range slices.Sorted(maps.Keys(onNode)) {
			targets = append(targets, &target{node: node, unavailable: errors.New("no agent is scheduled there")})
		}
	}
	return targets, nil
}
