package system

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// test/lab has the flows of QPs without a CM.

// flowsIn sums up each line of an answer in JSON.
func flowsIn(t *testing.T, answer string) (lines []string) {
	var flows []nodeapi.Flow
	OK(t, json.Unmarshal([]byte(answer), &flows))
	for _, f := range flows {
		lines = append(lines, fmt.Sprintf("%s %s %s %s: %d %s", f.Pod, f.Direction, cmp.Or(f.PeerPod, f.Peer), f.Service, f.QPs, f.Verdict))
	}
	return lines
}

func flowsOn(t *testing.T, n *testnet.Node, flags ...string) []string {
	return flowsIn(t, cli(t, n, append([]string{"flows", "-o", "json"}, flags...)...))
}

func TestFlows(t *testing.T) {
	t.Parallel()
	file, _ := policyFile(t, "rules: [{action: deny, direction: in, ports: [2]}]")
	p := newPair(t, "--policy", file)
	neighbour := Must(p.b.Node.AddPod("neighbour", tenant, "192.0.2.3/24"))(t)
	Serve(t, p.cb, ":1")
	watch := Start(t, p.a.NS, exec.Command(Binary(), "flows", "--watch"))
	watch.Await(t, "VERDICT")
	for range 3 {
		Must(dial(t, p.ca, ipB+":1"))(t)
	}
	Fails(t, Err(dial(t, p.ca, ipB+":2")), "denied by policy")
	watch.Await(t, "denied by the peer's policy")

	ofA := []string{"a out 192.0.2.2 port 1: 3 allowed", "a out 192.0.2.2 port 2: 1 denied"}
	ofB := []string{"b in 192.0.2.1 port 1: 3 allowed", "b in 192.0.2.1 port 2: 1 denied"}
	Eventually(t, "the server has its connections", func() bool { return slices.Equal(flowsOn(t, p.b.Node), ofB) })
	Equal(t, "the client's", flowsOn(t, p.a.Node), ofA)
	Equal(t, "the denied", flowsOn(t, p.b.Node, "--denied"), ofB[1:])
	Equal(t, "another peer's", flowsOn(t, p.b.Node, "--peer", "198.51.100.0/24"), nil)
	Equal(t, "the future's", flowsOn(t, p.b.Node, "--since", "2999-01-01T00:00:00Z"), nil)
	Equal(t, "what a neighbour sees", flowsIn(t, Must(neighbour.Run(Context(t), "flows", "-o", "json", "--pod", "b"))(t)), nil)
	Contains(t, cli(t, p.b.Node, "flows"), "system.test (pid", "the default of the agent's policy", "denied by rule 1 of the agent's policy")
	Contains(t, cli(t, neighbour.Node, "why", "--pod", "neighbour"), "no failure is known")

	p.b.Node.Stop(syscall.SIGTERM)
	OK(t, p.b.Node.Start())
	Equal(t, "the next agent's", flowsOn(t, p.b.Node), ofB)

	// An agent of 0.2.0 has stored none.
	p.a.Node.Stop(syscall.SIGKILL)
	OK(t, os.RemoveAll(p.a.Node.StateDir()+"/flows"))
	OK(t, p.a.Node.Start())
	Eventually(t, "the connections that exist are flows", func() bool { return slices.Equal(flowsOn(t, p.a.Node), ofA[:1]) })

	OK(t, p.cb.Close())
	Must(p.b.CNI("DEL", "net1", `"bridge": "br0"`))(t)
	Eventually(t, "the pod has gone", func() bool { return Must(p.b.Node.Status())(t).Pods == 1 })
	Equal(t, "a deleted pod's", flowsOn(t, p.b.Node), ofB)
}

