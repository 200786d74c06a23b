package system

import (
	"errors"
	"io"
	"maps"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/roce"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestPodsSeeOnlyThemselves(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t), Context(t)
	near, _ := p.connect(t)
	nosy := Must(p.a.Node.AddPod("nosy", `"pkey": "0x8002"`, "192.0.2.3/24"))(t)
	listen(t, p.ca, ":1")
	listen(t, Client(t, nosy), ":1")
	Equal(t, "the reason", rejection(t, Err(dial(t, Client(t, nosy), ipA+":1"))).Reason, mad.RejectInvalidServiceID)
	for _, command := range []string{"conns", "pods", "listeners", "why", "stats"} {
		Equal(t, command+" of another pod", strings.Join(strings.Fields(Must(nosy.Run(ctx, command, "--pod", "a", "-o", "json"))(t)), ""), "[]")
		if out := Must(nosy.Run(ctx, command))(t); strings.Contains(out, "default/a") || strings.Contains(out, "(node)") {
			t.Errorf("%s shows more than the pod:\n%s", command, out)
		}
	}
	for _, command := range []string{"describe", "disconnect"} {
		Fails(t, Err(nosy.Run(ctx, command, idOf(near))), "no connection has ID")
	}
	OK(t, nosy.NS.Do(func() error {
		Fails(t, nodeapi.Client(podproto.APISocket).Detach(ctx, record.Key{ContainerID: "a", IfName: "net1"}), "no route")
		return nil
	}))
	Contains(t, Must(p.a.Run(ctx, "conns"))(t), idOf(near))
	OK(t, near.Err())
	Equal(t, "the node socket's mode", Must(os.Stat(string(p.a.Node.Agent)))(t).Mode().Perm(), 0o600)
}

func TestMembership(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	limited := func(name, ip string) *client.Client {
		return Client(t, Must(p.a.Node.AddPod(name, `"pkey": "0X1", "membership": "limited"`, ip+"/24"))(t))
	}
	one, two := limited("one", "192.0.2.3"), limited("two", "192.0.2.4")
	Serve(t, two, ":1")
	Serve(t, p.cb, ":1")
	Fails(t, Err(dial(t, one, "192.0.2.4:1")), "nothing listens")
	Equal(t, "the P_Key", Must(dial(t, one, ipB+":1"))(t).Info().Primary.PKey, 1)
}

// stranger is a plain UDP socket on the test's own wire.
type stranger struct {
	*net.UDPConn
	from, to netip.AddrPort
}

