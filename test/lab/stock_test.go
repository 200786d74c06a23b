//go:build lab

package lab

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// These tests are of a stock node, where the kernel's CM carries what cep cannot.

// agentSearch is longer than a request waits for an agent before it would take the kernel's way.
const agentSearch = 2 * time.Second

// stock is a pod and a kernel peer.
func stock(t *testing.T, keys string, flags ...string) (pod, k *host) {
	l := newLab(t, flags...)
	pod, k = l.pod(t, 0, 0, softRoCE+keys), l.kernel(t, 1)
	linked(t, pod, k)
	return pod, k
}

// accepting is a kernel listener that accepts one request.
func (h *host) accepting(t *testing.T, port int) *trace {
	server := h.trace(t, "create 0 tcp; bind 0 any4 %d; listen 0; next; accept 10 0; next", port)
	server.Await(t, "listen 0 = 0")
	return server
}

func (h *host) awaitWhy(t *testing.T, text string) {
	t.Helper()
	var why string
	defer func() {
		if t.Failed() {
			t.Log(why)
		}
	}()
	Eventually(t, "why says "+text, func() bool {
		why = ""
		for _, f := range Get[[]nodeapi.Failure](t, h.pod.Node, "why", "pod="+h.pod.Name) {
			why += f.Reason + "\n"
		}
		return strings.Contains(why, text)
	})
}

func TestGoClientWithKernelPeer(t *testing.T) {
	pod, k := stock(t, "")
	c := Client(t, pod.pod)
	for port, ip := range [][2]string{{k.ip, pod.ip}, {k.ipv6, pod.ipv6}} {
		testDial(t, c, k, ip[0], 100+port)
		testAccept(t, c, k, ip[1], 100+port)
	}
	Equal(t, "connections by the kernel and by cep", [2]int{pod.established(t, nodeapi.Kernel), pod.established(t, nodeapi.CEP)}, [2]int{4, 0})
	testRefusals(t, c, pod, k)
	testSIDR(t, c, pod, k)
	t.Run("inspection", func(t *testing.T) { testKernelInspection(t, c, pod, k) })
	t.Run("unsupported", func(t *testing.T) { testUnsupported(t, c, pod, k) })
	t.Run("backlog", func(t *testing.T) { testKernelBacklog(t, pod, k) })
	t.Run("verbs", func(t *testing.T) { testVerbs(t, c, pod, k) })
	OK(t, c.Close())
	Eventually(t, "the kernel has no ID left", func() bool { return pod.kernelIDs(t) == "" })
}

func testKernelInspection(t *testing.T, c *client.Client, pod, k *host) {
	server := k.accepting(t, 600)
	conn := Must((&client.Dialer{Client: c}).Dial(Context(t), k.ip+":600"))(t)
	server.do("attr 10 2; names 10; next")
	server.Await(t, "names 10")
	Contains(t, server.Output(), fmt.Sprintf("qp %d ", conn.Info().LocalQPN%100))
	id := nodeapi.ConnID(conn.Info().LocalID)
	Contains(t, pod.run(t, "conns", "--state", "established"), id, k.ip+":600", "kernel")
	Contains(t, pod.run(t, "describe", id), "kernel", "lab.test", "REQ", "REP", "RTU")
	Equal(t, "the metric", pod.metric(t, "rdma_cm_kernel_endpoints"), 1)
	pod.run(t, "disconnect", id)
	<-conn.Done()
	Is(t, conn.Err(), client.ErrBroken)
	server.Await(t, "DISCONNECTED")
	Contains(t, pod.run(t, "why"), id, "kernel", "the disconnect command", "nothing listens on port 301")

	defer Serve(t, c, ":601").Close()
	Contains(t, pod.run(t, "listeners"), "cep,kernel")
	Contains(t, pod.run(t, "pods"), "private", "kernel")
	pod.run(t, "doctor")
}

