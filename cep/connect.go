package cep

import (
	"cmp"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Prepare fills in a request's defaults for a path.
func (m *Manager) Prepare(path, alternate cm.Path, t mad.Transport) (cm.Request, error) {
	r := cm.Request{Path: path, Alternate: alternate, Transport: t}
	p, _, err := m.checkPaths(&r)
	if err != nil {
		return r, err
	}
	r.StartingPSN = mad.PSN(m.rand.Uint64()) & mad.MaxPSN
	r.RetryCount, r.RNRRetryCount = 7, 7
	if t.Reliable() {
		r.ResponderResources, r.InitiatorDepth, r.FlowControl = p.MaxResponderResources, p.MaxInitiatorDepth, true
	}
	return r, nil
}

func (m *Manager) checkPath(path *cm.Path) (*port, error) {
	p := m.portFor(path.LocalGID, path.PKey)
	switch {
	case p == nil:
		return nil, cm.ErrNoPort.With("the pod has no port with GID %v", path.LocalGID)
	case path.IsZero() || !p.Ethernet && path.RemoteLID == 0:
		return nil, cm.ErrInvalid.With("the path has no destination")
	case !path.MTU.Valid() || path.MTU > p.MTU:
		return nil, cm.ErrInvalid.With("path MTU code %d is not between 1 and the port's %d", path.MTU, p.MTU)
	case path.PacketLife > maxPeerTimeout:
		return nil, cm.ErrInvalid.With("packet lifetime %d is over %d", path.PacketLife, maxPeerTimeout)
	}
	return p, nil
}

func (m *Manager) checkPaths(r *cm.Request) (primary, alternate *port, err error) {
	if r.Transport != mad.RC && r.Transport != mad.UC && r.Transport != mad.XRC {
		return nil, nil, cm.ErrTransport.With("a connection is RC, UC or XRC, not %v", r.Transport)
	}
	primary, err = m.checkPath(&r.Path)
	if err == nil && !r.Alternate.IsZero() {
		alternate, err = m.checkAlternate(primary, &r.Path, &r.Alternate)
	}
	return primary, alternate, err
}

func checkOffer(attr mad.Attr, o *cm.Offer, p *port, t Terms) error {
	switch {
	case t.Linux:
	case o.QPN > mad.MaxQPN || o.QPN == mad.GSIQPN || o.StartingPSN > mad.MaxPSN:
		return cm.ErrInvalid.With("QP number and PSN have 24 bits, and QP 1 is the CM's own")
	case o.RNRRetryCount > 7:
		return cm.ErrInvalid.With("RNR retry count %d is over 7", o.RNRRetryCount)
	case attr == mad.AttrREQ && (o.ResponderResources > p.MaxResponderResources || o.InitiatorDepth > p.MaxInitiatorDepth):
		return cm.ErrInvalid.With("the adapter allows %d responder resources and an initiator depth of %d",
			p.MaxResponderResources, p.MaxInitiatorDepth)
	}
	return checkPrivate(attr, o.PrivateData)
}

// ackTimeout approximates twice the packet lifetime plus the ACK delay by a
// power of two, rounding as Linux does.
func ackTimeout(ackDelay, packetLife mad.Timeout) mad.Timeout {
	longer, shorter := max(packetLife+1, ackDelay), min(packetLife+1, ackDelay)
	if shorter+1 >= longer {
		longer++
	}
	return min(longer, mad.MaxTimeout)
}

func responseTimeout(response, packetLife mad.Timeout) time.Duration {
	return min(response, maxPeerTimeout).Duration() + 2*packetLife.Duration()
}

// depart checks an outbound request against the policy, and if it may go, ties
// the endpoint to its port and peer.
func (m *Manager) depart(e *endpoint, p *port, r *cm.Request, t Terms) error {
	a := Admission{Port: p.ID, ServiceID: r.ServiceID, PeerGID: r.Path.RemoteGID, PKey: r.Path.PKey,
		Foreign: r.Path.PKey.Partition() != p.PKey.Partition(), Owner: e.owner}
	if h, ok := ipHeader(r.ServiceID, r.PrivateData); ok {
		a.PeerIP = h.Destination
	}
	// An endpoint that is used again leaves one in time-wait for each attempt.
	if m.slots.used > m.cfg.MaxEndpoints {
		return m.room()
	}
	if a.Foreign && (m.cfg.Admit == nil || !p.Ethernet) {
		return cm.ErrNoPort.With("the port with GID %v is in partition %v, not %v", r.Path.LocalGID, p.PKey, a.PKey)
	}
	if m.cfg.Admit != nil {
		if err := m.cfg.Admit(a); err != nil {
			return err
		}
	}
	path := r.Path
	// Membership is the port's to state, not the consumer's.
	if !a.Foreign {
		path.PKey = p.PKey
	}
	path.LocalLID = p.LID
	e.Connection = cm.Connection{ServiceID: r.ServiceID, LocalGUID: p.Adapter, Transport: r.Transport, Active: true,
		Primary: p.route(path, ackTimeout(p.AckDelay, path.PacketLife))}
	e.port, e.version, e.tid = p.ID, cmp.Or(t.Version, p.Version), mad.TID(m.rand.Uint64())
	e.responseTimeout, e.retries = responseTimeout(m.cfg.ResponseTimeout, path.PacketLife), m.cfg.REQRetries
	e.ladder.born = m.now
	e.set(unchecked, t.Linux)
	e.noteAddresses(r.PrivateData)
	m.setPeer(e, p.peerAddress(&path))
	m.assignID(e)
	return nil
}

func pathInfo(r *cm.Route) mad.PathInfo {
	if r.IsZero() {
		return mad.PathInfo{}
	}
	info := mad.PathInfo{LocalLID: r.LocalLID, RemoteLID: r.RemoteLID, LocalGID: r.LocalGID, RemoteGID: r.RemoteGID,
		FlowLabel: r.FlowLabel, Rate: r.Rate, TrafficClass: r.TrafficClass, HopLimit: r.HopLimit, SL: r.SL,
		SubnetLocal: r.HopLimit <= 1, AckTimeout: r.AckTimeout}
	if r.Global && r.LocalLID == 0 {
		info.LocalLID, info.RemoteLID = mad.PermissiveLID, mad.PermissiveLID
	}
	return info
}

func sendREQ(m *Manager, e *endpoint, in *arguments) error {
	r := &in.request
	p, alt, err := m.checkPaths(r)
	if err != nil {
		return err
	}
	if err := checkOffer(mad.AttrREQ, &r.Offer, p, in.terms); err != nil {
		return err
	}
	if r.RetryCount > 7 {
		return cm.ErrInvalid.With("retry count %d is over 7", r.RetryCount)
	}
	if err := m.checkQP(e, p.Adapter, r.QPN, r.NewQP); err != nil && !in.terms.Linux {
		return err
	}
	if alt != nil {
		if err := m.admitAlternate(alt, &r.Alternate, r.ServiceID, false); err != nil {
			return err
		}
	}
	peer := m.peers.byAddress[p.peerAddress(&r.Path)]
	if r.Peer && m.crossing[crossKey{peer, r.ServiceID}] != 0 {
		return cm.ErrServiceInUse.With("a peer connect to %v on %v is under way", r.Path.RemoteGID, r.ServiceID)
	}
	if err := m.depart(e, p, r, in.terms); err != nil {
		return err
	}
	if alt != nil {
		r.Alternate.PKey, r.Alternate.LocalLID, r.Alternate.MTU = e.Primary.PKey, alt.LID, e.Primary.MTU
		e.Alternate, e.altPort = alt.route(r.Alternate, ackTimeout(p.AckDelay, r.Alternate.PacketLife)), alt.ID
	}
	if r.Peer {
		e.set(peerToPeer, true)
		m.crossing[crossKey{e.peer, e.ServiceID}] = e.slot
	}
	m.claimQP(e, r.QPN&mad.MaxQPN)
	e.ReceivePSN, e.RetryCount = m.psn(r.StartingPSN), r.RetryCount
	if r.Transport.Reliable() || in.terms.Linux {
		e.ResponderResources, e.InitiatorDepth = r.ResponderResources, r.InitiatorDepth
	}

	req := mad.REQ{LocalID: e.LocalID, VendorID: r.ECE.VendorID, ServiceID: e.ServiceID, CAGUID: e.LocalGUID,
		QPN: e.LocalQPN, InitiatorDepth: e.InitiatorDepth, FlowControl: r.FlowControl, StartingPSN: e.ReceivePSN,
		RemoteResponseTimeout: m.cfg.ResponseTimeout, LocalResponseTimeout: m.cfg.ResponseTimeout,
		PKey: e.Primary.PKey, MTU: e.Primary.MTU, MaxCMRetries: e.retries,
		Primary: pathInfo(&e.Primary), Alternate: pathInfo(&e.Alternate)}
	req.SetTransport(r.Transport)
	// An XRC initiator only sends, so it has no receiving side to describe.
	if r.Transport != mad.XRC {
		req.ResponderResources, req.SRQ = e.ResponderResources, r.SRQ
		req.RetryCount, req.RNRRetryCount = r.RetryCount, r.RNRRetryCount
	}
	copy(req.PrivateData[:], r.PrivateData)
	var msg mad.MAD
	req.Encode(&msg)
	msg.Stamp(e.version, e.tid, r.ECE.Options)
	m.enter(e, cm.REQSent)
	m.sendRequest(e, &msg, e.retries)
	return nil
}

// psn picks a starting PSN unless the consumer has.
func (m *Manager) psn(chosen mad.PSN) mad.PSN {
	return cmp.Or(chosen, mad.PSN(m.rand.Uint64())) & mad.MaxPSN
}

func takeREP(m *Manager, e *endpoint, in *arguments) error {
	var rep mad.REP
	rep.Decode(&in.datagram.MAD)
	if rep.LocalID == 0 {
		in.port.counters.Drops[DropMalformed]++
		return nil
	}
	if e.Transport == mad.XRC {
		rep.QPN = mad.QPN(rep.EECN)
	}
	m.answered(e)
	e.RemoteID = rep.LocalID
	if old := m.holderOf(e.peer, rep.CAGUID, rep.QPN); old != nil {
		m.breakStale(old)
		msg := e.rej(mad.SubjectREP, cm.Rejection{Reason: mad.RejectStaleConnection})
		m.respond(e, &msg)
		m.end(e, Refused, &msg)
		m.emit(e, cm.EventRejected, &msg)
		return forget(m, e, in)
	}
	m.endWait(e)
	e.RemoteGUID, e.RemoteQPN, e.SendPSN, e.RNRRetryCount = rep.CAGUID, rep.QPN, rep.StartingPSN, rep.RNRRetryCount
	if e.has(unchecked) {
		e.InitiatorDepth = rep.ResponderResources
	}
	e.InitiatorDepth, e.ResponderResources = min(e.InitiatorDepth, rep.ResponderResources), rep.InitiatorDepth
	// The REQ could only guess at the peer's ACK delay.
	e.Primary.AckTimeout = ackTimeout(rep.TargetAckDelay, e.Primary.PacketLife)
	if rep.Failover != mad.FailoverAccepted {
		e.Alternate, e.altPort = cm.Route{}, 0
	} else if !e.Alternate.IsZero() {
		e.Alternate.AckTimeout = ackTimeout(rep.TargetAckDelay, e.Alternate.PacketLife)
	}
	m.takeAgreed(e)
	e.since = m.now
	m.enter(e, cm.REPRcvd)
	m.indexRemote(e)
	m.emit(e, cm.EventReply, &in.datagram.MAD)
	return nil
}

func (e *endpoint) rtu(private []byte) (msg mad.MAD) {
	rtu := mad.RTU{IDPair: e.ids()}
	copy(rtu.PrivateData[:], private)
	rtu.Encode(&msg)
	e.stamp(&msg)
	return msg
}

func sendRTU(m *Manager, e *endpoint, in *arguments) error {
	private := in.request.PrivateData
	if err := checkPrivate(mad.AttrRTU, private); err != nil {
		return err
	}
	m.sampleTurnaround(e)
	msg := e.rtu(private)
	m.sendPlain(e, &msg, private)
	m.established(e, nil)
	return nil
}

// sendPlain sends an answer that can be built again from the endpoint, and so
// is only kept if it has private data.
func (m *Manager) sendPlain(e *endpoint, msg *mad.MAD, private []byte) {
	m.drop(&e.answer)
	if len(private) > 0 {
		m.keep(&e.answer, msg)
	}
	m.send(e, msg)
}

// repeatPlain sends the kept answer if there is one, and else the plain form.
func (m *Manager) repeatPlain(e *endpoint, plain *mad.MAD) {
	m.in.port.counters.Duplicates++
	if e.answer != 0 && m.messages.at(e.answer).Attr() == plain.Attr() {
		plain = m.messages.at(e.answer)
	}
	m.send(e, plain)
}

func repeatRTU(m *Manager, e *endpoint, in *arguments) error {
	if !e.Active {
		in.port.counters.Drops[DropUnexpected]++
		return nil
	}
	msg := e.rtu(nil)
	msg.Stamp(e.version, in.datagram.MAD.Header().TID, 0)
	m.repeatPlain(e, &msg)
	return nil
}

func (m *Manager) established(e *endpoint, cause *mad.MAD) {
	m.endWait(e)
	m.enter(e, cm.Established)
	m.Ready.Setups = append(m.Ready.Setups, time.Duration(m.now-e.ladder.born))
	if e.delegated() {
		m.Ready.DelegatedSetups++
	}
	m.emit(e, cm.EventEstablished, cause)
}

// cross settles a peer-to-peer connect: the higher adapter GUID, then the
// higher QP number, stays active.
func cross(m *Manager, e *endpoint, in *arguments) error {
	req := &in.arrival.req
	if rank := cmp.Or(cmp.Compare(e.LocalGUID, req.CAGUID), cmp.Compare(e.LocalQPN, req.QPN)); rank >= 0 {
		// The peer may have missed our REQ by being late. A tie is our own REQ
		// come back, and answering that would never end.
		if rank > 0 && !e.has(queued) {
			m.send(e, m.messages.at(e.request))
		}
		return nil
	}
	m.endWait(e)
	return takeREQ(m, e, in)
}
