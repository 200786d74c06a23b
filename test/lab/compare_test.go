//go:build lab

package lab

import (
	"context"
	"flag"
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/client/verbs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/load"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var (
	compare = flag.Bool("compare", false, "run the benchmarks against the kernel's CM and host-device")
	rounds  = flag.Int("rounds", 5, "how many times each side of the cmtime comparison runs")
)

func needCompare(t *testing.T) {
	if !*compare {
		t.Skip("a benchmark; make bench runs it")
	}
}

const connections = 1000

func timeCmtime(t *testing.T, server, client *host, port, count int) float64 {
	took, _ := runCmtime(t, server, client, port, count)
	return took
}

// timeConnectStep gives the time that cmtime itself reports for that step.
func timeConnectStep(t *testing.T, server, client *host, port, count int) float64 {
	_, out := runCmtime(t, server, client, port, count)
	step := regexp.MustCompile(`(?m)^connect +: +([0-9.]+)`).FindStringSubmatch(out)
	Equal(t, "the step is found", len(step), 2)
	return Must(strconv.ParseFloat(step[1], 64))(t) / 1000
}

func runCmtime(t *testing.T, server, client *host, port, count int) (seconds float64, output string) {
	s := server.start(t, "cmtime -p %d", port)
	defer s.Kill()
	server.listening(t, s)
	began := time.Now()
	out := client.start(t, "cmtime -s %s -p %d -c %d", server.ip, port, count).Wait(t)
	took := time.Since(began).Seconds()
	if strings.Contains(out, "error") || strings.Contains(out, "failure") {
		t.Fatal(out)
	}
	t.Logf("to %s:\n%s", server.ip, out)
	return took, out
}

// timeCmtime65 gives the time of the part of rdma-core 65's cmtime that makes no QPs.
func timeCmtime65(t *testing.T, server, client *host, count, threads int) float64 {
	command := fmt.Sprintf("%s -C %s -P 2 -c %d -n %d -m 1", rdmaCore65("bin/cmtime"), server.ip, count, threads)
	s := server.start(t, "%s -L -b %s -q 10000", command, server.ip)
	Eventually(t, "the server listens", func() bool { return s.Exited() || Sh(t, server.ns, "ss -Hltn") != "" })
	out := client.start(t, "%s -b %s -q 50000", command, client.ip).Wait(t)
	s.Wait(t)
	_, table, _ := strings.Cut(out, "test - no QPs")
	t.Logf("to %s:\n%s", server.ip, table[max(strings.Index(table, "cm_conn"), 0):])
	// The second figure of a row is the step's whole time. The first row has every step up to connected.
	var micros float64
	steps := regexp.MustCompile(`(?m)^(?:full connect|disconnect|destroy id) +\d+ +(\d+)`).FindAllStringSubmatch(table, -1)
	Equal(t, "the steps found", len(steps), 3)
	for _, step := range steps {
		micros += Must(strconv.ParseFloat(step[1], 64))(t)
	}
	return micros / 1e6
}

// With QPs, like cmtime, it makes a real one on each side of each connection, and takes it to RTS.
func timeGoClient(t *testing.T, a, b *host, port int, realQP bool) float64 {
	ctx, near, far := Context(t), Client(t, b.pod), Client(t, a.pod)
	devices := [2]*verbs.Device{}
	for i, h := range []*host{a, b} {
		devices[i] = Must(verbs.Open(sysfs.Host.NodeGUID(h.device(t))))(t)
		defer devices[i].Close()
	}
	defer far.Close()
	defer near.Close()
	server := client.ListenConfig{Client: far}
	job := load.Job{Client: near, Addresses: []string{fmt.Sprint(a.ip, ":", port)}, Count: connections, Parallel: 64}
	if realQP {
		server.NewQP = func() (client.QP, error) { return devices[0].NewQP(verbs.Config{Depth: 1}), nil }
		job.NewQP = func() client.QP { return devices[1].NewQP(verbs.Config{Depth: 1}) }
	}
	listener := Must(server.Listen(ctx, fmt.Sprint(":", port)))(t)
	go func() {
		for err := error(nil); err == nil; {
			_, err = listener.Accept(ctx)
		}
	}()
	began := time.Now()
	Must(job.Run(ctx))(t)
	OK(t, devices[1].Close()) // cmtime's time includes destroying its QPs
	return time.Since(began).Seconds()
}

