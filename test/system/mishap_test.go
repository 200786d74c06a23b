package system

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/nri/pkg/api"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// Ordinary mishaps, at default settings: a stall, one wrong start, a rollback, a DEL that is cut short.

func isReady(t *testing.T, n *testnet.Node) bool {
	return strings.Contains(HTTPGet(t, n, "/readyz"), "200 OK")
}

// finish checks that a Churn's connections are all there, and ends them.
func finish(t *testing.T, churn *Churn) {
	churn.During(t, func() {})
	churn.Finish(t)
}

func TestBadStartKeepsThePods(t *testing.T) {
	t.Parallel()
	for want, spoil := range map[string]func(*testing.T, *testnet.Pod) (repair func()){
		"max-pods": func(_ *testing.T, p *testnet.Pod) func() {
			p.Node.Flags = []string{"--max-pods", "1"}
			return func() { p.Node.Flags = nil }
		},
		"its network namespace is not at": func(t *testing.T, p *testnet.Pod) func() {
			OK(t, os.Rename(p.Path, p.Path+".hidden"))
			return func() { OK(t, os.Rename(p.Path+".hidden", p.Path)) }
		},
	} {
		t.Run(want, func(t *testing.T) {
			p := newPair(t)
			n := p.a.Node
			first, second := Must(n.NewPod("first"))(t), Must(n.NewPod("second"))(t)
			var churns []*Churn
			for i, pod := range []*testnet.Pod{first, second} {
				link, address := filepath.Join(TempDir(t), "netns"), fmt.Sprint("192.0.2.", 10+i)
				OK(t, os.Symlink(pod.Path, link))
				pod.Path = link
				OK(t, pod.Attach("net1", tenant+","+bridged, address+"/24"))
				churns = append(churns, StartChurn(t, Preload(), p.b, pod, address, 20))
			}
			// A dialler is established before its last message has arrived.
			Eventually(t, "the servers are established too", func() bool { return len(EstablishedConns(t, n)) == 40 })
			n.Stop(syscall.SIGTERM)
			repair := spoil(t, first)
			OK(t, n.Start())
			Contains(t, HTTPGet(t, n, "/readyz"), "503", want)
			Contains(t, doctor(n), "FAIL  unserved", want)
			n.Stop(syscall.SIGTERM)
			repair()
			OK(t, n.Start())
			Equal(t, "whether it is ready", isReady(t, n), true)
			Equal(t, "the connections", len(EstablishedConns(t, n)), 40)
			for _, churn := range churns {
				finish(t, churn)
			}
		})
	}
}

func replacing(old, with string) func([]byte) []byte {
	return func(b []byte) []byte { return bytes.Replace(b, []byte(old), []byte(with), 1) }
}

func TestLaterFormatIsLeftAsItIs(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		path  func(*testing.T, *testnet.Pod) string
		raise func([]byte) []byte
	}{
		"record":  {recordOf, replacing(`"version":2`, `"version":99`)},
		"journal": {func(_ *testing.T, p *testnet.Pod) string { return journalOf(p) }, func(b []byte) []byte { return slices.Concat(b[:16], []byte{99}, b[17:]) }},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t)
			n, churn := p.a.Node, StartChurn(t, Preload(), p.a, p.b, ipB, 20)
			n.Stop(syscall.SIGTERM)
			path := c.path(t, p.a)
			ours := Must(os.ReadFile(path))(t)
			edit(t, path, c.raise)
			OK(t, n.Start())
			Contains(t, HTTPGet(t, n, "/readyz"), "503", "version 99, written by a newer release")
			Must(n.AddPod("other", tenant))(t)
			if name == "record" {
				out, err := p.a.CNI("DEL", "net1", bridged)
				cniCode(t, out, err, 11, "newer release")
			}
			n.Stop(syscall.SIGTERM)
			Equal(t, "whether the file is untouched", bytes.Equal(Must(os.ReadFile(path))(t), c.raise(ours)), true)

			// The node is upgraded again.
			OK(t, errors.Join(os.WriteFile(path, ours, 0o600), n.Start()))
			Equal(t, "the connections", len(EstablishedConns(t, n)), 20)
			finish(t, churn)
		})
	}
}

func TestLaterPoliciesAreLeftAsTheyAre(t *testing.T) {
	t.Parallel()
	const later = `{"version": 99}`
	file, _ := policyFile(t, "default: allow")
	n := Node(t, Cluster(t), "node", "--network-policy", "--policy", file)
	pod := Must(n.AddPod("a", ""))(t)
	n.Stop(syscall.SIGTERM)
	paths := []string{n.StateDir() + "/label-policy.json", n.StateDir() + "/last-good-policy.json"}
	for _, path := range paths {
		OK(t, os.WriteFile(path, []byte(later), 0o600))
	}
	OK(t, n.Start())
	Contains(t, HTTPGet(t, n, "/readyz"), "503", "the controller has sent no policy by label")
	sendTable(t, pod)
	Equal(t, "whether it is ready with a table", isReady(t, n), true)
	n.Stop(syscall.SIGTERM)
	n.Flags = nil
	OK(t, n.Start())
	for _, path := range paths {
		Equal(t, path, string(Must(os.ReadFile(path))(t)), later)
	}
}

