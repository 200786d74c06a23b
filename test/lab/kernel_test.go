//go:build lab

package lab

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/client/verbs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// trace drives librdmacm through cmtrace, a line at a time.
type trace struct {
	*Process
	in io.WriteCloser
}

func (h *host) trace(t *testing.T, script string, args ...any) *trace {
	cmd := exec.Command(Bin("cmtrace"), h.ip, h.ipv6, "0")
	if h.pod != nil {
		cmd.Env = []string{"LD_PRELOAD=" + Preload()}
	}
	tr := &trace{in: Must(cmd.StdinPipe())(t)}
	tr.Process = Start(t, h.ns, cmd)
	tr.do(script, args...)
	return tr
}

// traced runs a whole script in a pod.
func (h *host) traced(t *testing.T, script string, args ...any) *Process {
	tr := h.trace(t, script, args...)
	OK(t, tr.in.Close())
	return tr.Process
}

func (tr *trace) do(script string, args ...any) {
	fmt.Fprintln(tr.in, strings.ReplaceAll(fmt.Sprintf(script, args...), "; ", "\n"))
}

const dialScript = "create 0 %s; resolve 0 %s %d; next; route 0; next; connect 0 5"

// With the standard class, cep itself talks to the kernel's CM.
func TestAgainstTheKernel(t *testing.T) {
	l := newStandardLab(t)
	pod, udp := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, onUDP)
	k := l.kernel(t, 2)
	linked(t, pod, udp, k)
	c := Client(t, pod.pod)
	t.Run("verbs", func(t *testing.T) { testVerbs(t, c, pod, k) })
	for name, h := range map[string]*host{"umad": pod, "udp": udp} {
		t.Run(name, func(t *testing.T) {
			c := Client(t, h.pod)
			for port, ip := range [][2]string{{k.ip, h.ip}, {k.ipv6, h.ipv6}} {
				testDial(t, c, k, ip[0], 100+port)
				testAccept(t, c, k, ip[1], 100+port)
			}
			testRefusals(t, c, h, k)
			testSIDR(t, c, h, k)
		})
	}
	t.Run("slow accept", func(t *testing.T) { testSlowAccept(t, c, pod, k) })
	for i, message := range []mad.Attr{mad.AttrREQ, mad.AttrREP, mad.AttrRTU, mad.AttrDREQ, mad.AttrDREP, mad.AttrREJ, mad.AttrSIDRReq, mad.AttrSIDRRep, mad.AttrMRA} {
		t.Run("lose "+message.String(), func(t *testing.T) {
			// Each side loses the first such message that comes to it; the class version
			// is 30 bytes into UDP, and the attribute ID 44.
			for _, h := range []*host{pod, k} {
				Sh(t, h.ns, "nft 'flush ruleset; add table ip loss; add chain ip loss in { type filter hook input priority 0; }; "+
					"add rule ip loss in udp dport 4791 @th,240,8 2 @th,352,16 %d quota until 400 bytes counter drop'", uint16(message))
			}
			switch message {
			case mad.AttrREJ:
				testRefusals(t, c, pod, k)
			case mad.AttrSIDRReq, mad.AttrSIDRRep:
				testSIDR(t, c, pod, k)
			case mad.AttrMRA:
				testSlowAccept(t, c, pod, k)
			default:
				testDial(t, c, k, k.ip, 200+i)
				testAccept(t, c, k, pod.ip, 200+i)
			}
			for _, h := range []*host{pod, k} {
				Contains(t, Sh(t, h.ns, "nft list ruleset; nft flush ruleset"), "counter packets 1 ")
			}
		})
	}
}