func TestCompareCmtime(t *testing.T) {
	needCompare(t)
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	k1, k2 := l.kernel(t, 2), l.kernel(t, 3)
	linked(t, a, b, k1, k2)
	port := 7000
	side := func(name string, run func() float64) Side {
		return Side{Name: name, Run: func() float64 {
			port++
			defer time.Sleep(2 * time.Second) // for time-wait, and the server's QPs
			return run()
		}}
	}
	ratios := Compare(t, "1,000 connections", "s", *rounds,
		side("kernel cmtime", func() float64 { return timeCmtime(t, k1, k2, port, connections) }),
		side("our cmtime", func() float64 { return timeCmtime(t, a, b, port, connections) }),
		side("to a kernel peer", func() float64 { return timeCmtime(t, k1, b, port, connections) }),
		side("Go client", func() float64 { return timeGoClient(t, a, b, port, true) }),
		side("Go, without QPs", func() float64 { return timeGoClient(t, a, b, port, false) }))
	Headline{Place: 2, Work: "cmtime, pod to pod, against the kernel", Target: 0.8}.Print(ratios[1])
	Headline{Place: 5, Work: "cmtime to a kernel peer, against the kernel", Target: 1.5}.Print(ratios[2])
	Headline{Place: 6, Work: "the Go client with QPs, against the kernel's cmtime", Target: 1}.Print(ratios[3])
}

// compareConnectStep is for hosts that lose packets.
func compareConnectStep(t *testing.T, title string, kernelServer, kernelClient, server, client *host) (ratio float64) {
	const count = 500
	port := 8000
	side := func(name string, server, client *host) Side {
		return Side{Name: name, Run: func() float64 {
			port++
			return timeConnectStep(t, server, client, port, count)
		}}
	}
	return Compare(t, title, "s", *rounds, side("kernel", kernelServer, kernelClient), side("ours", server, client))[1]
}

func TestCompareLoss(t *testing.T) {
	needCompare(t)
	for _, tunnels := range []bool{true, false} {
		flag := fmt.Sprint("--udp-tunnels=", tunnels)
		t.Run(flag, func(t *testing.T) {
			l := newLab(t, flag)
			a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
			k1, k2 := l.kernel(t, 2), l.kernel(t, 3)
			linked(t, a, b, k1, k2)
			for _, h := range []*host{a, b, k1, k2} {
				Lose(t, h.ns, 1)
			}
			ratio := compareConnectStep(t, "500 connects with 1% loss, "+flag, k1, k2, a, b)
			if tunnels {
				Headline{Place: 1, Work: "cmtime's connect step with 1% loss at each end, against the kernel", Target: 0.35}.Print(ratio)
			}
		})
	}
}

func TestCompareInfiniBand(t *testing.T) {
	needCompare(t)
	s := newSubnet(t, site{})
	a, b := s.pod(t, 0, 0, ""), s.pod(t, 1, 1, "")
	k1, k2 := s.kernel(t, 1, 0), s.kernel(t, 2, 0)
	port := 7000
	side := func(name string, server, client *host) Side {
		return Side{Name: name, Run: func() float64 {
			port++
			defer time.Sleep(2 * time.Second) // for time-wait, and the server's QPs
			return timeCmtime(t, server, client, port, connections)
		}}
	}
	ratios := Compare(t, "1,000 connections on InfiniBand", "s", *rounds, side("kernel", k1, k2), side("ours", a, b))
	Headline{Place: 10, Work: "cmtime on InfiniBand, against the kernel", Target: 1}.Print(ratios[1])
	setParameter(t, "loss", 1)
	defer setParameter(t, "loss", 0)
	compareConnectStep(t, "500 connects with 1% loss on InfiniBand", k1, k2, a, b)
}

