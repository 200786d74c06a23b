package kubectl

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func inTeam(pod string) nodeapi.Identity { return nodeapi.Identity{Namespace: "team", Pod: pod} }

func podAt(id nodeapi.Identity, ip string, pkey mad.PKey) nodeapi.Pod {
	address := netip.MustParseAddr(ip)
	return nodeapi.Pod{Identity: id, Scopes: []nodeapi.Scope{{Interface: "net1", Network: "rdma", PKey: pkey,
		Addresses: []nodeapi.Address{{IP: address, GID: mad.GIDFromIP(address)}}}}}
}

// crowd counts the commands under way. The first wait for each other, so that the most is reached whatever the timing.
type crowd struct {
	size int
	full chan struct{}

	mu        sync.Mutex
	now, most int
}

func (c *crowd) pass(ctx context.Context) {
	c.mu.Lock()
	c.now++
	if c.now == c.size && c.most < c.size {
		close(c.full)
	}
	c.most = max(c.most, c.now)
	c.mu.Unlock()
	select {
	case <-c.full:
		time.Sleep(5 * time.Millisecond) // an asker without a bound would now come with more
	case <-ctx.Done():
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.now--
}

func TestFiveHundredAgents(t *testing.T) {
	const agents, parallel = 500, 24
	s, under := &standIn{t: t}, &crowd{size: parallel, full: make(chan struct{})}
	dead := map[string]string{}
	for i := range agents {
		node := fmt.Sprintf("node-%03d", i)
		agent := s.addAgent(node)
		dead[node] = map[int]string{30: "no answer in 5s", 31: "no route to host", 32: "is not running", 33: "start the agent", 34: "cannot be read"}[i%100]
		if dead[node] == "is not running" {
			agent.Status = corev1.PodStatus{}
		}
	}
	s.program = func(ctx context.Context, node string, _ []string) output {
		switch dead[node] {
		case "no answer in 5s":
			<-ctx.Done()
			return output{}
		case "no route to host":
			return output{refusal: "error dialing backend: no route to host"}
		case "start the agent":
			return output{stderr: "rdma-cm-plugin: no agent answers on /run/agent.sock: start the agent\n", status: 1}
		case "cannot be read":
			return output{stdout: "nonsense"}
		}
		under.pass(ctx)
		return output{stdout: []nodeapi.Pod{podAt(inTeam("on-"+node), "192.0.2.1", 0x8001)}}
	}

	out, notes, err := s.kubectl(fmt.Sprint("pods -A -o json --timeout 5s --parallel ", parallel))
	Fails(t, err, "25 of 500 nodes did not answer", "node-030, node-130, node-230, node-330, node-430: no answer in 5s")
	Contains(t, notes, "asking for pods: ", " of 500 done")
	Equal(t, "the most commands under way", under.most, parallel)
	var got report[pod]
	OK(t, json.Unmarshal([]byte(out), &got))
	Equal(t, "pods and silent nodes", [2]int{len(got.Items), len(got.Unanswered)}, [2]int{475, 25})
	for _, p := range got.Items {
		Equal(t, "the pod's node", p.Pod.Pod+dead[p.Node], "on-"+p.Node)
	}
	for _, u := range got.Unanswered {
		Contains(t, u.Error, dead[u.Node])
	}
}

// threeNodes has a and x on node-1, b on node-2, and on node-3 another tenant's pod with b's address.
func threeNodes(t *testing.T, answers map[string]any) *standIn {
	s := &standIn{t: t}
	for _, node := range []string{"node-1", "node-2", "node-3"} {
		s.addAgent(node)
	}
	job := map[string]string{"job": "train"}
	s.addPod("a", "node-1", job)
	s.addPod("b", "node-2", job)
	s.addPod("x", "node-1", nil)
	s.addPod("no-rdma", "node-4", nil)
	s.addPod("impostor", "node-5", map[string]string{"app.kubernetes.io/name": "rdma-cm-plugin"})
	all := map[string]any{
		"node-1 pods": []nodeapi.Pod{podAt(inTeam("a"), "192.0.2.1", 0x8001), podAt(inTeam("x"), "192.0.2.9", 0x8001)},
		"node-2 pods": []nodeapi.Pod{podAt(inTeam("b"), "192.0.2.2", 0x8001)},
		"node-3 pods": []nodeapi.Pod{podAt(nodeapi.Identity{Namespace: "other", Pod: "c"}, "192.0.2.2", 0x8002)},
	}
	maps.Copy(all, answers)
	s.program = func(_ context.Context, pod string, command []string) output {
		switch answer := all[pod+" "+command[1]].(type) {
		case output:
			return answer
		case nil:
			if command[1] == "describe" {
				return output{stderr: "rdma-cm-plugin: no connection has ID " + command[len(command)-1], status: 1}
			}
			return output{stdout: []int{}}
		default:
			return output{stdout: answer}
		}
	}
	return s
}

func TestOnlyTheRightAgentsAreAsked(t *testing.T) {
	s := threeNodes(t, nil)
	const qps, why = ": qps --output=json", ": why --output=json"
	for line, want := range map[string][]string{
		"qps a --state err":      {"node-1" + qps + " --pod=team/a --state=err"},
		"qps -n other team/b":    {"node-2" + qps + " --pod=team/b"},
		"qps pod/a x":            {"node-1" + qps + " --namespace=team"},
		"qps -l job=train":       {"node-1" + qps + " --pod=team/a", "node-2" + qps + " --pod=team/b"},
		"qps":                    {"node-1" + qps + " --namespace=team", "node-2" + qps + " --pod=team/b"},
		"qps -A":                 {"node-1" + qps, "node-2" + qps, "node-3" + qps},
		"qps -A --node node-3":   {"node-3" + qps},
		"why deleted --since 1h": {"node-1" + why + " --pod=team/deleted --since=1h", "node-2" + why + " --pod=team/deleted --since=1h", "node-3" + why + " --pod=team/deleted --since=1h"},
	} {
		s.must(line)
		Equal(t, line, s.ran(), want)
	}
	Equal(t, "a pod that is not selected shows", strings.Contains(s.must("pods -l job=train"), "team/x"), false)
	_, notes, _ := s.kubectl("pods -l job=typo")
	Contains(t, notes, "no pod with RDMA matches in the namespace team")
	for line, want := range map[string]string{"qps deleted": "not found", "qps no-rdma": "node-4: no agent is scheduled there", "qps a -A": "not both",
		"qps --parallel 0": "1 to 256", "qps -o yaml": "table or json", "qps one/a two/b": "one namespace", "qps -A --node typo": "has no agent",
		"qps --agent-namespace team": "install the chart", "describe xyz": "is not an ID", "capture -l job=train -w unused": "of one pod"} {
		_, _, err := s.kubectl(line)
		Fails(t, err, want)
	}
}

func TestPeersAreNamedWithinTheirPartition(t *testing.T) {
	connTo := func(remote string) nodeapi.Conn {
		return nodeapi.Conn{Identity: inTeam("a"), Interface: "net1", PKey: 0x8001, Remote: remote}
	}
	names := func(s *standIn) (all []string) {
		var got report[conn]
		OK(t, json.Unmarshal([]byte(s.must("conns a -o json --parallel 1")), &got))
		for _, c := range got.Items {
			all = append(all, c.PeerPod)
		}
		return all
	}
	s := threeNodes(t, map[string]any{"node-1 conns": []nodeapi.Conn{connTo("192.0.2.2:1"), connTo("192.0.2.9:1")}})
	Equal(t, "the peers", names(s), []string{"team/b", "team/x"})
	Equal(t, "a node was asked after all were found", slices.Contains(s.ran(), "node-3: pods --output=json"), false)

	s = threeNodes(t, map[string]any{"node-1 conns": []nodeapi.Conn{connTo("192.0.2.2:1"), connTo("198.51.100.1:4420")}, "node-2 pods": []nodeapi.Pod{}})
	Equal(t, "peers in another partition, and outside the cluster", names(s), []string{"other/c (in 0x8002)", ""})
}

func TestBothEndsTogether(t *testing.T) {
	now := time.Now()
	ours := nodeapi.Failure{Time: now, Identity: inTeam("a"), Interface: "net1", ID: "0000002a", PKey: 0x8001, Local: "192.0.2.1:50000", Peer: "192.0.2.2:1",
		Reason: "the peer's policy denies it", Count: 1}
	theirs := nodeapi.Failure{Time: now, Identity: inTeam("b"), RemoteID: "0000002a", PKey: 0x8001, Local: "192.0.2.2:1", Peer: "192.0.2.1:50000",
		Reason: "denied by rule 7\x1b", Count: 1}
	another, repeated, earlier := theirs, theirs, theirs
	another.RemoteID, another.Reason = "0000002b", "about another connection"
	repeated.RemoteID, repeated.Count = "0000002c", 3
	earlier.RemoteID, earlier.Count, earlier.Time = "0000002c", 3, now.Add(-time.Minute)
	with := func(peers ...nodeapi.Failure) *standIn {
		return threeNodes(t, map[string]any{"node-1 why": []nodeapi.Failure{ours}, "node-2 why": peers,
			"node-1 describe": nodeapi.Description{Conn: nodeapi.Conn{ID: ours.ID, Identity: ours.Identity, PKey: ours.PKey, Local: ours.Local, Remote: ours.Peer},
				Attributes: cm.Connection{Primary: cm.Route{Path: cm.Path{PKey: ours.PKey}}}, Outcome: ours.Reason}})
	}
	const both = `  its other end: denied by rule 7\x1b`
	Contains(t, with(another, theirs).must("why a"), ours.Reason, both, "team/b")
	Contains(t, with(another, theirs).must("describe 2a"), ours.Reason, both, "node-1")
	Equal(t, "the lines when both ends are selected", strings.Count(with(theirs).must("why"), "\n"), 3)
	peerGone := threeNodes(t, map[string]any{"node-1 why": []nodeapi.Failure{ours}, "node-2 why": []nodeapi.Failure{theirs}, "node-2 pods": []int{}, "node-3 pods": []int{}})
	Contains(t, peerGone.must("why a"), both, "team/b")
	Contains(t, with(repeated).must("why a"), "probably its other end")
	Equal(t, "an other end that does not fit shows", strings.Contains(with(another, earlier).must("why a"), "other end"), false)
}

func TestDoctorAndTop(t *testing.T) {
	s := threeNodes(t, map[string]any{
		"node-1 doctor": output{status: 1, stdout: []nodeapi.Finding{{Level: nodeapi.OK, Check: "agent"}, {Level: nodeapi.Fail, Check: "team/x net1", Detail: "the link is down"}}},
		"node-1 top":    []nodeapi.Rate{{Identity: inTeam("a"), Counted: true, SentBytes: 125e6, Errors: 2}},
		"node-2 top":    []nodeapi.Rate{{Identity: inTeam("b"), Counted: true, SentBytes: 125e8}},
		"node-3 top":    output{stderr: `rdma-cm-plugin: unknown command "top" for "rdma-cm-plugin"`, status: 1}})
	out, _, err := s.kubectl("doctor -A")
	Fails(t, err, "a check has failed")
	Equal(t, "what is wrong", strings.Join(strings.Fields(out), " "), "node-1 FAIL team/x net1 the link is down")
	Contains(t, s.must("doctor a"), "ok")

	out, _, err = s.kubectl("top -A")
	Fails(t, err, "node-3: its release is older than this plugin")
	Contains(t, strings.Join(strings.Fields(out), " "), "1 of 3 nodes did not answer", "NOTE node-2 team/b 100.0 Gbit/s")
	Contains(t, strings.Join(strings.Fields(s.must("top --sort errors")), " "), "NOTE node-1 team/a 1.0 Gbit/s")
}

func TestTenantAsksItsOwnPods(t *testing.T) {
	noProgram := output{refusal: `exec: "` + podProgram + `": stat ` + podProgram + ": no such file or directory"}
	s := threeNodes(t, map[string]any{"no-rdma pods": noProgram, "impostor pods": noProgram,
		"a pods": []nodeapi.Pod{podAt(inTeam("a"), "192.0.2.1", 0x8001), podAt(inTeam("claimed"), "192.0.2.2", 0x8001)}})
	s.isTenant = true
	out := s.must("pods")
	Equal(t, "its own, and one that it claims", [2]bool{strings.Contains(out, "team/a"), strings.Contains(out, "claimed")}, [2]bool{true, false})
	for line, want := range map[string]string{"pods no-rdma": "probably no RDMA", "why deleted": "only the agents remember", "pods -A": "forbidden"} {
		_, _, err := s.kubectl(line)
		Fails(t, err, want)
	}
}

func FuzzPodArguments(f *testing.F) {
	f.Add("team/a pod/b c")
	f.Fuzz(func(t *testing.T, line string) {
		names, namespace, err := parsePods(strings.Fields(line), "team")
		if err == nil && (namespace == "" || strings.Contains(namespace+strings.Join(names, ""), "/") || slices.Contains(names, "")) {
			t.Errorf("%q gave %q in %q", line, names, namespace)
		}
	})
}
