package release

import (
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const (
	bridged  = `"bridge": "br0"`
	tenant   = `"pkey": "0x8001", "policy": {"rules": [{"action": "deny", "ports": [666]}]}`
	ipA, ipB = "192.0.2.1", "192.0.2.2"
	port     = "7000"
)

func run(p *testnet.Pod, binary string, args ...string) (string, error) {
	return testnet.Output(p.NS, exec.Command(binary, args...))
}

func listen(t *testing.T, binary string, p *testnet.Pod) *Process {
	server := Start(t, p.NS, exec.Command(binary, "listen", "--port", port))
	server.Await(t, "listening")
	return server
}

// holder is a release's Program, with one connection.
type holder struct {
	*Process
	input io.WriteCloser
	count int
}

func hold(t *testing.T, r Release, from *testnet.Pod, to string) *holder {
	cmd := exec.Command(r.Program(), to+":"+port)
	h := &holder{input: Must(cmd.StdinPipe())(t), count: 1}
	h.Process = Start(t, from.NS, cmd)
	h.Await(t, "connection 1 is established")
	return h
}

// renew requires that the connection has lasted, and replaces it with another.
func (h *holder) renew(t *testing.T) {
	fmt.Fprintln(h.input)
	h.count++
	h.Await(t, fmt.Sprintf("connection %d is established", h.count))
}

func (h *holder) finish(t *testing.T) {
	OK(t, h.input.Close())
	h.Wait(t)
}

// addNode makes a node whose agent and plugin are one binary, with one pod.
func addNode(t *testing.T, c *testnet.Cluster, binary, name, address string, flags ...string) *testnet.Pod {
	c.Binary = binary
	return Must(Node(t, c, "node-"+name, flags...).AddPod(name, tenant, address+"/24"))(t)
}

// replace stops a node's agent and starts another, which is the cluster's plugin from then on.
func replace(n *testnet.Node, signal syscall.Signal, binary string) error {
	n.Stop(signal)
	n.Cluster.Binary = binary
	return n.Start()
}

// holdings are the values that an agent gives for its pods, listeners and connections.
func holdings(t *testing.T, n *testnet.Node) facts {
	f, routes := facts{}, []string{"/v1/pods", "/v1/listeners"}
	for _, conn := range EstablishedConns(t, n) {
		routes = append(routes, "/v1/conns/"+conn.ID)
	}
	for _, route := range routes {
		eachLeaf("", Get[any](t, n, strings.TrimPrefix(route, "/v1/"), ""), func(path string, leaf any) {
			switch path {
			case ".started": // it is worked out from two clocks
			case "[].clients", "[].endpoints": // a library's sockets come back at its next call, and time-waits end
			default:
				f.add("%s has %s = %v", route, path, leaf)
			}
		})
	}
	return f
}

// A release's agent stores its records and journal with connections alive, and today's opens them.
func TestUpgradeKeepsEveryValue(t *testing.T) {
	r := LastRelease.Need(t)
	const byLibrary = 20
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		c := Cluster(t)
		a, b := addNode(t, c, r.Binary(), "a", ipA), addNode(t, c, r.Binary(), "b", ipB)
		server := listen(t, r.Binary(), b)
		byClient, churn := hold(t, r, a, ipB), StartChurn(t, r.Preload(), a, b, ipB, byLibrary)
		for _, n := range []*testnet.Node{a.Node, b.Node} {
			Eventually(t, "every connection is established", func() bool { return len(EstablishedConns(t, n)) == 1+byLibrary })
			before := holdings(t, n)
			OK(t, replace(n, signal, Binary()))
			kept(t, before, holdings(t, n), "/v1/pods has [].scopes[].pkey = 0x8001")
		}
		// The second restart reads what today's agent has made of the release's journal.
		before := holdings(t, b.Node)
		OK(t, replace(b.Node, signal, Binary()))
		kept(t, before, holdings(t, b.Node))

		Fails(t, Err(run(a, r.Binary(), "ping", ipB, "--port", "666")), "denied by policy")
		byClient.renew(t)
		byClient.finish(t)
		churn.During(t, func() { AwaitTraffic(t, a.Node) })
		churn.Finish(t)
		server.Kill()
		Emptied(t, a.Node, b.Node)
		Must(a.CNI("CHECK", "net1", bridged+", "+tenant))(t)
		deleted(t, a)
	}
}

// deleted has the cluster's plugin delete a pod's interface, and requires that nothing of it stays.
func deleted(t *testing.T, p *testnet.Pod) {
	Must(p.CNI("DEL", "net1", bridged))(t)
	links := Must(p.NS.Netlink())(t)
	defer links.Close()
	Equal(t, "the pod's links, with loopback", len(Must(links.LinkList())(t)), 1)
	Equal(t, "the records", Must(filepath.Glob(p.Node.StateDir()+"/attachments/*.json"))(t), nil)
	Equal(t, "the pods", len(Get[[]nodeapi.Pod](t, p.Node, "pods", "")), 0)
}

