package kubectl

import (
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
	PeerPod  string    `json:"peerPod,omitempty"`
	OtherEnd *otherEnd `json:"otherEnd,omitempty"`
}

type otherEnd struct {
	Node string `json:"node"`
	nodeapi.Failure
	// Inferred means that the two were matched by their addresses and times, and not by a connection's ID.
	Inferred bool `json:"inferred,omitempty"`
}

func peerOfFailure(f *nodeapi.Failure) peer {
	return peer{nodeapi.AddressIn(f.Peer), f.PKey, f.Identity, f.Interface}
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

// complete names each failure's peer, and asks that pod's agent for its side of the story.
func (s *session) complete(ctx context.Context, failures []failure) {
	known := ends{}
	var peers []peer
	for i := range failures {
		known.add(failures[i].Node, &failures[i].Failure)
		peers = append(peers, peerOfFailure(&failures[i].Failure))
	}
	names := s.findPeers(ctx, peers)
	wanted := map[string]map[string]bool{}
	for i := range failures {
		f := &failures[i]
		f.PeerPod = names.name(peers[i])
		if f.Local == "" || known.otherEndOf(&f.Failure) != nil {
			continue
		}
		holders, _ := names.find(peers[i])
		for _, h := range holders {
			if wanted[h.node] == nil {
				wanted[h.node] = map[string]bool{}
			}
			wanted[h.node][h.pod.String()] = true
		}
	}
	var targets []*target
	for _, agent := range s.plan.agents {
		if only := wanted[agent.node]; only != nil {
			targets = append(targets, narrowed(agent, "", only))
		}
	}
	for _, r := range ask(ctx, &s.asker, targets, question[[]nodeapi.Failure]{what: "the other ends", args: []string{"why"}}) {
		if r.err != nil {
			s.note("the other ends on %s are missing: %v", r.target.node, r.err)
		}
		for i := range r.answer {
			known.add(r.target.node, &r.answer[i])
		}
	}
	for i := range failures {
		f := &failures[i]
		f.OtherEnd = known.otherEndOf(&f.Failure)
		// The address may be another pod's by now.
		if f.OtherEnd != nil {
			f.PeerPod = f.OtherEnd.String()
		}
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
