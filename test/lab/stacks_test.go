//go:build lab

package lab

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var stacks = flag.Int("stacks", 5, "how many random networks TestStacksAndRoutes compares on")

// network is a pod's interfaces and routes, as input for ip -batch, and the addresses worth trying in it.
type network struct {
	commands       []string
	interfaces     []string
	sources, peers []string
}

func (n *network) add(format string, args ...any) {
	n.commands = append(n.commands, fmt.Sprintf(format, args...))
}

// randomNetwork stacks interfaces on net1 and on each other, and has one that is on no port.
// Interface i has 10.i.0.1 and fd00:i::1, and a neighbour that ends in 2. No packet need be sent.
func randomNetwork(seed uint64) *network {
	r, n := rand.New(rand.NewPCG(seed, 0)), &network{interfaces: []string{"net1"}}
	// Linux has a VLAN on anything but an ipvlan, and only one kind of other interface on a parent.
	takesVLAN, takesOther := []string{"net1"}, []string{"net1"}
	pick := func(names []string) string { return names[r.IntN(len(names))] }
	for i := 1; i <= 5; i++ {
		name := fmt.Sprint("nic", i)
		switch kind := r.IntN(6); {
		case i == 5:
			n.add("link add %s type dummy", name)
		case kind < 2 && len(takesOther) > 1:
			member := takesOther[len(takesOther)-1]
			takesOther = takesOther[:len(takesOther)-1]
			n.add("link add %s type %s", name, []string{"bridge", "bond mode balance-xor"}[kind])
			n.add("link set %s down master %s", member, name)
			n.add("link set %s up", member)
			takesVLAN = append(takesVLAN, name)
		case kind < 4 && len(takesOther) > 0:
			n.add("link add %s link %s type %s", name, takesOther[0], []string{"macvlan", "ipvlan"}[kind%2])
			takesOther = takesOther[1:]
		default:
			n.add("link add %s link %s type vlan id %d", name, pick(takesVLAN), i)
			takesVLAN, takesOther = append(takesVLAN, name), append(takesOther, name)
		}
		n.add("link set %s up", name)
		n.interfaces = append(n.interfaces, name)
	}
	for i, name := range n.interfaces {
		n.addAddresses(r, i, name)
	}
	for i := range 4 {
		n.addRoute(r, i)
	}
	return n
}

const neighbour = "neigh replace %s dev %s lladdr 02:00:00:00:00:02"

func (n *network) addAddresses(r *rand.Rand, i int, name string) {
	own4, own6 := fmt.Sprintf("10.%d.0.1", i), fmt.Sprintf("fd00:%d::1", i)
	n.add("addr add %s/%d dev %s", own4, []int{24, 24, 32}[r.IntN(3)], name)
	n.add("addr add %s/64 dev %s nodad", own6, name)
	peers := []string{fmt.Sprintf("10.%d.0.2", i), fmt.Sprintf("fd00:%d::2", i)}
	for _, peer := range append(peers, "fe80::2") {
		n.add(neighbour, peer, name)
	}
	n.sources, n.peers = append(n.sources, own4, own6), append(n.peers, peers...)
}

func (n *network) addRoute(r *rand.Rand, number int) {
	i := r.IntN(len(n.interfaces))
	name, to := n.interfaces[i], fmt.Sprintf("172.16.%d.9", number)
	switch r.IntN(7) {
	case 0:
		n.add("route add %s via 10.%d.0.2 dev %s onlink hoplimit 9", to, i, name)
	case 1:
		n.add("route add %s via inet6 fe80::2 dev %s", to, name)
	case 2:
		n.add("nexthop add id %d via fe80::2 dev %s", number+1, name)
		n.add("route add %s nhid %d src 10.%d.0.1", to, number+1, i)
	case 3:
		n.add("route add %s via inet6 fe80::2 dev %s table %d", to, name, 10+number)
		n.add("rule add from 10.%d.0.1 table %d", i, 10+number)
	case 4:
		n.add("route add %s dev %s src 10.%d.0.1", to, name, r.IntN(len(n.interfaces)))
		n.add(neighbour, to, name)
	case 5:
		n.add("route add %s %s", []string{"blackhole", "unreachable", "prohibit"}[r.IntN(3)], to)
	default:
		to = fmt.Sprintf("fd01:%d::9", number)
		n.add("route add %s via fe80::2 dev %s", to, name)
	}
	n.peers = append(n.peers, to)
}

