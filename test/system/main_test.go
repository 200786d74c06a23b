// Package system tests the real binary: agents and the CNI plugin as processes,
// with pods as network namespaces on the udp transport.
//
// Most of them wait, and so run in parallel. One that counts this process's goroutines or
// changes Patience must not. Nor must one that writes a program and runs it: another
// test's fork could still have the file open for writing.
package system

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) { os.Exit(Main(m, true)) }

// pair is pod a on one node and pod b on another, in partition 0x8001.
type pair struct {
	cluster *testnet.Cluster
	a, b    *testnet.Pod
	ca, cb  *client.Client
}

const (
	tenant   = `"pkey": "0x8001"`
	ipA, ipB = "192.0.2.1", "192.0.2.2"
)

// quick makes a silent peer time out within two seconds.
var quick = []string{"--response-timeout", "14", "--req-retries", "2", "--sidr-timeout", "200ms"}

// counted is for tests that count messages: a busy machine must not add an early retry.
var counted = []string{"--retry-floor", "0"}

func newPair(t *testing.T, flags ...string) *pair {
	p := &pair{cluster: Cluster(t)}
	p.a = Must(Node(t, p.cluster, "node-1", flags...).AddPod("a", tenant, ipA+"/24", "2001:db8::1/64"))(t)
	p.b = Must(Node(t, p.cluster, "node-2", flags...).AddPod("b", tenant, ipB+"/24", "2001:db8::2/64"))(t)
	p.ca, p.cb = Client(t, p.a), Client(t, p.b)
	return p
}

func dial(t *testing.T, c *client.Client, address string) (*client.Conn, error) {
	return (&client.Dialer{Client: c}).Dial(Context(t), address)
}

func listen(t *testing.T, c *client.Client, address string) *client.Listener {
	return Must((&client.ListenConfig{Client: c}).Listen(Context(t), address))(t)
}

// connect returns both ends of a connection from a to b.
func (p *pair) connect(t *testing.T) (near, far *client.Conn) {
	l, accepted := listen(t, p.cb, ":0"), make(chan *client.Conn)
	defer l.Close()
	go func() {
		c, _ := l.Accept(t.Context())
		accepted <- c
	}()
	near = Must(dial(t, p.ca, fmt.Sprint(ipB, ":", l.Addr().Port())))(t)
	return near, <-accepted
}

func ended(t *testing.T, c *client.Conn, want error) {
	t.Helper()
	Eventually(t, "the connection ends", func() bool { return c.Err() != nil })
	Is(t, c.Err(), want)
}

func rejection(t *testing.T, err error) *client.RejectError {
	t.Helper()
	r, ok := errors.AsType[*client.RejectError](err)
	if !ok {
		t.Fatalf("got %v, want a reject", err)
	}
	return r
}

// cli runs an inspection command against a node's socket.
func cli(t *testing.T, n *testnet.Node, args ...string) string {
	t.Helper()
	return Must(testnet.Output(n.NS, exec.Command(Binary(), append(args, "--socket", string(n.Agent))...)))(t)
}

func idOf(c *client.Conn) string { return fmt.Sprintf("%08x", uint32(c.Info().LocalID)) }
