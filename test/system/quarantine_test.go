package system

import (
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The lab has the pods with QPs.
func TestQuarantine(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	n := p.a.Node
	Serve(t, p.ca, ":1")
	Serve(t, p.cb, ":1")
	near, far := p.connect(t)

	Contains(t, cli(t, n, "quarantine", "--pod", p.a.Name), "is in quarantine", "the link stays up")
	ended(t, near, client.ErrBroken)
	Eventually(t, "the peer hears", func() bool { return far.Err() != nil })
	Fails(t, Err(p.a.Run(Context(t), "quarantine", "--pod", p.a.Name, "--release")))

	n.Stop(syscall.SIGKILL)
	OK(t, n.Start())
	Contains(t, cli(t, n, "pods"), "QUARANTINED")
	Is(t, Err(dial(t, p.ca, ipB+":1")), cm.ErrDenied)
	Fails(t, Err(dial(t, p.cb, ipA+":1")), "denied by policy")
	Contains(t, cli(t, n, "why"), "the pod is in quarantine")

	Contains(t, cli(t, n, "quarantine", "--pod", p.a.Name, "--release"), "not in quarantine any more")
	Must(dial(t, p.ca, ipB+":1"))(t)
	Must(dial(t, p.cb, ipA+":1"))(t)
}
