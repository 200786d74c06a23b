//go:build lab

package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/gatedir"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// nodeFiles has a policy file and an audit log for each node.
type nodeFiles string

// newNodeFiles gives the first node a policy, and the second none.
func newNodeFiles(t *testing.T, policy string) nodeFiles {
	f := nodeFiles(TempDir(t))
	OK(t, os.WriteFile(filepath.Join(string(f), "node-2.yaml"), []byte("default: allow"), 0o600))
	f.setPolicy(t, "%s", policy)
	return f
}

func (f nodeFiles) flags() []string {
	return []string{"--policy", string(f) + "/{node}.yaml", "--audit-log", string(f) + "/{node}.audit"}
}

// setPolicy is for the first node.
func (f nodeFiles) setPolicy(t *testing.T, format string, args ...any) {
	OK(t, atomicfile.Write(filepath.Join(string(f), "node-1.yaml"), fmt.Appendf(nil, format, args...), 0o600))
}

func (f nodeFiles) audit(t *testing.T) string {
	return string(Must(os.ReadFile(filepath.Join(string(f), "node-1.audit")))(t))
}

// gated is a pod on a node with a policy, and two on a node without.
type gated struct {
	*lab
	nodeFiles
	pod, friend, stranger *host
	// device and gidIndex are the first pod's, for when its agent is down.
	device   string
	gidIndex int
}

func (g *gated) newRogue(t *testing.T) *rogue { return g.pod.rogueOn(t, g.device, g.gidIndex) }

// onlyFriend allows the second pod's address, and names the third's.
const onlyFriend = "default: deny\nrules:\n- {action: deny, peers: [192.0.2.3]}\n- {action: allow, peers: [192.0.2.2]}\n"

const everybody = "default: allow\n"

func newGatedRoCE(t *testing.T) *gated {
	g := &gated{nodeFiles: newNodeFiles(t, onlyFriend)}
	g.lab = newLab(t, g.flags()...)
	g.pod, g.friend, g.stranger = g.lab.pod(t, 0, 0, softRoCE), g.lab.pod(t, 1, 1, softRoCE), g.lab.pod(t, 1, 2, softRoCE)
	linked(t, g.pod, g.friend, g.stranger)
	return g
}

func newGatedSubnet(t *testing.T, parameters string) (*gated, *subnet) {
	g := &gated{nodeFiles: newNodeFiles(t, onlyFriend)}
	s := newSubnet(t, site{parameters: parameters, agentFlags: g.flags()})
	g.lab, g.friend, g.stranger = s.lab, s.pod(t, 1, 1, ""), s.pod(t, 1, 2, "")
	g.pod = s.pod(t, 0, 0, "")
	return g, s
}

// use waits until a policy is in force. It can tell that only if the last one said otherwise of either peer.
func (g *gated) use(t *testing.T, policy string, allowsFriend, allowsStranger bool) {
	t.Helper()
	g.setPolicy(t, "%s", policy)
	prober, friend, stranger := g.pod.rogue(t), g.friend.rogue(t), g.stranger.rogue(t)
	prober.awaitGate(t, friend, allowsFriend)
	prober.awaitGate(t, stranger, allowsStranger)
	for _, r := range []*rogue{prober, friend, stranger} {
		r.Kill()
	}
}

// why waits for an entry of the pod's that has every part.
func (h *host) why(t *testing.T, parts ...string) (found nodeapi.Failure) {
	t.Helper()
	var all []nodeapi.Failure
	defer func() {
		if found.Reason != "" {
			return
		}
		for _, f := range all {
			t.Logf("why has: %s: %s", f.Peer, f.Reason)
		}
	}()
	Eventually(t, fmt.Sprintf("why has %q", parts), func() bool {
		all = inspectPod[nodeapi.Failure](t, h, "why")
		for _, f := range all {
			if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(f.Reason, part) }) {
				found = f
			}
		}
		return found.Reason != ""
	})
	return found
}

func pinsOf(n *testnet.Node) string { return string(gatedir.Of(gatedir.DefaultRoot, n.StateDir())) }

func isPinned(n *testnet.Node) bool {
	_, err := os.Stat(pinsOf(n))
	return err == nil
}

func TestGate(t *testing.T) {
	for _, name := range []string{"RoCE", "InfiniBand"} {
		var first *testnet.Node
		t.Run(name, func(t *testing.T) {
			var g *gated
			if name == "RoCE" {
				g = newGatedRoCE(t)
			} else {
				g, _ = newGatedSubnet(t, "")
			}
			first, g.device, g.gidIndex = g.nodes[0], g.pod.device(t), g.pod.gidIndex(t)
			g.use(t, onlyFriend, true, false)
			t.Run("programs", g.testPrograms)
			t.Run("reports", g.testReports)
			t.Run("flows", g.testFlows)
			t.Run("audit mode", g.testAuditMode)
			t.Run("hostile", g.testHostile)
			t.Run("a busy neighbour", g.testBusyNeighbour)
			t.Run("connections", g.testConnections)
			t.Run("revocation", g.testRevocation)
			t.Run("quarantine", g.testQuarantine)
			t.Run("without an agent", g.testWithoutAgent)
			Equal(t, "whether the gate is pinned", isPinned(first), true)
		})
		if first != nil {
			Equal(t, "whether the gate is pinned after the last DEL", isPinned(first), false)
		}
	}
}

// anyDestination keeps UCX from dropping Soft-RoCE's datagrams, in whose IPv4 header it does not find its address.
const anyDestination = "UCX_UD_VERBS_ETH_DGID_CHECK=n"

