//go:build lab

package lab

import (
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// A stock node of a release is the peer of one of today's, and is then upgraded under rping.
func TestReleasedNode(t *testing.T) {
	r := LastRelease.Need(t)
	l := newLab(t)
	today := l.pod(t, 0, 0, softRoCE)
	oldNode := l.nodes[1]
	// Today's agent has left its version in the state directory.
	oldNode.Stop(syscall.SIGTERM)
	Sh(t, l.root, "rm -r %s", oldNode.StateDir())
	oldNode.Cluster.Binary = r.Binary()
	OK(t, oldNode.Start())
	released := l.pod(t, 1, 1, softRoCE)
	released.library = r.Preload()
	oldNode.Cluster.Binary = Binary()
	linked(t, today, released)
	Equal(t, "the modes", today.scope(t).WireMode+" "+released.scope(t).WireMode, "private private")

	// The released agent does not take the question, and the guest may be too slow for what it gets instead.
	Fails(t, Err(today.pod.Run(Context(t), "ping", released.ip+":1")), "rejected")
	runPrograms(t, "today-to-released", released, today, "rping", "udaddy")
	runPrograms(t, "released-to-today", today, released, "rping", "cmtime")
	Equal(t, "connections that the kernel carried", today.established(t, nodeapi.Kernel), 0)

	server := released.start(t, "rping -s -V")
	released.listening(t, server)
	client := today.start(t, "stdbuf -oL rping -c -a %s -V -v", released.ip)
	pingsOn(t, client)
	oldNode.Stop(syscall.SIGTERM)
	OK(t, oldNode.Start())
	pingsOn(t, client)
	conns := released.conns(t, "state=ESTABLISHED")
	Equal(t, "the connections after the upgrade", len(conns), 1)
	Equal(t, "whether it is rping's", strings.HasSuffix(conns[0].Local, ":7174"), true)
	pausePings(t, client, server)
	client.Kill()
	awaitDisconnect(t, server)

	// The released library reaches a kernel through the new agent.
	k := l.kernel(t, 2)
	linked(t, k)
	runPrograms(t, "released-library-to-kernel", k, released, "rping")
}
