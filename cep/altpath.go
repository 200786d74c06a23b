package cep

import (
	"cmp"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// pathChange is what only connections that change paths need.
type pathChange struct {
	// offered is the path of the last LAP; former is the primary before migration.
	offered, former         cm.Route
	offeredPort, formerPort PortID
	// watched is the peer at the end of the primary path, once that has migrated.
	watched peerID
}

func (m *Manager) pathChange(e *endpoint) *pathChange {
	if m.pathChanges[e.slot] == nil {
		m.pathChanges[e.slot] = &pathChange{}
	}
	return m.pathChanges[e.slot]
}

// OfferedPath is the alternate path that the consumer of the endpoint in a slot has yet to answer for.
func (m *Manager) OfferedPath(slot Slot) (route cm.Route, isOnOffer bool) {
	change := m.pathChanges[slot]
	if change == nil {
		return route, false
	}
	state := m.slots.at(slot).state
	return change.offered, state == cm.LAPRcvd || state == cm.MRALAPSent
}

func (p *port) sameAdapterAndPartition(q *port) bool {
	return p != nil && p.Adapter == q.Adapter && p.PKey.Partition() == q.PKey.Partition()
}

func samePath(a, b *cm.Path) bool {
	return a.LocalGID == b.LocalGID && a.RemoteGID == b.RemoteGID && a.RemoteLID == b.RemoteLID && a.SL == b.SL
}

func (m *Manager) checkAlternate(p *port, primary, alternate *cm.Path) (*port, error) {
	alt, err := m.checkPath(alternate)
	switch {
	case err != nil:
		return nil, err
	case !alt.sameAdapterAndPartition(p) || alternate.PKey.Partition() != primary.PKey.Partition():
		return nil, cm.ErrInvalid.With("an alternate path must be on the primary's adapter, with its P_Key")
	case samePath(primary, alternate):
		return nil, cm.ErrInvalid.With("the alternate path is the primary")
	}
	return alt, nil
}

// admitAlternate keeps an alternate path from leading where a connection may not.
func (m *Manager) admitAlternate(p *port, path *cm.Path, service mad.ServiceID, inbound bool) error {
	if m.cfg.Admit == nil {
		return nil
	}
	return m.cfg.Admit(Admission{Inbound: inbound, Port: p.ID, ServiceID: service, PeerGID: path.RemoteGID,
		PKey: path.PKey, Foreign: path.PKey.Partition() != p.PKey.Partition()})
}

// echoed reports whether a message answers our current request. Linux's umad
// rewrites the upper half of every transaction ID.
func (e *endpoint) echoed(msg *mad.MAD) bool { return uint32(msg.Header().TID) == uint32(e.tid) }

func sendLAP(m *Manager, e *endpoint, in *arguments) error {
	if !e.Active {
		return cm.ErrRole.With("only the active side loads an alternate path")
	}
	path := in.request.Alternate
	p, err := m.checkAlternate(m.port(e.port), &e.Primary.Path, &path)
	if err != nil {
		return err
	}
	if err := cmp.Or(checkPrivate(mad.AttrLAP, in.private), m.admitAlternate(p, &path, e.ServiceID, false)); err != nil {
		return err
	}
	path.PKey, path.LocalLID, path.MTU = e.Primary.PKey, p.LID, e.Primary.MTU
	d := m.pathChange(e)
	d.offered, d.offeredPort = p.route(path, ackTimeout(p.AckDelay, path.PacketLife)), p.ID
	lap := mad.LAP{IDPair: e.ids(), RemoteQPN: e.RemoteQPN, ResponseTimeout: m.cfg.ResponseTimeout, Path: pathInfo(&d.offered)}
	copy(lap.PrivateData[:], in.private)
	var msg mad.MAD
	lap.Encode(&msg)
	// Counting up lets the peer tell a new LAP from a late copy of an old one.
	e.tid++
	m.enter(e, cm.LAPSent)
	m.sendRequest(e, e.stamp(&msg), e.retries)
	return nil
}

func takeLAP(m *Manager, e *endpoint, in *arguments) error {
	if e.Active {
		in.port.counters.Drops[DropUnexpected]++
		return nil
	}
	var lap mad.LAP
	lap.Decode(&in.datagram.MAD)
	primary, tid := m.port(e.port), in.datagram.MAD.Header().TID
	path := reversed(&lap.Path, primary, e.Primary.MTU)
	const reordering = 64
	if d, age := m.pathChanges[e.slot], uint32(e.tid)-uint32(tid); d != nil && !d.offered.IsZero() {
		if age == 0 && samePath(&path, &d.offered.Path) {
			return answerAgain(m, e, in)
		}
		if age > 0 && age < reordering {
			return duplicate(m, e, in)
		}
	}
	e.tid, e.since = tid, m.now
	d := m.pathChange(e)
	d.offered, d.offeredPort = cm.Route{Path: path}, 0
	switch p := m.portFor(path.LocalGID, primary.PKey); {
	case lap.RemoteQPN != e.LocalQPN:
		m.apr(e, mad.APQPNMismatch, nil)
	case e.has(noFailover):
		m.apr(e, mad.APUnsupported, nil)
	case path.IsZero() || !p.sameAdapterAndPartition(primary):
		m.apr(e, mad.APInvalidGID, nil)
	case samePath(&path, &e.Primary.Path):
		m.apr(e, mad.APSameAsPrimary, nil)
	case m.admitAlternate(p, &path, e.ServiceID, true) != nil:
		m.apr(e, mad.APRejected, nil)
	default:
		path.LocalLID = p.LID
		d.offered, d.offeredPort = p.route(path, lap.Path.AckTimeout), p.ID
		m.enter(e, cm.LAPRcvd)
		if ev := m.emit(e, cm.EventAltPathRequest, &in.datagram.MAD); ev != nil {
			ev.Info.Alternate = d.offered
		}
	}
	return nil
}

func (m *Manager) apr(e *endpoint, status mad.APStatus, private []byte) {
	apr := mad.APR{IDPair: e.ids(), Status: status}
	copy(apr.PrivateData[:], private)
	var msg mad.MAD
	apr.Encode(&msg)
	m.respond(e, e.stamp(&msg))
}

// loadOffered makes the last LAP's path the alternate, if its port is still there.
func (m *Manager) loadOffered(e *endpoint) {
	if d := m.pathChange(e); m.portFor(d.offered.LocalGID, d.offered.PKey) == m.port(d.offeredPort) && m.port(d.offeredPort) != nil {
		e.Alternate, e.altPort = d.offered, d.offeredPort
	}
}

func sendAPR(m *Manager, e *endpoint, in *arguments) error {
	if err := checkPrivate(mad.AttrAPR, in.private); err != nil {
		return err
	}
	m.sampleTurnaround(e)
	if in.status == mad.APLoaded {
		m.loadOffered(e)
	}
	m.apr(e, in.status, in.private)
	m.enter(e, cm.Established)
	return nil
}

func takeAPR(m *Manager, e *endpoint, in *arguments) error {
	if !e.echoed(&in.datagram.MAD) {
		return duplicate(m, e, in)
	}
	var apr mad.APR
	apr.Decode(&in.datagram.MAD)
	if apr.Status == mad.APLoaded {
		m.loadOffered(e)
	}
	m.endWait(e)
	m.enter(e, cm.Established)
	m.emit(e, cm.EventAltPathReply, &in.datagram.MAD)
	return nil
}

// lapTimedOut leaves the connection as it was.
func lapTimedOut(m *Manager, e *endpoint, _ *arguments) error {
	m.endWait(e)
	m.enter(e, cm.Established)
	m.emit(e, cm.EventTimedOut, nil)
	return nil
}

func migrated(m *Manager, e *endpoint, _ *arguments) error {
	if e.Alternate.IsZero() {
		return cm.ErrState.With("no alternate path is loaded")
	}
	d := m.pathChange(e)
	d.former, d.formerPort = e.Primary, e.port
	e.Primary, e.port = e.Alternate, e.altPort
	e.Alternate, e.altPort = cm.Route{}, 0
	m.watchPrimary(e)
	return nil
}
