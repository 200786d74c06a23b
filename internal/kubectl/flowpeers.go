package kubectl

import (
	"context"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// An agent names a flow's peer only with policy by label, and on InfiniBand only for a pod that some policy applies to.
// The rest are named by the flow at their other end, or failing that, by whoever has the address now.

// mirrors has flows by a name of their pod's interface, and their peer.
type mirrors map[[2]string][]*flow

// namesOf has each by which a flow's peer may know its pod.
func namesOf(f *flow) (names []string) {
	if f.Local.IsValid() {
		names = append(names, f.Local.String())
	}
	if f.LocalLID != 0 {
		names = append(names, f.LocalGID.String(), nodeapi.LIDName(f.LocalLID))
	}
	return names
}

func newMirrors(flows []flow) mirrors {
	m := mirrors{}
	for i := range flows {
		for _, name := range namesOf(&flows[i]) {
			key := [2]string{name, flows[i].Peer}
			m[key] = append(m[key], &flows[i])
		}
	}
	return m
}

// of gives the other end of a flow's last QP, or nil.
func (m mirrors) of(f *flow) (nearest *flow) {
	apart := func(other *flow) time.Duration { return other.Last.Sub(f.Last).Abs() }
	for _, name := range namesOf(f) {
		for _, other := range m[[2]string{f.Peer, name}] {
			sameNetwork := other.PKey.Partition() == f.PKey.Partition() && other.Network == f.Network
			sameTime := other.First.Before(f.Last.Add(nodeapi.FlowDelay)) && f.Last.Before(other.Last.Add(nodeapi.FlowDelay))
			if sameNetwork && sameTime && (nearest == nil || apart(other) < apart(nearest)) {
				nearest = other
			}
		}
	}
	return nearest
}

func (s *session) nameFlowPeers(ctx context.Context, flows []flow) {
	var unnamed []*flow
	for i := range flows {
		f := &flows[i]
		f.PeerIP = nodeapi.AddressIn(f.Peer)
		if f.PeerPod == "" && f.Peer != "" && f.Kind != nodeapi.Multicast {
			unnamed = append(unnamed, f)
		}
	}
	if len(unnamed) == 0 || !s.namePeers {
		return
	}

	others := newMirrors(flows)
	unnamed = slices.DeleteFunc(unnamed, func(f *flow) bool {
		other := others.of(f)
		if other != nil {
			f.PeerPod, f.PeerIP = other.String(), other.Local
		}
		return other != nil
	})
	peers := make([]peer, len(unnamed))
	for i, f := range unnamed {
		peers[i] = peerAt(f.Peer, f.PKey, f.Identity, f.Interface)
	}
	names := s.findPeers(ctx, peers)
	for i, f := range unnamed {
		f.PeerPod = names.name(peers[i])
		f.PeerInferred = f.PeerPod != ""
		if holders, _ := names.find(peers[i]); len(holders) == 1 {
			f.PeerIP = holders[0].ip
		}
	}
}