// Programs on the released library hold connections and make more, while one node and then the other is upgraded.
func TestUpgradeUnderLoad(t *testing.T) {
	r := LastRelease.Need(t)
	const held = 200
	c := Cluster(t)
	a, b := addNode(t, c, r.Binary(), "a", ipA), addNode(t, c, r.Binary(), "b", ipB)
	churn := StartChurn(t, r.Preload(), a, b, ipB, held)
	churn.During(t, func() {
		AwaitTraffic(t, a.Node)
		for _, n := range []*testnet.Node{a.Node, b.Node} {
			OK(t, replace(n, syscall.SIGTERM, Binary()))
			AwaitTraffic(t, n)
		}
	})
	Equal(t, "the connections held", len(EstablishedConns(t, a.Node)), held)
	churn.Finish(t)
	Emptied(t, a.Node, b.Node)
}

// test/lab does the same over umad, with real QPs.
func TestReleasedAgentAsPeer(t *testing.T) {
	r := LastRelease.Need(t)
	for _, mode := range []string{"auto", "private"} {
		c := Cluster(t)
		released, today := addNode(t, c, r.Binary(), "a", ipA, "--wire-mode", mode), addNode(t, c, Binary(), "b", ipB, "--wire-mode", mode)
		listen(t, r.Binary(), released)
		listen(t, Binary(), today)
		for _, from := range []struct {
			pod        *testnet.Pod
			binary, to string
		}{{released, r.Binary(), ipB}, {today, Binary(), ipA}} {
			Contains(t, Must(run(from.pod, from.binary, "bench", from.to, "--port", port, "--count", "500"))(t), "500 connections")
			Fails(t, Err(run(from.pod, from.binary, "ping", from.to, "--port", "1")), "rejected", "invalid service ID")
		}
	}
}

// A runtime may still run the release's plugin after the agent has been replaced.
func TestReleasedPluginWithTodaysAgent(t *testing.T) {
	r := LastRelease.Need(t)
	c := Cluster(t)
	n := Node(t, c, "node")
	c.Binary = r.Binary()
	p := Must(n.AddPod("a", tenant, ipA+"/24"))(t)
	Must(p.CNI("STATUS", "", bridged))(t)
	Must(p.CNI("CHECK", "net1", bridged+", "+tenant))(t)
	listen(t, Binary(), p)
	hold(t, r, p, ipA).finish(t)
	Fails(t, Err(run(p, Binary(), "ping", ipA, "--port", "666")), "denied by policy")
	deleted(t, p)
}

// A program's image may be built with a later Go client than its node's agent.
func TestTodaysClientWithReleasedAgent(t *testing.T) {
	r := LastRelease.Need(t)
	p := addNode(t, Cluster(t), r.Binary(), "a", ipA)
	listen(t, Binary(), p)
	Contains(t, Must(run(p, Binary(), "bench", ipA, "--port", port, "--count", "100"))(t), "100 connections")
}

// The last release reads today's formats, so its agent takes the connections over.
func TestRollback(t *testing.T) {
	r := LastRelease.Need(t)
	p := addNode(t, Cluster(t), Binary(), "a", ipA)
	server := listen(t, r.Binary(), p)
	byClient := hold(t, r, p, ipA)
	OK(t, replace(p.Node, syscall.SIGTERM, r.Binary()))
	byClient.renew(t)
	byClient.finish(t)
	server.Kill()
	deleted(t, p)
}

// A program that has run since 0.1.0 was served by the last release's agent, and is not by today's.
func TestProgramWithTheFirstLibrary(t *testing.T) {
	const held, advice = 5, "has the preload library of 0.1.0, whose calls this agent refuses: restart the program"
	r, library := LastRelease.Need(t), FirstRelease.Need(t).Preload()
	c := Cluster(t)
	a, b := addNode(t, c, r.Binary(), "a", ipA), addNode(t, c, r.Binary(), "b", ipB)
	churn := StartChurn(t, library, a, b, ipB, held)
	Eventually(t, "the server has them all", func() bool { return len(EstablishedConns(t, b.Node)) == held })
	for _, n := range []*testnet.Node{a.Node, b.Node, a.Node} {
		OK(t, replace(n, syscall.SIGTERM, Binary()))
		Equal(t, "the connections", len(EstablishedConns(t, n)), held)
		Equal(t, "the damaged journals", Get[nodeapi.Storage](t, n, "storage", "").Journals, nil)
	}
	Fails(t, Err(run(a, Binary(), "ping", ipB, "--port", "1")), "rejected")
	Equal(t, "whether a new request has ended the server", churn.Server.Exited(), false)
	Equal(t, "the server's connections after it", len(EstablishedConns(t, b.Node)), held)

	// The dialler's next call fails, so it exits. Its disconnects wake the server, whose call fails too.
	churn.Toggle()
	for _, program := range []*Process{churn.Dialler, churn.Server} {
		Equal(t, "the exit status", program.Status(t), 1)
		Contains(t, program.Output(), fmt.Sprintf("errno %d", syscall.ENODEV))
	}
	for _, p := range []*testnet.Pod{a, b} {
		Contains(t, Must(run(p, Binary(), "why"))(t), "churn", advice)
	}
	Emptied(t, a.Node, b.Node)
}