func testUnsupported(t *testing.T, c *client.Client, pod, k *host) {
	ctx, q := Context(t), c.NewQueue()
	next := func(kind cm.EventKind) client.Event {
		ev := Must(q.Wait(ctx))(t)
		Equal(t, "the event", ev.Kind, kind)
		return ev
	}
	route := Must(c.Resolve(ctx, netip.Addr{}, netip.MustParseAddr(k.ip)))(t)
	r, e := Must(route.Request(mad.SpaceTCP, 610, nil))(t), Must(q.Create(ctx, cm.Options{}))(t)
	defer e.Destroy()
	other := r.Path
	other.SL++
	for _, change := range []func(*cm.Request){
		func(r *cm.Request) { r.Alternate = other }, func(r *cm.Request) { r.Peer = true },
		func(r *cm.Request) { r.Transport = mad.UC }, func(r *cm.Request) { r.ServiceID = 0x1000000000000001 },
	} {
		changed := r
		change(&changed)
		Is(t, e.Connect(ctx, changed), cm.ErrUnsupported)
	}

	server := k.accepting(t, 610)
	OK(t, e.Connect(ctx, r))
	next(cm.EventReply)
	Is(t, e.MRA(ctx, time.Second, nil), cm.ErrUnsupported)
	Is(t, e.Accept(ctx, cm.Offer{PrivateData: []byte("x")}), cm.ErrUnsupported)
	OK(t, e.Accept(ctx, cm.Offer{}))
	next(cm.EventEstablished)
	Is(t, e.LoadAlternate(ctx, other, nil), cm.ErrUnsupported)
	Is(t, e.Disconnect(ctx, []byte("x")), cm.ErrUnsupported)
	server.Await(t, "ESTABLISHED")

	// A request can be handed to another listener, as that is the agent's own doing.
	var listeners [2]*client.Endpoint
	for i := range listeners {
		listeners[i] = Must(q.Create(ctx, cm.Options{}))(t)
		defer listeners[i].Destroy()
		OK(t, listeners[i].Listen(ctx, cm.Listening{ServiceID: mad.SpaceTCP.Service(uint16(611 + i))}))
	}
	dialer := k.trace(t, dialScript+"; next; establish 0", "tcp", pod.ip, 611)
	OK(t, next(cm.EventRequest).Endpoint.HandOff(ctx, mad.SpaceTCP.Service(612)))
	request := next(cm.EventRequest)
	defer request.Endpoint.Destroy()
	Is(t, request.Endpoint.Reject(ctx, cm.Rejection{Reason: mad.RejectInvalidMTU}), cm.ErrUnsupported)
	Is(t, request.Endpoint.Accept(ctx, cm.Offer{StartingPSN: request.Info.ReceivePSN%mad.MaxPSN + 1}), cm.ErrUnsupported)
	Must(request.Endpoint.AcceptAndWait(ctx, cm.Offer{}))(t)
	dialer.Await(t, "establish 0 = 0")
}

// Requests over a librdmacm listener's backlog wait their turn, as on the kernel.
func testKernelBacklog(t *testing.T, pod, k *host) {
	server := pod.trace(t, "create 0 tcp; bind 0 any4 620; listen 0 1")
	defer server.Kill()
	server.Await(t, "listen 0 1 = 0")
	var dialers []*trace
	for range 3 {
		dialers = append(dialers, k.trace(t, dialScript+"; next", "tcp", pod.ip, 620))
	}
	Eventually(t, "all have asked", func() bool { return strings.Count(pod.kernelIDs(t), "CONNECT") == 3 })
	Equal(t, "the requests let in", len(pod.conns(t, "state=REQ_RCVD")), 1)
	server.do("next; next; next; accept 10 0; accept 11 0; accept 12 0")
	for _, dialer := range dialers {
		dialer.Await(t, "CONNECT_RESPONSE")
		dialer.do("establish 0")
		dialer.Await(t, "establish 0 = 0")
	}
}

