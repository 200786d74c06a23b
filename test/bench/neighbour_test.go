//go:build bench

package bench

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/load"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const loudIP, podQuota = "198.18.0.3", 262_144

// stolenSeconds is for how long a hypervisor has kept this machine's cores waiting. No agent can make up for that.
func stolenSeconds(t *testing.T) float64 {
	proc := Must(procfs.NewDefaultFS())(t)
	return Must(proc.Stat())(t).CPUTotal.Steal
}

// worstDelay connects and asks for /healthz in turn while something happens, and returns
// the longest that either took, in milliseconds.
func (p *pair) worstDelay(t *testing.T, what string, happen func()) float64 {
	// The prober must not wait for a processor of this program's own.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(16))
	var connect, health time.Duration
	var prober sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	probes := 0
	stolenBefore := stolenSeconds(t)
	prober.Go(func() {
		for ; ctx.Err() == nil; probes++ {
			connect = max(connect, p.run(t, 1, 1, false).Percentile(100))
			began := time.Now()
			Contains(t, HTTPGet(t, p.a.Node, "/healthz"), "200")
			health = max(health, time.Since(began))
			time.Sleep(2 * time.Millisecond)
		}
	})
	happen()
	stop()
	prober.Wait()
	fmt.Printf("RESULT beside %s: the slowest of %d connects %.1f ms, of /healthz %.1f ms; the host took %.2f s of CPU time\n",
		what, probes, micros(connect)/1000, micros(health)/1000, stolenSeconds(t)-stolenBefore)
	return micros(max(connect, health)) / 1000
}

// holdConnections starts a program that connects to its own pod, and stops it once it has 125,000.
func holdConnections(t *testing.T, pod *testnet.Pod, ip string) *Process {
	Start(t, pod.NS, exec.Command(Binary(), "listen", "--port", "2", "--quiet")).Await(t, "listening")
	cmd := exec.Command(Binary(), "bench", ip, "--port", "2", "--count", "131000", "--parallel", "512", "--hold")
	program := Start(t, pod.NS, cmd)
	for Get[[]nodeapi.Pod](t, pod.Node, "pods", "pod="+pod.Name)[0].Endpoints < 250_000 {
		Equal(t, "the program has ended: "+program.Output(), program.Exited(), false)
		time.Sleep(20 * time.Millisecond)
	}
	OK(t, cmd.Process.Signal(syscall.SIGSTOP))
	return program
}

