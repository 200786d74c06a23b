//go:build lab

package lab

import (
	"context"
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/guest"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// These tests are of what real adapters do, as far as Soft-RoCE does it too.

func TestDefaultClassAndHopLimit(t *testing.T) {
	l := newLab(t)
	plain, marked := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE+`"trafficClass": 0, "hopLimit": 9,`)
	k := l.kernel(t, 2)
	linked(t, plain, marked, k)
	Sh(t, l.root, "mount -t configfs none /sys/kernel/config")
	t.Cleanup(func() { Sh(t, l.root, "rmdir /sys/kernel/config/rdma_cm/*; umount /sys/kernel/config") })
	for _, h := range []*host{plain, marked} {
		Sh(t, l.root, "cd /sys/kernel/config/rdma_cm; mkdir %s; echo 106 > %[1]s/ports/1/default_roce_tos", h.device(t))
	}
	const routed = "create 0 tcp; %sresolve 0 %s 1; next; route 0; next; names 0"
	Contains(t, plain.traced(t, routed, "", marked.ip).Wait(t), "hops 64 class 106")
	Contains(t, plain.traced(t, routed, "tos 0 32; ", marked.ip).Wait(t), "class 32")
	Contains(t, marked.traced(t, routed, "", plain.ip).Wait(t), "hops 9 class 0")

	// The packets of the QPs are what counts: a class is in the second byte of IP, and the TTL in the ninth.
	Sh(t, k.ns, "nft 'add table ip seen; add chain ip seen in { type filter hook input priority 0; }; "+
		"add rule ip seen in udp dport 4791 @th,104,24 != 1 ip saddr %s @nh,8,8 106 counter; "+
		"add rule ip seen in udp dport 4791 @th,104,24 != 1 ip saddr %s ip ttl 9 counter'", plain.ip, marked.ip)
	for _, h := range []*host{plain, marked} {
		rpingBetween(t, k, h, k.ip, h.ip)
	}
	if rules := Sh(t, k.ns, "nft list ruleset"); strings.Contains(rules, "packets 0 ") {
		t.Fatalf("no data came with the class, or with the hop limit:\n%s", rules)
	}
}

func TestRenamedDevice(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	Serve(t, Client(t, b.pod), ":1")
	dialer := &client.Dialer{Client: Client(t, a.pod)}
	conn := Must(dialer.Dial(Context(t), b.ip+":1"))(t)
	// The other pod's device takes the old name.
	name := a.device(t)
	Sh(t, l.root, "rdma dev set %s name roce0; rdma dev set %s name %[1]s", name, b.device(t))
	Sh(t, a.ns, "ip addr add 192.0.2.77/24 dev net1")
	Eventually(t, "the agent follows the name", func() bool { return a.device(t) == "roce0" })
	l.nodes[0].Stop(syscall.SIGKILL)
	OK(t, l.nodes[0].Start())
	Equal(t, "the device after a restart", a.device(t), "roce0")
	Must(dialer.Dial(Context(t), b.ip+":1"))(t)
	OK(t, conn.Disconnect(Context(t)))
}

// A GID's index is free while its link is down, and another pod of the device can get it.
// shareDevice returns a function that adds a pod on the one RDMA device.
func shareDevice(t *testing.T, r *runtimeFor) func(name, address string) *host {
	Sh(t, r.root, "rdma link add shared0 type rxe netdev pf0")
	t.Cleanup(func() { Sh(t, r.root, "rdma link del shared0") })
	return func(name, address string) *host {
		pod, conf := r.newPod(t, name)
		network := r.network(t, "1.0.0", fmt.Sprintf(`{"type": "macvlan", "master": "pf0", "ipam": {"type": "static", "addresses": [{"address": "%s/24"}]}},`, address), `"pkey": 1`)
		Must(r.cni.AddNetworkList(t.Context(), network, conf))(t)
		t.Cleanup(func() { OK(t, r.cni.DelNetworkList(context.Background(), network, conf)) })
		return &host{pod: pod, ns: pod.NS, ip: address}
	}
}

