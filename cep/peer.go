package cep

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

type peerID = Slot

// peerAddress is where a peer's MADs come from. On RoCE that is its GID. On
// InfiniBand it is its LID, and on a global path its GID too, as VFs can share a LID.
type peerAddress struct {
	port PortID
	gid  mad.GID
	lid  mad.LID
}

// peer is what the connections to one remote port share.
type peer struct {
	address     peerAddress
	endpoints   int
	connections int
	heard       Time
	// asked is for how long it has been probed since then, without the times when we did not run.
	asked time.Duration
	// route reaches the peer, under version.
	route   cm.Path
	version mad.Version

	receipts receiptSupport
	// lossesAt is its place in losses.peers, counted from 1. It is zero while nothing is tracked.
	lossesAt uint32

	inWindow int
	queue    []cm.Handle
}

func (p *peer) countConnection(e *endpoint, up bool, now Time) {
	if up {
		p.connections++
		p.heard, p.asked = now, 0
		p.route, p.version = e.Primary.Path, e.version
	} else {
		p.connections--
	}
}

type peers struct {
	slab[peer]
	byAddress map[peerAddress]peerID
	// asked counts the peers that have something in their window.
	asked int
}

func (ps *peers) acquire(a peerAddress) peerID {
	id := ps.byAddress[a]
	if id == 0 {
		id = ps.take()
		*ps.at(id) = peer{address: a}
		ps.byAddress[a] = id
	}
	ps.at(id).endpoints++
	return id
}

func (m *Manager) releasePeer(id peerID) {
	p := m.peers.at(id)
	p.endpoints--
	if p.endpoints == 0 {
		m.stopTracking(id)
		delete(m.peers.byAddress, p.address)
		p.queue = nil
		m.peers.put(id)
	}
}

// setPeer ties an endpoint to the peer at the far end of its primary path.
func (m *Manager) setPeer(e *endpoint, a peerAddress) {
	e.peer = m.peers.acquire(a)
}

// watchedPeer is the peer whose silence breaks a connection. After a migration that is
// not e.peer, under which late copies of the handshake must still find the endpoint.
func (m *Manager) watchedPeer(e *endpoint) peerID {
	if d := m.pathChanges[e.slot]; d != nil && d.watched != 0 {
		return d.watched
	}
	return e.peer
}

// watchPrimary has Watch follow a primary path that has migrated.
func (m *Manager) watchPrimary(e *endpoint) {
	d, before := m.pathChange(e), m.watchedPeer(e)
	after := m.peers.acquire(m.port(e.port).peerAddress(&e.Primary.Path))
	if e.state.Connected() {
		m.peers.at(before).countConnection(e, false, m.now)
		m.peers.at(after).countConnection(e, true, m.now)
	}
	if d.watched != 0 {
		m.releasePeer(d.watched)
	}
	d.watched = after
}

// Watch looks after idle connections. Each peer that has one and has been
// silent for probeAfter gets one probe: a DREQ that names no connection, which
// every CM answers. After deadAfter its connections are broken, if it has been
// asked for half that time: a pause between two calls is not the peer's silence.
func (m *Manager) Watch(probeAfter, deadAfter time.Duration) {
	dead := map[peerID]bool{}
	pause := min(time.Duration(m.now-m.watched), probeAfter)
	m.watched = m.now
	for id := peerID(1); id <= m.peers.size(); id++ {
		p := m.peers.at(id)
		switch silence := time.Duration(m.now - p.heard); {
		case p.connections == 0 || silence < probeAfter:
		case silence >= deadAfter && p.asked >= deadAfter/2:
			dead[id] = true
		default:
			p.asked += pause
			m.Probe(p.address.port, p.route, p.version)
		}
	}
	if len(dead) == 0 {
		return
	}
	m.each(func(e *endpoint) bool {
		if dead[m.watchedPeer(e)] && e.state.Connected() && !e.delegated() {
			m.in.outcome = PeerDead
			m.force(e, callBreak)
		}
		return true
	})
}

// Probe sends a DREQ that names no connection, and returns the ID that the
// DREP will carry back.
func (m *Manager) Probe(port PortID, path cm.Path, v mad.Version) mad.CommID {
	// No endpoint has ID zero, so the DREQ can never match one.
	dreq := mad.DREQ{IDPair: mad.IDPair{LocalID: mad.CommID(m.rand.Uint64()) | 1}}
	d := m.datagram(port, &path)
	dreq.Encode(&d.MAD)
	d.MAD.Stamp(v, mad.TID(m.rand.Uint64()), 0)
	m.countSent(d)
	return dreq.LocalID
}

// SendOther puts a MAD that is no CM message in Ready, behind those that are there.
func (m *Manager) SendOther(d Datagram) { m.Ready.Send = append(m.Ready.Send, d) }
