package harness

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// TempDir is short enough for a socket's path.
func TempDir(t testing.TB) string {
	dir := Must(os.MkdirTemp("", "rcm"))(t)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// Cluster makes an empty one.
func Cluster(t testing.TB) *testnet.Cluster {
	Need(t)
	c := Must(testnet.New(Binary(), TempDir(t)))(t)
	t.Cleanup(c.Close)
	return c
}

// Watch fails the test if the node's agent crashes, and shows its log after any failure.
func Watch(t testing.TB, n *testnet.Node) *testnet.Node {
	t.Cleanup(func() {
		log := n.Log()
		if strings.Contains(log, "panic") || strings.Contains(log, "DATA RACE") {
			t.Errorf("the agent of %s crashed", n.Name)
		}
		if t.Failed() {
			t.Logf("the end of the log of %s:\n%s", n.Name, log[max(len(log)-5000, 0):])
		}
	})
	return n
}

// Node adds a node with a running agent.
func Node(t testing.TB, c *testnet.Cluster, name string, flags ...string) *testnet.Node {
	return Watch(t, Must(c.AddNode(name, flags...))(t))
}

// Stall stops a node's agent until the returned function is called.
func Stall(t testing.TB, n *testnet.Node) (resume func()) {
	OK(t, syscall.Kill(n.PID(), syscall.SIGSTOP))
	return func() { OK(t, syscall.Kill(n.PID(), syscall.SIGCONT)) }
}

// Client opens a session inside a pod.
func Client(t testing.TB, p *testnet.Pod) *client.Client {
	c := Must(p.Client())(t)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// Serve listens, and accepts everything until the test ends.
func Serve(t testing.TB, c *client.Client, address string) *client.Listener {
	l := Must((&client.ListenConfig{Client: c}).Listen(t.Context(), address))(t)
	go func() {
		for err := error(nil); err == nil; {
			_, err = l.Accept(t.Context())
		}
	}()
	return l
}

// Get reads a route of a node's API; query is as in a URL.
func Get[T any](t testing.TB, n *testnet.Node, route, query string) T {
	t.Helper()
	return Must(nodeapi.Get[T](t.Context(), n.Agent, route, Must(url.ParseQuery(query))(t)))(t)
}

// HTTPGet is a node's whole response for a path, with its header.
func HTTPGet(t testing.TB, n *testnet.Node, path string) string {
	c := Must(net.Dial("unix", string(n.Agent)))(t)
	defer c.Close()
	fmt.Fprintf(c, "GET %s HTTP/1.0\r\n\r\n", path)
	return string(Must(io.ReadAll(c))(t))
}

// Totals are a node's counters.
func Totals(t testing.TB, n *testnet.Node) nodeapi.Stats {
	all := Get[[]nodeapi.Stats](t, n, "stats", "")
	return all[len(all)-1]
}

// EstablishedConns lists a node's established connections.
func EstablishedConns(t testing.TB, n *testnet.Node) []nodeapi.Conn {
	return Get[[]nodeapi.Conn](t, n, "conns", "state=ESTABLISHED")
}

// AwaitTraffic waits until a node has made a hundred more connections.
func AwaitTraffic(t testing.TB, n *testnet.Node) {
	handshakes := func() uint64 {
		totals := Totals(t, n)
		return totals.Received["rtu"] + totals.Sent["rtu"]
	}
	before := handshakes()
	Eventually(t, n.Name+" makes connections", func() bool { return handshakes() > before+100 })
}

// Emptied waits until the nodes hold nothing of any connection.
func Emptied(t testing.TB, nodes ...*testnet.Node) {
	t.Helper()
	for _, n := range nodes {
		Eventually(t, n.Name+" has freed every endpoint and datagram", func() bool {
			s := Must(n.Status())(t)
			return s.Endpoints+s.Datagrams == 0
		})
	}
}

// Sh runs a shell command in a namespace.
func Sh(t testing.TB, ns *netns.NS, format string, args ...any) string {
	t.Helper()
	return Must(testnet.Output(ns, exec.Command("sh", "-ec", fmt.Sprintf(format, args...))))(t)
}

// AwaitAddresses waits for the end of IPv6's duplicate address detection, a second or two after a link
// has come up. That changes the pod's routes, so the agent then takes back what it has granted a library.
func AwaitAddresses(t testing.TB, ns *netns.NS) {
	t.Helper()
	Eventually(t, "the link-local address is ready", func() bool {
		return Sh(t, ns, "ip -6 address show scope link") != "" && Sh(t, ns, "ip -6 address show tentative") == ""
	})
}

// Process is a program that runs beside the test, and ends with it.
type Process struct {
	Cmd  *exec.Cmd
	done chan struct{}
	mu   sync.Mutex
	out  bytes.Buffer
}

func (p *Process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.Write(b)
}

// Output is what it has printed so far.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.String()
}

// Start runs a command in a namespace.
func Start(t testing.TB, ns *netns.NS, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{Cmd: cmd, done: make(chan struct{})}
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = p, p, time.Second
	OK(t, testnet.Start(ns, cmd))
	go func() {
		_ = cmd.Wait() // Status has it
		close(p.done)
	}()
	t.Cleanup(p.Kill)
	return p
}

// Kill ends it.
func (p *Process) Kill() {
	_ = p.Cmd.Process.Kill()
	<-p.done
}

// Exited reports whether it has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Await waits until it has printed some text.
func (p *Process) Await(t testing.TB, text string) {
	t.Helper()
	eventually(func() bool { return p.Exited() || strings.Contains(p.Output(), text) })
	if out := p.Output(); !strings.Contains(out, text) {
		t.Fatalf("%s (exited: %t) has not printed %q, only:\n%s", p.Cmd, p.Exited(), text, out)
	}
}

// Status waits for its exit status.
func (p *Process) Status(t testing.TB) int {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		t.Fatalf("%s does not end; its threads wait in %q, and it printed:\n%s", p.Cmd, p.waits(), p.Output())
	}
	return p.Cmd.ProcessState.ExitCode()
}

