package access

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/generated"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func onRoCE() Rules {
	link := &gsi.Link{Ethernet: true, Addresses: []gsi.Address{{GID: mad.GIDFromIP(ownIP), IP: ownIP}}}
	return Rules{Pod: nodeapi.Identity{Namespace: "default", Pod: "a", UID: "1"}, IfName: "net1", PKey: mad.DefaultPKey, Link: link}
}

func judgeOf(t *testing.T, text string) *policy.Judge {
	return policy.NewJudge(Must(policy.Parse(Must(yaml.YAMLToJSON([]byte(text)))(t)))(t))
}

func isAmong(open []netip.Prefix, ip netip.Addr) bool {
	gid := netip.AddrFrom16(ip.As16())
	return slices.ContainsFunc(open, func(p netip.Prefix) bool { return p.Contains(gid) })
}

func TestOpenRangesAgreeWithTheEvaluators(t *testing.T) {
	verdicts, shut := map[bool]int{}, 0
	for seed := range uint64(2000) {
		dice, r := rand.New(rand.NewPCG(seed, 0)), onRoCE()
		r.Agent = policy.NewJudge(generated.Policy(dice))
		r.Labels = labelpolicy.NewJudge(generated.Table(dice, r.Pod, r.IfName))
		open, isShut := r.OpenRanges(), r.ExplainShut() != ""
		if isShut {
			shut++
		}
		for range 30 {
			peer := generated.Address(dice)
			want := generated.AllowsBare(r.Agent, r.Labels, r.Pod, r.IfName, peer)
			verdicts[want]++
			hasRule := r.ExplainPeer(Peer{GID: mad.GIDFromIP(peer)}) != ""
			if isAmong(open, peer) != want || hasRule == want || (isShut && want) {
				t.Fatalf("seed %d: %v is allowed: %v; a rule denies it: %v; the pod is shut: %v; open are %v", seed, peer, want, hasRule, isShut, open)
			}
		}
		Equal(t, "whether the pod reaches itself", isAmong(open, ownIP), true)
	}
	if min(verdicts[true], verdicts[false]) < 5000 || shut == 0 {
		t.Fatalf("the policies are too alike: verdicts %v, shut %d", verdicts, shut)
	}
}

func TestWhoIsInARoCEPartition(t *testing.T) {
	const both = "partitions: [{pkey: 0x8001, addresses: [192.0.2.0/25]}, {pkey: 0x8002, addresses: [192.0.2.128/25]}]"
	const reused = "partitions: [{pkey: 0x8002, addresses: [192.0.2.0/24]}]"
	for name, c := range map[string]struct {
		pkey         mad.PKey
		hasVLAN      bool
		policy, peer string
		denial       string
	}{
		"a VLAN says":                    {0x8001, true, "default: allow", "192.0.2.200", ""},
		"nothing says":                   {0x8001, false, "default: allow", "192.0.2.2", "neither a VLAN nor addresses"},
		"a member by address":            {0x8001, false, both, "192.0.2.2", ""},
		"another's address":              {0x8001, true, both, "192.0.2.200", "the address ranges of partition 0x8001"},
		"from the default partition":     {0xffff, false, both, "192.0.2.200", "among the addresses of partition 0x8002"},
		"nobody's address":               {0xffff, false, both, "198.51.100.1", ""},
		"another VLAN reuses the subnet": {0x8001, true, reused, "192.0.2.2", ""},
		"a limited member":               {0x0001, true, both, "192.0.2.2", "limited member"},
		"a granted peer":                 {0x8001, false, "partitions: [{pkey: 0x8001, defaultPartitionPeers: [198.51.100.1]}]", "198.51.100.1", ""},
	} {
		t.Run(name, func(t *testing.T) {
			r, peer := onRoCE(), netip.MustParseAddr(c.peer)
			r.PKey, r.HasVLAN, r.Agent = c.pkey, c.hasVLAN, judgeOf(t, c.policy)
			Contains(t, r.ExplainPeer(Peer{GID: mad.GIDFromIP(peer)}), c.denial)
			Equal(t, "whether it is open", isAmong(r.OpenRanges(), peer), c.denial == "")
		})
	}
}

func TestABareQPNeedsBothDirectionsAndRoCEsPort(t *testing.T) {
	for rules, want := range map[string]bool{
		"{action: allow}":                                                 true,
		"{action: allow, ports: [4791]}":                                  true,
		"{action: allow, ports: [4420]}":                                  false,
		"{action: allow, direction: in}":                                  false,
		"{action: allow, direction: in}, {action: allow, direction: out}": true,
		"{action: deny, ports: [4420]}, {action: allow}":                  true,
	} {
		r := onRoCE()
		r.Network = judgeOf(t, "{default: deny, rules: ["+rules+"]}")
		Equal(t, rules, isAmong(r.OpenRanges(), otherIP), want)
	}
}

func TestAQuarantineLeavesNothingOpen(t *testing.T) {
	r := onRoCE()
	Equal(t, "the ranges before", r.OpenRanges()[0], Everything)
	r.IsQuarantined = true
	Equal(t, "the ranges", len(r.OpenRanges()), 0)
	Equal(t, "whether it applies to what exists", r.Disconnects(), true)
}
