package system

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/load"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// Whoever joins the agent's namespaces, as kubectl exec does, gets those of its main thread.
func TestMainThreadStaysOutOfPods(t *testing.T) {
	t.Parallel()
	Need(t)
	ns := Must(netns.New())(t)
	defer ns.Close()
	home := Must(os.Readlink("/proc/self/ns/net"))(t)
	var callers errgroup.Group
	for range 300 {
		callers.Go(func() error {
			return ns.Do(func() error {
				if now, _ := os.Readlink("/proc/self/ns/net"); now != home {
					return fmt.Errorf("the process has left %s for %s", home, now)
				}
				return nil
			})
		})
	}
	OK(t, callers.Wait())
}

func TestMemoryIsShared(t *testing.T) {
	t.Parallel()
	const limit = 8 << 20
	p := newPair(t, "--max-memory", "8", "--max-pods", "4")
	Serve(t, p.cb, ":1")
	var channels []*Channel
	for i, name := range []string{"first", "second"} {
		greedy := Must(p.a.Node.AddPod(name, tenant, fmt.Sprint("192.0.2.", 10+i, "/24")))(t)
		channel := Must(OpenChannel(t, greedy))(t)
		granted := len(channel.CreateIDs(t, 40_000))
		Equal(t, fmt.Sprint(granted, " bare IDs are some, and not all"), granted > 100 && granted < 40_000, true)
		Fails(t, Err(greedy.Client()), "max-memory")
		Contains(t, Must(greedy.Run(Context(t), "pods"))(t), name)
		channels = append(channels, channel)
	}
	Equal(t, "the node is within its limit", Must(p.a.Node.Status())(t).MemoryBytes <= limit, true)
	Must(dial(t, p.ca, ipB+":1"))(t)
	for _, channel := range channels {
		channel.Close()
	}
	Eventually(t, "the memory is given back", func() bool { return Must(p.a.Node.Status())(t).MemoryBytes < limit/16 })
}

// The library's queue counts towards a pod's part, and must leave room to use it.
func TestDefaultPartOfMemoryServesALibrdmacmProgram(t *testing.T) {
	t.Parallel()
	// Each pod's part is 192 KiB, as with 1,536 MiB and 1,024 pods.
	p := newPair(t, "--max-memory", "6", "--max-pods", "4")
	greedy := Must(p.a.Node.AddPod("greedy", tenant, "192.0.2.10/24"))(t)
	Must(OpenChannel(t, greedy))(t).CreateIDs(t, 40_000)
	Fails(t, Err(greedy.Client()), "max-memory")
	late := Must(p.a.Node.AddPod("late", tenant, "192.0.2.11/24"))(t)
	Equal(t, "the IDs granted", len(Must(OpenChannel(t, late))(t).CreateIDs(t, 32)), 32)
}

func TestDescriptorsAreShared(t *testing.T) {
	p := newPair(t)
	n, limited := p.a.Node, filepath.Join(TempDir(t), "limited")
	OK(t, os.WriteFile(limited, fmt.Appendf(nil, "#!/bin/sh\nulimit -n 400\nexec %s \"$@\"\n", Binary()), 0o700))
	n.Stop(syscall.SIGTERM)
	p.cluster.Binary = limited
	OK(t, n.Start())
	greedy := Must(n.AddPod("greedy", tenant, "192.0.2.3/24"))(t)
	var err error
	for err == nil {
		_, err = OpenChannel(t, greedy)
	}
	Fails(t, err, "its part of the agent's 400 descriptors")
	Serve(t, p.cb, ":1")
	Must(dial(t, Client(t, Must(n.AddPod("late", tenant, "192.0.2.4/24"))(t)), ipB+":1"))(t)
	Must(dial(t, Client(t, p.a), ipB+":1"))(t)
}

