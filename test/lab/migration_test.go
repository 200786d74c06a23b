//go:build lab

package lab

import (
	"fmt"
	"slices"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/client/verbs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// dualPod gives a pod both ports of an adapter, each in an IP subnet of its own.
func (s *subnet) dualPod(t *testing.T, n int) *testnet.Pod {
	pod := Must(s.nodes[n].NewPod(fmt.Sprint("dual-", n)))(t)
	for port := range 2 {
		ifName := fmt.Sprint("net", port+1)
		Sh(t, s.root, "ip link set %s netns %s name %s", ipoibOf(t, s.root, portGUID(dualPort(n, port))), pod.Path, ifName)
		hasCarrier(t, Must(chain(t, pod, ifName, fmt.Sprintf("198.51.%d.%d", port, n+1), ""))(t), ifName)
	}
	return pod
}

// dualPort is where a port of the nth such adapter is on the switch.
func dualPort(n, port int) int { return dualAdapter + 1 + 2*n + port }

// end is one side of a connection with a real QP.
type end struct {
	*client.Endpoint
	queue *client.Queue
	qp    *verbs.QP
}

func (e *end) next(t *testing.T, kind cm.EventKind) client.Event {
	t.Helper()
	ev := Must(e.queue.Wait(Context(t)))(t)
	for ev.Kind == cm.EventMRA {
		ev = Must(e.queue.Wait(Context(t)))(t)
	}
	Equal(t, "the event", ev.Kind, kind)
	return ev
}

// exchange sends a message each way, which also arms both QPs.
func exchange(t *testing.T, a, b *end) {
	t.Helper()
	for _, way := range [][2]*end{{a, b}, {b, a}} {
		OK(t, way[0].qp.Send(Context(t), []byte("over")))
		Equal(t, "the message", string(Must(way[1].qp.Receive(Context(t)))(t)), "over")
	}
}

func TestInfiniBandPathMigration(t *testing.T) {
	s, ctx := newSubnet(t, site{}), Context(t)
	ca, cb := Client(t, s.dualPod(t, 0)), Client(t, s.dualPod(t, 1))
	active, passive := &end{queue: ca.NewQueue(), qp: verbs.New(verbs.Config{})}, &end{queue: cb.NewQueue(), qp: verbs.New(verbs.Config{})}
	defer active.qp.Close()
	defer passive.qp.Close()
	OK(t, Must(passive.queue.Create(ctx, cm.Options{}))(t).Listen(ctx, cm.Listening{ServiceID: 1}))

	// Either of a pod's ports may answer ARP for both addresses, so the paths are named by GID.
	between := func(port int) client.Route {
		route := Must(ca.ResolveGID(ctx, gidOf(portGUID(dualPort(0, port))), gidOf(portGUID(dualPort(1, port)))))(t)
		route.Defaults.Path.PacketLife = 14 // with the manager's, a QP gives a path up only after 17 s
		return route
	}
	first, second := between(0), between(1)
	request := Must(ca.Prepare(ctx, first.Defaults.Path, second.Defaults.Path, mad.RC))(t)
	request.ServiceID = 1
	OK(t, active.qp.Offer(first.Adapter, &request.Offer))
	active.Endpoint = Must(active.queue.Create(ctx, cm.Options{}))(t)
	OK(t, active.Connect(ctx, request))
	ev := passive.next(t, cm.EventRequest)
	passive.Endpoint = ev.Endpoint
	var offer cm.Offer
	OK(t, passive.qp.Offer(ev.Info.LocalGUID, &offer))
	OK(t, passive.qp.Ready(&ev.Info.Connection))
	OK(t, passive.Accept(ctx, offer))
	ev = active.next(t, cm.EventReply)
	OK(t, active.qp.Ready(&ev.Info.Connection))
	OK(t, active.Accept(ctx, cm.Offer{}))
	active.next(t, cm.EventEstablished)
	passive.next(t, cm.EventEstablished)
	exchange(t, active, passive)

	// sentBy is how many packets have left the active side's port since the last call.
	var before [2]uint64
	sentBy := func() (ports [2]uint64) {
		for i, port := range sysfs.Host.RDMAPorts(fmt.Sprint("softib", dualAdapter)) {
			now := Must(port.Counter("counters/port_xmit_packets"))(t)
			ports[i], before[i] = now-before[i], now
		}
		return ports
	}
	usesPort := func(port int) {
		t.Helper()
		sentBy()
		for range 50 {
			exchange(t, active, passive)
		}
		sent := sentBy()
		Equal(t, fmt.Sprint("of ", sent, ", the port that has carried the messages"), [2]bool{sent[0] >= 50, sent[1] >= 50}, [2]bool{port == 1, port == 2})
	}
	usesPort(1)
	former := Must(active.ForceMigration(ctx, active.qp))(t)
	usesPort(2)
	Must(passive.Migrated(ctx))(t)

	// The first path is loaded again, and takes over by itself when the second fails.
	OK(t, active.LoadAlternate(ctx, former, nil))
	OK(t, passive.qp.LoadAlternate(passive.next(t, cm.EventAltPathRequest).Info.Alternate))
	OK(t, passive.AnswerAlternate(ctx, mad.APLoaded, nil))
	OK(t, active.qp.LoadAlternate(active.next(t, cm.EventAltPathReply).Info.Alternate))
	usesPort(2)
	Sh(t, s.root, "ibportstate -C %s -D 0,1 %d disable", managerAdapter, dualPort(1, 1))
	usesPort(1)
	Must(active.Migrated(ctx))(t)
	Must(passive.Migrated(ctx))(t)
	OK(t, active.Disconnect(ctx, nil))
	passive.next(t, cm.EventDisconnectRequest)
	OK(t, passive.Disconnect(ctx, nil))
	active.next(t, cm.EventDisconnectReply)
}

// Some drivers give a QP's number out again as soon as it is destroyed.
func TestInfiniBandReusedQPNumbers(t *testing.T) {
	s := newSubnet(t, site{parameters: "reuse_numbers=1"})
	a, b := s.pod(t, 0, 0, ""), s.pod(t, 1, 1, "")
	Serve(t, Client(t, b.pod), ":1")
	c := Client(t, a.pod)
	var numbers []mad.QPN
	for range 5 {
		qp := verbs.New(verbs.Config{})
		conn := Must((&client.Dialer{Client: c, QP: qp}).Dial(Context(t), b.ip+":1"))(t)
		numbers = append(numbers, conn.Info().LocalQPN)
		OK(t, conn.Disconnect(Context(t)))
		OK(t, qp.Close())
	}
	Equal(t, "the distinct numbers", len(slices.Compact(numbers)), 1)
}
