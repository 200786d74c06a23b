// Package generated makes random policies for property tests. Their addresses come from a few small
// ranges, so that rules overlap, and that a random peer is often at the edge of one.
package generated

import (
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

const rocePort = 4791

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func some[T any](r *rand.Rand, most int, one func() T) (all []T) {
	for range r.IntN(most + 1) {
		all = append(all, one())
	}
	return all
}

// Address is never one of 192.0.2.0/24 or 2001:db8::/64, which the tests' own pods have.
func Address(r *rand.Rand) netip.Addr {
	// The last ranges of IPv4 and of IPv6 are among them, since nothing follows those.
	base := pick(r, "198.51.100.0", "198.51.100.0", "255.255.255.240", "2001:db8:1::", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fff0")
	a := netip.MustParseAddr(base)
	for range r.IntN(16) {
		a = a.Next()
	}
	return a
}

func prefix(r *rand.Rand) netip.Prefix {
	a := Address(r)
	return netip.PrefixFrom(a, pick(r, a.BitLen(), a.BitLen()-1, a.BitLen()-2, a.BitLen()-3, a.BitLen()-8, 0)).Masked()
}

// Policy is one by address, for a pod in the namespace "default".
func Policy(r *rand.Rand) *policy.Policy {
	p := &policy.Policy{Default: pick(r, policy.Allow, policy.Allow, policy.Deny)}
	p.Rules = some(r, 6, func() policy.Rule {
		return policy.Rule{Action: pick(r, policy.Allow, policy.Deny), Direction: pick(r, "", "", policy.In, policy.Out),
			Peers:      append(some(r, 2, func() policy.Peers { return policy.Peers{Prefix: prefix(r)} }), policy.Peers{Prefix: prefix(r)}),
			Ports:      pick(r, nil, nil, nil, []policy.PortRange{{From: 4420, To: 4420}}, []policy.PortRange{{From: 4000, To: rocePort}}),
			Namespaces: pick(r, nil, nil, []string{"default"}, []string{"other"})}
	})
	return p
}

// Table is policy by label for one interface.
func Table(r *rand.Rand, pod nodeapi.Identity, ifName string) *labelpolicy.Table {
	const peers, sets = 24, 3
	networks := []nodeapi.NetworkName{"default/own", "default/other", "default/far"}
	t := &labelpolicy.Table{Version: labelpolicy.Version}
	for i := range peers {
		t.Peers = append(t.Peers, labelpolicy.Peer{Name: fmt.Sprint("default/peer-", i),
			Addresses: some(r, 2, func() labelpolicy.Address { return labelpolicy.Address{Network: pick(r, networks...), IP: Address(r)} }),
			Ports:     pick(r, nil, []labelpolicy.NamedPort{{Name: "roce", Protocol: labelpolicy.UDP, Number: rocePort}})})
	}
	for range sets {
		members := some(r, peers, func() labelpolicy.PeerIndex { return labelpolicy.PeerIndex(r.IntN(peers)) })
		t.PeerSets = append(t.PeerSets, labelpolicy.NewPeerSet(members))
	}
	restriction := func() *labelpolicy.Restriction {
		return pick(r, nil, &labelpolicy.Restriction{Rules: some(r, 4, func() labelpolicy.Rule { return rule(r, sets) })})
	}
	local := labelpolicy.Interface{Pod: pod, Name: ifName, Network: networks[0]}
	for i := range r.IntN(3) {
		t.Policies = append(t.Policies, labelpolicy.Policy{Name: fmt.Sprint("default/policy-", i), Networks: networks[:1+r.IntN(2)],
			Ingress: restriction(), Egress: restriction()})
		local.Policies = append(local.Policies, i)
	}
	t.Interfaces = []labelpolicy.Interface{local}
	return t
}

func rule(r *rand.Rand, sets int) labelpolicy.Rule {
	block := func() labelpolicy.Block {
		return labelpolicy.Block{CIDR: prefix(r), Except: some(r, 1, func() netip.Prefix { return prefix(r) })}
	}
	return labelpolicy.Rule{AnyPeer: r.IntN(8) == 0, PeerSets: some(r, 2, func() int { return r.IntN(sets) }), Blocks: some(r, 1, block),
		Ports: pick(r, nil, nil, nil,
			[]labelpolicy.PortRange{{Protocol: labelpolicy.TCP, First: 1, Last: 65535}},
			[]labelpolicy.PortRange{{Protocol: labelpolicy.UDP, First: rocePort, Last: rocePort}},
			[]labelpolicy.PortRange{{Protocol: labelpolicy.UDP, Name: "roce"}})}
}

// AllowsBare asks each policy's own evaluator what the docs say of a QP without a CM: both directions, on UDP port 4791.
func AllowsBare(byAddress *policy.Judge, byLabel *labelpolicy.Judge, pod nodeapi.Identity, ifName string, peer netip.Addr) bool {
	service := mad.SpaceUDP.Service(rocePort)
	for _, inbound := range []bool{false, true} {
		verdict := byAddress.Decide(&policy.Request{Direction: policy.DirectionOf(inbound), Namespace: pod.Namespace,
			PKey: mad.DefaultPKey, ServiceID: service, GID: mad.GIDFromIP(peer)})
		labels := byLabel.Decide(&labelpolicy.Request{Pod: pod, Interface: ifName, Inbound: inbound, Peer: peer, ServiceID: service})
		if verdict.Action == policy.Deny || !labels.Allowed {
			return false
		}
	}
	return true
}
