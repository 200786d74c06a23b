// Package tunnel carries bursts of MADs between two agents on RoCE in plain UDP, many
// to a packet, which costs far less than umad. It is only ever a short cut: a MAD takes
// it while pings show that it works, and otherwise goes through QP 1 as usual.
// docs/pod-protocol.md has the format. It does no I/O and has no clock.
package tunnel

import (
	"net/netip"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

const (
	// A burst is so many MADs to one peer, each within burstGap of the last.
	burst, burstGap = 16, 100 * time.Millisecond
	// A pong opens the tunnel for openFor. That is under the second after which
	// package discovery takes a silent agent for gone.
	openFor, pingInterval = 500 * time.Millisecond, 125 * time.Millisecond
	// The pause between invitations doubles while no pong comes.
	leastInvitePause, mostInvitePause = time.Second, time.Minute
	// maxPeers bounds a table. A peer that it forgets is invited anew.
	maxPeers = 256
)

// Port is what a Table sends through.
type Port interface {
	// Listen returns the UDP port of a local address, which it opens if need be.
	Listen(local mad.GID) (port uint16, ok bool)
	// SendPacket follows a successful Listen. It keeps no reference to the packet.
	SendPacket(from mad.GID, to netip.AddrPort, trafficClass uint8, packet []byte)
	// SendMAD sends through QP 1.
	SendMAD(*gsi.Datagram)
}

// ends names a peer, as one local address sees it.
type ends struct{ local, remote mad.GID }

type peer struct {
	ends
	// ourKey must be in the peer's packets.
	ourKey key
	// theirs is the peer's last invitation. Its port is zero if there has been none.
	theirs invitation

	// inBurst counts the MADs since the last gap, and lastSent is when the last one left.
	inBurst  int
	lastSent time.Time

	openUntil, nextPing, nextInvitation time.Time
	invitePause                         time.Duration
	// lastSlowRTU is when an RTU last went through QP 1.
	lastSlowRTU time.Time
}

// Table has one scope's tunnels.
type Table struct {
	port   Port
	random func() uint64
	peers  *simplelru.LRU[ends, *peer]

	// packet is being filled for packetPeer, or is empty.
	packet      []byte
	packetPeer  *peer
	packetClass uint8
}

// New makes a table without peers. random must be unpredictable.
func New(port Port, random func() uint64) *Table {
	peers, _ := simplelru.NewLRU[ends, *peer](maxPeers, nil) // it fails only for a size of zero
	return &Table{port: port, random: random, peers: peers}
}

func (t *Table) peerOf(d *gsi.Datagram) *peer {
	e := ends{d.LocalGID, d.RemoteGID}
	p, ok := t.peers.Get(e)
	if !ok {
		p = &peer{ends: e, ourKey: key(t.random())}
		t.peers.Add(e, p)
	}
	return p
}

// Send reports whether it has taken a datagram, which then leaves by Flush at the latest.
func (t *Table) Send(now time.Time, d *gsi.Datagram) (taken bool) {
	attr := d.MAD.Attr()
	if d.MAD.Version() != mad.VersionPrivate || !isCarried(attr) {
		return false
	}
	// These vouch for all that was sent before them, so they must overtake nothing.
	if d.MAD.IsInquiry() || d.MAD.IsReceipt() {
		return false
	}
	p := t.peerOf(d)
	if now.Sub(p.lastSent) > burstGap {
		p.inBurst = 0
	}
	p.inBurst++
	p.lastSent = now
	isOpen := now.Before(p.openUntil)
	if p.inBurst >= burst && !isOpen {
		t.inviteIfDue(now, p, d)
	}
	if p.inBurst >= burst || isOpen {
		t.pingIfDue(now, p, d.TrafficClass)
	}
	if attr == mad.AttrRTU && !isOpen {
		p.lastSlowRTU = now
	}
	// If a DREQ overtook its RTU, the peer's program would never see the connection established.
	mayOvertake := attr == mad.AttrDREQ && now.Sub(p.lastSlowRTU) < openFor
	if !isOpen || mayOvertake {
		return false
	}
	t.add(p, d)
	return true
}

func (t *Table) inviteIfDue(now time.Time, p *peer, way *gsi.Datagram) {
	if now.Before(p.nextInvitation) {
		return
	}
	p.invitePause = min(max(2*p.invitePause, leastInvitePause), mostInvitePause)
	p.nextInvitation = now.Add(p.invitePause)
	t.invite(p, *way, false)
}

func (t *Table) invite(p *peer, way gsi.Datagram, isReply bool) {
	port, ok := t.port.Listen(p.local)
	if ok {
		way.MAD = invitation{isReply, port, p.ourKey}.encode(mad.TID(t.random()))
		t.port.SendMAD(&way)
	}
}

func (t *Table) pingIfDue(now time.Time, p *peer, trafficClass uint8) {
	if p.theirs.port == 0 || now.Before(p.nextPing) {
		return
	}
	p.nextPing = now.Add(pingInterval)
	packet := make([]byte, 0, MaxPacket)
	packet = header{p.theirs.key, ping, trafficClass}.append(packet)
	t.sendPacket(p, trafficClass, packet[:MaxPacket])
}

func (t *Table) sendPacket(p *peer, trafficClass uint8, packet []byte) {
	t.port.SendPacket(p.local, netip.AddrPortFrom(p.remote.IP(), p.theirs.port), trafficClass, packet)
}

func (t *Table) add(p *peer, d *gsi.Datagram) {
	added := false
	if len(t.packet) > 0 && t.packetPeer == p && t.packetClass == d.TrafficClass {
		t.packet, added = appendMAD(t.packet, &d.MAD)
	}
	if added {
		return
	}
	t.Flush()
	t.packetPeer, t.packetClass = p, d.TrafficClass
	t.packet = header{p.theirs.key, messages, d.TrafficClass}.append(t.packet)
	t.packet, _ = appendMAD(t.packet, &d.MAD) // a new packet has room
}

// Flush sends what Send has gathered.
func (t *Table) Flush() {
	if len(t.packet) > 0 {
		t.sendPacket(t.packetPeer, t.packetClass, t.packet)
		t.packet = t.packet[:0]
	}
}

// Invited takes an invitation that has come through QP 1.
//
// Any program in the peer's pod could have forged it. But our key goes to the peer's QP 1,
// which only its agent reads, and without the key no pong counts.
func (t *Table) Invited(now time.Time, d *gsi.Datagram) {
	theirs, ok := parseInvitation(&d.MAD)
	if !ok {
		return
	}
	p := t.peerOf(d)
	if theirs.port != p.theirs.port || theirs.key != p.theirs.key {
		p.openUntil, p.nextPing = time.Time{}, time.Time{}
	}
	p.theirs = theirs
	if theirs.isReply {
		t.pingIfDue(now, p, d.TrafficClass)
		return
	}
	back := *d
	back.HopLimit = gsi.DefaultHopLimit
	t.invite(p, back, true)
	// The peer is about to learn our port, and a ping that came first would be lost.
	p.nextInvitation = now.Add(leastInvitePause)
}

// Receive takes a packet, and reports whether it is a peer's. It calls deliver for each MAD.
func (t *Table) Receive(now time.Time, local mad.GID, from netip.AddrPort, packet []byte, deliver func(*gsi.Datagram)) (ok bool) {
	h, rest, ok := parseHeader(packet)
	p, known := t.peers.Peek(ends{local, mad.GIDFromIP(from.Addr())})
	if !ok || !known || h.key != p.ourKey || p.theirs.port == 0 || from.Port() != p.theirs.port {
		return false
	}
	switch h.kind {
	case ping:
		t.sendPacket(p, h.trafficClass, header{p.theirs.key, pong, h.trafficClass}.append(nil))
	case pong:
		p.openUntil, p.invitePause = now.Add(openFor), 0
	case messages:
		d := gsi.Datagram{LocalGID: local, RemoteGID: p.remote, TrafficClass: h.trafficClass, Global: true}
		for len(rest) > 0 {
			rest, ok = nextMAD(rest, &d.MAD)
			if !ok {
				return false
			}
			deliver(&d)
		}
	default:
		return false
	}
	return true
}

// Forget ends the tunnels of a local address, whose UDP port has been closed.
func (t *Table) Forget(local mad.GID) {
	for _, e := range t.peers.Keys() {
		if e.local == local {
			t.peers.Remove(e)
		}
	}
}
