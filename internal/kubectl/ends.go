package kubectl

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// failure is an entry of why, with what its other end had to say.
type failure struct {
	Node string `json:"node"`
	nodeapi.Failure
	// PeerNode is where the peer's pod is, if that is known.
	PeerNode string    `json:"peerNode,omitempty"`
	OtherEnd *otherEnd `json:"otherEnd,omitempty"`
}

type otherEnd struct {
	Node string `json:"node"`
	nodeapi.Failure
	// Inferred means that the two were matched by their addresses and times, and not by a connection's ID.
	Inferred bool `json:"inferred,omitempty"`
}

func peerOfFailure(f *failure) peer {
	return peerAt(f.Peer, f.PKey, f.Identity, f.Interface)
}

// clockSlack is how far apart two nodes' clocks may be, with the time that a message takes.
const clockSlack = 5 * time.Second

func shareID(a, b *nodeapi.Failure) bool {
	return a.ID != "" && a.ID == b.RemoteID || b.ID != "" && b.ID == a.RemoteID
}

// mayBeSame is for ends without an ID in common: an entry for repeated refusals has only
// the last one's, and the kernel's CM tells none.
func mayBeSame(ours, theirs *nodeapi.Failure) bool {
	apart := theirs.Time.Sub(ours.Time)
	switch {
	case ours.Peer != theirs.Local || ours.PKey.Partition() != theirs.PKey.Partition():
		return false
	case theirs.Count > 1:
		return apart > -clockSlack
	}
	return (ours.CM == nodeapi.Kernel || theirs.CM == nodeapi.Kernel) && apart.Abs() < clockSlack
}

// ends has failures by their own address and their peer's.
type ends map[[2]netip.Addr][]otherEnd

func (e ends) add(node string, f *nodeapi.Failure) {
	key := [2]netip.Addr{nodeapi.AddressIn(f.Local), nodeapi.AddressIn(f.Peer)}
	if key[0].IsValid() && key[1].IsValid() {
		e[key] = append(e[key], otherEnd{Node: node, Failure: *f})
	}
}

// otherEndOf is nil if none is known.
func (e ends) otherEndOf(f *nodeapi.Failure) *otherEnd {
	var nearest *otherEnd
	for _, end := range e[[2]netip.Addr{nodeapi.AddressIn(f.Peer), nodeapi.AddressIn(f.Local)}] {
		if shareID(f, &end.Failure) {
			return &end
		}
		if mayBeSame(f, &end.Failure) && (nearest == nil || end.Time.Sub(f.Time).Abs() < nearest.Time.Sub(f.Time).Abs()) {
			end.Inferred = true
			nearest = &end
		}
	}
	return nearest
}

// addOtherEnds names each failure's peer, and asks that pod's agent for its side of the story.
func (s *session) addOtherEnds(ctx context.Context, failures []failure) {
	known := ends{}
	for i := range failures {
		known.add(failures[i].Node, &failures[i].Failure)
	}
	// An agent's own name for a peer is from the time of the failure.
	names := namePeers(ctx, s, failures, peerOfFailure, func(f *failure, name string) { f.PeerPod = cmp.Or(f.PeerPod, name) })
	var lacking []*failure
	for i := range failures {
		f := &failures[i]
		if f.Local != "" && known.otherEndOf(&f.Failure) == nil {
			lacking = append(lacking, f)
		}
	}
	s.askOtherEnds(ctx, s.agentsOfPeers(lacking, names), known)
	for i := range failures {
		f := &failures[i]
		f.OtherEnd = known.otherEndOf(&f.Failure)
		if holders, _ := names.find(peerOfFailure(f)); len(holders) == 1 && holders[0].pod.String() == f.PeerPod {
			f.PeerNode = holders[0].node
		}
		// The address may be another pod's by now.
		if f.OtherEnd != nil {
			f.PeerPod, f.PeerNode = f.OtherEnd.String(), f.OtherEnd.Node
		}
	}
}

// agentsOfPeers are those that may know the other ends. If a peer's address is no pod's now, any agent may remember it.
func (s *session) agentsOfPeers(failures []*failure, names *directory) (targets []*target) {
	podsOn, ownAddresses, anyGone := map[string]map[string]bool{}, map[netip.Addr]bool{}, false
	for _, f := range failures {
		ownAddresses[nodeapi.AddressIn(f.Local)] = true
		holders, _ := names.find(peerOfFailure(f))
		anyGone = anyGone || len(holders) == 0
		for _, h := range holders {
			if podsOn[h.node] == nil {
				podsOn[h.node] = map[string]bool{}
			}
			podsOn[h.node][h.pod.String()] = true
		}
	}
	for _, agent := range s.plan.agents {
		switch {
		case s.silent[agent.node] || !s.namePeers:
		case anyGone:
			t := narrowed(agent, "", nil)
			if len(ownAddresses) == 1 {
				t.filter = []string{"--peer=" + nodeapi.AddressIn(failures[0].Local).String()}
			}
			targets = append(targets, t)
		case podsOn[agent.node] != nil:
			targets = append(targets, narrowed(agent, "", podsOn[agent.node]))
		}
	}
	return targets
}

func (s *session) askOtherEnds(ctx context.Context, agents []*target, known ends) {
	var silent []string
	for _, r := range ask(ctx, &s.asker, agents, question[[]nodeapi.Failure]{what: "the other ends", args: []string{"why"}}) {
		if r.err != nil {
			silent = append(silent, r.target.node)
			s.silent[r.target.node] = true
		}
		for i := range r.answer {
			known.add(r.target.node, &r.answer[i])
		}
	}
	if len(silent) > 0 {
		s.note("some other ends may be missing: %d nodes did not answer, such as %s", len(silent), silent[0])
	}
}

// withoutRepeats leaves out the failures that show as an earlier one's other end.
func withoutRepeats(failures []failure) []failure {
	type key struct {
		pod  nodeapi.Identity
		time int64
	}
	shown := map[key]bool{}
	return slices.DeleteFunc(slices.Clone(failures), func(f failure) bool {
		if shown[key{f.Identity, f.Time.UnixNano()}] {
			return true
		}
		if end := f.OtherEnd; end != nil {
			shown[key{end.Identity, end.Time.UnixNano()}] = true
		}
		return false
	})
}