// Soft-RoCE receives nothing on a macvlan in another namespace, so each pod dials itself.
func TestPodsOnOnePort(t *testing.T) {
	add := shareDevice(t, newRuntime(t))
	pods := []*host{add("one", "192.0.2.3"), add("two", "192.0.2.4")}
	linked(t, pods...)
	for _, h := range pods {
		Fails(t, Err(h.pod.Run(Context(t), "ping", h.ip+":1")), "rejected")
		c := Client(t, h.pod)
		Serve(t, c, ":1")
		Must((&client.Dialer{Client: c}).Dial(Context(t), h.ip+":1"))(t)
	}
	for _, h := range pods {
		Eventually(t, "the pod has its two ends and no other", func() bool { return len(h.conns(t, "state=established")) == 2 })
	}
}

// A RoCE link that is down has no GIDs.
func TestRestartWithTheLinkDown(t *testing.T) {
	keepQP1(t)
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	Serve(t, Client(t, b.pod), ":1")
	conn := Must((&client.Dialer{Client: Client(t, a.pod)}).Dial(Context(t), b.ip+":1"))(t)
	a.pod.Node.Stop(syscall.SIGKILL)
	Sh(t, a.ns, "ip link set net1 down")
	OK(t, a.pod.Node.Start())
	Equal(t, "the connections after the restart", len(a.conns(t, "state=established")), 1)
	Sh(t, a.ns, "ip link set net1 up")
	linked(t, a)
	OK(t, conn.Disconnect(Context(t)))
	Equal(t, "the connections at the peer", len(b.conns(t, "state=established")), 0)
}

func TestGIDIndexOfADownedLink(t *testing.T) {
	add := shareDevice(t, newRuntime(t))
	indexes := func(h *host) (all []uint8) {
		for _, a := range h.scope(t).Addresses {
			all = append(all, a.GIDIndex)
		}
		return all
	}
	one := add("one", "192.0.2.3")
	had := indexes(one)
	Sh(t, one.ns, "ip link set net1 down")
	Eventually(t, "the agent sees it down", func() bool { return !one.scope(t).Up })
	two := add("two", "192.0.2.4")
	Eventually(t, "the second pod has an index of the first's", func() bool {
		return slices.ContainsFunc(indexes(two), func(index uint8) bool { return slices.Contains(had, index) })
	})
	for _, index := range indexes(one) {
		Equal(t, fmt.Sprint("both pods claim index ", index), slices.Contains(indexes(two), index), false)
	}
}

func TestVFWithoutRDMAIsLoud(t *testing.T) {
	l := newLab(t)
	pod := l.pod(t, 0, 0, onUDP)
	linked(t, pod)
	const warning = "has no RDMA device, so it uses the udp transport"
	for _, says := range []string{pod.run(t, "doctor"), pod.run(t, "why"), l.doctor(0), l.nodes[0].Log()} {
		Contains(t, says, string(l.vfs[0]), warning)
	}
	Equal(t, "the metric", pod.metric(t, "rdma_cm_scopes_without_rdma"), 1)
}

// exclusiveMode can be set and unset only while there is no namespace but the host's.
func exclusiveMode(t *testing.T) {
	set := func(mode string) {
		Eventually(t, "the mode is "+mode, func() bool { return exec.Command("rdma", "system", "set", "netns", mode).Run() == nil })
	}
	set("exclusive")
	t.Cleanup(func() { set("shared") })
}