func TestKernelPeerUnderPolicy(t *testing.T) {
	file := filepath.Join(TempDir(t), "policy.yaml")
	write := func(policy string) { OK(t, atomicfile.Write(file, []byte(policy), 0o600)) }
	write(`rules: [{action: deny, peers: [192.0.2.2], ports: [700]}, {action: deny, direction: in, peers: [239.0.0.1]}]`)
	pod, k := stock(t, "", "--policy", file, "--pod-endpoints", "8")
	ctx, c := Context(t), Client(t, pod.pod)
	dialer := &client.Dialer{Client: c}

	forbidden := k.accepting(t, 700)
	Is(t, Err(dialer.Dial(ctx, k.ip+":700")), cm.ErrDenied)
	Serve(t, c, ":700")
	k.trace(t, dialScript+"; next", "tcp", pod.ip, 700).Await(t, "REJECTED status 28")
	pod.awaitWhy(t, "denied by rule 1")
	registered := Must(c.NewQueue().Create(ctx, cm.Options{}))(t)
	OK(t, registered.Listen(ctx, cm.Listening{ServiceID: mad.SpaceUDP.Service(700), Datagram: true, QPN: 77, QKey: 0x1234567}))
	k.trace(t, dialScript+"; next", "udp", pod.ip, 700).Await(t, "UNREACHABLE status 2")
	registered.Destroy()

	// A path to an allowed peer must not smuggle an IP header for a forbidden one.
	route := Must(c.Resolve(ctx, netip.Addr{}, netip.MustParseAddr(k.ip)))(t)
	smuggled, e := Must(route.Request(mad.SpaceTCP, 700, nil))(t), Must(c.NewQueue().Create(ctx, cm.Options{}))(t)
	smuggled.Path.RemoteGID = mad.GIDFromIP(netip.MustParseAddr("192.0.2.99"))
	OK(t, e.Connect(ctx, smuggled))
	time.Sleep(agentSearch)
	e.Destroy()
	pod.awaitWhy(t, "its IP header does not have the path's addresses")
	Equal(t, "what the forbidden listener has seen", strings.Contains(forbidden.Output(), "CONNECT_REQUEST"), false)

	member := pod.trace(t, "create 0 udp; bind 0 own4 0; join 0 239.0.0.1; join 0 239.0.0.2; next")
	member.Await(t, "MULTICAST_JOIN status 0")
	Contains(t, member.Output(), "239.0.0.1 = EACCES")
	Equal(t, "the groups", fmt.Sprint(Get[[]nodeapi.Pod](t, pod.pod.Node, "pods", "")[0].Groups), "[239.0.0.2]")

	// A new policy ends what it forbids.
	server := k.accepting(t, 701)
	conn := Must(dialer.Dial(ctx, k.ip+":701"))(t)
	write(`{disconnect: true, rules: [{action: deny, ports: [701]}, {action: deny, peers: [239.0.0.2]}]}`)
	<-conn.Done()
	server.do("next")
	server.Await(t, "DISCONNECTED")
	member.do("next")
	member.Await(t, "MULTICAST_ERROR status -13")
	server.Kill()

	// The quota counts these connections too.
	for q := c.NewQueue(); Err(q.Create(ctx, cm.Options{})) == nil; {
		continue
	}
	Eventually(t, "a request is over the quota", func() bool {
		_, _ = c.NewQueue().Create(ctx, cm.Options{}) // a time-wait may have ended
		caller := k.trace(t, dialScript+"; next; establish 0", "tcp", pod.ip, 700)
		caller.Await(t, "connect 0 5 = 0\n  0: ")
		return strings.Contains(caller.Output(), "REJECTED")
	})
	pod.awaitWhy(t, "pod-endpoints")
}

