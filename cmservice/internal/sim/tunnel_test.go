package sim

import (
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/tunnel"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// tunnels gives a pod's real tunnel.Table its socket, as fabric does. It dies with the agent.
type tunnels struct {
	pod   *simPod
	table *tunnel.Table
	// port is zero until the socket is open.
	port uint16
	// gathered has the MADs of the packet that the table is filling.
	gathered []mad.MAD
}

// udpPacket is one of a tunnel's.
type udpPacket struct {
	from, to netip.AddrPort
	bytes    []byte
	// carried is what the checks need of its bytes.
	carried []mad.MAD
}

func newTunnels(p *simPod) *tunnels {
	t := &tunnels{pod: p}
	t.table = tunnel.New(t, p.agent.world.dice.Uint64)
	return t
}

func (w *world) wallClock() time.Time { return time.Unix(0, int64(w.now)) }

func (t *tunnels) send(d *gsi.Datagram) (taken bool) {
	taken = t.table.Send(t.pod.agent.world.wallClock(), d)
	if taken {
		t.gathered = append(t.gathered, d.MAD)
	}
	return taken
}

func (t *tunnels) Listen(mad.GID) (port uint16, ok bool) {
	if t.port == 0 {
		t.port = uint16(1024 + t.pod.agent.world.dice.IntN(60_000))
	}
	return t.port, true
}

func (t *tunnels) SendMAD(d *gsi.Datagram) { t.pod.transmit(d) }

func (t *tunnels) SendPacket(from mad.GID, to netip.AddrPort, _ uint8, bytes []byte) {
	// docs/pod-protocol.md has the format.
	const kindAt, hasMessages = 9, 3
	w := t.pod.agent.world
	out := udpPacket{from: netip.AddrPortFrom(from.IP(), t.port), to: to, bytes: slices.Clone(bytes)}
	if bytes[kindAt] == hasMessages {
		out.carried, t.gathered = t.gathered, nil
	}
	t.pod.agent.effect()
	for i := range out.carried {
		c := w.connectionOf(&out.carried[i])
		c.checkOneWay(&out.carried[i])
		if !t.pod.carries() {
			c.blameWire()
		}
	}
	if t.pod.carries() {
		w.tunnelled = append(w.tunnelled, out)
	}
}

// deliverTunnelled is deliver for a tunnel's packet.
func (w *world) deliverTunnelled(i int) {
	in := w.tunnelled[i]
	if w.healthy || !w.oneIn(25) {
		w.tunnelled = slices.Delete(w.tunnelled, i, i+1)
	}
	lost := !w.healthy && w.oneIn(15)
	w.note("%v -> %v  %d MADs in a tunnel, lost %t", in.from, in.to, len(in.carried), lost)
	for i := range in.carried {
		w.followRequest(&in.carried[i], lost)
	}
	if p := w.podAt(in.to.Addr()); !lost && p.carries() {
		p.whenRunning(func() { p.receiveTunnelled(&in) })
	}
}

func (p *simPod) receiveTunnelled(in *udpPacket) {
	if p.tunnels == nil || p.tunnels.port != in.to.Port() {
		return
	}
	w := p.agent.world
	var arrivals []pod.Input
	p.tunnels.table.Receive(w.wallClock(), p.gid(), in.from, in.bytes, func(d *gsi.Datagram) {
		if d.MAD.Attr() == mad.AttrREQ {
			w.reached["request through a tunnel"]++
		}
		arrivals = append(arrivals, &pod.Arrived{Port: p.port(), Datagram: *d})
	})
	if len(arrivals) > 0 {
		p.step(arrivals...)
	}
}
