//go:build hardware

// Package hardware is the suite for an owner of real adapters; see docs/hardware.md.
// It borrows two free VFs of one physical function, and gives them back.
package hardware

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/client/verbs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var (
	pf   = flag.String("pf", "", "the physical function's interface")
	keys = flag.String("keys", "", `more config keys, such as '"pkey": "0x8001",'`)
)

func TestAdapter(t *testing.T) {
	if *pf == "" || os.Geteuid() != 0 {
		Skip(t, "run it as root, as: make hardware-test PF=ib0")
	}
	Need(t, "ip", "rping", "/usr/lib/cni/static")
	if os.Getenv("RDMA_CM_TEST_BIN") == "" {
		OK(t, Build(TempDir(t)))
	}
	host := Must(netns.Current())(t)
	node := Watch(t, Cluster(t).Adopt("node", host))
	OK(t, node.Start())
	// A GUID that was none may come back as all ones, and a rebind renumbers interfaces.
	state := func() string {
		return Sh(t, host, `ip link show %s | grep ' vf ' | sed -E 's/(ff:){7}ff/00:00:00:00:00:00:00:00/g'; ls /sys/class/net /sys/class/infiniband`, *pf)
	}
	before := state()
	t.Run("with two pods", func(t *testing.T) {
		var pods [2]*testnet.Pod
		for i := range pods {
			pods[i] = Must(node.NewPod(fmt.Sprint("pod-", i)))(t)
			config := fmt.Sprintf(`%s "master": %q, "ipam": {"type": "static", "addresses": [{"address": "198.18.0.%d/24"}]}`, *keys, *pf, i+1)
			Must(pods[i].CNI("ADD", "net1", config))(t)
			t.Cleanup(func() { Must(pods[i].CNI("DEL", "net1", config))(t) })
			Eventually(t, "the link is up", func() bool { return Get[nodeapi.Scope](t, node, "attachments/"+pods[i].Name+"/net1", "").Up })
			Contains(t, Must(pods[i].Run(t.Context(), "doctor"))(t), "over umad")
		}
		server := Start(t, pods[0].NS, exec.Command(Binary(), "run", "--", "rping", "-s", "-C", "100", "-V"))
		Eventually(t, "rping listens", func() bool { return len(Get[[]nodeapi.Listener](t, node, "listeners", "")) == 1 })
		pinger := Start(t, pods[1].NS, exec.Command(Binary(), "run", "--", "rping", "-c", "-a", "198.18.0.1", "-C", "100", "-V", "-v"))
		Contains(t, pinger.WaitForRDMAProgram(t), "rdma-ping-99")
		server.WaitForRDMAProgram(t)
		echo(t, pods[0], pods[1])
	})
	Equal(t, "the host afterwards", state(), before)
}

// echo sends a message over client/verbs. In exclusive mode a device opens only inside its pod.
func echo(t *testing.T, server, caller *testnet.Pod) {
	ctx, near, far := Context(t), verbs.New(verbs.Config{}), verbs.New(verbs.Config{})
	defer near.Close()
	defer far.Close()
	l, c := Must((&client.ListenConfig{Client: Client(t, server), NewQP: func() (client.QP, error) { return far, nil }}).Listen(ctx, ":1"))(t), Client(t, caller)
	var both errgroup.Group
	both.Go(func() error { return server.NS.Do(func() error { return Err(l.Accept(ctx)) }) })
	OK(t, errors.Join(caller.NS.Do(func() error { return Err((&client.Dialer{Client: c, QP: near}).Dial(ctx, "198.18.0.1:1")) }), both.Wait()))
	OK(t, near.Send(ctx, []byte("over the VF")))
	Equal(t, "the message", string(Must(far.Receive(ctx))(t)), "over the VF")
}