func TestKernelPeerAndPartitions(t *testing.T) {
	l := newLab(t)
	tenant := l.pod(t, 0, 0, softRoCE+`"pkey": "0x8001", "policy": {"partitions": [{"pkey": 1, "defaultPartitionPeers": ["192.0.2.2"]}]},`)
	storage, stranger := l.kernel(t, 1), l.kernel(t, 2)
	limited := [2]*host{l.pod(t, 0, 3, softRoCE+`"membership": "limited",`), l.pod(t, 1, 4, softRoCE+`"membership": "limited",`)}
	linked(t, tenant, storage, stranger, limited[0], limited[1])
	c := Client(t, tenant.pod)
	testDial(t, c, storage, storage.ip, 800)

	unlisted := stranger.accepting(t, 800)
	Fails(t, Err((&client.Dialer{Client: c}).Dial(Context(t), stranger.ip+":800")), "list it under defaultPartitionPeers")
	failure := tenant.why(t, "list it under defaultPartitionPeers")
	t.Log(failure.Reason)
	requests := Get[nodeapi.Description](t, tenant.pod.Node, "conns/"+failure.ID, "").Ladder[0]
	Equal(t, "whether it was given up before its retries ran out", requests.Count < 8, true)
	Equal(t, "what the unlisted peer has seen", strings.Contains(unlisted.Output(), "CONNECT_REQUEST"), false)

	Serve(t, c, ":800")
	stranger.trace(t, dialScript+"; next", "tcp", tenant.ip, 800).Await(t, "REJECTED")
	runPrograms(t, "a listed initiator", tenant, storage, "rping", "udaddy")
	tenant.awaitWhy(t, "came with P_Key 0xffff, and the pod's is 0x8001")
	Contains(t, tenant.traced(t, "create 0 udp; bind 0 own4 0; join 0 239.0.0.1").Wait(t), "239.0.0.1 = EACCES")

	// Two limited members stay apart even when the kernel carries the request, as it
	// does while the listener's agent is away. A full member is still in reach.
	Serve(t, Client(t, limited[1].pod), ":800")
	limited[1].pod.Node.Stop(syscall.SIGKILL)
	dialer := &client.Dialer{Client: Client(t, limited[0].pod)}
	dialled := make(chan error)
	go func() { dialled <- Err(dialer.Dial(Context(t), limited[1].ip+":800")) }()
	Eventually(t, "the request waits in the kernel", func() bool {
		return strings.Contains(Sh(t, l.root, "rdma resource show cm_id src-addr %s", limited[1].ip), "CONNECT")
	})
	OK(t, limited[1].pod.Node.Start())
	if err := <-dialled; !errors.As(err, new(*client.RejectError)) {
		t.Fatalf("got %v, want a reject", err)
	}
	limited[1].awaitWhy(t, "came with P_Key 0x7fff")
	testDial(t, dialer.Client, stranger, stranger.ip, 801)
}

