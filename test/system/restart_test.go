package system

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/load"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var long = flag.Bool("long", false, "run the chaos test at full size")

func TestRestartIsInvisible(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		p, ctx := newPair(t, "--peer-timeout", "30s"), Context(t)
		near, far := p.connect(t)
		l := listen(t, p.cb, ":1")
		doomed := Client(t, p.a)
		Serve(t, p.cb, ":2")
		Must(dial(t, doomed, ipB+":2"))(t)
		inFlight, inGap := make(chan error), make(chan error)
		go func() { inFlight <- Err(dial(t, p.ca, ipB+":1")) }()
		request := Must(l.Next(ctx))(t)
		before := Get[nodeapi.Description](t, p.a.Node, "conns/"+idOf(near), "")

		p.a.Node.Stop(signal)
		p.b.Node.Stop(signal)
		OK(t, doomed.Close())
		go func() { inGap <- Err(dial(t, p.ca, "[2001:db8::2]:2")) }()
		go func() { inGap <- Err(request.Accept(ctx, nil, nil)) }()
		OK(t, errors.Join(p.b.Node.Start(), p.a.Node.Start(), <-inGap, <-inGap, <-inFlight))

		after := Get[nodeapi.Description](t, p.a.Node, "conns/"+idOf(near), "")
		after.Started = before.Started
		Equal(t, "the connection", after, before)
		Eventually(t, "the dead client's connection is closed", func() bool { return len(EstablishedConns(t, p.b.Node)) == 3 })
		OK(t, far.Disconnect(ctx))
		ended(t, near, client.ErrDisconnected)
	}
}

func TestSecondAgentAndBadSettings(t *testing.T) {
	t.Parallel()
	n := Node(t, Cluster(t), "node")
	file := filepath.Join(TempDir(t), "settings.yaml")
	OK(t, os.WriteFile(file, []byte("\ufeffwindow: 8\r\nreq-retries: 16\r\n"), 0o600))
	for want, args := range map[string][]string{
		"another agent is using it":                         {"--state-dir", n.StateDir(), "--socket", file + ".sock"},
		"another agent answers":                             {"--state-dir", TempDir(t), "--socket", string(n.Agent)},
		"is not a socket":                                   {"--state-dir", TempDir(t), "--socket", file},
		`req-retries is "16": the allowed range is 0 to 15`: {"--config", file},
		"the allowed range is 10ms to 10m0s":                {"--sidr-timeout", "5"},
		"turnaround-min":                                    {"--turnaround-min", "1m"},
	} {
		Fails(t, Err(testnet.Output(n.NS, exec.CommandContext(Context(t), Binary(), append([]string{"agent"}, args...)...))), want)
	}
	Must(n.Status())(t)
}

func TestFullDisk(t *testing.T) {
	t.Parallel()
	p, state := pairOnTmpfs(t)
	first, _ := p.connect(t)
	Is(t, os.WriteFile(state+"/ballast", make([]byte, 1<<20), 0o600), unix.ENOSPC)
	count := 1
	for ; Must(p.a.Node.Status())(t).JournalError == ""; count++ {
		p.connect(t)
	}
	p.connect(t)
	Contains(t, p.a.Node.Log(), "the journal cannot be written")
	OK(t, os.Remove(state+"/ballast"))
	Eventually(t, "the journal recovers", func() bool { return Must(p.a.Node.Status())(t).JournalError == "" })
	p.a.Node.Stop(syscall.SIGKILL)
	OK(t, p.a.Node.Start())
	Equal(t, "the connections", len(EstablishedConns(t, p.a.Node)), count+1)
	OK(t, first.Disconnect(Context(t)))
}

func TestDeadPeer(t *testing.T) {
	t.Parallel()
	p := newPair(t, "--peer-timeout", "2s")
	near, _ := p.connect(t)
	p.connect(t)
	Eventually(t, "probes are answered for longer than the timeout", func() bool { return Totals(t, p.a.Node).Received["drep"]+Totals(t, p.b.Node).Received["drep"] > 6 })
	OK(t, near.Err())
	p.b.Node.Stop(syscall.SIGKILL)
	ended(t, near, client.ErrBroken)
	Contains(t, cli(t, p.a.Node, "why"), "answered no probe")
}