// keepQP1 swaps in the build of Soft-RoCE in which a device keeps its QP 1.
func keepQP1(t *testing.T) {
	swap := func(load ...string) {
		Eventually(t, "rdma_rxe unloads", func() bool { return !sysfs.Host.Loaded("rdma_rxe") || exec.Command("rmmod", "rdma_rxe").Run() == nil })
		if out, err := exec.Command(load[0], load[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v: %s", load, err, out)
		}
	}
	swap("insmod", filepath.Join(guest.Cache(), "kernel", "rxe_keeping_qp1.ko"))
	t.Cleanup(func() { swap("modprobe", "rdma_rxe") })
}

func TestExclusiveMode(t *testing.T) {
	exclusiveMode(t)
	t.Run("with a Soft-RoCE that loses QP 1", func(t *testing.T) {
		r := newRuntime(t)
		pod, _ := r.newPod(t, "pod")
		start := r.state(t)
		Fails(t, Err(pod.CNI("ADD", "net1", fmt.Sprintf(`%s "deviceID": %q`, softRoCE, r.vfs[0]))), "no QP 1 after a move")
		Equal(t, "the host after the failed ADD", r.state(t), start)
	})

	keepQP1(t)
	r := newRuntime(t)
	start := r.state(t)
	t.Run("with one that can move", func(t *testing.T) {
		// Both devices have one name, each in its own namespace.
		const keys = softRoCE + `"rdmaIsolation": true, "args": {"cni": {"rdmaDeviceName": "rdma0"}},`
		a, b := r.pod(t, 0, 0, keys), r.pod(t, 1, 1, keys)
		k := r.addresses(2)
		k.ns, k.ifName, k.rdmaDevice = r.root, sysfs.Host.Netdev(r.vfs[2]), "kernel2"
		OK(t, testnet.AddAddresses(k.ns, k.ifName, k.ip+"/24"))
		Sh(t, k.ns, "rdma link add kernel2 type rxe netdev %s", k.ifName)
		t.Cleanup(func() { Sh(t, k.ns, "rdma link del kernel2; ip addr flush dev %s; ip link set %[1]s down", k.ifName) })
		linked(t, a, b)
		Equal(t, "the host's devices", Sh(t, r.root, "ls /sys/class/infiniband"), "kernel2\n")
		for _, h := range []*host{a, b} {
			Equal(t, "the pod's devices", strings.Fields(Sh(t, h.ns, "rdma dev | cut -d: -f2")), []string{"rdma0"})
			Equal(t, "the scope", fmt.Sprint(h.scope(t).RDMADevice, " ", h.scope(t).OtherPeers), "rdma0 kernel")
			h.ownSysfs = true
		}
		some := []string{"rping", "udaddy", "ib_write_bw"}
		runPrograms(t, "pod-to-pod", a, b, some...)
		// Each device's counters are in its own pod's sysfs, under the one name.
		Equal(t, "the pod's traffic is counted", b.counts(t)[nodeapi.SentBytes] > 0, true)
		Equal(t, "the isolation", *Get[[]nodeapi.Pod](t, b.pod.Node, "pods", "isolation=true")[0].Scopes[0].Isolation, nodeapi.Isolation{Exclusive: true})
		Equal(t, "connections that the kernel carried", b.established(t, nodeapi.Kernel), 0)
		runPrograms(t, "pod-to-kernel", k, a, some...)
		runPrograms(t, "kernel-to-pod", b, k, some...)

		server := k.start(t, "rping -s -V")
		k.listening(t, server)
		caller := a.start(t, "stdbuf -oL rping -c -a %s -V -v", k.ip)
		pingsOn(t, caller)
		r.nodes[0].Stop(syscall.SIGKILL)
		OK(t, r.nodes[0].Start())
		pingsOn(t, caller)
		Equal(t, "the QP's connection", inspectPod[nodeapi.QP](t, a, "qps")[0].Conn, a.conns(t, "state=ESTABLISHED")[0].ID)
		pausePings(t, caller, server)
		a.run(t, "disconnect", a.conns(t, "state=ESTABLISHED")[0].ID)
		awaitDisconnect(t, server)
	})
	Equal(t, "the host after DEL", r.state(t), start)
}

// A listener on every address would take a TCP port on the iWARP device.
func TestBesideIWARP(t *testing.T) {
	l := newLab(t)
	Sh(t, l.root, "modprobe siw; rdma link add siw0 type siw netdev pf0")
	t.Cleanup(func() { Sh(t, l.root, "rdma link del siw0") })
	pod, k := l.pod(t, 0, 0, softRoCE), l.kernel(t, 1)
	linked(t, pod, k)
	OK(t, pod.ns.Do(func() error {
		tcp, err := net.Listen("tcp", ":7000")
		t.Cleanup(func() { _ = tcp.Close() })
		return err
	}))
	server := pod.start(t, "rping -s -P -p 7000 -V")
	pod.listening(t, server)
	Contains(t, k.start(t, "rping -c -a %s -p 7000 -C 2 -V -v", pod.ip).WaitForRDMAProgram(t), "rdma-ping-1")

	// The listeners outlive the agent, and follow a new address.
	l.nodes[0].Stop(syscall.SIGKILL)
	OK(t, l.nodes[0].Start())
	Sh(t, pod.ns, "ip addr add 192.0.2.77/24 dev net1")
	Eventually(t, "the kernel listens on the new address", func() bool { return strings.Contains(pod.kernelIDs(t), "192.0.2.77:7000") })
	for _, ip := range []string{pod.ip, "192.0.2.77"} {
		Contains(t, k.start(t, "rping -c -a %s -p 7000 -C 2 -V -v", ip).WaitForRDMAProgram(t), "rdma-ping-1")
	}
}
