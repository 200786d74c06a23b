package kubectl

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// inCommon is a pod or a node that most failures have at one end.
type inCommon struct {
	// Pod is empty if it is the node. It is the address of a peer that is no known pod.
	Pod  string `json:"pod,omitempty"`
	Node string `json:"node,omitempty"`
	// It is in Pairs of the AllPairs pairs of pods that have failures between them.
	Pairs    int `json:"pairs"`
	AllPairs int `json:"allPairs"`
}

func (c *inCommon) String() string {
	suspect := "the node " + c.Node
	switch {
	case c.Pod != "" && c.Node != "":
		suspect = c.Pod + " on " + c.Node
	case c.Pod != "":
		suspect = c.Pod
	}
	return fmt.Sprintf("%d of the %d pairs of pods with failures have %s at one end; look there first", c.Pairs, c.AllPairs, suspect)
}

// isFault leaves out what a policy or an operator has ended, and what has no peer.
func isFault(f *nodeapi.Failure) bool {
	intended := []nodeapi.Cause{nodeapi.CauseDenied, nodeapi.CauseDeniedByPeer, nodeapi.CauseOperator}
	return f.Peer != "" && !slices.Contains(intended, f.Cause)
}

// findInCommon is nil unless one pod or node stands out. It counts pairs of pods, so that one pair's retries weigh nothing.
func findInCommon(failures []failure) *inCommon {
	pairs, nodeOf := map[[2]string]bool{}, map[string]string{}
	for i := range failures {
		f := &failures[i]
		if !isFault(&f.Failure) {
			continue
		}
		own, peer := f.String(), cmp.Or(f.PeerPod, nodeapi.HostIn(f.Peer))
		pairs[[2]string{min(own, peer), max(own, peer)}] = true
		nodeOf[own], nodeOf[peer] = f.Node, cmp.Or(nodeOf[peer], f.PeerNode)
	}

	byPod, byNode := map[string]int{}, map[string]int{}
	for pair := range pairs {
		countEnds(byPod, pair[0], pair[1])
		countEnds(byNode, nodeOf[pair[0]], nodeOf[pair[1]])
	}
	pod, node := standsOut(byPod, len(pairs)), standsOut(byNode, len(pairs))
	switch {
	case node != "" && byNode[node] > byPod[pod]:
		return &inCommon{Node: node, Pairs: byNode[node], AllPairs: len(pairs)}
	case pod != "":
		return &inCommon{Pod: pod, Node: nodeOf[pod], Pairs: byPod[pod], AllPairs: len(pairs)}
	}
	return nil
}

func countEnds(counts map[string]int, a, b string) {
	for _, end := range slices.Compact([]string{a, b}) {
		if end != "" {
			counts[end]++
		}
	}
}

// standsOut gives the name that has most of the pairs, and more than any other. Where there is no other, that says nothing.
func standsOut(counts map[string]int, pairs int) string {
	const leastPairs = 3
	names := slices.SortedFunc(maps.Keys(counts), func(a, b string) int { return counts[b] - counts[a] })
	if len(names) < 2 {
		return ""
	}
	most := counts[names[0]]
	if most < leastPairs || 2*most <= pairs || most == counts[names[1]] {
		return ""
	}
	return names[0]
}
