package system

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func why(t *testing.T, n *testnet.Node, query string) []nodeapi.Failure {
	return Get[[]nodeapi.Failure](t, n, "why", query)
}

func TestEvidenceOutlivesTheAgentAndThePod(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t), Context(t)
	n := p.a.Node
	neighbour := Must(n.AddPod("neighbour", tenant, "192.0.2.3/24"))(t)
	closed, _ := p.connect(t)
	OK(t, closed.Disconnect(ctx))
	Fails(t, Err(dial(t, p.ca, ipB+":1")), "nothing listens")
	first := why(t, n, "")
	Equal(t, "the failure", fmt.Sprint(len(first), first[0].Cause, first[0].Interface), fmt.Sprint(1, nodeapi.CauseNoListener, "net1"))
	Emptied(t, n)
	story := func() string {
		return cli(t, n, "why", "-o", "json") + cli(t, n, "describe", first[0].ID) + cli(t, n, "describe", idOf(closed))
	}
	before := story()

	Eventually(t, "the failure is stored", func() bool { return len(Must(filepath.Glob(n.StateDir()+"/evidence/[^.]*"))(t)) > 0 })
	n.Stop(syscall.SIGKILL)
	OK(t, n.Start())
	Equal(t, "after a kill", story(), before)
	Contains(t, Must(p.a.Run(ctx, "why"))(t), "nothing listens on port 1")
	Equal(t, "the neighbour's view", Must(neighbour.Run(ctx, "why", "-o", "json"))(t), "[]\n")
	Fails(t, Err(neighbour.Run(ctx, "describe", first[0].ID)), "no connection has ID")

	Fails(t, Err(p.a.Run(ctx, "ping", ipB+":2")), "nothing listens")
	n.Stop(syscall.SIGTERM)
	OK(t, n.Start())
	Fails(t, Err(p.a.Run(ctx, "ping", ipB+":3")), "nothing listens")
	OK(t, p.ca.Close())
	Must(p.a.CNI("DEL", "net1", bridged))(t)
	Contains(t, cli(t, n, "why", "--pod", "a"), "port 1 ", "port 2 ", "port 3 ")
	Contains(t, cli(t, n, "describe", idOf(closed)), "closed in order", "net1 on no RDMA device")
	Equal(t, "failures in all, and in another partition", [2]int{len(why(t, n, "")), len(why(t, n, "pkey=0x8002"))}, [2]int{3, 0})

	successor := Must(n.AddPod("a", tenant, ipA+"/24"))(t)
	Equal(t, "a later pod of the name", Must(successor.Run(ctx, "why", "-o", "json"))(t), "[]\n")
}

func TestWhySinceAndWatch(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	n := p.a.Node
	Fails(t, Err(dial(t, p.ca, ipB+":1")), "nothing listens")
	watch := Start(t, n.NS, exec.Command(Binary(), "why", "--watch", "--socket", string(n.Agent)))
	watch.Await(t, "port 1 ")
	Fails(t, Err(dial(t, p.ca, ipB+":2")), "nothing listens")
	second := why(t, n, "")[1].Time.UTC().Format(time.RFC3339Nano)
	Equal(t, "since the second, an hour ago and now", [3]int{len(why(t, n, "since="+second)), len(why(t, n, "since=1h")), len(why(t, n, "since=0s"))}, [3]int{1, 2, 0})
	Fails(t, Err(p.a.Run(Context(t), "why", "--since", "yesterday")), "such as 10m")

	// What a pod did just before it went is not missed, and nothing is told twice.
	Fails(t, Err(dial(t, p.ca, ipB+":3")), "nothing listens")
	OK(t, p.ca.Close())
	Must(p.a.CNI("DEL", "net1", bridged))(t)
	watch.Await(t, "port 3 ")
	Equal(t, "the lines", strings.Count(watch.Output(), "nothing listens"), 3)
}

func TestFilterThatMatchesNoPodSaysSo(t *testing.T) {
	t.Parallel()
	n := newPair(t).a.Node
	for _, command := range []string{"pods", "conns", "qps", "listeners", "why", "stats", "top --interval 500ms"} {
		Contains(t, cli(t, n, append(strings.Fields(command), "--pod", "typo")...), "no pod that this agent serves matches --pod typo")
		if out := cli(t, n, append(strings.Fields(command), "--pod", "a")...); strings.Contains(out, "no pod") {
			t.Errorf("%s says of a pod that is there:\n%s", command, out)
		}
	}
}

