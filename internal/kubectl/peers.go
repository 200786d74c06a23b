package kubectl

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// holder is an interface of a pod, which has some address now.
type holder struct {
	pod     nodeapi.Identity
	node    string
	pkey    mad.PKey
	network string
	// ip is the one that was asked for. If that was a GID or a LID, it is the interface's first.
	ip netip.Addr
}

// peer is an address as one of a pod's interfaces sees it.
type peer struct {
	// Either address or lid is zero.
	address netip.Addr
	lid     mad.LID
	pkey    mad.PKey
	from    nodeapi.Identity
	// fromInterface is empty if it is not known.
	fromInterface string
}

func peerAt(name string, pkey mad.PKey, from nodeapi.Identity, fromInterface string) peer {
	return peer{nodeapi.AddressIn(name), nodeapi.LIDIn(name), pkey, from, fromInterface}
}

// directory says which pods have an address. Tenants may use the same ones, so it can be several.
type directory struct {
	holders map[netip.Addr][]holder
	byLID   map[mad.LID][]holder
	// networks is by namespace/pod/interface.
	networks map[string]string
}

func newDirectory() *directory {
	return &directory{holders: map[netip.Addr][]holder{}, byLID: map[mad.LID][]holder{}, networks: map[string]string{}}
}

func (d *directory) add(r *reply[[]nodeapi.Pod]) {
	for _, pod := range r.answer {
		if !r.target.wants(pod.Identity) {
			continue
		}
		for _, s := range pod.Scopes {
			d.networks[pod.String()+"/"+s.Interface] = s.Network
			for _, a := range s.Addresses {
				h := holder{pod.Identity, r.target.node, s.PKey, s.Network, a.IP}
				if a.IP.IsValid() {
					d.holders[a.IP] = withHolder(d.holders[a.IP], h)
				}
				d.holders[a.GID.IP()] = withHolder(d.holders[a.GID.IP()], h)
				if s.LID != 0 {
					d.byLID[s.LID] = withHolder(d.byLID[s.LID], h)
				}
			}
		}
	}
}

// withHolder keeps one entry for an interface that has several addresses.
func withHolder(known []holder, h holder) []holder {
	isSame := func(other holder) bool {
		return other.pod == h.pod && other.pkey == h.pkey && other.network == h.network
	}
	if slices.ContainsFunc(known, isSame) {
		return known
	}
	return append(known, h)
}

// find narrows an address's holders by partition, network and namespace, as far as any is left.
// sure means that all three agree, so that no other node needs to be asked.
func (d *directory) find(p peer) (found []holder, sure bool) {
	network := d.networks[p.from.String()+"/"+p.fromInterface]
	found, sure = d.holders[p.address], true
	if p.lid != 0 {
		found = d.byLID[p.lid]
	}
	for _, differs := range []func(holder) bool{
		func(h holder) bool { return p.pkey != 0 && h.pkey.Partition() != p.pkey.Partition() },
		func(h holder) bool { return network != "" && h.network != network },
		func(h holder) bool { return h.pod.Namespace != p.from.Namespace },
	} {
		if left := slices.DeleteFunc(slices.Clone(found), differs); len(left) > 0 {
			found = left
		} else {
			sure = false
		}
	}
	return found, sure
}

// name is empty for an address that no pod is known to have.
func (d *directory) name(p peer) string {
	found, _ := d.find(p)
	var names []string
	for _, h := range found {
		name := h.pod.String()
		if p.pkey != 0 && h.pkey.Partition() != p.pkey.Partition() {
			name += fmt.Sprintf(" (in %v)", h.pkey)
		}
		names = append(names, name)
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), " or ")
}

// splitAgents has first those of the nodes that the plan asks anyway. A user without agents has only the plan's own pods.
func (p *plan) splitAgents() (near, far []*target) {
	if len(p.agents) == 0 {
		return p.targets, nil
	}
	asked := map[string]bool{}
	for _, t := range p.targets {
		asked[t.node] = true
	}
	for _, agent := range p.agents {
		if asked[agent.node] {
			near = append(near, agent)
		} else {
			far = append(far, agent)
		}
	}
	return near, far
}

// namePeers gives each item its peer's name.
func namePeers[T any](ctx context.Context, s *session, items []T, peerOf func(*T) peer, setName func(*T, string)) *directory {
	peers := make([]peer, len(items))
	for i := range items {
		peers[i] = peerOf(&items[i])
	}
	names := s.findPeers(ctx, peers)
	for i := range items {
		setName(&items[i], names.name(peers[i]))
	}
	return names
}

// findPeers asks for the pods of node after node, until it is sure of every peer.
func (s *session) findPeers(ctx context.Context, peers []peer) *directory {
	d := newDirectory()
	open := map[peer]bool{}
	for _, p := range peers {
		isHost := p.lid != 0 || (p.address.IsValid() && !p.address.IsMulticast())
		if isHost && s.namePeers {
			open[p] = true
		}
	}
	settle := func() bool {
		maps.DeleteFunc(open, func(p peer, _ bool) bool {
			_, sure := d.find(p)
			return sure
		})
		return len(open) == 0
	}
	if settle() {
		return d
	}
	near, far := s.plan.splitAgents()
	// A node that has just failed to answer would only cost another timeout.
	near = slices.DeleteFunc(slices.Clone(near), func(t *target) bool { return !t.inPod && s.silent[t.node] })
	q := question[[]nodeapi.Pod]{what: "the peers' names", args: []string{"pods"}}
	for _, r := range ask(ctx, &s.asker, near, q) {
		d.add(&r)
	}
	if settle() {
		return d
	}
	q.enough = func(r *reply[[]nodeapi.Pod]) bool {
		d.add(r)
		return settle()
	}
	replies := ask(ctx, &s.asker, far, q)
	silent := slices.DeleteFunc(replies, func(r reply[[]nodeapi.Pod]) bool { return r.err == nil })
	for _, r := range silent {
		s.silent[r.target.node] = true
	}
	if len(open) > 0 && len(silent) > 0 {
		s.note("some peers may lack their names: %d other nodes did not answer, such as %s", len(silent), silent[0].target.node)
	}
	return d
}