func TestCompareCmtime65(t *testing.T) {
	needCompare(t)
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	k1, k2 := l.kernel(t, 2), l.kernel(t, 3)
	linked(t, a, b, k1, k2)
	for i, threads := range []int{1, 4} {
		side := func(name string, server, client *host) Side {
			return Side{Name: name, Run: func() float64 {
				defer time.Sleep(2 * time.Second) // for time-wait
				return timeCmtime65(t, server, client, connections, threads)
			}}
		}
		title := fmt.Sprintf("rdma-core 65's cmtime -n %d, without QPs", threads)
		ratios := Compare(t, title, "s", *rounds, side("kernel", k1, k2), side("ours", a, b))
		Headline{Place: 3 + i, Work: title + ", against the kernel", Target: 1.5}.Print(ratios[1])
	}
}

// Each round gives the kernel peer an address that the pod has never dialled.
func TestCompareFirstDial(t *testing.T) {
	needCompare(t)
	l := newLab(t)
	pod, k := l.pod(t, 0, 0, softRoCE), l.kernel(t, 1)
	linked(t, pod, k)
	const rounds = 15
	for i := range rounds {
		Sh(t, k.ns, "ip addr add 192.0.2.%d/24 dev %s", 100+i, k.ifName)
	}
	k.listening(t, k.start(t, "cmtime -p 7000"))
	dialer, round := &client.Dialer{Client: Client(t, pod.pod)}, 0
	dial := func() float64 {
		time.Sleep(time.Second / 2)
		began := time.Now()
		// It stays connected: cmtime's server accepts no more once its last connection has ended.
		Must(dialer.Dial(Context(t), fmt.Sprintf("192.0.2.%d:7000", 100+round)))(t)
		return time.Since(began).Seconds() * 1000
	}
	Compare(t, "a dial to a kernel peer", "ms", rounds, Side{Name: "the first", Run: dial}, Side{Name: "the second", Run: func() float64 {
		defer func() { round++ }()
		return dial()
	}})
}

// Each write to umad for an address that no longer answers ARP sleeps for a second.
func TestCompareDeadNeighbours(t *testing.T) {
	needCompare(t)
	l := newLab(t)
	pod, live, dying := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE), l.pod(t, 1, 2, softRoCE)
	linked(t, pod, live, dying)
	Serve(t, Client(t, live.pod), ":1")
	Serve(t, Client(t, dying.pod), ":1")
	dialer := &client.Dialer{Client: Client(t, pod.pod)}
	const addresses = 16
	slowestDial := func() (slowest float64) {
		for range 30 {
			time.Sleep(100 * time.Millisecond)
			began := time.Now()
			Must(dialer.Dial(Context(t), live.ip+":1"))(t)
			slowest = max(slowest, time.Since(began).Seconds()*1000)
		}
		return slowest
	}
	slowestDial()
	round := 0
	Compare(t, "the slowest of 30 dials", "ms", 5, Side{Name: "alone", Run: slowestDial}, Side{Name: "beside dead peers", Run: func() float64 {
		round++
		other := Client(t, pod.pod)
		for i := range addresses {
			ip := fmt.Sprint("192.0.2.", 20*round+i)
			Sh(t, dying.ns, "ip addr add %s/24 dev net1", ip)
			Eventually(t, "the address is served", func() bool { return strings.Contains(fmt.Sprint(dying.scope(t).Addresses), ip+" ") })
			Must((&client.Dialer{Client: other}).Dial(Context(t), ip+":1"))(t)
		}
		Equal(t, "connections that the kernel carried", dying.established(t, nodeapi.Kernel), 0)
		for i := range addresses {
			Sh(t, dying.ns, "ip addr del 192.0.2.%d/24 dev net1", 20*round+i)
			Sh(t, pod.ns, "ip neigh del 192.0.2.%d dev net1", 20*round+i)
		}
		OK(t, other.Close())
		Eventually(t, "a DREQ waits for ARP", func() bool { return strings.Contains(Sh(t, pod.ns, "ip neigh"), "INCOMPLETE") })
		return slowestDial()
	}})
}

