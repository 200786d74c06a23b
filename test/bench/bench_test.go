//go:build bench

// Package bench measures the rows of docs/performance.md that need no guest.
// Each prints its figures; none fails for being slow.
package bench

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/load"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) {
	if to := os.Getenv("RELAY_TO"); to != "" {
		relay(to)
	}
	Patience = 10 * time.Minute
	os.Exit(Main(m, true))
}

const ipA, ipB = "198.18.0.1", "198.18.0.2"

type pair struct {
	a, b   *testnet.Pod
	client *client.Client
}

// roomy lifts the one default that a million endpoints in one pod exceed.
var roomy = []string{"--pod-endpoints", "2000000"}

func newPair(t *testing.T, flags ...string) *pair {
	c := Cluster(t)
	p := &pair{a: Must(Node(t, c, "node-1", flags...).AddPod("a", "", ipA+"/16"))(t), b: Must(Node(t, c, "node-2", flags...).AddPod("b", "", ipB+"/16"))(t)}
	Serve(t, Client(t, p.b), ":1")
	p.client = Client(t, p.a)
	return p
}

// share gives each node another pod, whose program listens. The README's figures are for such nodes.
func share(t *testing.T, nodes ...*testnet.Node) {
	for i, n := range nodes {
		neighbour := Must(n.AddPod("neighbour", "", fmt.Sprintf("198.18.255.%d/16", i+1)))(t)
		Serve(t, Client(t, neighbour), ":1")
	}
}

func newSharedPair(t *testing.T) *pair {
	p := newPair(t)
	share(t, p.a.Node, p.b.Node)
	return p
}

func (p *pair) run(t *testing.T, count, parallel int, hold bool) load.Result {
	return Must((&load.Job{Client: p.client, Addresses: []string{ipB + ":1"}, Count: count, Parallel: parallel, Hold: hold}).Run(t.Context()))(t)
}

func micros(d time.Duration) float64 { return d.Seconds() * 1e6 }

func TestPipelined(t *testing.T) {
	const count = 50_000
	p := newSharedPair(t)
	Compare(t, "connect and disconnect, pipelined", "/s", 5,
		Side{Name: "floor", Run: func() float64 { time.Sleep(2 * time.Second); return floorRate(t, p, count) }},
		Side{Name: "ours", Run: func() float64 { return p.run(t, count, 512, false).Rate() }})
}

func TestOneAtATime(t *testing.T) {
	const count = 1000
	p := newSharedPair(t)
	floor := floorLatency(t, p)
	for _, percentile := range []int{50, 99} {
		Compare(t, fmt.Sprint("one connect at a time, p", percentile), "µs", 15,
			Side{Name: "floor", Run: func() float64 { return micros(floor(count).Percentile(percentile)) }},
			Side{Name: "ours", Run: func() float64 { return micros(p.run(t, count, 1, true).Percentile(percentile)) }})
	}
}

func TestMillion(t *testing.T) {
	sizes := []int{10_000, 100_000, 1_000_000}
	var sides []Side
	var p *pair
	for _, size := range sizes {
		own := newPair(t, roomy...)
		idle := KiBOf(t, own.a.Node, "VmRSS")
		own.run(t, size, 512, true)
		fmt.Printf("RESULT %d endpoints: %.0f bytes of resident memory each\n", size, (KiBOf(t, own.a.Node, "VmRSS")-idle)*1024/float64(size))
		sides, p = append(sides, Side{Name: fmt.Sprint(size, " held"), Run: func() float64 {
			defer time.Sleep(1500 * time.Millisecond) // for time-wait
			return own.run(t, 40_000, 512, false).Rate()
		}}), own
	}
	Compare(t, "rate with endpoints held", "/s", 5, sides...)

	quiet, before := p.run(t, 2000, 1, false), KiBOf(t, p.a.Node, "VmRSS")
	listing := exec.Command("sh", "-c", fmt.Sprintf("%s conns -o json --socket %s | wc -l", Binary(), p.a.Node.Agent))
	began, process, busy := time.Now(), Start(t, p.a.Node.NS, listing), load.Result{}
	for !process.Exited() {
		busy.Connects = append(busy.Connects, p.run(t, 20, 1, false).Connects...)
	}
	slices.Sort(busy.Connects)
	fmt.Printf("RESULT conns: %s lines in %.1f s, agent memory %+.0f MiB; connects meanwhile p99 %.0f µs and at most %.0f µs, against p99 %.0f µs\n",
		strings.TrimSpace(process.Wait(t)), time.Since(began).Seconds(), (KiBOf(t, p.a.Node, "VmRSS")-before)/1024,
		micros(busy.Percentile(99)), micros(busy.Percentile(100)), micros(quiet.Percentile(99)))
}

