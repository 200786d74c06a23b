//go:build lab

package lab

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const disconnects = "disconnect: true\n"

// onNode runs rdma-cm-plugin as the first node's operator.
func (l *lab) onNode(args ...string) (string, error) {
	return testnet.Output(l.root, exec.Command(Binary(), append(args, "--socket", string(l.nodes[0].Agent))...))
}

// staysSilent requires that nothing arrives at a rogue while a witness gets a good deal.
func staysSilent(t *testing.T, r, witness *rogue) {
	t.Helper()
	witness.receives(t) // what was on its way has arrived by now
	before := r.ask(t, "count")
	witness.receives(t)
	Equal(t, "what has arrived", r.ask(t, "count"), before)
}

func (g *gated) testRevocation(t *testing.T) {
	g.use(t, everybody, true, true)
	allowed, witness := g.pod.rogue(t), g.friend.rogue(t)
	allowed.writesTo(t, witness)
	lostBefore := g.pod.counts(t)[nodeapi.Retransmissions]

	t.Run("QPs without a CM", func(t *testing.T) { g.testBareRevocation(t, witness) })
	t.Run("hidden QPs", g.testHiddenQPs)
	t.Run("datagrams", g.testDatagramRevocation)
	t.Run("connections", g.testConnectionRevocation)

	witness.receives(t)
	Equal(t, "packets that the allowed QP has sent again", g.pod.counts(t)[nodeapi.Retransmissions]-lostBefore, 0)
}

func (g *gated) testBareRevocation(t *testing.T, witness *rogue) {
	// The pod is the target of one, and posts nothing. It sends on another, from a namespace of its own.
	target, sender, stopped, outside := g.pod.rogue(t), g.pod.rogue(t), g.pod.rogue(t), g.stranger.rogue(t)
	g.stranger.rogue(t).writesTo(t, target)
	Equal(t, "the unshare", sender.ask(t, "unshare"), "ok")
	sender.writesTo(t, outside)
	g.stranger.rogue(t).writesTo(t, stopped)
	OK(t, stopped.Cmd.Process.Signal(syscall.SIGSTOP))

	g.use(t, onlyFriend, true, false)
	target.receives(t)
	outside.receives(t)
	Equal(t, "the QPs, while the policy does not say to disconnect", g.pod.liveQPs(t), 4)

	began := time.Now()
	g.setPolicy(t, disconnects+onlyFriend)
	g.pod.awaitLiveQPs(t, 1)
	t.Logf("the QPs had stopped %v after the file was written", time.Since(began))
	staysSilent(t, target, witness)
	staysSilent(t, outside, witness)
	g.pod.why(t, fmt.Sprintf("a QP of rogueqp (pid %d) was stopped", stopped.Cmd.Process.Pid), "denied by")
	Eventually(t, "the audit log has the three", func() bool { return strings.Count(g.audit(t), `"event":"stopped"`) == 3 })
	Equal(t, "whether any process has ended", target.Exited() || sender.Exited() || stopped.Exited(), false)
}

func (g *gated) testHiddenQPs(t *testing.T) {
	g.use(t, everybody, true, true)
	var hiders []*rogue
	for _, how := range []string{"mapping", "socket"} {
		r := g.pod.rogue(t)
		g.stranger.rogue(t).writesTo(t, r)
		Equal(t, "the hiding", r.ask(t, "hide %s", how), "ok")
		r.receives(t)
		hiders = append(hiders, r)
	}
	g.setPolicy(t, disconnects+onlyFriend)
	g.pod.awaitLiveQPs(t, 1)
	for _, r := range hiders {
		Equal(t, "whether it was killed", r.isKilled(t), true)
		g.pod.why(t, fmt.Sprintf("(pid %d) was killed", r.Cmd.Process.Pid), "hidden its verbs file")
	}
}

func (g *gated) testDatagramRevocation(t *testing.T) {
	g.use(t, everybody, true, true)
	const command = "nice -n 19 ibv_ud_pingpong -d {device} {gid} -n 100000000 -e -s 64"
	_, kept := startBare(t, command, "-g", "18515", g.friend, g.pod)
	_, revoked := startBare(t, command, "-g", "18515", g.stranger, g.pod)
	// A datagram QP is ready before its address handle is made.
	Eventually(t, "both have their address handles", func() bool { return g.pod.liveQPs(t) == 3 && g.friend.liveQPs(t) == 2 && g.stranger.liveQPs(t) == 1 })
	g.setPolicy(t, disconnects+onlyFriend)
	Equal(t, "whether the denied one has failed", revoked.Status(t) != 0, true)
	g.pod.why(t, fmt.Sprintf("(pid %d)", revoked.Cmd.Process.Pid), "denied by")
	Equal(t, "whether the allowed one has ended", kept.Exited(), false)
	g.pod.awaitLiveQPs(t, 2)
}