// script binds to each address, and resolves each peer from no source and from one.
func (n *network) script(seed uint64) (lines []string) {
	r := rand.New(rand.NewPCG(seed, 1))
	for _, source := range n.sources {
		lines = append(lines, "create 0 tcp", "bind 0 "+source+" 7000", "names 0", "destroy 0")
	}
	for _, peer := range n.peers {
		sources := slices.DeleteFunc(slices.Clone(n.sources), func(s string) bool { return strings.Contains(s, ":") != strings.Contains(peer, ":") })
		for _, source := range []string{"", sources[r.IntN(len(sources))], sources[r.IntN(len(sources))]} {
			lines = append(lines, "create 0 tcp")
			if source != "" {
				lines = append(lines, "bind 0 "+source+" 0")
			}
			lines = append(lines, "reach 0 "+peer+" 1", "destroy 0")
		}
	}
	return lines
}

// outcomes leaves out what follows a bind that has failed, after which an ID of the kernel's is of no more use.
func outcomes(output string) []string {
	return strings.Split(regexp.MustCompile(`(?m)^(bind .* = E.*)\nreach .*$`).ReplaceAllString(output, "$1"), "\n")
}

// Both CMs are asked in the one namespace: the kernel's by the same program without the library.
func TestStacksAndRoutes(t *testing.T) {
	pod := newLab(t).pod(t, 0, 0, softRoCE)
	linked(t, pod)
	for seed := range uint64(*stacks) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			n := randomNetwork(seed)
			t.Cleanup(func() {
				Sh(t, pod.ns, `for i in 5 4 3 2 1; do ip link del nic$i || true; done; ip nexthop flush; ip rule flush protocol unspec
					ip route flush root 172.16/16; ip route flush table all root 172.16/16; ip -6 route flush root fd01::/16; ip addr flush to 10/8; ip addr flush to fd00::/8`)
			})
			Sh(t, pod.ns, "ip -batch - <<END\n%s\nEND", strings.Join(n.commands, "\n"))
			run := func(library string) *Process {
				cmd := exec.Command(Bin("cmtrace"), pod.ip, pod.ipv6, "0")
				cmd.Env, cmd.Stdin = []string{"LD_PRELOAD=" + library}, strings.NewReader(strings.Join(n.script(seed), "\n"))
				return Start(t, pod.ns, cmd)
			}
			// GIDs follow their addresses after a moment, so a difference must last.
			var difference string
			for try := 0; try == 0 || difference != "" && try < 4; try++ {
				time.Sleep(time.Duration(try) * time.Second)
				theirs, ours := run(""), run(Preload())
				difference = cmp.Diff(outcomes(theirs.Wait(t)), outcomes(ours.Wait(t)))
			}
			if difference != "" {
				t.Errorf("%s\n-kernel +ours:\n%s", strings.Join(n.commands, "\n"), difference)
			}
		})
	}
}

// onHostInterface is a pod on a macvlan or an ipvlan, with ours chained after it.
func (r *runtimeFor) onHostInterface(t *testing.T, name, kind, master, address string) *host {
	pod, conf := r.newPod(t, name)
	before := fmt.Sprintf(`{"type": %q, "master": %q, "ipam": {"type": "static", "addresses": [{"address": "%s/24"}]}},`, kind, master, address)
	network := r.network(t, "1.0.0", before, `"requireRDMA": true`)
	Must(r.cni.AddNetworkList(t.Context(), network, conf))(t)
	t.Cleanup(func() { OK(t, r.cni.DelNetworkList(context.Background(), network, conf)) })
	return &host{pod: pod, ns: pod.NS, ip: address}
}