func TestPeersAreToldOfEveryDEL(t *testing.T) {
	t.Parallel()
	const held = 2000
	for name, remove := range map[string]func(*testing.T, *pair){
		"killed and retried": func(t *testing.T, p *pair) {
			// The peer's agent is held up, so that the first DEL cannot end.
			resume := Stall(t, p.b.Node)
			first := Start(t, p.a.Node.NS, p.a.CNICommand("DEL", "net1", p.a.Node.Config(bridged)))
			Eventually(t, "it has begun", func() bool { return Totals(t, p.a.Node).Sent["dreq"] > 0 })
			first.Kill()
			second := Start(t, p.a.Node.NS, p.a.CNICommand("DEL", "net1", p.a.Node.Config(bridged)))
			time.Sleep(200 * time.Millisecond)
			resume()
			second.Wait(t)
		},
		"without an agent": func(t *testing.T, p *pair) {
			p.a.Node.Stop(syscall.SIGKILL)
			Must(p.a.CNI("DEL", "net1", bridged))(t)
		},
		"while the peer's agent restarts": func(t *testing.T, p *pair) {
			p.b.Node.Stop(syscall.SIGKILL)
			del := Start(t, p.a.Node.NS, p.a.CNICommand("DEL", "net1", p.a.Node.Config(bridged)))
			time.Sleep(2 * time.Second)
			OK(t, p.b.Node.Start())
			del.Wait(t)
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t)
			churn := StartChurn(t, Preload(), p.a, p.b, ipB, held)
			Eventually(t, "the peer has them all", func() bool { return len(EstablishedConns(t, p.b.Node)) == held })
			remove(t, p)
			Equal(t, "what is left", leftovers(t, p.a), nothing)
			Eventually(t, "the peer has none", func() bool { return len(EstablishedConns(t, p.b.Node)) == 0 })
			Equal(t, "what its program has printed", churn.Server.Output(), "listening\n")
		})
	}
}

func TestOwnStallIsNotThePeersSilence(t *testing.T) {
	t.Parallel()
	p := newPair(t, "--peer-timeout", "4s")
	churn := StartChurn(t, Preload(), p.a, p.b, ipB, 50)
	resumeA, resumeB := Stall(t, p.a.Node), Stall(t, p.b.Node)
	time.Sleep(6 * time.Second)
	resumeA()
	resumeB()
	answers := Totals(t, p.a.Node).Received["drep"] + Totals(t, p.b.Node).Received["drep"]
	Eventually(t, "more probes are answered", func() bool {
		return Totals(t, p.a.Node).Received["drep"]+Totals(t, p.b.Node).Received["drep"] > answers+1
	})
	Equal(t, "the failures", len(why(t, p.a.Node, ""))+len(why(t, p.b.Node, "")), 0)
	finish(t, churn)
}

// CRI-O removes a sandbox's namespace before it tells NRI plugins that the sandbox stops.
func TestClaimWhoseNamespaceGoesFirst(t *testing.T) {
	t.Parallel()
	n := newClaimNode(t)
	OK(t, errors.Join(n.prepare("first", "default/rdma", n.vfs[:1], "a"), n.prepare("second", "default/rdma", n.vfs[1:2], "b")))
	a, link := Must(n.NewPod("a"))(t), filepath.Join(TempDir(t), "netns")
	OK(t, os.Symlink(a.Path, link))
	a.Path = link
	Must(n.create(sandboxOf(a)))(t)
	b := Must(n.start("b"))(t)
	churn := StartChurn(t, Preload(), a, b, "192.0.2.3", 20)
	OK(t, os.Remove(link))
	OK(t, n.runtime.StopPodSandbox(t.Context(), &api.StopPodSandboxRequest{Pod: sandboxOf(a)}))
	Eventually(t, "the peer is told, and the address is free", func() bool {
		return len(EstablishedConns(t, n.Node)) == 0 && n.leases() == 1
	})
	Equal(t, "what the peer has printed", churn.Server.Output(), "listening\n")
	n.unprepare("first")
	OK(t, n.prepare("next", "default/rdma", n.vfs[:1], "c"))
	Must(n.start("c"))(t)
}

func TestIPv6RuleIsFollowed(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	AwaitAddresses(t, p.a.NS)
	resolve := func() error { return Err(p.ca.Resolve(Context(t), netip.Addr{}, netip.MustParseAddr("2001:db8::2"))) }
	OK(t, resolve())
	Sh(t, p.a.NS, "ip -6 rule add to 2001:db8::2 prohibit")
	// A route is remembered for half a minute, which is far longer than these tries take.
	for tries := 0; tries < 1000 && resolve() == nil; tries++ {
		time.Sleep(5 * time.Millisecond)
	}
	Fails(t, resolve(), "2001:db8::2")
}

