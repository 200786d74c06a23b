package system

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestCommandLine(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t, counted...), Context(t)
	n := p.b.Node
	Contains(t, Must(p.a.Run(ctx, "version"))(t), "rdma-cm-plugin devel, built with go")
	server := Start(t, p.b.NS, exec.Command(Binary(), "listen", "--port", "4420"))
	server.Await(t, "listening")
	watch := Start(t, n.NS, exec.Command(Binary(), "conns", "--watch", "--socket", string(n.Agent)))
	watch.Await(t, "STATE")
	Contains(t, Must(p.a.Run(ctx, "ping", "2001:db8::2", "--port", "4420", "--count", "2"))(t), "seq=2 connect", "2 connections")
	watch.Await(t, "TIMEWAIT")
	Contains(t, Must(p.a.Run(ctx, "bench", ipB, "--port", "4420", "--count", "50"))(t), "50 connections in")
	Fails(t, Err(p.a.Run(ctx, "ping", ipB, "--port", "1")), "exit status 1", "nothing listens on port 1 in partition 0x8001")
	Fails(t, Err(p.a.Run(ctx, "ping", ipB, "--port", "65536")), "--port")
	Contains(t, cli(t, n, "listeners"), "port 4420", fmt.Sprintf("(pid %d)", server.Cmd.Process.Pid))
	Contains(t, cli(t, n, "pods"), "default/b", "udp", "standard", "0x8001", ipB)
	Contains(t, cli(t, n, "stats", "--clear"), "dropped: no_listener", "(node)")
	Equal(t, "after --clear", Totals(t, n).Received["req"], 0)

	conn := Must(dial(t, p.ca, ipB+":4420"))(t)
	Eventually(t, "the RTU arrives", func() bool { return len(EstablishedConns(t, n)) == 1 })
	for filter, want := range map[string]int{"--pod b": 1, "--pod default/b": 1, "--pod a": 0, "-n default": 1, "-n other": 0,
		"--pkey 0x1": 1, "--pkey 0x8002": 0, "--peer 192.0.2.0/24": 1, "--peer 192.0.2.9": 0} {
		var conns []nodeapi.Conn
		OK(t, json.Unmarshal([]byte(cli(t, n, append(strings.Fields(filter), "conns", "--state", "established", "-o", "json")...)), &conns))
		Equal(t, "conns "+filter, len(conns), want)
	}
	Fails(t, Err(p.a.Run(ctx, "conns", "--state", "happy")), "TIMEWAIT")
	server.Kill()
	ended(t, conn, client.ErrDisconnected)
	Emptied(t, p.a.Node)
	Contains(t, cli(t, p.a.Node, "describe", idOf(conn)), "closed in order", "REQ", "<--- DREQ", "system.test")
	Contains(t, Must(p.a.Run(ctx, "completion", "bash"))(t), "bash completion")
}

func TestHostileNamesStayText(t *testing.T) {
	t.Parallel()
	n := Node(t, Cluster(t), "node")
	p := Must(n.NewPod("a"))(t)
	p.Namespace = "x\x1b[2J\"\xff\u202e\u009b\x7f"
	OK(t, p.Attach("net1", bridged))
	for _, out := range []string{cli(t, n, "pods"), cli(t, n, "pods", "-o", "json"), n.Log(), HTTPGet(t, n, "/metrics"), HTTPGet(t, n, "/v1/pods")} {
		Contains(t, out, "u202e")
		if strings.ContainsAny(out, "\x1b\u202e\u009b\x7f") || !utf8.ValidString(out) {
			t.Errorf("raw bytes in %q", out)
		}
	}
}

func TestMetricsAndProbes(t *testing.T) {
	t.Parallel()
	p := newPair(t, counted...)
	p.connect(t)
	Fails(t, Err(dial(t, p.cb, ipA+":1")), "nothing listens")
	const pod = `namespace="default",pod="a"`
	metrics := HTTPGet(t, p.a.Node, "/metrics")
	Contains(t, metrics, `rdma_cm_messages_total{direction="sent",`+pod+`,type="rtu"}`, `rdma_cm_drops_total{`+pod+`,reason="no_listener"} 1`,
		`rdma_cm_endpoints{`+pod+`,state="ESTABLISHED"} 1`, `rdma_cm_setup_seconds_count{`+pod+"} 1")
	Contains(t, metrics, `rdma_cm_failures_total{`+pod+`,reason="no_listener"} 1`, `rdma_cm_failures_total{`+pod+`,reason="denied"} 0`)
	Contains(t, HTTPGet(t, p.a.Node, "/healthz")+HTTPGet(t, p.a.Node, "/debug/pprof/"), "200 OK", "404 Not Found")
	Contains(t, HTTPGet(t, p.a.Node, "/readyz"), "200 OK")
}

