package system

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// withLease is a new pod whose IPAM plugin prints the given keys of a result.
func withLease(t *testing.T, n *testnet.Node, name, lease string) *testnet.Pod {
	p := Must(n.NewPod(name))(t)
	p.CNIPath = TempDir(t)
	script := fmt.Sprintf("#!/bin/sh\ncat >/dev/null\necho '{\"cniVersion\": \"1.0.0\", %s}'\n", lease)
	OK(t, os.WriteFile(p.CNIPath+"/fixed", []byte(script), 0o700))
	Must(p.CNI("ADD", "net1", bridged+`, "ipam": {"type": "fixed"}`))(t)
	return p
}

const dualStack = `"ips": [{"address": "192.0.2.1/24", "gateway": "192.0.2.254"}, {"address": "2001:db8::1/64", "gateway": "2001:db8::fe"}]`

func TestLeaseIsUsableAtOnce(t *testing.T) {
	t.Parallel()
	Need(t, "ip")
	p := withLease(t, Node(t, Cluster(t), "node"), "a", dualStack+`, "routes": [
		{"dst": "198.51.100.0/24", "mtu": 1300, "advmss": 1200, "priority": 7},
		{"dst": "203.0.113.0/24", "gw": "192.0.2.9", "table": 100},
		{"dst": "2001:db8:1::/48"}]`)
	Equal(t, "the addresses that wait for duplicate detection", Sh(t, p.NS, "ip -6 address show tentative"), "")
	Contains(t, Sh(t, p.NS, "ip route show table all"),
		"198.51.100.0/24 via 192.0.2.254 dev net1 metric 7 mtu 1300 advmss 1200",
		"203.0.113.0/24 via 192.0.2.9 dev net1 table 100",
		"2001:db8:1::/48 via 2001:db8::fe dev net1")
}

// The judge is a neighbour's kernel, which remembers both addresses under an earlier pod's MAC.
func TestReusedAddressesAreAnnounced(t *testing.T) {
	t.Parallel()
	Need(t, "ip")
	n := Node(t, Cluster(t), "node")
	neighbour := Must(n.AddPod("neighbour", "", "192.0.2.2/24", "2001:db8::2/64"))(t)
	addresses := []string{"192.0.2.1", "2001:db8::1"}
	for _, address := range addresses {
		Sh(t, neighbour.NS, "ip neighbour add %s lladdr 02:00:00:00:00:99 dev net1 nud stale", address)
	}
	p := withLease(t, n, "a", dualStack)
	mac := strings.Fields(Sh(t, p.NS, "ip -brief link show net1"))[2]
	for _, address := range addresses {
		Eventually(t, "the neighbour has the new MAC for "+address, func() bool {
			return strings.Contains(Sh(t, neighbour.NS, "ip neighbour show %s", address), mac)
		})
	}
}