// testConnectionRevocation uses a server that takes no notice of a disconnect.
func (g *gated) testConnectionRevocation(t *testing.T) {
	const command = "nice -n 19 ib_write_bw -R -F -d {device} -s 64 -t 1 -Q 1 --run_infinitely"
	transfer := func(t *testing.T) (client *Process, conns []nodeapi.Conn) {
		g.use(t, everybody, true, true)
		server := g.pod.start(t, "%s", g.pod.fill(t, command, ""))
		g.pod.listening(t, server)
		client = g.stranger.start(t, "stdbuf -oL %s %s", g.stranger.fill(t, command, ""), g.pod.ip)
		client.Await(t, "BW average")
		// The first carries the parameters, and the second the data.
		Eventually(t, "it has its two connections", func() bool {
			conns = g.pod.conns(t, "state=ESTABLISHED")
			return len(conns) == 2
		})
		Equal(t, "the QPs", g.pod.liveQPs(t), 3)
		return client, conns
	}
	t.Run("disconnect", func(t *testing.T) {
		_, conns := transfer(t)
		// The server posts nothing on this one, and so does not notice.
		data := slices.MaxFunc(conns, func(a, b nodeapi.Conn) int { return a.Started.Compare(b.Started) })
		Must(g.onNode("disconnect", data.ID))(t)
		Equal(t, "the QPs when the command has returned", g.pod.liveQPs(t), 2)
		Contains(t, Must(g.onNode("describe", data.ID))(t), "disconnected with the disconnect command")
	})
	t.Run("a rule on its port", func(t *testing.T) {
		client, conns := transfer(t)
		g.setPolicy(t, disconnects+"rules: [{action: deny, ports: [18515]}]")
		Eventually(t, "neither is established", func() bool { return len(g.pod.conns(t, "state="+cm.Established.String())) == 0 })
		Equal(t, "the QPs by then", g.pod.liveQPs(t), 1)
		client.Kill()
		Eventually(t, "describe has the cause", func() bool {
			return strings.Contains(Must(g.onNode("describe", conns[0].ID))(t), "the policy no longer allows it")
		})
	})
}

func (g *gated) testQuarantine(t *testing.T) {
	g.use(t, everybody, true, true)
	node, isInfiniBand := g.nodes[0], g.pod.scope(t).InfiniBand
	target, friend := g.pod.rogue(t), g.friend.rogue(t)
	g.friend.rogue(t).writesTo(t, target)
	connection := hold(t, g.pod, g.friend, 6000)
	prober := g.pod.rogue(t)

	out := Must(g.onNode("quarantine", "--pod", g.pod.pod.Name))(t)
	Equal(t, "the QPs when the command has returned", g.pod.liveQPs(t), 0)
	connection.client.Await(t, "DISCONNECTED")
	// The emulated Ethernet NIC's driver has no such setting.
	if isInfiniBand {
		Contains(t, out, "is in quarantine, and its QPs have stopped", "net1: the link is down")
		Contains(t, Sh(t, g.root, "ip link show"), "link-state disable")
	} else {
		Contains(t, out, "is in quarantine, and its QPs have stopped", "cannot set a VF's link state")
	}
	Equal(t, "whether the pod's processes have ended", target.Exited(), false)

	Fails(t, Err(g.pod.pod.Run(Context(t), "quarantine", "--pod", g.pod.pod.Name, "--release")), "only the node's operator")
	Contains(t, Sh(t, g.pod.ns, "curl -s -X DELETE --abstract-unix-socket rdma-cm-api 'http://agent/v1/quarantine?pod=%s'", g.pod.pod.Name), "has no route")
	node.Stop(syscall.SIGKILL)
	OK(t, node.Start())
	Contains(t, Must(g.onNode("pods"))(t), "QUARANTINED")
	Must(g.onNode("quarantine", "--pod", g.pod.pod.Name))(t)
	Equal(t, "what passes: a peer, and the pod itself", prober.ask(t, "probe 2 %s %s", friend.peer, prober.peer), "00")
	g.pod.why(t, "may not connect a QP: denied, since the pod is in quarantine")

	Contains(t, Must(g.onNode("quarantine", "--pod", g.pod.pod.Name, "--release"))(t), "is not in quarantine any more")
	Equal(t, "whether a peer passes when the command has returned", prober.passes(t, friend), true)
	Equal(t, "whether a link is held down", strings.Contains(Sh(t, g.root, "ip link show"), "link-state disable"), false)
	recovers(t, "the release", [2]*host{g.pod, g.friend})
}