// waits names the kernel function that each of its threads sleeps in.
func (p *Process) waits() (functions []string) {
	threads, err := procfs.AllThreads(p.Cmd.Process.Pid)
	if err != nil {
		return []string{err.Error()}
	}
	for _, thread := range threads {
		function, err := thread.Wchan()
		if err != nil {
			function = err.Error()
		}
		functions = append(functions, function)
	}
	return functions
}

// Wait requires that it succeeds, and returns its output.
func (p *Process) Wait(t testing.TB) string {
	t.Helper()
	if status := p.Status(t); status != 0 {
		t.Fatalf("%s: exit status %d\n%s", p.Cmd, status, p.Output())
	}
	return p.Output()
}

// WaitForRDMAProgram is Wait, but for the ending that rping can have under any CM
// when it closes its channel under its own event thread (rdma-core pull request 1622).
func (p *Process) WaitForRDMAProgram(t testing.TB) string {
	t.Helper()
	if p.Status(t) == 255 && slices.Contains(p.Cmd.Args, "rping") && strings.Contains(p.Output(), "rdma_get_cm_event: Bad file descriptor") {
		t.Log("rping lost the race with its own event thread")
		return p.Output()
	}
	return p.Wait(t)
}

// Lose has a namespace drop that percentage of the UDP packets that it receives: RoCE's, and tunnels'.
func Lose(t testing.TB, ns *netns.NS, percent int) {
	if percent == 0 {
		Sh(t, ns, "nft flush ruleset")
		return
	}
	Need(t, "nft")
	Sh(t, ns, "nft 'flush ruleset; add table inet loss; add chain inet loss in { type filter hook input priority 0; }; add rule inet loss in meta l4proto udp numgen random mod 100 <= %d drop'", percent-1)
}

// KiBOf reads a size in the status of a node's agent, such as VmRSS.
func KiBOf(t testing.TB, n *testnet.Node, name string) float64 {
	status := Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", n.PID())))(t)
	return Must(strconv.ParseFloat(string(regexp.MustCompile(name + `:\s+(\d+)`).FindSubmatch(status)[1]), 64))(t)
}