func TestSilenceIsNotBlamedOnOneCause(t *testing.T) {
	t.Parallel()
	p := newPair(t, quick...)
	p.connect(t)
	Sh(t, p.b.NS, "ip link set net1 down")
	Fails(t, Err(dial(t, p.ca, ipB+":1")), "no answer to", "likely causes: the peer or its link is down")
	// What happens to the pod's own link later does not change the story.
	Sh(t, p.a.NS, "ip link set net1 down")
	Eventually(t, "the agent sees it", func() bool { return !Get[[]nodeapi.Pod](t, p.a.Node, "pods", "")[0].Scopes[0].Up })
	Contains(t, cli(t, p.a.Node, "why"), "likely causes: the peer or its link is down")
}

func TestClearingLeavesOthersCounts(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t, counted...), Context(t)
	n := p.a.Node
	p.connect(t)
	requests := func() (counts [4]uint64) {
		var own []nodeapi.Stats
		OK(t, json.Unmarshal([]byte(Must(p.a.Run(ctx, "stats", "-o", "json"))(t)), &own))
		counts[0], counts[1], counts[2] = own[0].Sent["req"], Get[[]nodeapi.Stats](t, n, "stats", "")[0].Sent["req"], Totals(t, n).Sent["req"]
		_, value, _ := strings.Cut(HTTPGet(t, n, "/metrics"), `direction="sent",namespace="default",pod="a",type="req"} `)
		Must(fmt.Sscan(value, &counts[3]))(t)
		return counts
	}
	Must(p.a.Run(ctx, "stats", "--clear"))(t)
	Equal(t, "tenant, operator, totals and metric after the tenant's clearing", requests(), [4]uint64{0, 1, 1, 1})
	p.connect(t)
	cli(t, n, "stats", "--clear")
	Equal(t, "the same after the operator's", requests(), [4]uint64{1, 0, 0, 2})
}

func TestAuditLog(t *testing.T) {
	t.Parallel()
	dir := TempDir(t)
	OK(t, os.WriteFile(dir+"/policy", []byte("rules: [{action: deny, direction: out, ports: [1]}, {action: deny, direction: in, ports: [2]}, {action: allow, ports: [3]}]"), 0o600))
	n := Node(t, Cluster(t), "node", "--audit-log", dir+"/log/audit", "--policy", dir+"/policy")
	a, b := Must(n.AddPod("a", tenant, ipA+"/24"))(t), Must(n.NewPod("b"))(t)
	b.Namespace = "x\u202e"
	OK(t, b.Attach("net1", bridged+", "+tenant, ipB+"/24"))
	Serve(t, Client(t, b), ":3")
	dialler := Client(t, a)
	Fails(t, Err(dial(t, dialler, ipB+":1")), "denied")
	Fails(t, Err(dial(t, dialler, ipB+":2")), "denied")
	Fails(t, Err(dial(t, dialler, ipB+":4")), "nothing listens")
	conn := Must(dial(t, dialler, ipB+":3"))(t)
	Eventually(t, "both ends are open", func() bool { return len(EstablishedConns(t, n)) == 2 })
	cli(t, n, "disconnect", idOf(conn))
	ended(t, conn, client.ErrBroken)
	Eventually(t, "only the listener is left", func() bool { return Must(n.Status())(t).Endpoints == 1 })
	n.Stop(syscall.SIGTERM)

	log, got := string(Must(os.ReadFile(dir+"/log/audit"))(t)), map[string][]string{}
	Equal(t, "raw characters", strings.Contains(log, "\u202e"), false)
	for line := range strings.Lines(log) {
		var e nodeapi.AuditEntry
		OK(t, json.Unmarshal([]byte(line), &e))
		Equal(t, "the version, and a time", [2]bool{e.Version == 1, e.Time.IsZero()}, [2]bool{true, false})
		got[e.Pod] = append(got[e.Pod], fmt.Sprintf("%s %s %v, %s, by us: %t: %s", e.Event, e.Direction, nodeapi.AddressIn(e.Peer), e.Service, int(e.Process.PID) == os.Getpid(), e.Rule+e.Outcome))
	}
	Equal(t, "the lines", got, map[string][]string{
		"a": {"denied out 192.0.2.2, port 1, by us: true: denied by rule 1 of the agent's policy",
			"opened out 192.0.2.2, port 3, by us: true: rule 3 of the agent's policy",
			"closed out 192.0.2.2, port 3, by us: true: disconnected with the disconnect command"},
		"b": {"denied in 192.0.2.1, port 2, by us: false: denied by rule 2 of the agent's policy",
			"opened in 192.0.2.1, port 3, by us: true: rule 3 of the agent's policy",
			"closed in 192.0.2.1, port 3, by us: true: closed in order"}})
}