func dialIn(t *testing.T, ns *netns.NS, network, address string) (c net.Conn) {
	OK(t, ns.Do(func() (err error) {
		c, err = net.Dial(network, address)
		return err
	}))
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func statusLine(t *testing.T, c net.Conn, request string) string {
	Must(c.Write([]byte(request)))(t)
	return Must(bufio.NewReader(c).ReadString('\n'))(t)
}

// Each request announces a body that never comes, and is answered all the same.
func TestNoBodyIsAwaited(t *testing.T) {
	t.Parallel()
	const address, withBody = "127.0.0.1:9742", " HTTP/1.1\r\nHost: a\r\nContent-Type: multipart/form-data; boundary=x\r\nContent-Length: 1000\r\n\r\n"
	p := newPair(t)
	n := p.a.Node
	Sh(t, n.NS, "ip link set lo up")
	n.Stop(syscall.SIGTERM)
	n.Flags = []string{"--http", address}
	OK(t, n.Start())
	Contains(t, statusLine(t, dialIn(t, p.a.NS, "unix", podproto.APISocket), "GET /v1/conns"+withBody), "200")
	Contains(t, statusLine(t, dialIn(t, p.a.NS, "unix", podproto.APISocket), "GET /v1/conns?watch=true"+withBody), "400")
	Contains(t, statusLine(t, dialIn(t, n.NS, "tcp", address), "GET /healthz"+withBody), "200")

	// Another address's connection outlasts any number that say nothing.
	var probe net.Conn
	OK(t, n.NS.Do(func() (err error) {
		probe, err = (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}).Dial("tcp", address)
		return err
	}))
	defer probe.Close()
	for range 200 {
		dialIn(t, n.NS, "tcp", address)
	}
	Contains(t, statusLine(t, dialIn(t, n.NS, "tcp", address), "GET /healthz HTTP/1.0\r\n\r\n"), "200")
	Contains(t, statusLine(t, probe, "GET /healthz HTTP/1.0\r\n\r\n"), "200")
}

func TestBothProtocolsShareThePorts(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t), Context(t)
	channel := Must(OpenChannel(t, p.a))(t)
	ids := channel.CreateIDs(t, 2)
	bind := func(id uint32, port uint16) unix.Errno {
		return channel.Run(t, BindID(id, netip.AddrPortFrom(netip.MustParseAddr(ipA), port)))[0].Errno
	}
	l := listen(t, p.ca, ipA+":1")
	Equal(t, "binding a free port", bind(ids[0], 2), 0)
	Is(t, Err((&client.ListenConfig{Client: p.ca}).Listen(ctx, ":2")), cm.ErrServiceInUse)
	Equal(t, "binding a Go listener's port", bind(ids[1], 1), unix.EADDRINUSE)
	OK(t, l.Close())
	Eventually(t, "the port is free", func() bool { return bind(ids[1], 1) == 0 })
}

func TestDeadAddressesLeaveRoomForALiveOne(t *testing.T) {
	t.Parallel()
	c := Cluster(t)
	n := Node(t, c, "node")
	a, b := Must(n.AddPod("a", "", "198.18.0.1/16"))(t), Must(n.AddPod("b", "", "198.18.0.2/16"))(t)
	Serve(t, Client(t, b), ":1")
	channel := Must(OpenChannel(t, a))(t)
	for i, id := range channel.CreateIDs(t, 640) {
		channel.Run(t, ResolveID(id, netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 18, byte(1 + i/250), byte(1 + i%250)}), 1)))
	}
	Must(dial(t, Client(t, a), "198.18.0.2:1"))(t)
	Eventually(t, "the dead addresses time out", func() bool { return strings.Contains(cli(t, n, "why"), "does not answer ARP") })
}

// The peer is held to a rate at which the disconnects take several seconds.
func TestDELTellsEveryPeer(t *testing.T) {
	t.Parallel()
	const count = 1500
	p := newPair(t)
	Serve(t, p.cb, ":1")
	Must((&load.Job{Client: p.ca, Addresses: []string{ipB + ":1"}, Count: count, Parallel: 128, Hold: true}).Run(Context(t)))(t)
	Eventually(t, "the peer has them all", func() bool { return len(EstablishedConns(t, p.b.Node)) == count })
	p.b.Node.Stop(syscall.SIGTERM)
	p.b.Node.Flags = []string{"--pod-rate", "600"}
	OK(t, p.b.Node.Start())
	OK(t, p.ca.Close())
	Must(p.a.CNI("DEL", "net1", bridged))(t)
	Eventually(t, "none is left at the peer", func() bool { return len(EstablishedConns(t, p.b.Node)) == 0 })
}

