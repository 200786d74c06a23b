//go:build lab

package lab

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var withKernelOnly = flag.Bool("kernel-to-kernel", false, "run the programs between two kernel CMs too, to tell our faults from Soft-RoCE's")

// program is a server and a client. IP and IP6 stand for the server's
// addresses, and DEV for each side's own device.
type program struct {
	name, server, client string
	// want must be in the client's output.
	want string
	// abort is a crash that either side can have as it closes, on any CM. It earns two more runs.
	abort string
	// tcpPort is set if the server first waits on a TCP socket, and stays if it does not end by itself.
	tcpPort, clients int
	stays            bool
}

const ucx = "UCX_TLS=rc_verbs,ud_verbs UCX_SOCKADDR_TLS_PRIORITY=rdmacm UCX_NET_DEVICES=DEV:1 ucp_client_server -c tag"
const ucxAbort = "wait_ctx->cb_id == (-1)"

const fio = "fio --name=job --ioengine=rdma --port=8998 --bs=4k --size=64k --thread"

var programs = []program{
	{name: "rping", server: "rping -s -C 5 -V", client: "rping -c -a IP -C 5 -V -v", want: "rdma-ping-4"},
	{name: "rping-ipv6", server: "rping -s -a IP6 -C 2 -V", client: "rping -c -a IP6 -C 2 -V -v", want: "rdma-ping-1"},
	{name: "rping-persistent", server: "rping -s -P -V", client: "rping -c -a IP -C 2 -V -v", want: "rdma-ping-1", clients: 6, stays: true},
	{name: "ucmatose", server: "ucmatose -c 4 -m", client: "ucmatose -c 4 -m -s IP", want: "return status 0"},
	{name: "udaddy", server: "udaddy", client: "udaddy -s IP", want: "return status 0"},
	{name: "rdma_server", server: "rdma_server", client: "rdma_client -s IP", want: "end 0"},
	{name: "rstream", server: "rstream -S 1024 -C 4 -I 2 -T v", client: "rstream -s IP -S 1024 -C 4 -I 2 -T v", want: "custom"},
	{name: "cmtime", server: "cmtime", client: "cmtime -s IP -c 20", want: "destroy", stays: true},
	{name: "ib_send_bw", server: "ib_send_bw -R -F -d DEV -n 20 -s 1024", client: "ib_send_bw -R -F -d DEV -n 20 -s 1024 IP", want: "1024"},
	{name: "ib_write_bw", server: "ib_write_bw -R -F -d DEV -n 20 -s 1024", client: "ib_write_bw -R -F -d DEV -n 20 -s 1024 IP", want: "1024"},
	{name: "ib_read_lat", server: "ib_read_lat -R -F -d DEV -n 20", client: "ib_read_lat -R -F -d DEV -n 20 IP", want: "t_typical"},
	{name: "qperf", server: "qperf", client: "qperf IP -cm1 -t 1 -to 30 rc_lat", want: "latency", tcpPort: 19765, stays: true},
	{name: "fi_pingpong", server: "fi_pingpong -p verbs -e msg -d DEV -I 5 -S 64", client: "fi_pingpong -p verbs -e msg -d DEV -I 5 -S 64 IP", want: "usec/xfer", tcpPort: 47592},
	{name: "fio", server: fio + " --rw=read", client: fio + " --rw=write --verb=write --hostname=IP", want: "err= 0"},
	{name: "ucx", server: ucx + " -l IP", client: ucx + " -a IP", want: "ABCDEFGHIJKLMNO", stays: true, abort: ucxAbort},
}

func (p *program) run(t *testing.T, server, client *host) {
	const runs = 3
	for range runs {
		if aborted := p.runOnce(t, server, client); !aborted {
			return
		}
	}
	t.Errorf("%d runs in a row have aborted", runs)
}