type footprint struct{ descriptors, goroutines, heapMiB int }

func footprintOf(t *testing.T, n *testnet.Node) footprint {
	c := Must(net.Dial("unix", string(n.Agent)))(t)
	fmt.Fprint(c, "GET /debug/pprof/heap?gc=1 HTTP/1.0\r\n\r\n")
	Must(io.ReadAll(c))(t)
	OK(t, c.Close())
	s := Must(n.Status())(t)
	return footprint{len(Must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", n.PID())))(t)), s.Goroutines, int(s.HeapBytes >> 20)}
}

func TestChaos(t *testing.T) {
	Need(t, "nft")
	held, kills := 1000, 8
	if *long {
		held, kills = 10_000, 50
		defer func(was time.Duration) { Patience = was }(Patience)
		Patience = 10 * time.Minute
	}
	p := newPair(t, "--pprof", "--retry-floor", "20ms", "--response-timeout", "18", "--window", "256")
	nodes, ctx := []*testnet.Node{p.a.Node, p.b.Node}, Context(t)
	OK(t, errors.Join(p.ca.Close(), p.cb.Close()))
	baseline := []footprint{footprintOf(t, nodes[0]), footprintOf(t, nodes[1])}
	near, far := Client(t, p.a), Client(t, p.b)
	Serve(t, far, ":9")
	Lose(t, p.a.NS, 10)
	Lose(t, p.b.NS, 10)
	Must((&load.Job{Client: near, Addresses: []string{ipB + ":9"}, Count: held, Parallel: 256, Hold: true}).Run(ctx))(t)
	library := StartChurn(t, Preload(), p.a, p.b, ipB, held/4)
	Eventually(t, "both sides have them all", func() bool { return len(EstablishedConns(t, nodes[1])) == held+held/4 })
	before := EstablishedConns(t, nodes[0])

	var stop atomic.Bool
	var churned atomic.Int64
	var churn errgroup.Group
	for range 32 {
		churn.Go(func() error {
			for ; !stop.Load(); churned.Add(1) {
				conn, err := (&client.Dialer{Client: near}).Dial(ctx, ipB+":9")
				if err == nil {
					err = conn.Disconnect(ctx)
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	dice := rand.New(rand.NewPCG(1, 1))
	byLibrary := library.During(t, func() {
		for range kills {
			time.Sleep(time.Duration(dice.IntN(400)) * time.Millisecond)
			n := nodes[dice.IntN(2)]
			n.Stop(syscall.SIGKILL)
			OK(t, n.Start())
		}
	})
	stop.Store(true)
	OK(t, churn.Wait())
	t.Logf("%d held, %d churned by the Go client and %d by the library, %d kills", len(before), churned.Load(), byLibrary, kills)
	Eventually(t, "the last DREQs have arrived", func() bool { return len(EstablishedConns(t, nodes[1])) <= len(before) })

	table := func(conns []nodeapi.Conn, mirrored bool) (rows []string) {
		for _, c := range conns {
			if mirrored {
				c.LocalCommID, c.RemoteCommID, c.LocalQPN, c.RemoteQPN = c.RemoteCommID, c.LocalCommID, c.RemoteQPN, c.LocalQPN
			}
			rows = append(rows, fmt.Sprint(c.LocalCommID, c.RemoteCommID, c.LocalQPN, c.RemoteQPN))
		}
		return slices.Sorted(slices.Values(rows))
	}
	Equal(t, "no connection is lost", slices.Equal(table(EstablishedConns(t, nodes[0]), false), table(before, false)), true)
	Equal(t, "the tables agree", slices.Equal(table(EstablishedConns(t, nodes[1]), true), table(before, false)), true)
	Lose(t, p.a.NS, 0)
	Lose(t, p.b.NS, 0)
	library.Finish(t)
	OK(t, errors.Join(near.Close(), far.Close()))
	Emptied(t, nodes...)
	for i, n := range nodes {
		Eventually(t, fmt.Sprintf("%s is back at %+v", n.Name, baseline[i]), func() bool {
			f := footprintOf(t, n)
			return f.descriptors <= baseline[i].descriptors && f.goroutines <= baseline[i].goroutines && f.heapMiB <= baseline[i].heapMiB+4
		})
	}
}

// The journal is rewritten while connections come and go, and still has them all.
func TestJournalIsBounded(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	near, _ := p.connect(t)
	Serve(t, p.cb, ":1")
	job, last := load.Job{Client: p.ca, Addresses: []string{ipB + ":1"}, Count: 2000, Parallel: 128}, int64(0)
	Eventually(t, "the journal shrinks", func() bool {
		Must(job.Run(Context(t)))(t)
		size := Must(p.a.Node.Status())(t).JournalBytes
		shrunk := size < last
		last = size
		return shrunk
	})
	p.a.Node.Stop(syscall.SIGKILL)
	OK(t, p.a.Node.Start())
	OK(t, near.Disconnect(Context(t)))
	Must(job.Run(Context(t)))(t)
}

func TestNewClientsWaitForARestart(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	Serve(t, p.cb, ":1")
	p.a.Node.Stop(syscall.SIGKILL)
	Fails(t, Err(p.a.Run(Context(t), "ping", ipB+":1", "--timeout", "100ms")), "no answer in 100ms")
	Fails(t, Err(p.a.Run(Context(t), "doctor")), "ask the node's operator")
	ping := Start(t, p.a.NS, exec.Command(Binary(), "ping", ipB+":1", "--timeout", "1m"))
	Eventually(t, "it has begun to open a session", func() bool { return strings.Count(Sh(t, p.a.NS, "cat /proc/net/unix"), "@rdma-cm/") > 1 })
	OK(t, p.a.Node.Start())
	ping.Wait(t)
}

func TestFrozenAgentIsGivenUp(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	n, late := p.a.Node, Must(p.a.Node.NewPod("late"))(t)
	OK(t, syscall.Kill(n.PID(), syscall.SIGSTOP))
	const frozen = "it has said nothing for 3 s"
	calls := map[*Process][]string{
		Start(t, n.NS, late.CNICommand("ADD", "net1", n.Config(bridged))):             {`"code":11`, frozen},
		Start(t, n.NS, late.CNICommand("STATUS", "net1", n.Config(bridged))):          {`"code":50`, frozen},
		Start(t, n.NS, exec.Command(Binary(), "doctor", "--socket", string(n.Agent))): {"FAIL", frozen},
		Start(t, p.a.NS, exec.Command(Binary(), "doctor")):                            {"FAIL", frozen},
		Start(t, p.a.NS, exec.Command(Binary(), "ping", ipB+":1", "--timeout", "1s")): {"no answer in 1s"},
	}
	for call, want := range calls {
		Equal(t, "the exit status", call.Status(t), 1)
		Contains(t, call.Output(), want...)
	}
	// The agent now reads the requests that were given up.
	OK(t, syscall.Kill(n.PID(), syscall.SIGCONT))
	p.connect(t)
	Eventually(t, "only the first pod is served", func() bool { return Must(n.Status())(t).Pods == 1 })
}

func TestHeldSocketName(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	p.a.Node.Stop(syscall.SIGKILL)
	OK(t, p.ca.Close())
	var holder net.Listener
	OK(t, p.a.NS.Do(func() (err error) {
		holder, err = net.Listen("unix", podproto.Socket)
		return err
	}))
	OK(t, p.a.Node.Start())
	const held = "holds the socket name @rdma-cm:"
	Contains(t, doctor(p.a.Node), held)
	Fails(t, Err(p.a.Run(Context(t), "doctor")), held)
	OK(t, holder.Close())
	Client(t, p.a)
	Eventually(t, "doctor is content", func() bool { return !strings.Contains(doctor(p.a.Node), held) })
}
