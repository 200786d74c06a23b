package tunnel

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// agent is one end of a network that delivers when the test says so.
type agent struct {
	table   *Table
	address netip.AddrPort
	peer    *agent
	// packets and mads have been sent, and are still on their way.
	packets [][]byte
	mads    []gsi.Datagram
	// delivered have come out of the tunnel.
	delivered   []mad.MAD
	invitations int
}

func (a *agent) gid() mad.GID                  { return mad.GIDFromIP(a.address.Addr()) }
func (a *agent) Listen(mad.GID) (uint16, bool) { return a.address.Port(), true }

func (a *agent) SendMAD(d *gsi.Datagram) {
	a.invitations++
	a.mads = append(a.mads, *d)
}

func (a *agent) SendPacket(_ mad.GID, to netip.AddrPort, _ uint8, packet []byte) {
	if to == a.peer.address {
		a.packets = append(a.packets, bytes.Clone(packet))
	}
}

type network struct {
	a, b *agent
	now  time.Time
	dice *rand.Rand
	// filtered loses every packet, and oldPeer has b ignore invitations.
	filtered, oldPeer bool
}

func newNetwork() *network {
	n := &network{a: &agent{address: netip.MustParseAddrPort("192.0.2.1:40001")}, b: &agent{address: netip.MustParseAddrPort("192.0.2.2:40002")},
		now: time.Unix(1, 0), dice: rand.New(rand.NewPCG(1, 1))}
	n.a.peer, n.b.peer = n.b, n.a
	n.restart(n.a)
	n.restart(n.b)
	return n
}

func (n *network) restart(a *agent) {
	a.address = netip.AddrPortFrom(a.address.Addr(), a.address.Port()+10)
	a.table = New(a, n.dice.Uint64)
}

func (n *network) receive(to *agent, from netip.AddrPort, packet []byte) bool {
	return to.table.Receive(n.now, to.gid(), from, packet, func(d *gsi.Datagram) { to.delivered = append(to.delivered, d.MAD) })
}

// settle delivers until nothing is on its way.
func (n *network) settle() {
	for len(n.a.mads)+len(n.a.packets)+len(n.b.mads)+len(n.b.packets) > 0 {
		for _, from := range []*agent{n.a, n.b} {
			mads, packets := from.mads, from.packets
			from.mads, from.packets = nil, nil
			for _, d := range mads {
				d.LocalGID, d.RemoteGID = d.RemoteGID, d.LocalGID
				if !n.oldPeer {
					from.peer.table.Invited(n.now, &d)
				}
			}
			for _, packet := range packets {
				if !n.filtered {
					n.receive(from.peer, from.address, packet)
				}
			}
		}
	}
}

func message(attr mad.Attr, body []byte) (msg mad.MAD) {
	copy(msg[24:], body)
	msg.SetHeader(mad.Header{BaseVersion: 1, Class: mad.ClassCM, Version: mad.VersionPrivate, Method: mad.MethodSend, Attr: attr})
	return msg
}

func (n *network) offer(msg mad.MAD) (taken bool) {
	return n.a.table.Send(n.now, &gsi.Datagram{LocalGID: n.a.gid(), RemoteGID: n.b.gid(), MAD: msg})
}

// send has a send one message every 10 ms for a while, and returns how many took the tunnel.
func (n *network) send(attr mad.Attr, length time.Duration) (taken int) {
	for end := n.now.Add(length); n.now.Before(end); n.now = n.now.Add(10 * time.Millisecond) {
		if n.offer(message(attr, nil)) {
			taken++
		}
		n.a.table.Flush()
		n.settle()
	}
	return taken
}

func opened(t testing.TB) *network {
	n := newNetwork()
	if taken := n.send(mad.AttrREQ, time.Second); taken != 100-burst || len(n.b.delivered) != taken {
		t.Fatalf("%d of 100 took the tunnel, and %d came out", taken, len(n.b.delivered))
	}
	n.b.delivered = nil
	return n
}

func TestOnlyABurstOpensATunnel(t *testing.T) {
	n := newNetwork()
	for range 100 {
		n.send(mad.AttrREQ, 100*time.Millisecond)
		n.now = n.now.Add(burstGap)
	}
	if n.a.invitations > 0 {
		t.Errorf("%d invitations", n.a.invitations)
	}
}

func TestMessagesComeOutWholeAndInOrder(t *testing.T) {
	n := opened(t)
	var sent []mad.MAD
	for range 500 {
		body := make([]byte, n.dice.IntN(mad.Size-24+1))
		for i := range body {
			body[i] = byte(n.dice.IntN(3))
		}
		sent = append(sent, message(mad.AttrREP, body))
		n.offer(sent[len(sent)-1])
	}
	n.a.table.Flush()
	if len(n.a.packets) > len(sent)/4 {
		t.Errorf("%d packets", len(n.a.packets))
	}
	n.settle()
	if !slices.Equal(n.b.delivered, sent) {
		t.Errorf("the %d that came out are not the %d that went in", len(n.b.delivered), len(sent))
	}
}

