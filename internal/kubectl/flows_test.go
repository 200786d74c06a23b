package kubectl

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
	corev1 "k8s.io/api/core/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/netpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var noon = time.Date(2026, 1, 31, 12, 0, 0, 0, time.UTC)

// bare is a flow without a CM.
func bare(pod, local, peer, peerPod string) nodeapi.Flow {
	return nodeapi.Flow{Identity: inTeam(pod), Network: "team/rdma", Interface: "net1", PKey: 0x8001, Local: netip.MustParseAddr(local), Peer: peer, PeerPod: peerPod,
		Kind: nodeapi.Connected, Verdict: nodeapi.Allowed, First: noon, Last: noon, QPs: 1}
}

func dialled(f nodeapi.Flow, direction string, port uint16) nodeapi.Flow {
	f.UsedCM, f.Direction, f.ServiceID = true, direction, mad.SpaceTCP.Service(port)
	return f
}

func labelled(f nodeapi.Flow, key, value string) nodeapi.Flow {
	f.Labels = map[string]string{key: value}
	return f
}

func flowsOf(t *testing.T, s *standIn, line string) (peers []string) {
	var got report[flow]
	OK(t, json.Unmarshal([]byte(s.must(line+" -o json")), &got))
	for _, f := range got.Items {
		peers = append(peers, fmt.Sprint(f.Pod, " ", f.PeerPod, " ", f.PeerIP, " ", f.PeerInferred))
	}
	return peers
}

func TestFlowsNameTheirPeers(t *testing.T) {
	onInfiniBand := func(pod, local string, lid, peer mad.LID, age time.Duration) nodeapi.Flow {
		f := bare(pod, local, nodeapi.LIDName(peer), "")
		f.LocalLID, f.First, f.Last = lid, noon.Add(-age), noon.Add(-age)
		return f
	}
	b := podAt(inTeam("b"), "192.0.2.2", 0x8001)
	b.Scopes[0].LID = 9
	s := threeNodes(t, map[string]any{"node-2 pods": []nodeapi.Pod{b},
		"node-1 flows": []nodeapi.Flow{onInfiniBand("a", "192.0.2.1", 1, 2, 0), onInfiniBand("x", "192.0.2.9", 3, 9, 0)},
		// Two pods have had the LID 2, one after the other.
		"node-2 flows": []nodeapi.Flow{onInfiniBand("earlier", "192.0.2.7", 2, 1, time.Hour), onInfiniBand("gone", "192.0.2.8", 2, 1, 0)}})
	Equal(t, "the peers", flowsOf(t, s, "flows"), []string{"a team/gone 192.0.2.8 false", "earlier  invalid IP false", "gone team/a 192.0.2.1 false", "x team/b 192.0.2.2 true"})
	s.must("flows a --denied --since 1h --name-peers=false")
	Equal(t, "the commands", s.ran(), []string{"node-1: flows --output=json --pod=team/a --since=1h --denied"})
}

func TestWatchShowsEachCountOnce(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	counted := func(peer string, qps uint64) nodeapi.Flow {
		f := bare("a", "192.0.2.1", peer, "team/b")
		f.QPs, f.Last = qps, time.Now()
		return f
	}
	rounds := make(chan output, 3)
	rounds <- output{stdout: []nodeapi.Flow{counted("192.0.2.2", 1), counted("192.0.2.3", 2)}}
	rounds <- output{stderr: "down", status: 1}
	rounds <- output{stdout: []nodeapi.Flow{counted("192.0.2.2", 1), counted("192.0.2.3", 5)}}
	s := threeNodes(t, nil)
	s.program = func(context.Context, string, []string) output {
		if len(rounds) == 0 {
			interrupt()
			return output{}
		}
		return <-rounds
	}

	out, notes, err := s.kubectlUntil(ctx, "flows a --watch -o json")
	OK(t, err)
	var counts []uint64
	for line := range strings.Lines(out) {
		var f flow
		OK(t, json.Unmarshal([]byte(line), &f))
		counts = append(counts, f.QPs)
	}
	Equal(t, "the counts", counts, []uint64{1, 2, 5})
	Contains(t, notes, "1 of 1 nodes did not answer", "down")

	_, _, err = threeNodes(t, map[string]any{"node-1 flows": output{refusal: "down"}}).kubectl("flows a --watch")
	Fails(t, err, "1 of 1 nodes did not answer")
}

