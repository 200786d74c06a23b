package system

import (
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The test is the controller here. test/kubernetes has the real one.

func sendTable(t *testing.T, p *testnet.Pod, policies ...labelpolicy.Policy) {
	local := labelpolicy.Interface{Pod: nodeapi.Identity{Namespace: p.Namespace, Pod: p.Name}, Name: "net1", Network: "default/rdma"}
	for i := range policies {
		local.Policies = append(local.Policies, i)
	}
	peer := func(name, ip string) labelpolicy.Peer {
		return labelpolicy.Peer{Name: name, Addresses: []labelpolicy.Address{{Network: "default/rdma", IP: netip.MustParseAddr(ip)}}}
	}
	table := labelpolicy.Table{Version: 1, Interfaces: []labelpolicy.Interface{local}, Policies: policies, Peers: []labelpolicy.Peer{peer("other/a", ipA), peer("default/b", ipB)},
		PeerSets: []labelpolicy.PeerSet{labelpolicy.NewPeerSet([]labelpolicy.PeerIndex{0})}}
	Must(nodeapi.Put[struct{}](t.Context(), p.Node.Agent, "label-policy", table))(t)
	Get[[]nodeapi.Pod](t, p.Node, "pods", "") // the pod answers this after it has taken the table
}

func TestPolicyByLabel(t *testing.T) {
	t.Parallel()
	file, write := policyFile(t, "default: allow")
	p := newPair(t, "--network-policy", "--policy", file)
	Serve(t, p.cb, ":1")
	Serve(t, p.cb, ":2")
	Fails(t, Err(dial(t, p.ca, ipB+":1")), "denied until the agent has learnt")
	Contains(t, doctor(p.a.Node)+HTTPGet(t, p.a.Node, "/metrics"), "1 attachments can make no connection", "rdma_cm_scopes_awaiting_policy 1")
	sendTable(t, p.a)
	Fails(t, Err(dial(t, p.ca, ipB+":1")), "rejected", "denied by policy")

	onPort1 := []labelpolicy.PortRange{{Protocol: labelpolicy.TCP, First: 1, Last: 1}}
	fromA := labelpolicy.Rule{PeerSets: []int{0}, Ports: onPort1}
	sendTable(t, p.b, labelpolicy.Policy{Name: "default/storage", Ingress: &labelpolicy.Restriction{Rules: []labelpolicy.Rule{fromA}}})
	conn := Must(dial(t, p.ca, ipB+":1"))(t)
	Must(dial(t, p.cb, ipB+":2"))(t) // a pod can always reach itself
	Fails(t, Err(dial(t, p.ca, ipB+":2")), "denied by policy")
	Contains(t, cli(t, p.b.Node, "why"), "other/a ("+ipA, "denied by MultiNetworkPolicy default/storage: no ingress rule allows this peer on port 2")
	Contains(t, Must(p.b.Run(Context(t), "why"))(t), "  "+ipA)
	Contains(t, Must(p.a.Run(Context(t), "why"))(t), "default/b ("+ipB)

	// It outlives the agent, and ends nothing until a policy says to disconnect.
	sendTable(t, p.a, labelpolicy.Policy{Name: "default/no-way-out", Egress: &labelpolicy.Restriction{}})
	p.a.Node.Stop(syscall.SIGKILL)
	OK(t, p.a.Node.Start())
	Fails(t, Err(dial(t, p.ca, ipB+":1")), "default/no-way-out: no egress rule")
	Equal(t, "the connections", len(EstablishedConns(t, p.a.Node)), 1)
	OK(t, conn.Err())
	write("disconnect: true")
	ended(t, conn, client.ErrBroken)

	// A table that cannot be read opens nothing, and ends nothing.
	sendTable(t, p.a)
	conn = Must(dial(t, p.ca, ipB+":1"))(t)
	p.a.Node.Stop(syscall.SIGKILL)
	OK(t, os.WriteFile(p.a.Node.StateDir()+"/label-policy.json", []byte(`{"version": 1, "interf`), 0o600))
	OK(t, p.a.Node.Start())
	Is(t, Err(dial(t, p.ca, ipB+":1")), cm.ErrDenied)
	sendTable(t, p.a)
	Must(dial(t, p.ca, ipB+":1"))(t)
	OK(t, conn.Err())
}
