package system

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestPingChecksFullSizeFrames(t *testing.T) {
	t.Parallel()
	Need(t, "nft")
	p, ctx := newPair(t), Context(t)
	Serve(t, p.cb, ":1")
	ping := func(address string, flags ...string) (string, error) {
		return p.a.Run(ctx, append([]string{"ping", address, "--port", "1"}, flags...)...)
	}
	dropAtPeer := func(match string) {
		Sh(t, p.b.NS, "nft 'flush ruleset; add table inet f; add chain inet f in { type filter hook input priority 0; }; add rule inet f in %s drop'", match)
	}
	// The probe is as large as RoCE's largest packet, to the byte.
	for address, size := range map[string]int{ipB: 1088, "2001:db8::2": 1108} {
		dropAtPeer(fmt.Sprint("meta length gt ", size))
		Contains(t, Must(ping(address))(t), fmt.Sprintf("(path MTU 1024, an IP packet of %d bytes) gets through", size))
		dropAtPeer(fmt.Sprint("meta length ge ", size))
		Fails(t, Err(ping(address)), "got no answer")
	}
	dropAtPeer("udp dport != 4791")
	Contains(t, Must(ping(ipB))(t), "was not checked: the peer sends no ICMP")

	Lose(t, p.b.NS, 0)
	Sh(t, p.cluster.Switch, "ip link set node-2 mtu 1000")
	Fails(t, Err(ping(ipB)), "seq=1 connect", "got no answer, and small ones did", "raise the MTU")
	Must(ping(ipB, "--check-mtu=false"))(t)
}

func TestMTURejectShowsBothMTUs(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	Serve(t, p.cb, ":1")
	Sh(t, p.b.NS, "ip -6 addr flush dev net1; ip link set net1 mtu 700")
	Eventually(t, "the peer refuses", func() bool {
		_, err := dial(t, p.ca, ipB+":1")
		return err != nil && strings.Contains(err.Error(), "the path MTU here is 1024, and the peer takes at most 512")
	})
	Contains(t, cli(t, p.a.Node, "why"), "rejected a path MTU of 1024, and takes at most 512")
	Contains(t, cli(t, p.b.Node, "why"), "asked for a path MTU of 1024, and net1 takes at most 512")
}

func TestTopAndEnvWithoutADevice(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t), Context(t)
	n := p.a.Node
	Must(n.AddPod("0-idle", tenant, "192.0.2.3/24"))(t)
	Serve(t, p.cb, ":1")
	Start(t, p.a.NS, exec.Command(Binary(), "bench", ipB+":1", "--count", "10000000", "--parallel", "1"))
	var rates []nodeapi.Rate
	Eventually(t, "top has the busy pod first", func() bool {
		OK(t, json.Unmarshal([]byte(cli(t, n, "top", "--sort", "connects", "--interval", "500ms", "-o", "json")), &rates))
		return rates[0].Pod == "a" && rates[0].Connections > 0
	})
	Equal(t, "the other", rates[1:], []nodeapi.Rate{{Identity: nodeapi.Identity{Pod: "0-idle", Namespace: "default"}}})
	own := Must(p.a.Run(ctx, "top", "--interval", "500ms", "--count", "2"))(t)
	Equal(t, "the pod's own two views", [2]int{strings.Count(own, "default/a "), strings.Count(own, "idle")}, [2]int{2, 0})
	Fails(t, Err(p.a.Run(ctx, "top", "--interval", "1ms")), "500ms to 1m")
	Fails(t, Err(p.a.Run(ctx, "qps", "--state", "established")), "RTS")
	Equal(t, "env", Must(p.a.Run(ctx, "env"))(t), "# net1 is left out: it has no RDMA device\n")
}