func TestWatchCatchesUpWithANodeThatWasAway(t *testing.T) {
	minute := func(n int) time.Time { return noon.Add(time.Duration(n) * time.Minute) }
	a := absences{}
	for n, round := range []struct {
		missing  []unanswered
		nextFrom int
	}{
		{nil, 0},
		{[]unanswered{{Node: "a", Error: "down"}}, 1},
		{[]unanswered{{Node: "a", Error: "slow"}, {Node: "b"}}, 2},
		{[]unanswered{{Node: "b"}}, 1},
		{nil, 2},
		{nil, 5},
	} {
		Equal(t, fmt.Sprint("the start after round ", n), a.follow(round.missing, minute(n)), minute(round.nextFrom))
	}
}

// job has a and b talk without a CM, and a dial a deleted server and an outside one. x has been denied.
func job(t *testing.T) *standIn {
	denied := dialled(bare("x", "192.0.2.9", "192.0.2.3", "team/store-1"), "out", 4420)
	denied.Verdict = nodeapi.Denied
	return threeNodes(t, map[string]any{
		"node-1 flows": []nodeapi.Flow{bare("a", "192.0.2.1", "192.0.2.2", "team/b"), bare("a", "192.0.2.1", "192.0.2.1", "team/a"), denied,
			dialled(bare("a", "192.0.2.1", "192.0.2.3", "team/store-1"), "out", 4420), dialled(bare("a", "192.0.2.1", "198.51.100.5", ""), "out", 40001)},
		"node-2 flows": []nodeapi.Flow{bare("b", "192.0.2.2", "192.0.2.1", "team/a"),
			labelled(dialled(bare("store-1", "192.0.2.3", "192.0.2.1", "team/a"), "in", 4420), "app", "store")}})
}