func (p *program) runOnce(t *testing.T, server, client *host) (aborted bool) {
	fill := func(command string, h *host) string {
		return strings.NewReplacer("IP6", server.ipv6, "IP", server.ip, "=DEV", "="+h.device(t), " DEV", " "+h.device(t)).Replace(command)
	}
	if strings.Contains(p.client, "IP6") {
		hearsNeighbourDiscovery(t, server, client)
	}
	s := server.start(t, "%s", fill(p.server, server))
	defer func() {
		if t.Failed() {
			t.Logf("the server printed:\n%s", s.Output())
		}
	}()
	if p.tcpPort == 0 {
		server.listening(t, s)
	} else {
		Eventually(t, "the server listens", func() bool { return s.Exited() || Sh(t, server.ns, "ss -Hltn sport = :%d", p.tcpPort) != "" })
	}
	// One after another: rping -P has room for only one pending request.
	for range max(p.clients, 1) {
		c := client.start(t, "%s", fill(p.client, client))
		if p.abort != "" && c.Status(t) != 0 {
			s.Kill()
			Contains(t, c.Output()+s.Output(), p.abort)
			t.Logf("the known abort:\n%s\n%s", c.Output(), s.Output())
			return true
		}
		Contains(t, c.WaitForRDMAProgram(t), p.want)
	}
	if !p.stays {
		s.WaitForRDMAProgram(t)
	}
	return false
}

// hearsNeighbourDiscovery waits until a new IPoIB interface has joined its address's multicast
// group, which can take longer than a program waits. The client then forgets the answer.
func hearsNeighbourDiscovery(t *testing.T, server, client *host) {
	Eventually(t, "the server answers on IPv6", func() bool {
		return client.start(t, "busybox ping -6 -c 1 -W 1 %s", server.ipv6).Status(t) == 0
	})
	Sh(t, client.ns, "ip neighbour flush to %s", server.ipv6)
}

func runPrograms(t *testing.T, name string, server, client *host, only ...string) {
	t.Run(name, func(t *testing.T) {
		for _, p := range programs {
			if len(only) == 0 || slices.Contains(only, p.name) {
				t.Run(p.name, func(t *testing.T) { p.run(t, server, client) })
			}
		}
		if len(only) == 0 {
			t.Run("mckey", func(t *testing.T) { runMckey(t, server, client) })
		}
	})
}

// newerPrograms are those of the list that rdma-core 65 has too, with the same options.
func newerPrograms() (newer []program) {
	for _, p := range programs {
		if slices.Contains([]string{"rping", "rping-ipv6", "ucmatose", "udaddy", "rdma_server", "rstream"}, p.name) {
			p.server, p.client = rdmaCore65("bin")+"/"+p.server, rdmaCore65("bin")+"/"+p.client
			newer = append(newer, p)
		}
	}
	return newer
}

// mckey's sender destroys its QP without waiting for its sends, and Soft-RoCE loses
// most of them, on the kernel's CM too. So it runs until the receiver has had enough.
func runMckey(t *testing.T, receiver, sender *host) {
	const group = "239.1.2.3"
	r := receiver.start(t, "stdbuf -oL mckey -m %s -b %s -C 2", group, receiver.ip)
	r.Await(t, "receiving data transfers")
	Eventually(t, "the receiver has its messages", func() bool {
		Contains(t, sender.start(t, "mckey -s -m %s -b %s -C 100", group, sender.ip).Wait(t), "return status 0")
		return r.Exited()
	})
	Contains(t, r.Wait(t), "data transfers complete", "return status 0")
}

// runInEachRole runs programs between two pods, and with a kernel peer in both roles.
func runInEachRole(t *testing.T, a, b, k *host, only ...string) {
	made := func(by nodeapi.CM) [2]int { return [2]int{a.established(t, by), b.established(t, by)} }
	byKernel := made(nodeapi.Kernel)
	runPrograms(t, "pod-to-pod", a, b, only...)
	Equal(t, "connections that the kernel carried, before and after the pods'", made(nodeapi.Kernel), byKernel)
	byCEP := made(nodeapi.CEP)
	runPrograms(t, "pod-to-kernel", k, a, only...)
	runPrograms(t, "kernel-to-pod", b, k, only...)
	Equal(t, "connections that cep carried, before and after the kernel peer's", made(nodeapi.CEP), byCEP)
	for _, h := range []*host{a, b} {
		Eventually(t, "the kernel has no ID left", func() bool { return h.kernelIDs(t) == "" })
	}
}

func runNewerPrograms(t *testing.T, name string, server, client *host) {
	t.Run(name, func(t *testing.T) {
		for _, p := range newerPrograms() {
			t.Run(p.name, func(t *testing.T) { p.run(t, server, client) })
		}
		t.Run("cmtime", func(t *testing.T) { timeCmtime65(t, server, client, 20, 4) })
	})
}

func TestPrograms(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	k := l.kernel(t, 2)
	linked(t, a, b, k)
	runInEachRole(t, a, b, k)
	runNewerPrograms(t, "rdma-core-65", a, b)
	if *withKernelOnly {
		other := l.kernel(t, 3)
		linked(t, other)
		runPrograms(t, "kernel-to-kernel", k, other)
	}
}

