//go:build lab

package lab

import (
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestTunnels(t *testing.T) {
	const count = 150
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	port := 7000
	// storm returns how many messages the client's agent has tunnelled in one.
	storm := func() int {
		port++
		before, made := b.metric(t, "node_tunnelled_messages_total"), b.established(t, nodeapi.CEP)
		timeCmtime(t, a, b, port, count)
		Equal(t, "the connections made", b.established(t, nodeapi.CEP)-made, count)
		return b.metric(t, "node_tunnelled_messages_total") - before
	}
	if storm() == 0 {
		t.Error("a storm took no tunnel")
	}

	Sh(t, a.ns, "nft 'add table inet only; add chain inet only in { type filter hook input priority 0; }; add rule inet only in udp dport != 4791 drop'")
	storm() // the tunnel may still have been open
	Equal(t, "messages tunnelled through a filter", storm(), 0)
	Sh(t, a.ns, "nft flush ruleset")

	l.nodes[0].Flags = append(l.nodes[0].Flags, "--udp-tunnels=false")
	for _, n := range l.nodes {
		n.Stop(syscall.SIGKILL)
		OK(t, n.Start())
	}
	Equal(t, "messages tunnelled to an agent without tunnels", storm(), 0)
	Equal(t, "its UDP sockets", Sh(t, a.ns, "ss -Huan sport != :4791"), "")
}

// A program waits for the agent in a few calls as it starts and ends, and in none for a further connection.
func TestCallsThatWait(t *testing.T) {
	l := newLab(t, "--log-level", "debug")
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	AwaitAddresses(t, a.ns)
	AwaitAddresses(t, b.ns)
	const count, few = 50, 15
	timeCmtime(t, a, b, 7000, count)
	for _, n := range l.nodes {
		log := n.Log()
		waited, queued := strings.Count(log, `"queued":false`), strings.Count(log, `"queued":true`)
		t.Logf("%s: %d calls waited and %d were queued, for %d connections", n.Name, waited, queued, count)
		if waited == 0 || waited > few || queued < 2*count {
			t.Errorf("%s: want 1 to %d that wait, and %d or more that are queued", n.Name, few, 2*count)
		}
	}
}