func TestAuditMode(t *testing.T) {
	t.Parallel()
	file, write := policyFile(t, "default: allow")
	log := filepath.Join(TempDir(t), "audit")
	cluster := Cluster(t)
	a := Must(Node(t, cluster, "node-1").AddPod("a", tenant, ipA+"/24"))(t)
	n := Node(t, cluster, "node-2", "--network-policy", "--policy", file, "--audit-log", log)
	b := Must(n.AddPod("b", tenant+`, "policy": {"audit": true, "rules": [{"action": "deny", "ports": [1]}]}`, ipB+"/24"))(t)
	ca, cb := Client(t, a), Client(t, b)
	port := func(number uint16) *labelpolicy.Restriction {
		ports := []labelpolicy.PortRange{{Protocol: labelpolicy.TCP, First: 1, Last: number}}
		return &labelpolicy.Restriction{Rules: []labelpolicy.Rule{{AnyPeer: true, Ports: ports}}}
	}
	for number := range 5 {
		Serve(t, cb, fmt.Sprint(":", 1+number))
	}
	sendTable(t, b)
	old := Must(dial(t, ca, ipB+":2"))(t)
	write("{audit: true, disconnect: true, rules: [{action: deny, ports: [2]}]}")
	Eventually(t, "the file is read", func() bool { return Must(n.Status())(t).PolicyAudited })
	sendTable(t, b, labelpolicy.Policy{Name: "default/trial", Audit: true, Ingress: port(3)})

	for number := range 4 {
		Must(dial(t, ca, fmt.Sprint(ipB, ":", 1+number)))(t)
	}
	want := []string{"b in other/a port 1: 1 would-deny", "b in other/a port 2: 1 would-deny", "b in other/a port 4: 1 would-deny"}
	Eventually(t, "flows has what would be denied", func() bool { return slices.Equal(flowsOn(t, n, "--denied"), want) })
	OK(t, old.Err())
	Contains(t, cli(t, n, "flows", "--denied"), "rule 1 of the network's policy", "rule 1 of the agent's policy", "MultiNetworkPolicy default/trial")
	Contains(t, flowsIn(t, Must(b.Run(Context(t), "flows", "--denied", "-o", "json"))(t))[0], "b in "+ipA)
	Contains(t, HTTPGet(t, n, "/metrics"), `rdma_cm_flow_qps_total{namespace="default",pod="b",verdict="would-deny"} 3`, "rdma_cm_scopes_audited 1")
	Contains(t, doctor(n), "the agent's policy is in audit mode", "the agent's policy, the network's policy, MultiNetworkPolicy default/trial")
	Equal(t, "the failures", len(Get[[]nodeapi.Failure](t, n, "why", "")), 0)
	Eventually(t, "the audit log has it", func() bool {
		return strings.Contains(string(Must(os.ReadFile(log))(t)), `"peerPod":"other/a","service":"port 4","verdict":"would-deny"`)
	})

	// A policy in audit mode opens nothing either, and partitions hold.
	sendTable(t, b, labelpolicy.Policy{Name: "default/trial", Audit: true, Ingress: port(5)}, labelpolicy.Policy{Name: "default/old", Ingress: port(4)})
	Fails(t, Err(dial(t, ca, ipB+":5")), "denied by policy")
	write("{audit: true, partitions: [{pkey: 0x8001, addresses: [" + ipB + "]}]}")
	Eventually(t, "the partition holds", func() bool { return Err(dial(t, ca, ipB+":3")) != nil })
}

func TestAPartitionServesThePeersThatItLists(t *testing.T) {
	t.Parallel()
	cluster := Cluster(t)
	n := Node(t, cluster, "node")
	keys := tenant + `, "policy": {"partitions": [{"pkey": "0x8001", "defaultPartitionPeers": ["` + ipB + `"]}]}`
	target := Must(n.AddPod("target", keys, ipA+"/24"))(t)
	Serve(t, Client(t, target), ":1")
	conn := Must(dial(t, Client(t, Must(n.AddPod("listed", "", ipB+"/24"))(t)), ipA+":1"))(t)
	Equal(t, "the partition at the target", Get[[]nodeapi.Conn](t, n, "conns", "pod=target")[0].PKey, mad.DefaultPKey)
	OK(t, conn.Disconnect(Context(t)))
	Fails(t, Err(dial(t, Client(t, Must(n.AddPod("unlisted", "", "192.0.2.3/24"))(t)), ipA+":1")), "nothing listens")
}