func TestConnectionsOutliveAChangedLink(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	near, far := p.connect(t)
	n, serves := p.a.Node, func(ip string) func() bool {
		return func() bool {
			scope := Get[[]nodeapi.Pod](t, p.a.Node, "pods", "")[0].Scopes[0]
			return scope.Up && strings.Contains(fmt.Sprint(scope.Addresses), ip)
		}
	}
	Sh(t, p.a.NS, "ip link set net1 down; ip link set net1 address 02:00:00:00:00:42 name renamed; ip link set renamed up; ip addr add 198.51.100.1/24 dev renamed")
	Eventually(t, "the agent has followed", serves("198.51.100.1"))

	// The agent can open no file, and so cannot look at the link.
	var files unix.Rlimit
	OK(t, unix.Prlimit(n.PID(), unix.RLIMIT_NOFILE, nil, &files))
	OK(t, unix.Prlimit(n.PID(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: files.Max}, nil))
	Sh(t, p.a.NS, "ip addr add 203.0.113.1/24 dev renamed")
	Eventually(t, "a look has failed", func() bool { return strings.Contains(n.Log(), "cannot look at the link") })
	OK(t, unix.Prlimit(n.PID(), unix.RLIMIT_NOFILE, &files, nil))
	Eventually(t, "the agent has looked again", serves("203.0.113.1"))

	// A link that is down has lost its IPv6 addresses, and on RoCE would have no GIDs.
	Sh(t, p.a.NS, "ip addr add 2001:db8::1/64 dev renamed nodad")
	Sh(t, p.b.NS, "ip neigh flush all")
	Eventually(t, "the address is back", serves("2001:db8::1"))
	Serve(t, p.cb, ":1")
	six := Must(dial(t, p.ca, "[2001:db8::2]:1"))(t)
	n.Stop(syscall.SIGKILL)
	Sh(t, p.a.NS, "ip link set renamed down")
	OK(t, n.Start())
	Equal(t, "the connections after a restart with the link down", len(EstablishedConns(t, n)), 2)
	Sh(t, p.a.NS, "ip addr add 2001:db8::1/64 dev renamed nodad; ip link set renamed up")
	Eventually(t, "the link is up", serves("2001:db8::1"))
	OK(t, errors.Join(near.Err(), far.Err(), six.Err(), six.Disconnect(Context(t)), near.Disconnect(Context(t))))
	Must(p.a.CNI("DEL", "net1", bridged))(t)
	Equal(t, "after DEL", leftovers(t, p.a), nothing)
}

func TestDebugLogHasEachMessageAndDecision(t *testing.T) {
	t.Parallel()
	p := newPair(t, "--log-level", "debug", "--retry-floor", "0")
	const count = 30 // more than the other levels log in a second
	Serve(t, p.cb, ":1")
	Must((&load.Job{Client: p.ca, Addresses: []string{ipB + ":1"}, Count: count, Parallel: count, Hold: true}).Run(Context(t)))(t)
	Fails(t, Err(dial(t, p.ca, ipB+":2")), "nothing listens")
	channel := Must(OpenChannel(t, p.a))(t)
	channel.Run(t, DestroyID(7))
	near, far := p.a.Node.Log(), p.b.Node.Log()
	Equal(t, "the lines about REQs", strings.Count(far, `"msg":"received","pod":"default/b","message":"REQ"`), count+1)
	Contains(t, far, `"decision":"taken"`, `"decision":"dropped: no_listener"`, `"msg":"allowed"`, `"msg":"sending","pod":"default/b","message":"REP"`)
	Contains(t, near, `"verb":"connect"`, `"msg":"resolved"`, `"state":"ESTABLISHED"`, `"msg":"event"`, `"because":"nothing listens`, `"command":"DESTROY_ID"`, `"errno":"ENOENT"`)
}