// testVerbs moves bytes between client/verbs and rping on the kernel's CM, in both roles.
func testVerbs(t *testing.T, c *client.Client, pod, k *host) {
	ctx := Context(t)
	// rping's client opens by sending its buffer's address, key and size, here 321.
	qp := verbs.New(verbs.Config{})
	defer qp.Close()
	listener := Must((&client.ListenConfig{Client: c, NewQP: func() (client.QP, error) { return qp, nil }}).Listen(ctx, ":7174"))(t)
	defer listener.Close()
	rping := k.start(t, "rping -c -a %s -S 321 -C 1", pod.ip)
	conn := Must(listener.Accept(ctx))(t)
	hello := Must(qp.Receive(ctx))(t)
	Equal(t, "the size that rping announced", binary.BigEndian.Uint32(hello[12:]), 321)
	rping.Kill()
	<-conn.Done()
	Is(t, Err(qp.Receive(ctx)), io.EOF)

	// rping's server prints the same three fields as it gets them.
	server := k.start(t, "stdbuf -oL rping -s -d")
	k.listening(t, server)
	posted := false
	other := verbs.New(verbs.Config{AfterInit: func(*verbs.QP) error { posted = true; return nil }})
	defer other.Close()
	conn = Must((&client.Dialer{Client: c, QP: other}).Dial(ctx, k.ip+":7174"))(t)
	announcement, announced := []byte("\x00\x00\x12\x34\x56\x78\x9a\xbc\x00\x0f\xed\xcb\x00\x00\x00\x2a"), "rkey fedcb addr 123456789abc len 42"
	// The server then reads that made-up buffer, which fails our QP, at times before the send has completed.
	announce := func(qp *verbs.QP) {
		if err := qp.Send(ctx, announcement); !errors.Is(err, io.EOF) {
			OK(t, err)
		}
	}
	announce(other)
	server.Await(t, announced)
	server.Kill()
	Equal(t, "AfterInit ran", posted, true)
	_ = conn.Close()

	// A QP is reset after time-wait, and serves again: here both ways between two of ours.
	for _, transport := range []mad.Transport{mad.RC, mad.UC} {
		near, far := verbs.New(verbs.Config{Transport: transport}), verbs.New(verbs.Config{Transport: transport})
		for round := range 2 {
			Eventually(t, "time-wait ends", func() bool { return len(Get[[]nodeapi.Conn](t, pod.pod.Node, "conns", "")) == 0 })
			go func() {
				if r, err := listener.Next(ctx); err == nil && Err(r.Accept(ctx, far, nil)) == nil {
					message, _ := far.Receive(ctx)
					_ = far.Send(ctx, message)
				}
			}()
			conn := Must((&client.Dialer{Client: c, QP: near, Transport: transport}).Dial(ctx, pod.ip+":7174"))(t)
			pattern := bytes.Repeat([]byte{byte(round), 1, 2}, 1000)
			OK(t, near.Send(ctx, pattern))
			Equal(t, "the echo", Must(near.Receive(ctx))(t), pattern)
			OK(t, conn.Disconnect(ctx))
		}
		OK(t, errors.Join(near.Close(), far.Close()))
	}

	// A wrapped QP is driven the same way, and stays its owner's.
	owner, offer := verbs.New(verbs.Config{}), cm.Offer{}
	defer owner.Close()
	OK(t, owner.Offer(conn.Info().LocalGUID, &offer))
	wrapped := verbs.Wrap(owner.Raw(), verbs.Config{})
	server = k.start(t, "stdbuf -oL rping -s -d -p 7175")
	defer server.Kill()
	k.listening(t, server)
	conn = Must((&client.Dialer{Client: c, QP: wrapped}).Dial(ctx, k.ip+":7175"))(t)
	defer conn.Close()
	Equal(t, "the wrapped QP's number", conn.Info().LocalQPN, offer.QPN)
	OK(t, wrapped.Close())
	announce(owner)
	server.Await(t, announced)
}

// testDial connects to the kernel, and disconnects from our side.
func testDial(t *testing.T, c *client.Client, k *host, ip string, port int) {
	server := k.trace(t, "create 0 tcp; bind 0 any6 %d; listen 0; next; accept 10 4; next; next; disconnect 10; next", port)
	defer server.Kill()
	server.Await(t, "listen 0 = 0")
	conn := Must((&client.Dialer{Client: c, PrivateData: []byte("ours")}).Dial(Context(t), net.JoinHostPort(ip, strconv.Itoa(port))))(t)
	Equal(t, "the kernel's private data", string(conn.PrivateData()[:5]), "abcd\x00")
	server.Await(t, "ESTABLISHED")
	OK(t, conn.Disconnect(Context(t)))
	server.Await(t, "disconnect 10 = 0")
	Contains(t, server.Output(), `data 56 "ours"`)
}

// testAccept takes a connection from the kernel, which disconnects.
func testAccept(t *testing.T, c *client.Client, k *host, ip string, port int) {
	listener := Must((&client.ListenConfig{Client: c}).Listen(Context(t), fmt.Sprint(":", port)))(t)
	defer listener.Close()
	dialer := k.trace(t, dialScript+"; next; establish 0", "tcp", ip, port)
	defer dialer.Kill()
	conn := Must(listener.Accept(Context(t)))(t)
	Equal(t, "the kernel's private data", string(conn.PrivateData()[:6]), "abcde\x00")
	dialer.do("disconnect 0; next")
	dialer.Await(t, "DISCONNECTED status 0")
	<-conn.Done()
	Is(t, conn.Err(), client.ErrDisconnected)
}

