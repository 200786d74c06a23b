package cep

import (
	"net/netip"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

type flags uint16

// The values are stored in the journal.
const (
	timeWaitEvent flags = 1 << iota
	noFailover
	peerToPeer
	// unchecked follows Linux, which neither tracks local QPs nor trims read depths.
	unchecked
	// lastEventSent means that the consumer has had its last event but for time-wait's.
	lastEventSent
	holdsLocalQP
	hadAlternate
	// A paced message is queued until the peer's window has room, then in the window.
	queued
	inWindow
	// ended means that Ready.Ended has the endpoint's story.
	ended
)

type endpoint struct {
	cm.Connection

	// tid is that of the exchange in progress, or of the last one.
	tid mad.TID
	// since is when the current wait began, for us or for the consumer.
	since  Time
	giveUp Time
	// responseTimeout is how long one message to the peer may go unanswered.
	responseTimeout time.Duration
	ladder          ladder

	slot, listener Slot
	// request is our message that is being retried, or the peer's that is being considered;
	// answer is what a duplicate of the peer's last message gets.
	request, answer Slot
	timer           uint32
	serial          uint32
	// lastOwner outlives a destroy, so that the story of the end has a name on it.
	owner, lastOwner Owner
	// The neighbours in the owner's ring; see Manager.owned.
	previousOwned, nextOwned Slot
	peer                     peerID
	port, altPort            PortID

	localIP, remoteIP     [16]byte
	localPort, remotePort uint16
	flags                 flags
	ipVersion             uint8

	state   cm.State
	version mad.Version
	// retries is what the REQ allows; tries counts sends of the request.
	retries, tries uint8
	// service is the longest MRA heard in this wait; turnaround is the consumer's own.
	service, turnaround mad.Timeout
	changed             bool
	// isTracked means that the last copy of the request is in its peer's list. It is not stored.
	isTracked bool
}

func (e *endpoint) has(f flags) bool { return e.flags&f != 0 }

func (e *endpoint) set(f flags, on bool) {
	e.flags &^= f
	if on {
		e.flags |= f
	}
}

func (e *endpoint) live() bool { return e.serial != 0 }

func (e *endpoint) handle() cm.Handle { return cm.Handle(e.serial)<<32 | cm.Handle(e.slot) }

func (e *endpoint) info() cm.Info {
	i := cm.Info{State: e.state, Connection: e.Connection}
	if e.ipVersion != 0 {
		local, remote := netip.AddrFrom16(e.localIP), netip.AddrFrom16(e.remoteIP)
		i.Local = netip.AddrPortFrom(local.Unmap(), e.localPort)
		i.Remote = netip.AddrPortFrom(remote.Unmap(), e.remotePort)
	}
	return i
}

// ipHeader finds the IP addresses of a request, if its service ID calls for them.
func ipHeader(id mad.ServiceID, private []byte) (mad.IPHeader, bool) {
	if _, _, ok := id.Port(); !ok {
		return mad.IPHeader{}, false
	}
	return mad.ParseIPHeader(private)
}

func (e *endpoint) noteAddresses(private []byte) {
	h, ok := ipHeader(e.ServiceID, private)
	if !ok {
		return
	}
	e.ipVersion = private[mad.IPVersionOffset] >> 4
	e.localIP, e.localPort = h.Destination.As16(), uint16(e.ServiceID)
	e.remoteIP, e.remotePort = h.Source.Addr().As16(), h.Source.Port()
	if e.Active {
		e.localIP, e.localPort, e.remoteIP, e.remotePort = e.remoteIP, e.remotePort, e.localIP, e.localPort
	}
}

func (m *Manager) room() error {
	switch {
	case m.slots.used >= m.cfg.MaxEndpoints:
		return cm.ErrLimit.With("the pod has its %d endpoints (setting pod-endpoints)", m.cfg.MaxEndpoints)
	case m.cfg.Room != nil:
		return m.cfg.Room()
	}
	return nil
}

func (m *Manager) allocate(owner Owner) *endpoint {
	slot := m.slots.take()
	e := m.slots.at(slot)
	*e = endpoint{slot: slot, serial: m.nextSerial(), changed: e.changed}
	m.census[cm.Idle]++
	m.own(e, owner)
	m.markChanged(e)
	return e
}

func (m *Manager) nextSerial() uint32 {
	m.serial = max(m.serial+1, 1)
	return m.serial
}

func (m *Manager) markChanged(e *endpoint) {
	if !e.changed {
		e.changed = true
		m.changed = append(m.changed, e.slot)
	}
}

func (m *Manager) find(h cm.Handle) (*endpoint, error) {
	if slot := Slot(h); slot != 0 && slot <= m.slots.size() {
		if e := m.slots.at(slot); e.handle() == h && e.owner != 0 {
			return e, nil
		}
	}
	return nil, cm.ErrStaleHandle
}

// each visits the live endpoints until visit returns false. Visiting may free any.
func (m *Manager) each(visit func(*endpoint) bool) {
	for slot := Slot(1); slot <= m.slots.size(); slot++ {
		if e := m.slots.at(slot); e.live() && !visit(e) {
			return
		}
	}
}

// enter is the one way into a state. Whatever the old state waited for is over.
func (m *Manager) enter(e *endpoint, s cm.State) {
	// The kernel's CM would take the answer to a probe, so its connections are not watched.
	if e.peer != 0 && !e.delegated() && e.state.Connected() != s.Connected() {
		m.peers.at(m.watchedPeer(e)).countConnection(e, s.Connected(), m.now)
	}
	if e.state == cm.DREQSent {
		m.countDisconnecting(e.port, -1)
	}
	if s == cm.DREQSent {
		m.countDisconnecting(e.port, 1)
	}
	m.census[e.state]--
	m.census[s]++
	e.state = s
}

// endWait ends the current wait, ours or the consumer's.
func (m *Manager) endWait(e *endpoint) {
	m.disarm(e)
	m.leaveWindow(e)
	m.leaveBacklog(e)
	m.drop(&e.request)
	e.isTracked = false
	if e.has(peerToPeer) {
		delete(m.crossing, crossKey{e.peer, e.ServiceID})
		e.set(peerToPeer, false)
	}
}

// reset returns an endpoint to IDLE, and frees it if nobody holds it.
func (m *Manager) reset(e *endpoint) {
	m.endWait(e)
	m.drop(&e.answer)
	m.enter(e, cm.Idle)
	m.unindex(e)
	*e = endpoint{slot: e.slot, serial: e.serial, owner: e.owner, lastOwner: e.owner, changed: e.changed,
		previousOwned: e.previousOwned, nextOwned: e.nextOwned,
		flags: e.flags & (timeWaitEvent | noFailover), turnaround: e.turnaround}
	if e.owner == 0 {
		e.serial = 0
		m.census[cm.Idle]--
		m.slots.put(e.slot)
	}
}

func (m *Manager) keep(slot *Slot, msg *mad.MAD) {
	if *slot == 0 {
		*slot = m.messages.take()
	}
	*m.messages.at(*slot) = *msg
}

func (m *Manager) drop(slot *Slot) {
	if *slot != 0 {
		m.messages.put(*slot)
		*slot = 0
	}
}

// emit tells the consumer, if there is one who still listens.
func (m *Manager) emit(e *endpoint, kind cm.EventKind, cause *mad.MAD) *cm.Event {
	if e.owner == 0 || e.has(lastEventSent) && kind != cm.EventTimeWaitOver {
		return nil
	}
	m.Ready.Events = append(m.Ready.Events, Delivery{Owner: e.owner})
	ev := &m.Ready.Events[len(m.Ready.Events)-1].Event
	ev.Kind, ev.Endpoint, ev.Info = kind, e.handle(), e.info()
	if cause != nil {
		ev.MAD = *cause
	}
	return ev
}
