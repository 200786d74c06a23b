//go:build bench

package bench

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// commandTime is that of a round in which an ID is made, bound, resolved and destroyed.
func commandTime(t *testing.T, pod *testnet.Pod) float64 {
	const count, rounds = 500, 20
	c := Must(OpenChannel(t, pod))(t)
	defer c.Close()
	began := time.Now()
	for range rounds {
		ids := c.CreateIDs(t, count)
		resolve := func(_ int, id uint32) []byte { return ResolveID(id, netip.MustParseAddrPort(ipB+":1")) }
		destroy := func(_ int, id uint32) []byte { return DestroyID(id) }
		for _, result := range c.Run(t, slices.Concat(commandsFor(ids, bindAnyPort), commandsFor(ids, resolve), commandsFor(ids, destroy))...) {
			Equal(t, "the errno", result.Errno, 0)
		}
	}
	return micros(time.Since(began)) / (count * rounds)
}

// A size is as many bound ports, ten times as many IDs, a tenth as many rules, and a
// thousandth as many other pods, each with a watch.
func TestTenTimesTheSize(t *testing.T) {
	var commands, connects []Side
	for _, size := range []int{2000, 20_000} {
		var rules strings.Builder
		for i := range size / 10 {
			fmt.Fprintf(&rules, "- {action: deny, peers: [198.19.%d.%d]}\n", i/250, i%250)
		}
		policy := filepath.Join(TempDir(t), "policy.yaml")
		OK(t, os.WriteFile(policy, []byte("rules:\n"+rules.String()), 0o600))
		p := newPair(t, "--policy", policy)
		held := Must(OpenChannel(t, p.a))(t)
		held.Run(t, commandsFor(held.CreateIDs(t, 10*size)[:size], bindAnyPort)...)
		others, _ := addPods(t, size/1000, p.a.Node)
		for _, other := range others {
			go func() { _ = askFromInside(t.Context(), other, "/v1/conns?watch=true") }()
		}
		name := fmt.Sprint("size ", size)
		commands = append(commands, Side{Name: name, Run: func() float64 { return commandTime(t, p.a) }})
		connects = append(connects, Side{Name: name, Run: func() float64 { return 1e6 / p.run(t, 10_000, 512, false).Rate() }})
	}
	Compare(t, "four librdmacm commands", "µs", 7, commands...)
	Compare(t, "a connect and disconnect, pipelined", "µs", 7, connects...)
}

func TestLibrdmacmMemory(t *testing.T) {
	const count = 250_000
	c := Cluster(t)
	a := Must(Node(t, c, "dialler").AddPod("a", "", ipA+"/16"))(t)
	b := Must(Node(t, c, "server").AddPod("b", "", ipB+"/16"))(t)
	share(t, a.Node, b.Node)
	idle := map[*testnet.Node]float64{a.Node: KiBOf(t, a.Node, "VmRSS"), b.Node: KiBOf(t, b.Node, "VmRSS")}
	StartChurn(t, Preload(), a, b, ipB, count)
	for _, n := range []*testnet.Node{a.Node, b.Node} {
		resident, live := (KiBOf(t, n, "VmRSS")-idle[n])*1024, Must(n.Status())(t).HeapBytes
		fmt.Printf("RESULT %d librdmacm connections, the %s's agent: %.0f bytes of resident memory each, %d live at the last collection\n", count, n.Name, resident/count, live/count)
	}
}

// Twelve pods each take as many librdmacm IDs as they can, connect them all to a peer
// that never answers, and open channels until they are refused.
func TestEveryQuotaFull(t *testing.T) {
	const silent, serverIP = "198.18.200.1", "198.18.250.2"
	n := Node(t, Cluster(t), "node", "--response-timeout", "22")
	small := Must(n.AddPod("small", "", "198.18.250.1/16"))(t)
	server := Must(Node(t, n.Cluster, "other").AddPod("server", "", serverIP+"/16"))(t)
	Start(t, server.NS, exec.Command(Binary(), "listen", "--port", "1", "--quiet")).Await(t, "listening")
	pods, _ := addPods(t, 12, n)
	for _, pod := range pods {
		Sh(t, pod.NS, "ip neigh add %s lladdr 02:00:00:00:00:99 dev net1", silent)
		c, err := OpenChannel(t, pod)
		if err != nil {
			continue
		}
		c.NoEvents = true
		ids := c.CreateIDs(t, podQuota)
		for i, part := range slices.Collect(slices.Chunk(ids, 4000)) {
			to := netip.AddrPortFrom(netip.MustParseAddr(silent), uint16(1+i))
			c.Run(t, commandsFor(part, func(_ int, id uint32) []byte { return ResolveID(id, to) })...)
			c.Run(t, commandsFor(part, func(_ int, id uint32) []byte { return ResolveRoute(id) })...)
			c.Run(t, commandsFor(part, func(_ int, id uint32) []byte { return ConnectID(id) })...)
		}
		for err == nil {
			_, err = OpenChannel(t, pod)
		}
	}
	status := Must(n.Status())(t)
	fmt.Printf("RESULT every quota full: %d endpoints, %d MiB counted, at most %.0f MiB resident\n", status.Endpoints, status.MemoryBytes>>20, KiBOf(t, n, "VmHWM")/1024)
	program := Compile(t, "churn", "cc", "-O2")
	for range 3 {
		small, all := timeRestart(t, small, exec.Command(program, "dial", "1", serverIP, "1"))
		fmt.Printf("RESULT a restart with those: a small pod has a new connection after %.2f s; all are back after %.1f s, at most %.0f MiB resident\n",
			small.Seconds(), all.Seconds(), KiBOf(t, n, "VmHWM")/1024)
	}
}

// timeRestart starts a pod's program after the kill, so that it waits for the agent in its first call.
func timeRestart(t *testing.T, pod *testnet.Pod, dial *exec.Cmd) (connected, restored time.Duration) {
	pod.Node.Stop(syscall.SIGKILL)
	dial.Env = append(os.Environ(), "LD_PRELOAD="+Preload())
	Must(dial.StdinPipe())(t)
	dialler, began := Start(t, pod.NS, dial), time.Now()
	defer dialler.Kill()
	OK(t, pod.Node.StartUntil(func(nodeapi.Status) bool { return true }))
	for !strings.Contains(dialler.Output(), "holding") && !dialler.Exited() {
		time.Sleep(time.Millisecond)
	}
	connected = time.Since(began)
	dialler.Await(t, "holding")
	for Must(pod.Node.Status())(t).Restoring > 0 {
		time.Sleep(50 * time.Millisecond)
	}
	return connected, time.Since(began)
}
