//go:build lab

package lab

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// rail gives a pod one more VF, with an address in each family and the given routes.
func (l *lab) rail(t *testing.T, h *host, ifName string, vf int, keys, routes string) *host {
	rail := l.addresses(vf)
	rail.pod, rail.ns = h.pod, h.ns
	keys = fmt.Sprintf(`"deviceID": %q, %s "ipam": {"type": "static", "addresses": [{"address": "%s/24"}, {"address": "%s/64"}], "routes": [%s]}`,
		l.vfs[vf], keys, rail.ip, rail.ipv6, routes)
	Must(h.pod.CNI("ADD", ifName, keys))(t)
	t.Cleanup(func() { Must(h.pod.CNI("DEL", ifName, keys))(t) })
	Eventually(t, "the rail is up", func() bool { return strings.Contains(Sh(t, h.ns, "ip -br link show %s", ifName), " UP ") })
	return rail
}

// rpingBetween moves data, from the given source address.
func rpingBetween(t *testing.T, server, caller *host, to, from string) {
	t.Helper()
	s := server.start(t, "rping -s -a %s -C 2 -V", to)
	server.listening(t, s)
	Contains(t, caller.start(t, "rping -c -a %s -I %s -C 2 -V -v", to, from).WaitForRDMAProgram(t), "rdma-ping-1")
	s.WaitForRDMAProgram(t)
}

func TestRailsInOneSubnet(t *testing.T) {
	l := newLab(t)
	first, peer, k := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 2, softRoCE), l.kernel(t, 3)
	// The kernel peer is also the gateway to an address of its own in another subnet.
	const routed = "198.51.100.1"
	Sh(t, k.ns, "ip addr add %s/24 dev %s", routed, k.ifName)
	second := l.rail(t, first, "net2", 1, softRoCE, fmt.Sprintf(`{"dst": "198.51.100.0/24", "gw": %q}`, k.ip))
	linked(t, first, peer, k)
	first.run(t, "doctor")
	for _, rail := range []*host{first, second} {
		for _, other := range []*host{peer, k} {
			Sh(t, other.ns, "ip neigh flush all")
			rpingBetween(t, rail, other, rail.ip, other.ip)
			rpingBetween(t, other, rail, other.ip, rail.ip)
		}
		rpingBetween(t, k, rail, k.ipv6, rail.ipv6)
		rpingBetween(t, k, rail, routed, rail.ip)
	}
	// One rail reaches the other over the wire.
	rpingBetween(t, second, first, second.ip, first.ip)
}

func TestVLANInThePod(t *testing.T) {
	l := newLab(t)
	pod, peer, k := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE), l.kernel(t, 2)
	linked(t, pod, peer, k)
	for i, h := range []*host{pod, peer, k} {
		Sh(t, h.ns, "ip link add link %s name tagged type vlan id 7 egress 6:5; ip addr add 203.0.113.%d/24 dev tagged; ip link set tagged up", cmp.Or(h.ifName, "net1"), i+1)
	}
	for _, h := range []*host{pod, peer} {
		Eventually(t, "the VLAN's address is served", func() bool {
			return slices.ContainsFunc(h.scope(t).Addresses, func(a nodeapi.Address) bool { return a.Interface == "tagged" })
		})
	}
	rpingBetween(t, peer, pod, "203.0.113.2", "203.0.113.1")
	rpingBetween(t, k, pod, "203.0.113.3", "203.0.113.1")
	rpingBetween(t, pod, k, "203.0.113.1", "203.0.113.3")

	// Class 16 is priority 6, which the VLAN maps to 5; the kernel gives the same.
	for h, to := range map[*host]string{pod: "203.0.113.2", k: "203.0.113.2"} {
		Contains(t, h.traced(t, "create 0 tcp; tos 0 16; resolve 0 %s 1; next; route 0; next; names 0", to).Wait(t), "class 16 sl 5")
	}
}
