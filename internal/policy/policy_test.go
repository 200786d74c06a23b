package policy

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

const sample = `{"default": "deny", "partitions": [{"pkey": 1, "addresses": ["192.0.2.0/24", "fe80::/64"]}], "rules": [
	{"action": "deny", "direction": "in", "ports": [22, "30-39"]}, {"action": "allow", "peers": ["192.0.2.0/25", "fe80::7"], "namespaces": ["a"]}]}`

func TestVerdicts(t *testing.T) {
	p, err := Parse([]byte(sample))
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		direction       Direction
		namespace, peer string
		port            uint16
		want            string
	}{
		{In, "a", "192.0.2.1", 39, "rule 1"}, {In, "a", "192.0.2.1", 40, ""}, {Out, "a", "fe80::7", 22, ""}, {Out, "b", "192.0.2.1", 1, "the default"},
		{Out, "a", "192.0.2.128", 1, "the default"}, {Out, "a", "198.51.100.1", 1, "the address ranges of partition 0x8001"},
	} {
		r := Request{Direction: c.direction, Namespace: c.namespace, PKey: 0x8001, ServiceID: mad.SpaceUDP.Service(c.port), GID: mad.GIDFromIP(netip.MustParseAddr(c.peer))}
		if got := NewJudge(p).Decide(&r); (got.Action == Deny) != (c.want != "") || c.want != "" && got.By() != c.want {
			t.Errorf("%+v: %+v", c, got)
		}
	}
	for bad, want := range map[string]string{`{"rules": [{"action": "deny", "peer": []}]}`: `"peer"`, `{"rules": [{}]}`: "rule 1", `{"default": "no"}`: "default",
		`{"rules": [{"ports": ["9-1"]}]}`: "9-1", `{"rules": [{"peers": ["::ffff:192.0.2.0/120"]}]}`: "192.0.2.0/24", `{"partitions": [{"pkey": "1"}]}`: "ambiguous",
		`{"rules": [{"action": "allow", "peers": []}]}`: "empty", `{"rules": [{"action": "deny", "peers": [null]}]}`: "empty"} {
		if _, err := Parse([]byte(bad)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: %v", bad, err)
		}
	}
}

// A policy goes from the CNI plugin to the agent, and into a record, as JSON.
func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Fuzz(func(t *testing.T, b []byte) {
		if p, err := Parse(b); err == nil {
			first, _ := json.Marshal(p)
			back, err := Parse(first)
			if second, _ := json.Marshal(back); err != nil || !bytes.Equal(first, second) {
				t.Errorf("%s came back as %s: %v", first, second, err)
			}
		}
	})
}

func TestStoredPolicyOpensWithARuleThatCannotMatch(t *testing.T) {
	p, err := ParseStored([]byte(`{"rules": [{"action": "deny", "namespaces": ["*"]}]}`))
	if err != nil || len(p.Rules) != 1 {
		t.Errorf("%+v, %v", p, err)
	}
}

// decideByReading is the policy as docs/policy.md words it.
func decideByReading(p *Policy, r *Request) Verdict {
	within := func(peers []Peers) bool {
		return peers == nil || slices.ContainsFunc(peers, func(p Peers) bool { return p.Contains(r.GID.IP()) || p.Contains(r.IP) })
	}
	for _, part := range p.Partitions {
		if !r.Default && part.PKey.Partition() == r.PKey.Partition() && !within(part.Addresses) {
			return Verdict{Action: Deny, Partition: r.PKey}
		}
	}
	for i, rule := range p.Rules {
		if rule.Mismatch(r) == "" {
			return Verdict{Action: rule.Action, Rule: i + 1}
		}
	}
	return Verdict{Action: p.Default}
}

func TestIndexAgreesWithReading(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 1))
	address := func() netip.Addr {
		// Both ends of each family's range are among these.
		raw := bytes.Repeat([]byte{byte(dice.IntN(2) * 255)}, 4+12*dice.IntN(2))
		raw[len(raw)-1] = byte(dice.IntN(16) * 17)
		ip, _ := netip.AddrFromSlice(raw)
		return ip
	}
	peers := func() (all []Peers) {
		for range dice.IntN(8) {
			ip := address()
			all = append(all, Peers{netip.PrefixFrom(ip, []int{ip.BitLen(), ip.BitLen(), ip.BitLen() - dice.IntN(7), dice.IntN(33)}[dice.IntN(31)/10])})
		}
		return all
	}
	port := func() uint16 { return uint16(dice.IntN(40) - 20) }
	for range 200 {
		p := &Policy{Default: Deny}
		for range dice.IntN(200) {
			from, to := port(), port()
			p.Rules = append(p.Rules, Rule{Action: []Action{Allow, Deny}[dice.IntN(2)], Direction: []Direction{"", In, Out}[dice.IntN(3)], Peers: peers(),
				Ports:      [][]PortRange{nil, {{min(from, to), max(from, to)}, {to, to}}, {{to, to}}}[min(dice.IntN(9), 2)],
				Namespaces: [][]string{nil, {"a"}, {"b", "c"}}[dice.IntN(3)]})
		}
		for range dice.IntN(3) {
			p.Partitions = append(p.Partitions, Partition{PKey: mad.PKey(1 + dice.IntN(3)), Addresses: peers()})
		}
		judge := NewJudge(p)
		for range 200 {
			r := Request{Direction: []Direction{In, Out}[dice.IntN(2)], Namespace: string(rune('a' + dice.IntN(4))), PKey: mad.PKey(0x8001 + dice.IntN(3)),
				ServiceID: []mad.ServiceID{1 << 50, mad.SpaceTCP.Service(port())}[min(dice.IntN(9), 1)], GID: mad.GIDFromIP(address()),
				IP: []netip.Addr{{}, address()}[dice.IntN(2)], Default: dice.IntN(4) == 0}
			if got, want := judge.Decide(&r), decideByReading(p, &r); got != want {
				t.Fatalf("%+v: got %+v, want %+v", r, got, want)
			}
		}
	}
}

func BenchmarkDecide(b *testing.B) {
	for _, rules := range []int{2, 200, 2000} {
		p := &Policy{}
		for i := range rules {
			p.Rules = append(p.Rules, Rule{Action: Deny, Peers: []Peers{{netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)}), 32)}}})
		}
		judge, r := NewJudge(p), Request{Direction: Out, GID: mad.GIDFromIP(netip.MustParseAddr("192.0.2.1"))}
		b.Run(fmt.Sprint(rules, " rules"), func(b *testing.B) {
			for b.Loop() {
				judge.Decide(&r)
			}
		})
	}
}