func TestKernelConnectionsOutliveTheAgent(t *testing.T) {
	pod, k := stock(t, "")
	node := pod.pod.Node
	kernelServer := k.start(t, "rping -s -V")
	k.listening(t, kernelServer)
	podClient := pod.start(t, "stdbuf -oL rping -c -a %s -V -v", k.ip)
	pingsOn(t, podClient)
	listener := pod.trace(t, "create 0 tcp; bind 0 any4 900; listen 0; create 1 udp; bind 1 own4 0; join 1 239.0.0.9; next")
	listener.Await(t, "MULTICAST_JOIN")
	c := Client(t, pod.pod)
	Serve(t, c, ":901")
	goServer := k.accepting(t, 902)
	conn := Must((&client.Dialer{Client: c}).Dial(Context(t), k.ip+":902"))(t)
	before := pod.conns(t, "state=ESTABLISHED")
	Equal(t, "the connections", len(before), 2)

	// No program does anything for the agent, so each must hand over to the next by itself.
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM, syscall.SIGKILL} {
		node.Stop(signal)
		pingsOn(t, podClient)
		OK(t, node.Start())
		Eventually(t, "the agent has taken the IDs back", func() bool { return agentFiles(t, node.PID()) == 3+1 })
		after := pod.conns(t, "state=ESTABLISHED")
		Equal(t, "the connections after the restart", fmt.Sprint(len(after), after[0].ID, after[1].CM), fmt.Sprint(2, before[0].ID, nodeapi.Kernel))
	}
	Contains(t, Sh(t, pod.ns, "ip maddr show dev net1"), "239.0.0.9")

	// What comes while no agent runs is served by the next.
	node.Stop(syscall.SIGKILL)
	callers := []*trace{k.trace(t, dialScript+"; next; establish 0", "tcp", pod.ip, 900), k.trace(t, dialScript+"; next; establish 0", "tcp", pod.ip, 901)}
	goServer.do("disconnect 10; next")
	for _, caller := range callers {
		caller.Await(t, "connect 0 5 = 0")
	}
	goServer.Await(t, "disconnect 10 = 0")
	OK(t, node.Start())
	listener.do("next; accept 10 0; next")
	listener.Await(t, "10: ESTABLISHED")
	callers[1].Await(t, "establish 0 = 0")
	<-conn.Done()
	Is(t, conn.Err(), client.ErrDisconnected)
	goServer.Await(t, "DISCONNECTED")

	// A program that dies meanwhile needs no agent to tell its peer.
	node.Stop(syscall.SIGKILL)
	listener.Kill()
	callers[0].do("next")
	callers[0].Await(t, "DISCONNECTED")
	pingsOn(t, podClient)
	OK(t, node.Start())
	pausePings(t, podClient, kernelServer)
	podClient.Kill()
	awaitDisconnect(t, kernelServer)
	OK(t, c.Close())
	callers[1].Kill()
	Eventually(t, "all is freed", func() bool {
		return Must(node.Status())(t).Endpoints == 0 && pod.kernelIDs(t) == "" && agentFiles(t, node.PID()) == 1
	})
}

// agentFiles counts an agent's files of the kernel's CM: one for the pod, and one for each of its processes.
func agentFiles(t *testing.T, pid int) (count int) {
	for _, path := range Must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid)))(t) {
		if target, _ := os.Readlink(path); target == "/dev/infiniband/rdma_cm" {
			count++
		}
	}
	return count
}

// rping makes a set number of pings, with the agent killed among them, and both ends exit by themselves.
func TestRpingToAKernelPeerEndsCleanly(t *testing.T) {
	pod, k := stock(t, "")
	for _, roles := range [][2]*host{{k, pod}, {pod, k}} {
		server := roles[0].start(t, "rping -s -V -C 600")
		roles[0].listening(t, server)
		caller := roles[1].start(t, "stdbuf -oL rping -c -a %s -V -v -C 600", roles[0].ip)
		caller.Await(t, "rdma-ping-1:")
		pod.pod.Node.Stop(syscall.SIGKILL)
		pingsOn(t, caller)
		OK(t, pod.pod.Node.Start())
		Contains(t, caller.WaitForRDMAProgram(t), "rdma-ping-599:")
		server.WaitForRDMAProgram(t)
	}
}