func fileWith(t *testing.T, content string) string {
	path := t.TempDir() + "/policy.yaml"
	OK(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestSuggestAndCheck(t *testing.T) {
	s := job(t)
	suggested, notes, err := s.kubectl("policy suggest --audit")
	OK(t, err)
	Contains(t, notes, "allowed by address", "198.51.100.5")
	Equal(t, "the policies", suggested, string(Must(os.ReadFile("testdata/suggested.yaml"))(t)))
	check := func(content string) (string, error) {
		out, _, err := s.kubectl("policy check -f " + fileWith(t, content))
		return out, err
	}

	utf16 := Must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(suggested))(t)
	withOthers := "# a comment\n---\n{kind: ConfigMap}\n" + suggested + "---\n"
	for _, saved := range []string{suggested, "\ufeff" + strings.ReplaceAll(suggested, "\n", "\r\n"), utf16, withOthers, s.must("policy suggest -o json")} {
		Equal(t, "what is refused", Must(check(saved))(t), "")
	}
	out, err := check(strings.ReplaceAll(suggested, "4420", "4421"))
	Fails(t, err, "2 of 6 flows would be refused")
	Contains(t, out, "team/rdma-store: no ingress rule allows this peer on port 4420", "team/rdma-train: no egress rule")

	const denyAll = `{"apiVersion": "k8s.cni.cncf.io/v1beta1", "kind": "MultiNetworkPolicy", "metadata": {"name": "deny-all", "namespace": "team",
		"annotations": {"k8s.v1.cni.cncf.io/policy-for": "rdma"}}, "spec": {"podSelector": {}, "policyTypes": ["Ingress"]}}`
	Fails(t, Err(check(denyAll)), "3 of 6 flows")
	for _, p := range Must(parsePolicies([]byte(s.must("policy suggest"))))(t) {
		s.policies = append(s.policies, Must(p.MarshalJSON())(t))
	}
	Equal(t, "what it refuses beside the policies in force", Must(check(denyAll))(t), "")

	for content, want := range map[string]string{
		"default: deny": "no Kubernetes object", "": "no MultiNetworkPolicy", "a: [": "policy.yaml",
		strings.Replace(denyAll, `"rdma"`, `"rdam"`, 1):          `the network "rdam", which does not exist`,
		strings.Replace(denyAll, "podSelector", "podSelectr", 1): "not valid",
		strings.ReplaceAll(suggested, `"true"`, "ture"):          `write "true" or "false"`,
	} {
		Fails(t, Err(check(content)), want)
	}
}

func TestNoSuggestionFromPartOfTheFlows(t *testing.T) {
	refusal := func(answers map[string]any) (string, error) {
		out, notes, err := threeNodes(t, answers).kubectl("policy suggest")
		return out + notes, err
	}
	one := bare("a", "192.0.2.1", "192.0.2.2", "team/b")
	Fails(t, Err(refusal(nil)), "no flow is known")
	out, err := refusal(map[string]any{"node-1 flows": []nodeapi.Flow{one}, "node-2 flows": output{refusal: "down"}})
	Fails(t, err, "node-2: ", "down")
	Equal(t, "whether a policy is printed", strings.Contains(out, "kind:"), false)
	Fails(t, Err(refusal(map[string]any{"node-1 flows": []nodeapi.Flow{bare("a", "192.0.2.1", "192.0.2.9", "team/x")}})), "team/x has no label")
	Fails(t, Err(refusal(map[string]any{"node-1 flows": []nodeapi.Flow{bare("a", "192.0.2.1", "LID 77", "")}})), "nothing is known of the peer LID 77")
	out, _ = refusal(map[string]any{"node-1 flows": []nodeapi.Flow{one, {Identity: inTeam("a"), Verdict: nodeapi.Lost, QPs: 7, Rule: "too many"}}})
	Contains(t, out, "lack at least 7 QPs: too many")

	// b is younger than the flow, and so was not its peer.
	s := threeNodes(t, map[string]any{"node-1 flows": []nodeapi.Flow{bare("a", "192.0.2.1", "192.0.2.2", "")}})
	s.pods[slices.IndexFunc(s.pods, func(p corev1.Pod) bool { return p.Name == "b" })].CreationTimestamp.Time = noon.Add(time.Hour)
	_, _, err = s.kubectl("policy suggest")
	Fails(t, err, "nothing is known of the peer that had 192.0.2.2")
}

func FuzzPolicyFile(f *testing.F) {
	f.Add(Must(os.ReadFile("testdata/suggested.yaml"))(f))
	f.Add([]byte(`{"kind": "List", "items": [{"kind": "MultiNetworkPolicy"}]}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		policies, err := parsePolicies(content)
		Equal(t, "whether it has either policies or an error", len(policies) > 0, err == nil)
		_, _ = netpolicy.NewTrial(nil, policies, nil, []nodeapi.NetworkName{"team/rdma"})
	})
}

func TestMapIsWritten(t *testing.T) {
	s, path := job(t), t.TempDir()+"/map.dot"
	_, notes, err := s.kubectl("map -w " + path)
	OK(t, err)
	Contains(t, notes, "4 pods in 3 workloads, and 1 other peer")
	Contains(t, string(Must(os.ReadFile(path))(t)), "digraph", `team/train\n2 pods`, "denied: port 4420")
	Contains(t, s.must("map -w -"), "<!doctype html>")
}

func TestWhatFailuresHaveInCommon(t *testing.T) {
	// A pod's node is the first letter of its name.
	for pairs, want := range map[string]string{
		"a1-d1 b1-d1 c1-d1 d1-a1 a1-b1": "3 of the 4 pairs of pods with failures have team/d1 on d at one end",
		"a1-d1 b1-d2 c1-d3 a1-d4":       "4 of the 4 pairs of pods with failures have the node d at one end",
		"a1-b1 a1-b1 a1-b1 b1-a1":       "",
		"a1-b1 b1-c1 c1-d1 d1-a1":       "",
		"a1-a2 a3-a4 a5-a6":             "",
	} {
		var failures []failure
		for pair := range strings.FieldsSeq(pairs) {
			own, peer, _ := strings.Cut(pair, "-")
			failures = append(failures, failure{Node: own[:1], PeerNode: peer[:1], Failure: nodeapi.Failure{Identity: inTeam(own), Peer: "192.0.2.1", PeerPod: "team/" + peer}})
		}
		found := findInCommon(failures)
		Equal(t, pairs, found != nil, want != "")
		if found != nil {
			Contains(t, found.String(), want)
		}
	}

	failing := func(pod string) nodeapi.Failure {
		return nodeapi.Failure{Identity: inTeam(pod), PKey: 0x8001, Peer: "192.0.2.2", Cause: nodeapi.CauseQPError}
	}
	s := threeNodes(t, map[string]any{"node-1 why": []nodeapi.Failure{failing("a"), failing("x")}, "node-3 why": []nodeapi.Failure{failing("y")}})
	Contains(t, s.must("why"), "have team/b on node-2 at one end")
	_, notes, _ := threeNodes(t, nil).kubectl("why")
	Contains(t, notes, "no failure is known in the namespace team")
}

func TestChangesReachOnlyTheirPods(t *testing.T) {
	conn := nodeapi.Description{Conn: nodeapi.Conn{ID: "0000002a", Identity: inTeam("a"), PKey: 0x8001, Remote: "192.0.2.2:1"}}
	conn.Attributes.Primary.PKey = 0x8001
	s := threeNodes(t, map[string]any{"node-1 describe": conn, "node-1 disconnect": conn})
	Contains(t, s.must("disconnect 2a"), "disconnecting 0000002a from 192.0.2.2:1")
	Equal(t, "the disconnects", slices.DeleteFunc(s.ran(), func(c string) bool { return !strings.Contains(c, "disconnect") }),
		[]string{"node-1: disconnect --output=json --pod=team/a 0000002a"})
	s.must("stats a x --clear")
	Equal(t, "the clearings", s.ran(), []string{"node-1: stats --output=json --pod=team/a --clear", "node-1: stats --output=json --pod=team/x --clear"})

	other := conn
	other.Pod = "b"
	_, _, err := threeNodes(t, map[string]any{"node-1 describe": conn, "node-2 describe": other}).kubectl("disconnect 2a")
	Fails(t, err, "team/a and team/b both have")
}

// Each node has 8 pods with 32 flows each, and answers after 50 ms, for the time that an exec takes.
func BenchmarkFlowsOf500Nodes(b *testing.B) {
	const nodes, pods, peers = 500, 8, 32
	s, answers := &standIn{t: b}, map[string]json.RawMessage{}
	for n := range nodes {
		var flows []nodeapi.Flow
		for i := range pods * peers {
			own, other := n*pods+i/peers, (n*pods+1+i)%(nodes*pods)
			flows = append(flows, bare(fmt.Sprint("train-", own), fmt.Sprintf("10.0.%d.%d", own/256, own%256), fmt.Sprintf("10.0.%d.%d", other/256, other%256), fmt.Sprint("team/train-", other)))
			flows[i].Rule, flows[i].Process = "the default of the agent's policy", nodeapi.Process{PID: 4242, Command: "python"}
		}
		answers[s.addAgent(fmt.Sprint("node-", n)).Name] = Must(json.Marshal(flows))(b)
	}
	s.program = func(_ context.Context, node string, _ []string) output {
		time.Sleep(50 * time.Millisecond)
		return output{stdout: answers[node]}
	}
	for b.Loop() {
		Equal(b, "the lines", strings.Count(s.must("flows -A"), "\n"), 1+nodes*pods*peers)
	}
}