func testRefusals(t *testing.T, c *client.Client, h, k *host) {
	ctx := Context(t)
	rejection := func(port int) *client.RejectError {
		err := Err((&client.Dialer{Client: c}).Dial(ctx, fmt.Sprint(k.ip, ":", port)))
		rejected, ok := errors.AsType[*client.RejectError](err)
		if !ok {
			t.Fatalf("got %v, want a reject", err)
		}
		return rejected
	}
	Equal(t, "the reason without a listener", rejection(301).Reason, mad.RejectInvalidServiceID)
	server := k.trace(t, "create 0 tcp; bind 0 any4 300; listen 0; next; reject 10 3")
	defer server.Kill()
	server.Await(t, "listen 0 = 0")
	Equal(t, "the kernel's private data", string(rejection(300).PrivateData[:4]), "abc\x00")

	listener := Must((&client.ListenConfig{Client: c}).Listen(ctx, ":300"))(t)
	defer listener.Close()
	dialer := k.trace(t, dialScript+"; next", "tcp", h.ip, 300)
	OK(t, Must(listener.Next(ctx))(t).Reject(ctx, []byte("busy")))
	dialer.Await(t, `REJECTED status 28 data 148 "busy"`)
	k.trace(t, dialScript+"; next", "tcp", h.ip, 301).Await(t, "REJECTED status 8")
}

func testSIDR(t *testing.T, c *client.Client, h, k *host) {
	ctx, q := Context(t), c.NewQueue()
	server := k.trace(t, "create 0 udp; bind 0 any4 400; listen 0; next; accept 10 2; next; accept 11 2")
	defer server.Kill()
	server.Await(t, "listen 0 = 0")
	route := Must(c.Resolve(ctx, netip.Addr{}, netip.MustParseAddr(k.ip)))(t)
	r, e := Must(route.Request(mad.SpaceUDP, 400, nil))(t), Must(q.Create(ctx, cm.Options{}))(t)
	defer e.Destroy()
	OK(t, e.Query(ctx, cm.Query{ServiceID: r.ServiceID, Path: r.Path, PrivateData: r.PrivateData}))
	ev := Must(q.Wait(ctx))(t)
	Equal(t, "the kernel's answer", fmt.Sprintf("%v %#x %s", ev.Resolution().Status, uint32(ev.Resolution().QKey), ev.PrivateData()[:2]), "success 0x1234567 ab")

	OK(t, e.Listen(ctx, cm.Listening{ServiceID: mad.SpaceUDP.Service(400), Datagram: true, QPN: 77, QKey: 0x1234567}))
	k.trace(t, dialScript+"; next", "udp", h.ip, 400).Await(t, "ESTABLISHED status 0 qp 77")
}

// testSlowAccept answers only when the other side has had an MRA, in both roles.
func testSlowAccept(t *testing.T, c *client.Client, pod, k *host) {
	ctx, before := Context(t), Totals(t, pod.pod.Node)
	server := k.trace(t, "create 0 tcp; bind 0 any4 500; listen 0; next")
	defer server.Kill()
	server.Await(t, "listen 0 = 0")
	dialed := make(chan error)
	go func() { dialed <- Err((&client.Dialer{Client: c}).Dial(ctx, k.ip+":500")) }()
	Eventually(t, "the kernel sends an MRA", func() bool { return Totals(t, pod.pod.Node).Received["mra_req"] > before.Received["mra_req"] })
	server.do("accept 10 0")
	OK(t, <-dialed)

	listener := Must((&client.ListenConfig{Client: c}).Listen(ctx, ":500"))(t)
	defer listener.Close()
	dialer := k.trace(t, dialScript+"; next; establish 0", "tcp", pod.ip, 500)
	defer dialer.Kill()
	request := Must(listener.Next(ctx))(t)
	Eventually(t, "we send an MRA", func() bool { return Totals(t, pod.pod.Node).Sent["mra_req"] > before.Sent["mra_req"] })
	Must(request.Accept(ctx, nil, nil))(t)
}

func TestDeadKernelPeer(t *testing.T) {
	l := newStandardLab(t, "--peer-timeout", "4s")
	pod := l.pod(t, 0, 0, softRoCE)
	k := l.kernel(t, 1)
	linked(t, pod, k)
	k.trace(t, "create 0 tcp; bind 0 any4 1000; listen 0; next; accept 10 0").Await(t, "listen 0 = 0")
	conn := Must((&client.Dialer{Client: Client(t, pod.pod)}).Dial(Context(t), k.ip+":1000"))(t)
	Eventually(t, "the kernel has answered probes for longer than the timeout", func() bool { return Totals(t, pod.pod.Node).Received["drep"] > 4 })
	OK(t, conn.Err())
	Lose(t, pod.ns, 100)
	<-conn.Done()
	Is(t, conn.Err(), client.ErrBroken)
}
