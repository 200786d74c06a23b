// Package flowmap draws workloads and their flows. It asks nobody.
// Every name in it is a tenant's, and goes through safe as it comes in.
package flowmap

import (
	"cmp"
	"fmt"
	"image/color"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/workload"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// Input is what to draw.
type Input struct {
	// Scope names the namespaces, and Notes say what is missing.
	Scope  string
	Notes  []string
	Time   time.Time
	Flows  []workload.Flow
	Faults []Fault
}

// Fault is an entry of why. Other is nil unless the peer is a known pod.
type Fault struct {
	Own, Other *corev1.Pod
	Peer       string
	Count      int
}

// state is the worst that has happened between two ends. Each is worse than the one before.
type state uint8

const (
	silent state = iota
	allowed
	wouldDeny
	failed
	denied
	numStates
)

// states has how each is shown. The colours differ for the colour-blind too.
var states = [numStates]struct {
	name   string
	colour color.RGBA
}{
	silent:    {"no flow", color.RGBA{0xee, 0xf1, 0xf4, 0xff}},
	allowed:   {"allowed", color.RGBA{0x00, 0x72, 0xb2, 0xff}},
	wouldDeny: {"would-deny", color.RGBA{0xe6, 0x9f, 0x00, 0xff}},
	failed:    {"errors", color.RGBA{0x11, 0x11, 0x11, 0xff}},
	denied:    {"denied", color.RGBA{0xd5, 0x1e, 0x3c, 0xff}},
}

func (s state) String() string { return states[s].name }

// Colour is as CSS and DOT write it.
func (s state) Colour() string {
	c := states[s].colour
	return fmt.Sprintf("#%02x%02x%02x", c.R, c.G, c.B)
}

var stateOf = map[nodeapi.Verdict]state{nodeapi.Allowed: allowed, nodeapi.WouldDeny: wouldDeny, nodeapi.Denied: denied}

// group is a workload, or a peer that is no known pod. Only the first has pods and a namespace.
type group struct {
	Namespace, Name string
	// Selector is the workload's labels.
	Selector string
	pods     map[*corev1.Pod]bool
	// inside has the states between its own pods.
	inside map[[2]*corev1.Pod]state
	// worst is that of its edges, and edges counts them.
	worst state
	edges int
}

func (g *group) String() string { return path.Join(g.Namespace, g.Name) }

// Size says how many pods it has.
func (g *group) Size() string {
	if len(g.pods) == 0 {
		return "no known pod"
	}
	return counted(len(g.pods), "pod")
}

// safe leaves any name that Kubernetes allows as it is.
func safe(name string) string {
	const longest = 512
	return shortened(text.Safe(name), longest)
}

func counted(count int, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprint(count, " ", noun, "s")
}

func compareGroups(a, b *group) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Selector, b.Selector))
}

// edge is all that has one state between two groups.
type edge struct {
	edgeKey
	services map[string]bool
	// Both ends tell of a flow, so each has a count of its own.
	countAtFrom, countAtTo uint64
}

type edgeKey struct {
	From, To *group
	State    state
	// IsDialled means that From has dialled To. Else the edge has no direction.
	IsDialled bool
}

// Count is of QPs, or of failures.
func (e *edge) Count() uint64 { return max(e.countAtFrom, e.countAtTo) }

// Services has the first few.
func (e *edge) Services() string {
	const most = 3
	words := slices.Sorted(maps.Keys(e.services))
	if len(words) > most {
		words = append(words[:most], fmt.Sprint(len(words)-most, " more"))
	}
	return strings.Join(words, ", ")
}

// Label has any state but the good one too.
func (e *edge) Label() string {
	switch e.State {
	case allowed:
		return e.Services()
	case failed:
		return fmt.Sprint("errors: ", e.Count())
	default:
		return fmt.Sprint(e.State, ": ", e.Services())
	}
}

// Map is ready to be written.
type Map struct {
	scope string
	notes []string
	time  time.Time
	// groups are in the order of their names, and edges have the worst first.
	groups []*group
	edges  []*edge
}

