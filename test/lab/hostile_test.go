//go:build lab

package lab

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// hasEnded takes a process that nobody waits for.
func hasEnded(pid string) bool {
	status, err := os.ReadFile("/proc/" + pid + "/stat")
	return err != nil || strings.Contains(string(status), ") Z ")
}

// cheat has a rogue go round the first check in each way that there is. Its child has the verbs file too.
func (g *gated) cheat(t *testing.T, friend, stranger *rogue, afterwards func(*testing.T, *rogue)) {
	commands := map[string]string{"race": fmt.Sprint("race ", friend.peer, " ", stranger.peer)}
	for _, how := range []string{"padded", "write", "extended-write"} {
		commands[how] = fmt.Sprint("connect ", how, " ", stranger.peer)
	}
	for name, command := range commands {
		t.Run(name, func(t *testing.T) {
			r := g.newRogue(t)
			if name != "race" {
				Equal(t, "the same call for an allowed peer", r.ask(t, "connect %s %s", name, friend.peer), "ok")
			}
			child := r.ask(t, "share")
			r.tell(t, "%s", command)
			Equal(t, "whether it was killed", r.isKilled(t), true)
			Equal(t, "whether the call has returned", strings.Contains(r.Output(), fmt.Sprintf("#%d ", r.asked)), false)
			Eventually(t, "its child has ended", func() bool { return hasEnded(child) })
			afterwards(t, r)
		})
	}
}

func (g *gated) testHostile(t *testing.T) {
	friend, stranger := g.friend.rogue(t), g.stranger.rogue(t)
	g.cheat(t, friend, stranger, func(t *testing.T, r *rogue) {
		g.pod.why(t, fmt.Sprintf("(pid %d) was killed, since it went round the gate to connect a QP", r.Cmd.Process.Pid))
		g.pod.awaitLiveQPs(t, 0)
	})
	t.Run("the extended command", func(t *testing.T) {
		r := g.pod.rogue(t)
		Equal(t, "to the friend", r.ask(t, "connect extended %s", friend.peer), "ok")
		Equal(t, "to the stranger", r.ask(t, "connect extended %s", stranger.peer), "EACCES")
		Equal(t, "by an alternate path", r.ask(t, "alternate %s %s", friend.peer, stranger.peer), "EACCES")
	})
	t.Run("a namespace of its own", func(t *testing.T) {
		r := g.pod.rogue(t)
		for range 2 {
			Equal(t, "the unshare", r.ask(t, "unshare"), "ok")
			Equal(t, "to the stranger", r.ask(t, "connect verbs %s", stranger.peer), "EACCES")
		}
		Equal(t, "to the friend", r.ask(t, "connect verbs %s", friend.peer), "ok")
	})
	t.Run("a flood", func(t *testing.T) {
		const calls = 20_000 // more than the ring holds
		denials := func() int { return g.pod.metric(t, "rdma_cm_failures_total", `reason="denied"`) }
		r := g.pod.rogue(t)
		before := denials()
		resume := Stall(t, g.nodes[0])
		Equal(t, "the calls that passed", r.ask(t, "flood %d %s", calls, stranger.peer), "0")
		r.tell(t, "connect write %s", stranger.peer)
		Equal(t, "whether it was killed", r.isKilled(t), true)
		resume()
		g.pod.why(t, fmt.Sprintf("(pid %d) was killed", r.Cmd.Process.Pid))
		g.pod.why(t, "more calls were refused")
		Eventually(t, "the metric counts every call", func() bool { return denials()-before >= calls+1 })
	})
}

// The kernel skips a tracing program while another run of it is preempted, which a busy neighbour brings about.
func (g *gated) testBusyNeighbour(t *testing.T) {
	const neighbours, calls = 4, 50_000 // more than the guest has processors
	r, stranger := g.pod.rogue(t), g.stranger.rogue(t)
	for range neighbours {
		g.friend.rogue(t).tell(t, "flood %d %s", math.MaxInt32, stranger.peer)
	}
	Equal(t, "the calls that passed the first check", r.ask(t, "flood %d %s", calls, stranger.peer), "0")
}

func (g *gated) testWithoutAgent(t *testing.T) {
	g.use(t, onlyFriend, true, false)
	node, friend, stranger := g.nodes[0], g.friend.rogue(t), g.stranger.rogue(t)
	writer, target := g.pod.rogue(t), g.friend.rogue(t)
	writer.writesTo(t, target)
	watcher := g.pod.rogue(t)
	Equal(t, "the watch", watcher.ask(t, "watch %s %s", friend.peer, stranger.peer), "ok")

	node.Stop(syscall.SIGKILL)
	r := g.newRogue(t)
	Equal(t, "to the stranger", r.ask(t, "connect verbs %s", stranger.peer), "EACCES")
	Equal(t, "to the friend", r.ask(t, "connect verbs %s", friend.peer), "ok")
	r.Kill()
	var cheater int
	g.cheat(t, friend, stranger, func(_ *testing.T, r *rogue) { cheater = r.Cmd.Process.Pid })
	Eventually(t, "only the writer's QP is left", func() bool { return liveQPsOn(t, g.pod, g.device) == 1 })

	// To the next agent, these are another release's programs.
	Sh(t, g.root, "cd %s/v1; mv links-* links-earlier", pinsOf(node))
	OK(t, node.Start())
	Eventually(t, "the programs have been replaced", func() bool {
		return !strings.Contains(Sh(t, g.root, "ls %s/v1", pinsOf(node)), "earlier")
	})
	g.pod.why(t, fmt.Sprintf("(pid %d) was killed", cheater))

	Sh(t, g.root, "rm -r %s", pinsOf(node))
	Eventually(t, "the gate is pinned again", func() bool {
		links, _ := filepath.Glob(pinsOf(node) + "/v1/links-*[0-9a-f]/refuse") // the pattern is well formed
		return len(links) == 1
	})
	Equal(t, "the wrong verdicts in all that time", watcher.ask(t, "wrong"), "0")
	target.receives(t)
	Equal(t, "the gate's state", inspectPod[nodeapi.Pod](t, g.pod, "pods")[0].Scopes[0].Gate.State, nodeapi.GateRestricted)
}