// A real-time client disconnects the moment that its last receive completes. If the
// device then drops the ACK, as Debian's Soft-RoCE does, the server never ends.
func TestDisconnectRightAfterTheLastReceive(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	hasty := program{server: rdmaCore65("bin/rdma_server"), client: "chrt --fifo 1 " + rdmaCore65("bin/rdma_client") + " -s IP", want: "end 0"}
	for range 15 {
		hasty.run(t, a, b)
	}
}

func TestProgramsInStandardMode(t *testing.T) {
	some := []string{"rping", "rping-ipv6", "ucmatose", "udaddy", "cmtime", "ib_send_bw"}
	l := newStandardLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	runPrograms(t, "pod-to-pod", a, b, some...)
	// Without the kernel's CM, a group's address resolves, and the join is what fails.
	Contains(t, a.traced(t, "create 0 udp; bind 0 own4 0; resolve 0 239.1.2.3 0; next; join 0 239.1.2.3").Wait(t), "ADDR_RESOLVED", "239.1.2.3 = EOPNOTSUPP")
	Contains(t, a.run(t, "why"), "multicast", "modprobe rdma_ucm")
	if sysfs.Host.Loaded("ib_cm") {
		t.Fatal("the kernel's CM was loaded, so that proved nothing")
	}
	k := l.kernel(t, 2)
	linked(t, k)
	runPrograms(t, "pod-to-kernel", k, a, some...)
	runPrograms(t, "kernel-to-pod", b, k, some...)
	Equal(t, "the modes", a.scope(t).WireMode+" "+b.scope(t).WireMode, "standard standard")
}

func TestRpingOutlivesTheAgent(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	server := a.start(t, "rping -s -V")
	a.listening(t, server)
	client := b.start(t, "stdbuf -oL rping -c -a %s -V -v", a.ip)
	client.Await(t, "rdma-ping-3:")
	for _, n := range l.nodes {
		n.Stop(syscall.SIGKILL)
	}
	client.Await(t, fmt.Sprintf("rdma-ping-%d:", strings.Count(client.Output(), "\n")+100))
	for _, n := range l.nodes {
		OK(t, n.Start())
		Equal(t, "established after the restart", len(Get[[]nodeapi.Conn](t, n, "conns", "state=ESTABLISHED")), 1)
	}
	pausePings(t, client, server)
	client.Kill()
	awaitDisconnect(t, server)
	for _, n := range l.nodes {
		Eventually(t, "all is freed", func() bool { return Must(n.Status())(t).Endpoints == 0 })
	}
}

func TestWireModes(t *testing.T) {
	l := newStandardLab(t)
	standard := l.pod(t, 0, 0, softRoCE)
	k := l.kernel(t, 3)
	a, b := l.pod(t, 0, 1, softRoCE), l.pod(t, 1, 2, softRoCE)
	linked(t, standard, a, b, k)
	for h, want := range map[*host]string{standard: "standard", a: "private", b: "private"} {
		Equal(t, "the mode of "+h.ip, h.scope(t).WireMode, want)
	}

	// The same two namespaces, without the library, are the kernel's.
	kernelA, kernelB := &host{ns: a.ns}, &host{ns: b.ns}
	kernelA.listening(t, kernelA.start(t, "rping -s -p 9000 -V"))
	beside := kernelB.start(t, "stdbuf -oL rping -c -a %s -p 9000 -V -v", a.ip)
	beside.Await(t, "rdma-ping-1:")
	runPrograms(t, "private-to-private", a, b, "rping", "udaddy")
	beside.Await(t, fmt.Sprintf("rdma-ping-%d:", strings.Count(beside.Output(), "\n")+10))
	beside.Kill()

	runPrograms(t, "standard-to-private", b, standard, "rping")
	runPrograms(t, "standard-to-private-sidr", a, standard, "udaddy")
	runPrograms(t, "private-to-standard", standard, b, "rping")
	for _, h := range []*host{standard, a, b} {
		Equal(t, "connections that the kernel carried for "+h.ip, h.established(t, nodeapi.Kernel), 0)
	}
	Fails(t, Err(a.pod.Run(Context(t), "ping", k.ip+":1")), "nothing listens on port 1")
	Contains(t, l.doctor(0), "the kernel's CM carries", "pf0", "has 7", "over umad, standard mode", "at GID index")
}