// barePrograms swap QP numbers over TCP. fill has the words in braces.
var barePrograms = []struct{ name, command, gidFlag, port, want string }{
	{"ibv_rc_pingpong", "ibv_rc_pingpong -d {device} {gid} -n 5 -e", "-g", "18515", "5 iters in"},
	{"ibv_ud_pingpong", "ibv_ud_pingpong -d {device} {gid} -n 5 -e -s 512", "-g", "18515", "5 iters in"},
	{"ib_write_bw", "ib_write_bw -F -d {device} {gid} -n 20 -s 1024", "-x", "18515", "BW average"},
	{"ucx_perftest", "{env} " + anyDestination + " UCX_TLS=rc_verbs,ud_verbs ucx_perftest -t tag_lat -n 5 -w 1", "", "13337", "Final:"},
}

func (h *host) fill(t *testing.T, command, gidFlag string) string {
	var gid string
	if index := h.gidIndex(t); index >= 0 {
		gid = fmt.Sprint(gidFlag, " ", index)
	}
	return strings.NewReplacer("{device}", h.device(t), "{gid}", gid, "{env}", h.env(t)).Replace(command)
}

// startBare starts both ends.
func startBare(t *testing.T, command, gidFlag, port string, server, client *host) (s, c *Process) {
	s = server.start(t, "%s", server.fill(t, command, gidFlag))
	Eventually(t, "the server listens", func() bool { return s.Exited() || Sh(t, server.ns, "ss -Hltn sport = :%s", port) != "" })
	return s, client.start(t, "%s %s", client.fill(t, command, gidFlag), server.ip)
}

func (g *gated) testPrograms(t *testing.T) {
	for _, p := range barePrograms {
		t.Run(p.name, func(t *testing.T) {
			server, client := startBare(t, p.command, p.gidFlag, p.port, g.friend, g.pod)
			Contains(t, client.Wait(t), p.want)
			server.Wait(t)

			_, client = startBare(t, p.command, p.gidFlag, p.port, g.stranger, g.pod)
			Equal(t, "whether it has failed", client.Status(t) != 0, true)
			refusal := g.pod.why(t, fmt.Sprintf("(pid %d) may not", client.Cmd.Process.Pid))
			Equal(t, "the process", refusal.Process.Command, p.name)
		})
	}
	t.Run("Open MPI", func(t *testing.T) {
		const options = mpiOverUCX + " -x " + anyDestination
		runMPI(t, g.pod, g.friend, options)
		job := startMPI(t, g.pod, g.stranger, options)
		Equal(t, "whether it has failed", job.Status(t) != 0, true)
		g.pod.why(t, "allreduce (pid", "may not")
	})
}

func (g *gated) testReports(t *testing.T) {
	denials := func() int { return g.pod.metric(t, "rdma_cm_failures_total", `reason="denied"`) }
	before := denials()
	r, stranger := g.pod.rogue(t), g.stranger.rogue(t)
	// On InfiniBand the agent knows a denied port's address only if it has overheard that.
	Sh(t, g.stranger.ns, "ip neighbour flush all; busybox ping -c 1 %s", g.pod.ip)
	Equal(t, "the connect", r.ask(t, "connect verbs %s", stranger.peer), "EACCES")

	peer, rule := g.stranger.ip, "denied by rule 1 of the agent's policy"
	pid := r.Cmd.Process.Pid
	refusal := g.pod.why(t, fmt.Sprintf("rogueqp (pid %d) may not connect a QP: %s", pid, rule))
	Equal(t, "the peer and the cause", refusal.Peer+" "+string(refusal.Cause), peer+" denied")
	Equal(t, "the new denials in the metric", denials()-before, 1)
	Eventually(t, "the audit log has it", func() bool {
		return strings.Contains(g.audit(t), fmt.Sprintf(`"process":{"pid":%d,"uid":0,"command":"rogueqp"},"peer":%q,"rule":"%s`, pid, peer, rule))
	})
	Equal(t, "the gate's state", inspectPod[nodeapi.Pod](t, g.pod, "pods")[0].Scopes[0].Gate, nodeapi.Gate{State: nodeapi.GateRestricted})

	Equal(t, "the pod's connect to itself", r.ask(t, "connect verbs %s", r.peer), "ok")
	onHost := (&host{ns: g.root}).rogueOn(t, g.pod.device(t), g.pod.gidIndex(t))
	Equal(t, "whether a process of the host passes, on the pod's device", onHost.passes(t, stranger), true)
}

// testConnections has policy allow ports, so that the gate is open only to what the CM approves.
func (g *gated) testConnections(t *testing.T) {
	g.use(t, "default: deny\nrules:\n- {action: allow, peers: [192.0.2.2], ports: [7174, 7471]}\n- {action: allow, peers: [239.0.0.0/8]}\n", false, false)
	runPrograms(t, "dialling", g.friend, g.pod, "rping", "udaddy")
	runPrograms(t, "listening", g.pod, g.friend, "rping", "udaddy")
	t.Run("multicast", func(t *testing.T) { runMckey(t, g.friend, g.pod) })
	g.checkCMFlows(t)

	server := g.friend.start(t, "rping -s -V")
	g.friend.listening(t, server)
	client := g.pod.start(t, "stdbuf -oL rping -c -a %s -V -v", g.friend.ip)
	pingsOn(t, client)
	r, friend := g.pod.rogue(t), g.friend.rogue(t)
	address := strings.Join(strings.Fields(friend.peer)[:2], " ")
	approved := fmt.Sprint(address, " ", uint32(g.pod.conns(t, "state=ESTABLISHED")[0].RemoteQPN))
	Equal(t, "what passes: the connection's QP, and another of that peer", r.ask(t, "probe 2 %s %s", approved, friend.peer), "10")

	pausePings(t, client, server)
	client.Kill()
	awaitDisconnect(t, server)
	Eventually(t, "the approval ends with the connection", func() bool { return r.ask(t, "probe 1 %s", approved) == "0" })
}