// Summary says how much it has.
func (m *Map) Summary() string {
	var pods, workloads int
	for _, g := range m.groups {
		pods += len(g.pods)
		workloads += min(len(g.pods), 1)
	}
	return fmt.Sprintf("%s in %s, and %s", counted(pods, "pod"), counted(workloads, "workload"), counted(len(m.groups)-workloads, "other peer"))
}

// builder makes one Map.
type builder struct {
	groups  map[[3]string]*group
	groupOf map[*corev1.Pod]*group
	edges   map[edgeKey]*edge
}

// New leaves out a pod's flows with itself.
func New(in *Input) *Map {
	b := &builder{groups: map[[3]string]*group{}, groupOf: map[*corev1.Pod]*group{}, edges: map[edgeKey]*edge{}}
	for i := range in.Flows {
		f := &in.Flows[i]
		if s := stateOf[f.Verdict]; s != silent && !f.IsWithItself() {
			e := b.add(f.Own, f.Other, cmp.Or(f.PeerPod, f.Peer), s, policy.Direction(f.Direction), f.QPs)
			e.services[safe(view.ServiceName(f.Flow))] = true
		}
	}
	for _, f := range in.Faults {
		b.add(f.Own, f.Other, f.Peer, failed, "", uint64(max(f.Count, 1)))
	}

	m := &Map{scope: safe(in.Scope), time: in.Time, groups: slices.SortedFunc(maps.Values(b.groups), compareGroups)}
	m.edges = slices.SortedFunc(maps.Values(b.edges), func(x, y *edge) int {
		return cmp.Or(cmp.Compare(y.State, x.State), compareGroups(x.From, y.From), compareGroups(x.To, y.To), cmp.Compare(x.Label(), y.Label()))
	})
	for _, note := range in.Notes {
		m.notes = append(m.notes, safe(note))
	}
	return m
}

// add takes what one pod has said of a peer. other is nil unless that is a known pod.
func (b *builder) add(own, other *corev1.Pod, peer string, s state, direction policy.Direction, count uint64) *edge {
	near, far := b.workloadOf(own), b.groupOfPeer(other, peer)
	near.worst, far.worst = max(near.worst, s), max(far.worst, s)
	if near == far {
		pair := [2]*corev1.Pod{own, other}
		near.inside[pair] = max(near.inside[pair], s)
	}

	key := edgeKey{From: near, To: far, State: s, IsDialled: direction != ""}
	isAtTo := direction == policy.In || (direction == "" && compareGroups(near, far) > 0)
	if isAtTo {
		key.From, key.To = far, near
	}
	if b.edges[key] == nil {
		b.edges[key] = &edge{edgeKey: key, services: map[string]bool{}}
		near.edges++
		far.edges++
	}
	e := b.edges[key]
	if isAtTo {
		e.countAtTo += count
	} else {
		e.countAtFrom += count
	}
	return e
}

// workloadOf takes a pod without lasting labels for a workload of its own.
func (b *builder) workloadOf(pod *corev1.Pod) *group {
	if b.groupOf[pod] == nil {
		lasting := workload.LabelsOf(pod)
		g := b.group(pod.Namespace, cmp.Or(workload.NameOf(lasting), pod.Name), lasting.String())
		g.pods[pod], b.groupOf[pod] = true, g
	}
	return b.groupOf[pod]
}

func (b *builder) groupOfPeer(pod *corev1.Pod, name string) *group {
	if pod != nil {
		return b.workloadOf(pod)
	}
	return b.group("", name, "")
}

func (b *builder) group(namespace, name, selector string) *group {
	key := [3]string{namespace, name, selector}
	if b.groups[key] == nil {
		b.groups[key] = &group{Namespace: safe(namespace), Name: safe(name), Selector: safe(selector),
			pods: map[*corev1.Pod]bool{}, inside: map[[2]*corev1.Pod]state{}}
	}
	return b.groups[key]
}
