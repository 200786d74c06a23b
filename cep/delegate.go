package cep

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Delegated stands in for the class version of an endpoint whose messages another
// CM, the kernel's, exchanges with the peer. It is never on the wire. The caller
// turns the endpoint's datagrams into calls of that CM, and its events into
// messages for ReceiveDelegated. That CM does the retrying.
const Delegated mad.Version = 0xfe

// Agreed is what the other CM has chosen for a delegated endpoint.
type Agreed struct {
	// Route is the path, with that CM's table indexes and timeout.
	Route cm.Route
	// ReceivePSN is the starting sequence number that it has announced to the peer.
	ReceivePSN mad.PSN
}

// ReceiveDelegated is Receive for an event of the other CM. A REQ, a REP and a
// SIDR_REP come with agreed, which replaces what this manager would have chosen.
// For a request it returns the new endpoint's ID, or zero if it got none.
func (m *Manager) ReceiveDelegated(d *Datagram, agreed Agreed) mad.CommID {
	m.in.agreed, m.in.arrival.admitted = agreed, 0
	m.Receive(d)
	return m.in.arrival.admitted
}

func (e *endpoint) delegated() bool { return e.version == Delegated }

// takeAgreed comes before the event that shows the consumer its attributes.
func (m *Manager) takeAgreed(e *endpoint) {
	agreed := &m.in.agreed
	if !e.delegated() || agreed.Route.IsZero() {
		return
	}
	// The partition and the MTU were checked, and stay as they are.
	route := agreed.Route
	route.LocalGID, route.LocalLID, route.PKey, route.PKeyIndex = e.Primary.LocalGID, e.Primary.LocalLID, e.Primary.PKey, e.Primary.PKeyIndex
	route.MTU, route.PacketLife = e.Primary.MTU, e.Primary.PacketLife
	e.Primary, e.ReceivePSN = route, agreed.ReceivePSN
}

// asking finds an endpoint whose REQ or SIDR_REQ has had no answer of any kind.
func (m *Manager) asking(id mad.CommID) *endpoint {
	slot := m.byID[id]
	if slot == 0 {
		return nil
	}
	e := m.slots.at(slot)
	if e.state != cm.REQSent && e.state != cm.SIDRReqSent {
		return nil
	}
	return e
}

// Unanswered gives a request that has had no answer of any kind, without its offer's numbers.
func (m *Manager) Unanswered(id mad.CommID) (r cm.Request, ok bool) {
	e := m.asking(id)
	if e == nil {
		return r, false
	}
	r = cm.Request{ServiceID: e.ServiceID, Transport: e.Transport, Path: e.Primary.Path, Alternate: e.Alternate.Path, Peer: e.has(peerToPeer)}
	r.PrivateData = slices.Clone(m.messages.at(e.request).PrivateData())
	// Such a consumer expects Linux's ways, and Linux clears this byte.
	if e.has(unchecked) {
		r.PrivateData[0] = 0
	}
	return r, true
}

// Redirect moves an unanswered request to another class version, or to Delegated.
// It sends nothing: the caller still has the request's datagram. It reports false
// if the request has been answered or given up.
func (m *Manager) Redirect(id mad.CommID, v mad.Version) bool {
	e := m.asking(id)
	if e == nil {
		return false
	}
	m.restamp(e, v)
	if e.delegated() {
		m.leaveWindow(e)
		m.awaitDelegate(e)
	}
	return true
}

func (m *Manager) restamp(e *endpoint, v mad.Version) {
	request := m.messages.at(e.request)
	request.Stamp(v, e.tid, request.Header().AttrMod)
	e.version = v
	m.markChanged(e)
}

// awaitDelegate sets no deadline for a REQ or a REP: the peer may extend the wait
// by an MRA, which only the other CM sees. That CM's timeout comes as GiveUp.
func (m *Manager) awaitDelegate(e *endpoint) {
	if e.state == cm.REQSent || e.state == cm.REPSent {
		m.disarm(e)
		return
	}
	m.arm(e, e.giveUp)
}

// GiveUp ends an endpoint's wait for an answer, as its deadline would.
func (m *Manager) GiveUp(id mad.CommID) {
	if e := m.waiting(id); e != nil {
		m.force(e, timerExpired)
	}
}

// Resend sends again the message that an endpoint awaits the answer to.
func (m *Manager) Resend(id mad.CommID) {
	if e := m.waiting(id); e != nil {
		m.markChanged(e)
		m.transmit(e)
	}
}

func (m *Manager) waiting(id mad.CommID) *endpoint {
	slot := m.byID[id]
	if slot == 0 || table[m.slots.at(slot).state][timerRetry] == nil {
		return nil
	}
	return m.slots.at(slot)
}

// kernelReasons can be given for a reject. The kernel sends the first two as
// RejectConsumer; they are let through since clients give them without waiting.
var kernelReasons = []mad.RejectReason{mad.RejectNoQP, mad.RejectNoResources, 0, mad.RejectConsumer, mad.RejectVendorOptionAbsent}

// checkDelegated refuses a call that the kernel's CM has no command for.
func checkDelegated(e *endpoint, on input, in *arguments) error {
	var lacks string
	switch {
	case !e.delegated() || table[e.state][on] == nil:
		return nil
	case on == callLoadAlternate || on == callMigrated:
		lacks = "alternate paths"
	case on == callMRA:
		lacks = "MRA on demand (it sends its own, of about a minute)"
	case on == callDisconnect && len(in.private) > 0:
		lacks = "private data in a DREQ or DREP"
	case on == callAccept && e.Active && len(in.request.PrivateData) > 0:
		lacks = "private data in an RTU"
	case on == callAccept && !e.Active && in.request.StartingPSN != 0 && in.request.StartingPSN != e.ReceivePSN:
		lacks = "choice of the starting PSN"
	case on == callReject && (len(in.rejection.Info) > 0 || !slices.Contains(kernelReasons, in.rejection.Reason)):
		lacks = "such reject reason, and no additional information"
	case on == callRespond && in.resolution.Status != mad.SIDRSuccess && in.resolution.Status != mad.SIDRRejected:
		lacks = "SIDR status but success and rejected"
	case on == callRespond && in.resolution.Status == mad.SIDRSuccess && in.resolution.QKey != e.ServiceID.QKey():
		lacks = "Q_Key but that of the port space"
	default:
		return nil
	}
	return cm.ErrUnsupported.With("the kernel's CM carries this connection, and has no %s", lacks)
}