// The inspection is what a watched node has at once: why --watch, top, and a scrape each second.
func TestCompareInspection(t *testing.T) {
	needCompare(t)
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	const qps = 256
	command := fmt.Sprintf("ib_write_bw -F -d %%s -x %%s -s 64 -t 1 -Q 1 -q %d --run_infinitely ", qps)
	programs := []*Process{b.serveVerbs(t, command), a.startVerbs(t, command+b.ip)}
	Eventually(t, "the QPs are ready", func() bool { return len(Get[[]nodeapi.QP](t, a.pod.Node, "qps", "state=rts")) == qps })
	// Soft-RoCE's data path would take both processors.
	for _, p := range programs {
		OK(t, p.Cmd.Process.Signal(syscall.SIGSTOP))
	}
	Serve(t, Client(t, b.pod), ":1")
	dialer := &client.Dialer{Client: Client(t, a.pod)}
	meanDial := func() float64 {
		const dials = 100
		var total time.Duration
		for range dials {
			time.Sleep(30 * time.Millisecond)
			began := time.Now()
			conn := Must(dialer.Dial(Context(t), b.ip+":1"))(t)
			total += time.Since(began)
			OK(t, conn.Disconnect(Context(t)))
		}
		return total.Seconds() * 1000 / dials
	}
	meanDial()
	Compare(t, "the mean of 100 dials", "ms", 7, Side{Name: "alone", Run: meanDial}, Side{Name: "beside inspection", Run: func() float64 {
		ctx, stop := context.WithCancel(t.Context())
		var asking sync.WaitGroup
		defer asking.Wait()
		defer stop()
		agent := a.pod.Node.Agent
		asking.Go(func() {
			_ = nodeapi.Each(ctx, agent, "why", url.Values{"watch": {"true"}}, nil, func(*nodeapi.Failure) error { return nil }) // it ends with ctx
		})
		asking.Go(func() {
			for Err(nodeapi.Get[[]nodeapi.Rate](ctx, agent, "top", nil)) == nil {
				HTTPGet(t, a.pod.Node, "/metrics")
			}
		})
		return meanDial()
	}})
}

func TestCompareCNI(t *testing.T) {
	needCompare(t)
	l := newLab(t)
	pod := Must(l.nodes[0].NewPod("pod"))(t)
	Sh(t, l.root, "cp /usr/lib/cni/host-device /run/bin/")
	cycle := func(program, config string) func() float64 {
		return func() float64 {
			began := time.Now()
			for _, verb := range []string{"ADD", "DEL"} {
				cmd := pod.CNICommand(verb, "net1", config)
				cmd.Path = Bin(program)
				Must(testnet.Output(l.root, cmd))(t)
			}
			return time.Since(began).Seconds()
		}
	}
	ours := l.nodes[0].Config(onUDP + fmt.Sprintf(`"deviceID": %q`, l.vfs[0]))
	ratios := Compare(t, "ADD and DEL of a VF", "s", 15,
		Side{Name: "host-device", Run: cycle("host-device", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "rdma", "type": "host-device", "pciBusID": %q}`, l.vfs[0]))},
		Side{Name: "as installed", Run: cycle("rdma-cm-plugin-cni", ours)}, Side{Name: "whole program", Run: cycle("rdma-cm-plugin", ours)})
	Headline{Place: 9, Work: "ADD and DEL, against host-device", Target: 1.25}.Print(ratios[1])
}