func TestRestart(t *testing.T) {
	const count = 100_000
	var p *pair
	Compare(t, "100,000 endpoints", "s", 5,
		Side{Name: "set up", Run: func() float64 {
			p = newSharedPair(t)
			return p.run(t, count, 512, true).Elapsed.Seconds()
		}},
		Side{Name: "restart", Run: func() float64 {
			defer p.a.Node.Cluster.Close()
			p.a.Node.Stop(syscall.SIGKILL)
			began := time.Now()
			OK(t, p.a.Node.Start())
			took := time.Since(began).Seconds()
			Equal(t, "the endpoints restored, with the neighbour's listener", Must(p.a.Node.Status())(t).Endpoints, count+1)
			return took
		}})
}

func addPods(t *testing.T, count int, nodes ...*testnet.Node) (pods []*testnet.Pod, addresses []string) {
	for i := range count {
		ip := fmt.Sprint("198.18.1.", i+1)
		pods, addresses = append(pods, Must(nodes[i%len(nodes)].AddPod(fmt.Sprint("pod-", i), "", ip+"/16"))(t)), append(addresses, ip+":1")
	}
	return pods, addresses
}

func TestAllToAll(t *testing.T) {
	c := Cluster(t)
	nodes := []*testnet.Node{Node(t, c, "node-1"), Node(t, c, "node-2")}
	pods, addresses := addPods(t, 64, nodes...)
	for _, p := range pods {
		Serve(t, Client(t, p), ":1")
	}
	retries := func() uint64 { return Totals(t, nodes[0]).Retries + Totals(t, nodes[1]).Retries }
	storm := func(loss int) func() float64 {
		return func() float64 {
			var jobs []*load.Job
			for i, p := range pods {
				Lose(t, p.NS, loss)
				others := slices.Concat(addresses[i+1:], addresses[:i])
				jobs = append(jobs, &load.Job{Client: Client(t, p), Addresses: others, Count: 16 * len(others), Parallel: 16 * len(others), Hold: true})
			}
			var all errgroup.Group
			before, began := retries(), time.Now()
			for _, job := range jobs {
				all.Go(func() error { return Err(job.Run(t.Context())) })
			}
			OK(t, all.Wait())
			took := time.Since(began).Seconds()
			fmt.Printf("at %d%% loss: %.2f s, %d retries\n", loss, took, retries()-before)
			for _, job := range jobs {
				OK(t, job.Client.Close())
			}
			Eventually(t, "all is closed", func() bool {
				return Must(nodes[0].Status())(t).Endpoints+Must(nodes[1].Status())(t).Endpoints == len(pods)
			})
			return took
		}
	}
	ratios := Compare(t, "64 pods, each 16 connections to every other", "s", 3, Side{Name: "no loss", Run: storm(0)}, Side{Name: "1% loss", Run: storm(1)})
	Headline{Place: 7, Work: "64 pods all to all with 1% loss, against no loss", Target: 1.25}.Print(ratios[1])
}

func TestIdlePods(t *testing.T) {
	const period = 30 * time.Second
	n := Node(t, Cluster(t), "node")
	addPods(t, 250, n)
	time.Sleep(10 * time.Second) // for IPv6 to settle
	ticks := func() float64 {
		fields := strings.Fields(string(Must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", n.PID())))(t)))
		return Must(strconv.ParseFloat(fields[13], 64))(t) + Must(strconv.ParseFloat(fields[14], 64))(t)
	}
	before := ticks()
	time.Sleep(period)
	fmt.Printf("RESULT 250 idle pods: %.2f%% of a core, %.0f threads, %.1f MiB resident\n", (ticks()-before)/period.Seconds(), KiBOf(t, n, "Threads"), KiBOf(t, n, "VmRSS")/1024)
}

// The neighbour connects to itself through the same agent, as fast as it can.
func TestQuietNeighbour(t *testing.T) {
	p := newPair(t)
	loud := Must(p.a.Node.AddPod("loud", "", "198.18.0.3/16"))(t)
	p99 := func() float64 {
		var r load.Result
		for range 1000 {
			time.Sleep(2 * time.Millisecond)
			r.Connects = append(r.Connects, p.run(t, 1, 1, false).Connects...)
		}
		slices.Sort(r.Connects)
		return micros(r.Percentile(99))
	}
	ratios := Compare(t, "a quiet pod's p99", "µs", 9, Side{Name: "idle", Run: p99}, Side{Name: "beside a flood", Run: func() float64 {
		server := Start(t, loud.NS, exec.Command(Binary(), "listen", "--port", "2", "--quiet"))
		defer server.Kill()
		server.Await(t, "listening")
		flood := Start(t, loud.NS, exec.Command(Binary(), "bench", "198.18.0.3", "--port", "2", "--count", "16000000", "--parallel", "512"))
		defer flood.Kill()
		flood.Await(t, " of ")
		defer func() { Equal(t, "the flood went on: "+flood.Output(), flood.Exited(), false) }()
		return p99()
	}})
	Headline{Place: 8, Work: "a quiet pod's p99 beside a flood, against idle", Target: 2}.Print(ratios[1])
}