// askFromInside reads a route of the pod's own socket to its end, or until the context's.
func askFromInside(ctx context.Context, pod *testnet.Pod, path string) error {
	var c net.Conn
	err := pod.NS.Do(func() (err error) {
		c, err = net.Dial("unix", podproto.APISocket)
		return err
	})
	if err != nil {
		return err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	fmt.Fprintf(c, "GET %s HTTP/1.0\r\n\r\n", path)
	_, _ = io.Copy(io.Discard, c) // it fails when the context ends
	return nil
}

// keepAsking asks for each route again and again, twice at a time, while something happens.
func keepAsking(t *testing.T, pod *testnet.Pod, happen func(), paths ...string) {
	var askers errgroup.Group
	ctx, stop := context.WithCancel(t.Context())
	for _, path := range slices.Repeat(paths, 2) {
		askers.Go(func() (err error) {
			for err == nil && ctx.Err() == nil {
				err = askFromInside(ctx, pod, path)
			}
			return err
		})
	}
	happen()
	stop()
	OK(t, askers.Wait())
}

func commandsFor(ids []uint32, command func(i int, id uint32) []byte) (all [][]byte) {
	for i, id := range ids {
		all = append(all, command(i, id))
	}
	return all
}

func bindAnyPort(_ int, id uint32) []byte {
	return BindID(id, netip.AddrPortFrom(netip.IPv4Unspecified(), 0))
}

func TestWorstNeighbour(t *testing.T) {
	policy := filepath.Join(TempDir(t), "policy.yaml")
	OK(t, os.WriteFile(policy, []byte("default: allow\n"), 0o600))
	p := newPair(t, "--policy", policy)
	n := p.a.Node
	loud := Must(n.AddPod("loud", "", loudIP+"/16"))(t)
	wait := func() { time.Sleep(3 * time.Second) }
	p.run(t, 1, 1, false)
	p.worstDelay(t, "nothing", wait)

	var worst float64
	beside := func(what string, happen func()) { worst = max(worst, p.worstDelay(t, what, happen)) }
	var ids []uint32
	big := Must(OpenChannel(t, loud))(t)
	beside("a pod's whole quota of IDs being made", func() { ids = big.CreateIDs(t, podQuota) })
	Equal(t, "the IDs", len(ids), podQuota)
	beside("1,000 channels being opened and closed", func() {
		empty := Must(OpenChannel(t, loud))(t)
		empty.OpenMore(t, 999)
		empty.Close()
		wait()
	})
	beside("100,000 binds, most of which find no port", func() { big.Run(t, commandsFor(ids[:100_000], bindAnyPort)...) })
	beside("those IDs' channel being closed", func() {
		big.Close()
		wait()
	})
	beside("look-ups of 10,000 dead addresses", func() {
		c := Must(OpenChannel(t, loud))(t)
		defer c.Close()
		c.Run(t, commandsFor(c.CreateIDs(t, 10_000), func(i int, id uint32) []byte {
			return ResolveID(id, netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 18, byte(100 + i/250), byte(1 + i%250)}), 1))
		})...)
		wait()
	})
	var holder *Process
	beside("125,000 connects with watches and captures", func() {
		keepAsking(t, loud, func() { holder = holdConnections(t, loud, loudIP) }, "/v1/conns?watch=true", "/v1/capture")
	})
	beside("its HTTP socket being polled", func() { keepAsking(t, loud, wait, "/v1/conns", "/v1/stats", "/v1/pods", "/v1/listeners") })

	for i := range 3 {
		ip := fmt.Sprint("198.18.0.", 4+i)
		holdConnections(t, Must(n.AddPod(fmt.Sprint("full-", i), "", ip+"/16"))(t), ip)
	}
	beside("2,000 rules being applied to a million endpoints", func() {
		var rules strings.Builder
		for i := range 2000 {
			fmt.Fprintf(&rules, "- {action: deny, peers: [198.19.%d.%d]}\n", i/250, i%250)
		}
		OK(t, os.WriteFile(policy+".new", []byte("disconnect: true\nrules:\n"+rules.String()), 0o600))
		OK(t, os.Rename(policy+".new", policy))
		Eventually(t, "the policy is read", func() bool { return strings.Contains(n.Log(), `"rules":2000`) })
		time.Sleep(8 * time.Second)
	})
	beside("a program's exit with 125,000 connections", func() {
		holder.Kill()
		Eventually(t, "they are gone", func() bool { return Must(n.Status())(t).Endpoints < 780_000 })
	})
	fmt.Printf("RESULT the worst neighbour delay: %.1f ms\n", worst)
}

func TestIdleNeighbour(t *testing.T) {
	p := newPair(t)
	idle := Must(p.a.Node.AddPod("idle", "", loudIP+"/16"))(t)
	compare := func(title, unit string, run func() float64) {
		Compare(t, title, unit, 7, Side{Name: "alone", Run: run}, Side{Name: "beside a listener", Run: func() float64 {
			c := Client(t, idle)
			defer c.Close()
			Serve(t, c, ":1")
			return run()
		}})
	}
	compare("connect and disconnect, pipelined", "/s", func() float64 { return p.run(t, 20_000, 512, false).Rate() })
	compare("opening 1,000 channels", "s", func() float64 {
		defer time.Sleep(time.Second) // for their sessions to end
		began := time.Now()
		program := Must(OpenChannel(t, p.a))(t)
		defer program.Close()
		program.OpenMore(t, 999)
		return time.Since(began).Seconds()
	})
}

// Each busy pod has a peer of its own on the other node.
func TestBusyPods(t *testing.T) {
	const total = 48_000
	c := Cluster(t)
	pods, addresses := addPods(t, 16, Node(t, c, "node-1"), Node(t, c, "node-2"))
	var jobs []*load.Job
	for i := 0; i < len(pods); i += 2 {
		Serve(t, Client(t, pods[i+1]), ":1")
		jobs = append(jobs, &load.Job{Client: Client(t, pods[i]), Addresses: addresses[i+1 : i+2], Parallel: 128})
	}
	busy := func(count int) Side {
		return Side{Name: fmt.Sprint(count, " busy"), Run: func() float64 {
			var all errgroup.Group
			rates, began := make([]float64, count), time.Now()
			for i, job := range jobs[:count] {
				job.Count = total / count
				all.Go(func() error {
					result, err := job.Run(t.Context())
					rates[i] = result.Rate()
					return err
				})
			}
			OK(t, all.Wait())
			fmt.Printf("of %d pods, the slowest had %.2f× the fastest's rate\n", count, slices.Min(rates)/slices.Max(rates))
			return total / time.Since(began).Seconds()
		}}
	}
	Compare(t, "all pods of one agent together", "/s", 5, busy(1), busy(4), busy(8))
}