func newStranger(t *testing.T, p *pair) *stranger {
	pod := Must(p.a.Node.AddPod("stranger", tenant, "192.0.2.66/24"))(t)
	s := &stranger{from: netip.MustParseAddrPort("192.0.2.66:5000"), to: netip.MustParseAddrPort(ipB + ":4791")}
	OK(t, pod.NS.Do(func() (err error) {
		s.UDPConn, err = net.ListenUDP("udp4", net.UDPAddrFromAddrPort(s.from))
		return err
	}))
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func (s *stranger) send(t *testing.T, body mad.Message, edit func(*mad.MAD)) {
	var msg mad.MAD
	var packet roce.Packet
	if body.Encode(&msg); edit != nil {
		edit(&msg)
	}
	packet.Encode(&msg, s.from, s.to)
	Must(s.WriteToUDPAddrPort(packet[:], s.to))(t)
}

func (s *stranger) req(id mad.CommID, claimed string) *mad.REQ {
	return &mad.REQ{LocalID: id, ServiceID: 9, QPN: mad.QPN(id), PKey: 0x8001, MTU: mad.MTU1024,
		Primary: mad.PathInfo{LocalGID: mad.GIDFromIP(netip.MustParseAddr(claimed)), RemoteGID: mad.GIDFromIP(s.to.Addr())}}
}

func TestForgedMessagesHaveNoEffect(t *testing.T) {
	t.Parallel()
	p := newPair(t, counted...)
	near, far := p.connect(t)
	s, i := newStranger(t, p), near.Info()
	ids := mad.IDPair{LocalID: i.LocalID, RemoteID: i.RemoteID}
	stale := s.req(1, ipA)
	stale.QPN, stale.CAGUID = i.LocalQPN, i.LocalGUID
	for _, body := range []mad.Message{&mad.REP{IDPair: ids}, &mad.RTU{IDPair: ids}, &mad.MRA{IDPair: ids}, &mad.REJ{IDPair: ids}, &mad.DREP{IDPair: ids},
		&mad.DREQ{IDPair: ids, RemoteQPN: i.RemoteQPN}, &mad.LAP{IDPair: ids, RemoteQPN: i.RemoteQPN}, &mad.APR{IDPair: ids}, &mad.SIDRRep{RequestID: i.RemoteID}, stale} {
		s.send(t, body, nil)
	}
	// Under its own address it may claim the QP, and that still ends nothing.
	stale.Primary.LocalGID = mad.GIDFromIP(s.from.Addr())
	s.send(t, stale, nil)
	s.send(t, &mad.SIDRReq{RequestID: 1, PKey: 0x8002}, nil)
	s.send(t, &mad.ClassPortInfo{}, func(m *mad.MAD) { m[3] = byte(mad.MethodGet) })
	s.send(t, &mad.RTU{}, func(m *mad.MAD) { m[3] = byte(mad.MethodSet) })
	Must(s.WriteToUDPAddrPort([]byte("noise"), s.to))(t)
	Eventually(t, "all have arrived", func() bool { return Totals(t, p.b.Node).Drops["malformed"] == 1 })
	totals := Totals(t, p.b.Node)
	maps.DeleteFunc(totals.Drops, func(_ string, n uint64) bool { return n == 0 })
	Equal(t, "the drops", totals.Drops, map[string]uint64{"wrong_source": 9, "forged_address": 1, "no_listener": 1, "wrong_partition": 1, "unsupported": 1, "malformed": 1})
	Equal(t, "ClassPortInfo answers", totals.Sent["class_port_info_response"], 1)
	OK(t, errors.Join(near.Err(), far.Err(), near.Disconnect(Context(t))))
}

func TestRequestInPartitionZeroLeavesWhyReadable(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	s := newStranger(t, p)
	req := s.req(1, "192.0.2.66")
	req.PKey = 0x8000
	s.send(t, req, nil)
	Eventually(t, "why has it", func() bool { return strings.Contains(cli(t, p.b.Node, "why"), "came with P_Key 0x8000") })
}

func TestFloodOfREQsIsBounded(t *testing.T) {
	t.Parallel()
	p := newPair(t, "--max-backlog", "8")
	OK(t, Must(p.cb.NewQueue().Create(Context(t), cm.Options{}))(t).Listen(Context(t), cm.Listening{ServiceID: 9}))
	s := newStranger(t, p)
	for id := range mad.CommID(2000) {
		if s.send(t, s.req(id+2, "192.0.2.66"), nil); id%100 == 99 {
			Eventually(t, "the agent catches up", func() bool { return Totals(t, p.b.Node).Received["req"] == uint64(id+1) })
		}
	}
	Equal(t, "the listener and its backlog", Must(p.b.Node.Status())(t).Endpoints, 9)
	Contains(t, cli(t, p.b.Node, "why"), "is full (1992 times)")
}

func TestQuotas(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t, "--pod-endpoints", "4", "--pod-listeners", "1", "--pod-clients", "3", "--pod-events", "64"), Context(t)
	neighbour := Client(t, Must(p.a.Node.AddPod("neighbour", tenant, "192.0.2.3/24"))(t))

	// A client that never reads is closed, and told why when it comes back.
	hello := podproto.Hello{Version: podproto.Version, Dialect: podproto.Verbs, Token: 7}
	open := func() (c net.Conn) {
		OK(t, p.a.NS.Do(func() (err error) {
			c, err = net.Dial("unix", podproto.Socket)
			return err
		}))
		w, at := podproto.Begin(nil)
		hello.Walk(&w)
		Must(c.Write(podproto.End(&w, at)))(t)
		return c
	}
	deaf := open()
	defer deaf.Close()
	for seq, err := uint32(1), error(nil); err == nil && ctx.Err() == nil; seq++ {
		w, at := podproto.Begin(nil)
		(&podproto.Request{Op: podproto.OpCreate, Seq: seq}).Walk(&w)
		_, err = deaf.Write(podproto.End(&w, at))
	}
	hello.Resume = true
	again := open()
	defer again.Close()
	Contains(t, string(Must(io.ReadAll(again))(t)), "pod-events")

	listen(t, p.ca, ":1")
	Fails(t, Err((&client.ListenConfig{Client: p.ca}).Listen(ctx, ":2")), "pod-listeners")
	for range 3 {
		Must(p.ca.NewQueue().Create(ctx, cm.Options{}))(t)
	}
	Fails(t, Err(dial(t, p.ca, ipB+":1")), "pod-endpoints")
	Equal(t, "the reason from the wire", rejection(t, Err(dial(t, p.cb, ipA+":1"))).Reason, mad.RejectNoResources)
	Client(t, p.a)
	Client(t, p.a)
	Fails(t, Err(p.a.Client()), "pod-clients")
	Serve(t, p.cb, ":1")
	Must(dial(t, neighbour, ipB+":1"))(t)
}

func TestPodOverItsRateWaits(t *testing.T) {
	t.Parallel()
	const told = `over its request rate, and waits (settings pod-rate and shared-pod-rate)","pod":"default/a","rate":100}`
	p := newPair(t, "--shared-pod-rate", "100")
	flood := func() {
		for range 20 {
			Must(p.ca.NewQueue().Create(Context(t), cm.Options{}))(t)
		}
	}
	flood()
	Equal(t, "lines about a pod that is alone", strings.Count(p.a.Node.Log(), told), 0)
	Client(t, Must(p.a.Node.AddPod("neighbour", tenant, "192.0.2.3/24"))(t))
	Eventually(t, "the pod has had to wait", func() bool {
		flood()
		return strings.Contains(p.a.Node.Log(), told)
	})
}
