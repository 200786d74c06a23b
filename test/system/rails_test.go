package system

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// railKeys is a network with 192.0.2.N, 2001:db8::N, and a route through a gateway in each family.
func railKeys(n int) string {
	return fmt.Sprintf(`"bridge": %q, "ipam": {"type": "static", "addresses": [{"address": "192.0.2.%d/24"}, {"address": "2001:db8::%[2]d/64"}],
		"routes": [{"dst": "198.51.100.0/24", "gw": "192.0.2.9"}, {"dst": "2001:db8:1::/64", "gw": "2001:db8::9"}]}`, testnet.Bridge, n)
}

func addRail(t *testing.T, p *testnet.Pod, n int) {
	Must(p.CNI("ADD", fmt.Sprint("net", n), railKeys(n)))(t)
}
func delRail(t *testing.T, p *testnet.Pod, n int) {
	Must(p.CNI("DEL", fmt.Sprint("net", n), railKeys(n)))(t)
}

func newRailPod(t *testing.T) *testnet.Pod {
	Need(t, "ip", "/usr/lib/cni/static")
	return Must(Node(t, Cluster(t), "node").NewPod("rails"))(t)
}

// railState is all that the plugin may set for overlapping interfaces.
func railState(t *testing.T, p *testnet.Pod) string {
	files, _ := os.ReadDir(p.Node.StateDir() + "/rails")
	return fmt.Sprint(len(files), Sh(t, p.NS, `ip rule; ip -6 rule; ip route show table all | grep -E 'table [0-9]' || true
		cd /proc/sys/net/ipv4/conf; grep . net1/arp_* net1/accept_local`))
}

func TestRailsInOneSubnet(t *testing.T) {
	t.Parallel()
	p := newRailPod(t)
	addRail(t, p, 1)
	alone := railState(t, p)
	addRail(t, p, 2)
	addRail(t, p, 3)
	// The peer is also the gateway, to addresses of its own.
	peer := Must(p.Node.AddPod("peer", "", "192.0.2.9/24", "2001:db8::9/64", "198.51.100.1/24", "2001:db8:1::1/64"))(t)
	near, far := Client(t, p), Client(t, peer)
	Serve(t, near, ":1")
	Serve(t, far, ":1")
	for n := 1; n <= 3; n++ {
		v4, v6 := fmt.Sprint("192.0.2.", n), fmt.Sprint("2001:db8::", n)
		for range 4 {
			Sh(t, peer.NS, "ip neigh flush all")
			Must(dial(t, far, v4+":1"))(t)
		}
		for to, from := range map[string]string{"192.0.2.9:1": v4, "198.51.100.1:1": v4, "[2001:db8::9]:1": v6, "[2001:db8:1::1]:1": v6} {
			conn := Must((&client.Dialer{Client: near, Source: netip.MustParseAddr(from)}).Dial(Context(t), to))(t)
			Contains(t, cli(t, p.Node, "describe", idOf(conn)), fmt.Sprint("net", n))
		}
		// Any other program's traffic takes the same way.
		Contains(t, Sh(t, p.NS, "ip route get 198.51.100.1 from %s", v4), fmt.Sprint("dev net", n))
	}
	Contains(t, Must(p.Run(Context(t), "ping", "192.0.2.9:1", "--source", "192.0.2.3"))(t), "seq=1")
	Must(p.Run(Context(t), "doctor"))(t)

	delRail(t, p, 2)
	Contains(t, Sh(t, p.NS, "ip rule; cat /proc/sys/net/ipv4/conf/net1/arp_ignore"), "from 192.0.2.1", "from 192.0.2.3", "\n1\n")
	delRail(t, p, 3)
	Equal(t, "the first rail, alone again", railState(t, p), alone)
}