func tshark(t *testing.T, file string, args ...string) string {
	return strings.TrimSpace(string(Must(exec.Command("tshark", append([]string{"-r", file}, args...)...).Output())(t)))
}

// tshark reads the real wire and our own capture, and must find in both what the agent reports.
func TestTsharkAgrees(t *testing.T) {
	t.Parallel()
	Need(t, "tshark", "dumpcap")
	p, dir := newPair(t, counted...), TempDir(t)
	wire := Start(t, p.a.NS, exec.Command("dumpcap", "-i", "net1", "-f", "udp port 4791", "-c", "5", "-w", dir+"/wire"))
	ours := Start(t, p.a.NS, exec.Command(Binary(), "capture", "-w", dir+"/ours", "-c", "5"))
	wire.Await(t, "File:")
	ours.Await(t, "capturing")
	near, _ := p.connect(t)
	OK(t, near.Disconnect(Context(t)))
	wire.Wait(t)
	ours.Wait(t)
	i := near.Info()
	for _, file := range []string{dir + "/wire", dir + "/ours"} {
		Equal(t, "malformed packets", tshark(t, file, "-Y", "_ws.malformed"), "")
		Equal(t, "the messages", tshark(t, file, "-T", "fields", "-e", "infiniband.mad.attributeid"), "0x0010\n0x0013\n0x0014\n0x0015\n0x0016")
		for field, want := range map[string]uint64{"req": uint64(i.LocalID), "req.localqpn": uint64(i.LocalQPN), "req.startpsn": uint64(i.ReceivePSN), "req.pkey": 0x8001,
			"req.localcaguid": uint64(i.LocalGUID), "req.serviceid.dport": uint64(i.Remote.Port()), "req.ip_cm.sport": uint64(i.Local.Port()), "req.pppmtu": uint64(i.Primary.MTU),
			"rep": uint64(i.RemoteID), "rep.localqpn": uint64(i.RemoteQPN), "rep.startpsn": uint64(i.SendPSN), "rep.respres": uint64(i.InitiatorDepth)} {
			Equal(t, field, Must(strconv.ParseUint(tshark(t, file, "-T", "fields", "-e", "infiniband.cm."+field), 0, 64))(t), want)
		}
	}
}

func TestDemo(t *testing.T) {
	t.Parallel()
	Need(t, "tshark")
	dir, home := TempDir(t), Must(netns.Current())(t)
	defer home.Close()
	demo := func(args ...string) *Process {
		cmd := exec.Command(Binary(), append([]string{"demo"}, args...)...)
		cmd.Env = append(os.Environ(), "TMPDIR="+dir, "RDMA_CM_SANDBOX=")
		return Start(t, home, cmd)
	}
	capture := filepath.Join(TempDir(t), "demo.pcapng")
	Contains(t, demo("-w", capture).Wait(t), "takes an RDMA device", "seq=3", "nothing listens on port 4420 in partition 0x8002", "ESTABLISHED", "<--- DREP")
	Equal(t, "malformed packets", tshark(t, capture, "-Y", "_ws.malformed"), "")
	Contains(t, tshark(t, capture), "ConnectRequest", "ConnectReject", "ReadyToUse", "DisconnectReply")
	interrupted := demo()
	interrupted.Await(t, "ADD trainer")
	OK(t, interrupted.Cmd.Process.Signal(os.Interrupt))
	interrupted.Status(t)
	Equal(t, "files left behind", len(Must(os.ReadDir(dir))(t)), 0)
	for _, file := range Must(filepath.Glob("/proc/[0-9]*/cmdline"))(t) {
		if args, _ := os.ReadFile(file); bytes.Contains(args, []byte(dir)) {
			t.Errorf("a process is left behind: %q", args)
		}
	}
}