// The agent is killed among handshakes. Each must end, one way or the other, at both ends alike.
func TestKillsAmongKernelHandshakes(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	// Neither agent can hear the other, so the kernel's CM carries both ends.
	for _, h := range []*host{a, b} {
		Sh(t, h.ns, "nft 'add table ip loss; add chain ip loss in { type filter hook input priority 0; }; add rule ip loss in udp dport 4791 @th,240,8 0x7f drop'")
	}
	Serve(t, Client(t, b.pod), ":1")
	dialer, stop := &client.Dialer{Client: Client(t, a.pod)}, make(chan struct{})
	held := make(chan []*client.Conn)
	const dialers = 4
	for range dialers {
		go func() {
			var conns []*client.Conn
			defer func() { held <- conns }()
			for n := 0; ; n++ {
				select {
				case <-stop:
					return
				default:
				}
				conn, err := dialer.Dial(Context(t), b.ip+":1")
				if errors.Is(err, context.DeadlineExceeded) {
					t.Error("a dial hung")
				} else if err == nil && n%4 == 0 {
					conns = append(conns, conn)
				} else if err == nil && errors.Is(conn.Disconnect(Context(t)), context.DeadlineExceeded) {
					t.Error("a disconnect hung")
				}
			}
		}()
	}
	for round := range 8 {
		made := a.established(t, nodeapi.Kernel)
		Eventually(t, "connections are being made", func() bool { return a.established(t, nodeapi.Kernel) > made+10 })
		l.nodes[round%2].Stop(syscall.SIGKILL)
		OK(t, l.nodes[round%2].Start())
	}
	close(stop)
	count := 0
	for range dialers {
		for _, conn := range <-held {
			if conn.Err() != nil {
				t.Fatalf("%v\nthe dialler: %+v\nthe listener: %+v", conn.Err(), inspectPod[nodeapi.Failure](t, a, "why"), inspectPod[nodeapi.Failure](t, b, "why"))
			}
			count++
		}
	}
	Eventually(t, fmt.Sprint("each end has just the ", count, " held"), func() bool {
		return len(a.conns(t, "state=ESTABLISHED")) == count && len(b.conns(t, "state=ESTABLISHED")) == count &&
			strings.Count(a.kernelIDs(t), "CONNECT") == count && strings.Count(b.kernelIDs(t), "CONNECT") == count
	})
}

// A guess that a peer has no agent must not last.
func TestAgentFoundLater(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	Serve(t, Client(t, b.pod), ":1")
	dialer := &client.Dialer{Client: Client(t, a.pod)}
	l.nodes[1].Stop(syscall.SIGKILL)
	dialled := make(chan error)
	go func() { dialled <- Err(dialer.Dial(Context(t), b.ip+":1")) }()
	Eventually(t, "the kernel carries the request", func() bool {
		conns := a.conns(t, "")
		return len(conns) == 1 && conns[0].CM == nodeapi.Kernel
	})
	OK(t, l.nodes[1].Start())
	OK(t, <-dialled)
	Eventually(t, "cep carries a connection", func() bool {
		Must(dialer.Dial(Context(t), b.ip+":1"))(t)
		return a.established(t, nodeapi.CEP) > 0
	})
}

func TestNeitherWayToAKernelPeer(t *testing.T) {
	unloadKernelCM(t)
	l := startLab(t, "pf0", nil)
	// The guest's modprobe refuses the kernel's own requests for rdma_ucm, as a blocking rule would.
	Sh(t, l.root, "modprobe ib_cm")
	Contains(t, l.doctor(0), "FAIL  kernel peers", "modprobe rdma_ucm")
	pod := l.pod(t, 0, 0, softRoCE)
	linked(t, pod)
	Fails(t, Err(pod.pod.Run(Context(t), "doctor")), "neither the standard CM class nor the kernel's CM", "modprobe rdma_ucm")
	gauges := func() [2]int {
		return [2]int{pod.metric(t, "rdma_cm_node_agents_only"), pod.metric(t, "rdma_cm_scopes_agents_only")}
	}
	Equal(t, "the metrics", gauges(), [2]int{1, 1})

	// A listener from before gains the kernel's CM with the pod.
	Serve(t, Client(t, pod.pod), ":1")
	k := l.kernel(t, 1)
	linked(t, k)
	Eventually(t, "the pod can use the kernel's CM", func() bool { return gauges() == [2]int{} && strings.Contains(pod.kernelIDs(t), "LISTEN") })
	k.trace(t, dialScript+"; next", "tcp", pod.ip, 1).Await(t, "CONNECT_RESPONSE")
}