func TestRailsLeaveOtherPluginsAlone(t *testing.T) {
	t.Parallel()
	Need(t, "/usr/lib/cni/sbr")
	p := newRailPod(t)
	keys := fmt.Sprintf(`"bridge": %q, "ipam": {"type": "static", "addresses": [{"address": "192.0.2.1/24"}]}`, testnet.Bridge)
	result := strings.Replace(Must(p.CNI("ADD", "net1", keys))(t), "1.1.0", "1.0.0", 1)
	for name, more := range map[string]string{"sbr": "", "tuning": fmt.Sprintf(`"dataDir": %q, "sysctl": {"net.ipv4.conf.net1.arp_ignore": "2"},`, TempDir(t))} {
		cmd := p.CNICommand("ADD", "net1", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "rdma", "type": %q, %s "prevResult": %s}`, name, more, result))
		cmd.Path = "/usr/lib/cni/" + name
		Must(testnet.Output(p.Node.NS, cmd))(t)
	}
	theirs := railState(t, p)
	addRail(t, p, 2)
	Equal(t, "the rules for the first rail", strings.Count(Sh(t, p.NS, "ip rule"), "from 192.0.2.1 "), 1)
	Equal(t, "arp_ignore", Sh(t, p.NS, "cat /proc/sys/net/ipv4/conf/net[12]/arp_ignore"), "2\n1\n")
	Must(p.Run(Context(t), "doctor"))(t)
	delRail(t, p, 2)
	Equal(t, "the first rail, alone again", railState(t, p), theirs)
}

func TestRailsOfADeadPod(t *testing.T) {
	t.Parallel()
	p := newRailPod(t)
	addRail(t, p, 1)
	addRail(t, p, 2)
	p.NS.Close()
	delRail(t, p, 1)
	delRail(t, p, 2)
	Equal(t, "the records left", len(Must(os.ReadDir(p.Node.StateDir()+"/rails"))(t)), 0)
}

// Addresses that come after ADD are too late for the plugin, but not for doctor.
func TestDoctorSeesOverlappingRails(t *testing.T) {
	t.Parallel()
	p := newRailPod(t)
	for n := 1; n <= 2; n++ {
		OK(t, p.Attach(fmt.Sprint("net", n), fmt.Sprintf(`"bridge": %q`, testnet.Bridge), fmt.Sprintf("192.0.2.%d/24", n)))
	}
	Fails(t, Err(p.Run(Context(t), "doctor")), "net2 is in 192.0.2.0/24 too, and answers ARP for 192.0.2.1", "arp_ignore=1")
	Sh(t, p.NS, "cd /proc/sys/net/ipv4/conf/all; echo 1 > arp_ignore; echo 1 > rp_filter")
	Fails(t, Err(p.Run(Context(t), "doctor")), "replies from 192.0.2.2 are routed through net1")
	Sh(t, p.NS, "cd /proc/sys/net/ipv4/conf/all; echo 2 > rp_filter")
	Must(p.Run(Context(t), "doctor"))(t)
}

func TestHopLimitIsOnTheRoutes(t *testing.T) {
	t.Parallel()
	p := newRailPod(t)
	addRail(t, p, 1)
	Must(p.CNI("ADD", "net2", `"hopLimit": 9, `+railKeys(2)))(t)
	for _, to := range []string{"192.0.2.9", "198.51.100.1"} {
		Contains(t, Sh(t, p.NS, "ip route get %s from 192.0.2.2", to), "dev net2", "hoplimit 9")
		Equal(t, "the other rail has it too", strings.Contains(Sh(t, p.NS, "ip route get %s oif net1", to), "hoplimit"), false)
	}
	Equal(t, "IPv6's", Sh(t, p.NS, "cat /proc/sys/net/ipv6/conf/net2/hop_limit"), "9\n")
}

func TestPingAddresses(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	Serve(t, p.cb, ":7")
	for _, args := range []string{ipB + ":7", ipB + " --port 7", ipB + ":7 -p 7", "[2001:db8::2]:7", "2001:db8::2 -p 7", "[2001:db8::2] -p 7 --source 2001:db8::1"} {
		Contains(t, Must(p.a.Run(Context(t), strings.Fields("ping "+args)...))(t), "seq=1")
	}
	for args, want := range map[string]string{ipB: "has no port", "2001:db8::2": "[IPV6]:PORT", ipB + ":7 -p 8": "keep one", ipB + ":70000": "up to 65535",
		ipB + ":7 --source net1": "one of the pod's IP addresses", ipB + ":7 --source 192.0.2.99": "not an address of the pod"} {
		Fails(t, Err(p.a.Run(Context(t), strings.Fields("ping "+args)...)), want)
	}
}