// Soft-RoCE receives nothing through these, so each pod dials itself.
func TestStacksOnTheHost(t *testing.T) {
	r := newRuntime(t)
	shareDevice(t, r)
	Sh(t, r.root, `ip link add pf0.100 link pf0 up type vlan id 100; ip link add lag type bond mode balance-xor
		ip link set %s down master lag; ip link set lag up; rdma link add lag0 type rxe netdev lag; ip link add lag.100 link lag up type vlan id 100`, sysfs.Host.Netdev(r.vfs[6]))
	t.Cleanup(func() { Sh(t, r.root, "rdma link del lag0; ip link del lag; ip link del pf0.100") })
	for i, c := range [][3]string{{"macvlan", "pf0.100", "shared0"}, {"ipvlan", "lag", "lag0"}, {"ipvlan", "lag.100", "lag0"}} {
		pod := r.onHostInterface(t, fmt.Sprint("pod-", i), c[0], c[1], fmt.Sprint("198.51.100.", i+1))
		Eventually(t, "env has a GID", func() bool { return strings.Contains(pod.env(t), "NCCL_IB_GID_INDEX") })
		Contains(t, pod.env(t), "NCCL_IB_HCA=="+c[2]+":1")
		Contains(t, pod.traced(t, "create 0 tcp; bind 0 own4 7000; listen 0; names 0").Wait(t), "listen 0 = 0", "device 1")
	}

	// A second interface on the port is served though no network of ours has it, until one does.
	pod := r.onHostInterface(t, "two", "macvlan", "pf0", "192.0.2.1")
	Sh(t, r.root, "ip link add net2 link pf0 netns %s type macvlan", pod.ns.Path())
	OK(t, testnet.AddAddresses(pod.ns, "net2", "203.0.113.1/24"))
	has := func(s nodeapi.Scope) bool {
		return slices.ContainsFunc(s.Addresses, func(a nodeapi.Address) bool { return a.IP.String() == "203.0.113.1" })
	}
	Eventually(t, "net1 serves the address", func() bool { return has(pod.scope(t)) })
	rpingBetween(t, pod, pod, "203.0.113.1", "203.0.113.1")
	Must(chain(t, pod.pod, "net2", "203.0.113.2", `"pkey": 2,`))(t)
	scopes := inspectPod[nodeapi.Pod](t, pod, "pods")[0].Scopes
	Equal(t, "which scope has it", fmt.Sprint(scopes[0].Interface, has(scopes[0]), scopes[1].Interface, has(scopes[1])), "net1falsenet2true")
}

func TestGIDTableWithHoles(t *testing.T) {
	r := newRuntime(t)
	add := shareDevice(t, r)
	earlier := Must(netns.New())(t)
	Sh(t, r.root, `for n in $(seq 18); do echo link add mv$n link pf0 netns %s type macvlan; done | ip -batch -`, earlier.Path())
	Sh(t, earlier, `for n in $(seq 18); do echo addr add 198.51.100.$n/24 dev mv$n; echo link set mv$n up; done | ip -batch -`)
	Eventually(t, "the earlier pods have their GIDs", func() bool { return !sysfs.Host.RDMAPorts("shared0")[0].GID(36).IsZero() })
	pod := add("late", "192.0.2.1")
	_, index := pod.verbsFlags(t)
	connection := hold(t, pod, pod, 6000)
	Sh(t, earlier, `for n in $(seq 18); do echo link del mv$n; done | ip -batch -`)
	earlier.Close()

	// A restart has the agent search the table anew.
	r.nodes[0].Stop(syscall.SIGKILL)
	OK(t, r.nodes[0].Start())
	Sh(t, pod.ns, "ip addr add 203.0.113.1/24 dev net1")
	Eventually(t, "the agent has looked again", func() bool { return strings.Contains(fmt.Sprint(pod.scope(t).Addresses), "203.0.113.1") })
	_, after := pod.verbsFlags(t)
	Equal(t, "the index behind the hole", after, index)
	Equal(t, "the connection has ended", strings.Contains(connection.server.Output(), "DISCONNECTED"), false)

	// An address that is added anew moves into the hole.
	doctor := func() string {
		cmd := exec.Command("env", "NCCL_IB_GID_INDEX="+index, Binary(), "doctor")
		out, _ := testnet.Output(pod.ns, cmd) // its status is in the text
		return out
	}
	Equal(t, "doctor finds a stale variable", strings.Contains(doctor(), "NCCL_IB_GID_INDEX"), false)
	Sh(t, pod.ns, "ip addr flush dev net1 scope global; ip addr add 192.0.2.1/24 dev net1")
	Eventually(t, "env follows", func() bool {
		env := pod.env(t)
		return strings.Contains(env, "NCCL_IB_GID_INDEX=") && !strings.Contains(env, "NCCL_IB_GID_INDEX="+index)
	})
	Contains(t, doctor(), "NCCL_IB_GID_INDEX names the GID index "+index)
}

// With BGP on the host a rail has a /32, and its IPv4 routes have the leaf's link-local address as their next hop.
func TestIPv6NextHop(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	for i, h := range []*host{a, b} {
		Sh(t, h.ns, "ip addr add 10.0.0.%d/32 dev net1; ip addr add fe80::%[1]d/64 nodad dev net1; ip route add 10.0.0.0/16 via inet6 fe80::%d dev net1; "+
			"echo 2 > /proc/sys/net/ipv4/conf/net1/arp_ignore", i+1, 2-i)
		Eventually(t, "the address is served", func() bool { return strings.Contains(fmt.Sprint(h.scope(t).Addresses), "10.0.0.") })
	}
	rpingBetween(t, b, a, "10.0.0.2", "10.0.0.1")
}