func TestDuplicateAddressIsRefused(t *testing.T) {
	t.Parallel()
	Need(t, "/usr/lib/cni/static")
	p := newPair(t)
	Serve(t, p.ca, ":1")
	static := func(address string) string {
		return fmt.Sprintf(`%s, "ipam": {"type": "static", "addresses": [{"address": %q}]}`, bridged, address)
	}
	newcomer := Must(p.b.Node.NewPod("newcomer"))(t)
	before := leftovers(t, newcomer)
	for address, bits := range map[string]string{ipA: "/24", "2001:db8::1": "/64"} {
		out, err := newcomer.CNI("ADD", "net1", static(address+bits))
		cniCode(t, out, err, 11, "the address "+address+",", "already in use")
		Equal(t, "what is left", leftovers(t, newcomer), before)
		Must(dial(t, p.cb, net.JoinHostPort(address, "1")))(t)
	}
	Must(newcomer.CNI("ADD", "net1", static(ipA+"/24")+`, "probeAddresses": false`))(t)
}

func TestMetricsOfPodsNeedTheToken(t *testing.T) {
	t.Parallel()
	const token = "0123456789abcdef"
	file := filepath.Join(TempDir(t), "token")
	OK(t, os.WriteFile(file, []byte(token+"\n"), 0o600))
	p := newPair(t, "--http", "127.0.0.1:9742", "--metrics-token-file", file)
	p.connect(t)
	Sh(t, p.a.Node.NS, "ip link set lo up")
	get := func(path, header string) string {
		var conn net.Conn
		OK(t, p.a.Node.NS.Do(func() (err error) {
			conn, err = net.Dial("tcp", "127.0.0.1:9742")
			return err
		}))
		defer conn.Close()
		fmt.Fprintf(conn, "GET %s HTTP/1.0\r\n%s\r\n", path, header)
		return string(Must(io.ReadAll(conn))(t))
	}
	open := get("/metrics", "")
	Contains(t, open, "rdma_cm_pods 1")
	Equal(t, "whether it names a pod or a namespace", regexp.MustCompile(`(pod|namespace)="`).MatchString(open), false)
	Contains(t, get("/metrics", "Authorization: Bearer "+token+"\r\n"), `pod="a"`)
	Contains(t, get("/metrics", "Authorization: Bearer "+token[1:]+"\r\n"), "401 Unauthorized")
	Contains(t, get("/readyz", ""), "200 OK")

	// The TCP port does not say which pod it is that keeps the agent from being ready.
	p.a.Node.Stop(syscall.SIGTERM)
	edit(t, journalOf(p.a), func(b []byte) []byte { return slices.Concat(b[:16], []byte{99}, b[17:]) })
	OK(t, p.a.Node.Start())
	unready := get("/readyz", "")
	Contains(t, unready, "503")
	Equal(t, "whether that names the pod", strings.Contains(unready, "default/a"), false)
}

func TestAgentOutlivesItsOutputs(t *testing.T) {
	t.Parallel()
	for name, spoil := range map[string]func(reader *os.File){"unread": func(*os.File) {}, "closed": func(r *os.File) { _ = r.Close() }} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t)
			n := p.a.Node
			n.Stop(syscall.SIGTERM)
			reader, writer, err := os.Pipe()
			OK(t, err)
			defer reader.Close()
			agent := exec.Command(Binary(), "agent", "--socket", string(n.Agent), "--state-dir", n.StateDir(), "--audit-log", "-", "--log-level", "debug")
			agent.Stdout, agent.Stderr = writer, writer
			OK(t, errors.Join(testnet.Start(n.NS, agent), writer.Close()))
			defer time.AfterFunc(Patience, func() { _ = agent.Process.Kill() }).Stop()
			spoil(reader)
			finish(t, StartChurn(t, Preload(), p.a, p.b, ipB, 500))
			OK(t, errors.Join(agent.Process.Signal(syscall.SIGTERM), agent.Wait()))
		})
	}
}

func TestDoctorSaysWhatItCouldNotAsk(t *testing.T) {
	t.Parallel()
	socket := filepath.Join(TempDir(t), "agent.sock")
	routes := http.NewServeMux()
	routes.Handle("/v1/status", nodeapi.Handler(func(*http.Request) (nodeapi.Status, error) { return nodeapi.Status{}, nil }))
	routes.Handle("/", nodeapi.Handler(func(*http.Request) (struct{}, error) { return struct{}{}, errors.New("out of order") }))
	server, l := &http.Server{Handler: routes}, Must(net.Listen("unix", socket))(t)
	go func() { _ = server.Serve(l) }()
	defer server.Close()
	out, _ := exec.Command(Binary(), "doctor", "--socket", socket).CombinedOutput()
	Contains(t, string(out), "FAIL  state directory", "FAIL  Kubernetes", "could not be examined: out of order")
}