func TestWhatStaysOnQP1(t *testing.T) {
	n := opened(t)
	standard := message(mad.AttrREQ, nil)
	standard.SetHeader(mad.Header{BaseVersion: 1, Class: mad.ClassCM, Version: 2, Method: mad.MethodSend, Attr: mad.AttrREQ})
	if n.offer(standard) || n.offer(message(mad.AttrREJ, nil)) {
		t.Error("a message that a kernel may read, or a REJ, took the tunnel")
	}

	n = newNetwork()
	n.send(mad.AttrRTU, 200*time.Millisecond)
	if !n.offer(message(mad.AttrREQ, nil)) || n.offer(message(mad.AttrDREQ, nil)) {
		t.Error("a DREQ could overtake an RTU")
	}
	n.send(mad.AttrRTU, openFor)
	if !n.offer(message(mad.AttrDREQ, nil)) {
		t.Error("DREQs never take the tunnel")
	}
}

func TestPeerWithoutTunnelsIsAskedEverLessOften(t *testing.T) {
	for _, isOld := range []bool{true, false} {
		n := newNetwork()
		n.oldPeer, n.filtered = isOld, !isOld
		if taken := n.send(mad.AttrREQ, 3*time.Minute); taken > 0 || n.a.invitations != 8 {
			t.Errorf("%d took the tunnel, after %d invitations", taken, n.a.invitations)
		}
	}
}

func TestBrokenTunnelIsLeftAndFoundAgain(t *testing.T) {
	for name, breakIt := range map[string]func(*network){
		"a filter":      func(n *network) { n.filtered = true },
		"a new agent":   func(n *network) { n.restart(n.b) },
		"an older peer": func(n *network) { n.restart(n.b); n.oldPeer = true },
	} {
		n := opened(t)
		breakIt(n)
		lost := n.send(mad.AttrREQ, 5*time.Second) - len(n.b.delivered)
		if most := int(openFor / (10 * time.Millisecond)); lost == 0 || lost > most {
			t.Errorf("after %s, %d messages were lost; want 1 to %d", name, lost, most)
		}
		n.filtered, n.oldPeer = false, false
		n.send(mad.AttrREQ, mostInvitePause)
		if n.send(mad.AttrREQ, time.Second) != 100 {
			t.Errorf("after %s, the tunnel stays closed", name)
		}
	}
}

func TestOnlyThePeersAgentIsHeard(t *testing.T) {
	n := opened(t)
	n.offer(message(mad.AttrREQ, nil))
	n.a.table.Flush()
	packet := n.a.packets[len(n.a.packets)-1]
	otherKey := bytes.Clone(packet)
	otherKey[0]++
	otherPort, otherHost := netip.AddrPortFrom(n.a.address.Addr(), 1), netip.AddrPortFrom(netip.MustParseAddr("192.0.2.3"), n.a.address.Port())
	if n.receive(n.b, n.a.address, otherKey) || n.receive(n.b, otherPort, packet) || n.receive(n.b, otherHost, packet) || len(n.b.delivered) > 0 {
		t.Error("a stranger's packet was taken")
	}
	if !n.receive(n.b, n.a.address, packet) || len(n.b.delivered) != 1 {
		t.Error("the peer's packet was not taken")
	}
}

// Whatever follows the right key, only messages between agents come out, and no answer is longer than its cause.
func FuzzReceive(f *testing.F) {
	req := message(mad.AttrREQ, []byte("body"))
	seed, _ := appendMAD([]byte{wireVersion, byte(messages), 0}, &req)
	f.Add(seed, []byte{wireVersion, 0, 1, 1})
	f.Add([]byte{wireVersion, byte(ping), 0}, []byte{})
	f.Fuzz(func(t *testing.T, afterKey, invited []byte) {
		n := opened(t)
		p, _ := n.b.table.peers.Peek(ends{n.b.gid(), n.a.gid()})
		packet := append(be.AppendUint64(nil, uint64(p.ourKey)), afterKey...)
		n.receive(n.b, n.a.address, packet)
		for _, msg := range n.b.delivered {
			if msg.Version() != mad.VersionPrivate || !isCarried(msg.Attr()) {
				t.Fatalf("%x came out", msg)
			}
		}
		if len(bytes.Join(n.b.packets, nil)) > len(packet) {
			t.Fatalf("the answer is %x", n.b.packets)
		}
		n.b.table.Invited(n.now, &gsi.Datagram{LocalGID: n.b.gid(), RemoteGID: n.a.gid(), MAD: message(attrInvitation, invited)})
		if len(n.b.mads) > 1 {
			t.Fatalf("%d answers to an invitation", len(n.b.mads))
		}
	})
}
