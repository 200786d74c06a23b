//go:build lab

package lab

import (
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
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

var (
	chaosSeed   = flag.Uint64("chaos-seed", 1, "the seed of TestChaos")
	chaosRounds = flag.Int("chaos-rounds", 16, "the dials of TestChaos")
)

// mishap takes a node's agent away, and returns what brings it back.
type mishap struct {
	name  string
	begin func(*testing.T, *testnet.Node) (end func())
}

func stopping(signal syscall.Signal) func(*testing.T, *testnet.Node) func() {
	return func(t *testing.T, n *testnet.Node) func() {
		n.Stop(signal)
		return func() { OK(t, n.Start()) }
	}
}

var mishaps = []mishap{
	{"a stall", func(t *testing.T, n *testnet.Node) func() { return Stall(t, n) }},
	{"a slow upgrade", stopping(syscall.SIGTERM)},
	{"a slow restart after a kill", stopping(syscall.SIGKILL)},
	{"a bad start", func(t *testing.T, n *testnet.Node) func() {
		n.Stop(syscall.SIGKILL)
		n.Flags = []string{"--max-pods", "1"}
		OK(t, n.Start())
		Contains(t, HTTPGet(t, n, "/readyz"), "503", "max-pods")
		return func() {
			n.Stop(syscall.SIGTERM)
			n.Flags = nil
			OK(t, n.Start())
		}
	}},
}

// chaos is two stock nodes, whose pods run nothing but rping.
type chaos struct {
	*lab
	dice *rand.Rand
	port int
}

func (c *chaos) pause(least, most time.Duration) {
	time.Sleep(least + time.Duration(c.dice.Int64N(int64(most-least))))
}

// serve starts an rping server, which prints each event of its CM.
func (c *chaos) serve(t *testing.T, h *host, options string) *Process {
	c.port++
	server := h.start(t, "stdbuf -oL rping -s -d -p %d %s", c.port, options)
	Eventually(t, "the server listens", func() bool { return strings.Contains(h.run(t, "listeners"), fmt.Sprint("port ", c.port)) })
	return server
}

// dialThrough has one agent away for over a second, from before a dial or from some moment of it.
func (c *chaos) dialThrough(t *testing.T, m mishap, n *testnet.Node, from, to *host) {
	server := c.serve(t, to, "-C 2")
	// An agent that has just spoken is sent the request at once, and any other is probed first.
	if c.dice.IntN(3) > 0 {
		Serve(t, Client(t, to.pod), fmt.Sprint(":", c.port+1000))
		from.run(t, "ping", fmt.Sprint(to.ip, ":", c.port+1000), "--count", "1", "--check-mtu=false")
	}
	var caller *Process
	dial := func() { caller = from.start(t, "rping -c -a %s -p %d -C 2", to.ip, c.port) }
	if c.dice.IntN(2) == 0 {
		dial()
		c.pause(0, 600*time.Millisecond)
	}
	end := m.begin(t, n)
	if caller == nil {
		dial()
	}
	c.pause(1500*time.Millisecond, 4*time.Second)
	end()
	caller.WaitForRDMAProgram(t)
	// The server exits by itself only if it sees a flushed completion, which is up to the device.
	server.Await(t, "DISCONNECT EVENT")
	server.Kill()
	Equal(t, "the requests that the server has had", strings.Count(server.Output(), "RDMA_CM_EVENT_CONNECT_REQUEST"), 1)
}

// deleteUnder kills a pod's first DEL, with or without its agent, and requires that the second tells its peer.
func (c *chaos) deleteUnder(t *testing.T, doomed, peer *host, withAgent bool) {
	n := doomed.pod.Node
	c.port++
	server := peer.start(t, "rping -s -p %d", c.port)
	Eventually(t, "the server listens", func() bool { return strings.Contains(peer.run(t, "listeners"), fmt.Sprint("port ", c.port)) })
	caller := doomed.start(t, "stdbuf -oL rping -c -v -a %s -p %d", peer.ip, c.port)
	pingsOn(t, caller)
	pausePings(t, caller, server)
	if !withAgent {
		n.Stop(syscall.SIGKILL)
	}
	first := Start(t, n.NS, doomed.pod.CNICommand("DEL", "net1", n.Config(doomed.keys)))
	c.pause(50*time.Millisecond, 700*time.Millisecond)
	first.Kill()
	Must(doomed.pod.CNI("DEL", "net1", doomed.keys))(t)
	awaitDisconnect(t, server)
	caller.Kill()
	if !withAgent {
		OK(t, n.Start())
	}
}

func TestChaos(t *testing.T) {
	c := &chaos{lab: newLab(t), dice: rand.New(rand.NewPCG(*chaosSeed, 0)), port: 7000}
	var pods []*host
	for vf := range 6 {
		pods = append(pods, c.pod(t, vf%2, vf, softRoCE))
	}
	linked(t, pods...)
	// Each node keeps two pods, so that a start with room for one is a bad start.
	stayers, doomed := pods[:4], pods[4:]
	for round := range *chaosRounds {
		from := c.dice.IntN(len(stayers))
		to := (from + 1 + 2*c.dice.IntN(2)) % len(stayers)
		m, n := mishaps[round%len(mishaps)], c.nodes[[]int{to, to, from}[c.dice.IntN(3)]%2]
		t.Logf("round %d: %s dials %s, through %s of %s", round, stayers[from].ip, stayers[to].ip, m.name, n.Name)
		c.dialThrough(t, m, n, stayers[from], stayers[to])
		if round%5 == 4 && len(doomed) > 0 {
			c.deleteUnder(t, doomed[0], stayers[len(doomed)-1], len(doomed) == 2)
			doomed = doomed[1:]
		}
	}
	for _, h := range stayers {
		Eventually(t, h.ip+" has no connection left", func() bool { return len(h.conns(t, "state=ESTABLISHED")) == 0 })
		Equal(t, "the failures of "+h.ip, Get[[]nodeapi.Failure](t, h.pod.Node, "why", "pod="+h.pod.Name), []nodeapi.Failure{})
	}
}

// In a partition a request has no way but to an agent, and its silence is no failure yet.
func TestSlowSuccessIsNoFailure(t *testing.T) {
	l := newLab(t)
	const tenant = softRoCE + `"pkey": "0x8001",`
	a, b := l.pod(t, 0, 0, tenant), l.pod(t, 1, 1, tenant)
	linked(t, a, b)
	Serve(t, Client(t, b.pod), ":1")
	defer time.AfterFunc(2500*time.Millisecond, Stall(t, b.pod.Node)).Stop()
	a.run(t, "ping", b.ip+":1", "--count", "1", "--check-mtu=false")
	Equal(t, "the failures", Get[[]nodeapi.Failure](t, a.pod.Node, "why", ""), []nodeapi.Failure{})
}

func TestTimesFollowASteppedClock(t *testing.T) {
	audit := filepath.Join(TempDir(t), "audit")
	l := newLab(t, "--audit-log", audit)
	a := l.pod(t, 0, 0, softRoCE+`"policy": {"default": "deny"},`)
	linked(t, a)
	step := func(by time.Duration) {
		OK(t, syscall.Settimeofday(new(syscall.NsecToTimeval(time.Now().Add(by).UnixNano()))))
	}
	step(time.Hour)
	defer step(-time.Hour)
	stepped := time.Now().Round(0).Add(-time.Minute)
	Fails(t, Err(a.pod.Run(Context(t), "ping", a.ip+":9")), "denied")
	a.pod.Node.Stop(syscall.SIGTERM)
	OK(t, a.pod.Node.Start())
	var line nodeapi.AuditEntry
	OK(t, json.Unmarshal(Must(os.ReadFile(audit))(t), &line))
	Equal(t, "whether the audit line has the new time", line.Time.After(stepped), true)
	Equal(t, "the recent failures", len(Get[[]nodeapi.Failure](t, a.pod.Node, "why", "since=10m")), 1)
}

// Linux's Soft-RoCE leaves its QP 1 in the error state if that sends while the link is down.
func TestFailedQP1IsReported(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	Serve(t, Client(t, b.pod), ":1")
	conn := Must((&client.Dialer{Client: Client(t, a.pod)}).Dial(Context(t), b.ip+":1"))(t)
	Equal(t, "the problem at first", a.scope(t).Problem, "")
	Sh(t, a.ns, "ip link set net1 down; ip link set net1 up")
	linked(t, a)
	go func() { _ = conn.Disconnect(t.Context()) }() // it gives QP 1 something to send
	Eventually(t, "the agent notices", func() bool { return strings.Contains(a.scope(t).Problem, "QP 1") })
	Contains(t, l.doctor(0), "FAIL", "QP 1")
	Equal(t, "the metric", a.metric(t, "rdma_cm_scopes_down"), 1)
}
