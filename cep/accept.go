package cep

import (
	"cmp"
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// arrival is a REQ or SIDR_REQ that no endpoint has yet. A SIDR_REQ fills in
// only the fields of req that it shares.
type arrival struct {
	req       mad.REQ
	sidr      bool
	path, alt cm.Path
	altPort   *port
	peerIP    netip.Addr
	listener  *listener
	// isForeign means that the request is taken in the default partition, which is not its port's.
	isForeign bool
	// admitted is the ID of the endpoint that the request has been given.
	admitted mad.CommID
}

// refusal is why a request gets no endpoint.
type refusal struct {
	reason mad.RejectReason
	drop   DropReason
	// info goes to the peer as additional reject information.
	info string
	err  error
}

func (m *Manager) newRequest(in *arguments, kind input) {
	a := &in.arrival
	*a = arrival{sidr: kind == msgSIDRReq}
	if a.sidr {
		var q mad.SIDRReq
		q.Decode(&in.datagram.MAD)
		a.req.LocalID, a.req.PKey, a.req.ServiceID = q.RequestID, q.PKey, q.ServiceID
		a.path = in.datagram.Path
		a.path.PKey, a.path.MTU = in.port.PKey, in.port.MTU
	} else {
		a.req.Decode(&in.datagram.MAD)
		a.path = reversed(&a.req.Primary, in.port, a.req.MTU)
		a.path.HopLimit = in.port.mirroredHopLimit(a.path.HopLimit, &in.datagram.Path)
	}
	if a.req.LocalID == 0 {
		in.port.counters.Drops[DropMalformed]++
		return
	}
	if no, refused := m.vet(in); refused {
		m.turnAway(in, no)
		return
	}
	if m.turnAwayRepeat(in) {
		return
	}
	if slot := m.crossing[crossKey{in.peer, a.req.ServiceID}]; slot != 0 && !a.sidr &&
		m.slots.at(slot).Primary.LocalGID == a.path.LocalGID && in.datagram.MAD.Version() != Delegated {
		m.force(m.slots.at(slot), msgCrossedREQ)
		return
	}
	a.listener = m.match(a.req.ServiceID, a.sidr, in.port, &a.path, in.datagram.MAD.PrivateData())
	if a.listener == nil {
		m.turnAway(in, refusal{reason: mad.RejectInvalidServiceID, drop: DropNoListener})
		return
	}
	// The listener itself does not change, so this skips step and the journal.
	for _, act := range table[m.slots.at(a.listener.slot).state][kind].do {
		_ = act(m, m.slots.at(a.listener.slot), in)
	}
}

// reversed turns the sender's view of a path into ours.
func reversed(info *mad.PathInfo, p *port, mtu mad.MTU) cm.Path {
	path := cm.Path{LocalGID: info.RemoteGID, RemoteGID: info.LocalGID, FlowLabel: info.FlowLabel, PKey: p.PKey,
		MTU: mtu, Rate: info.Rate, SL: info.SL, TrafficClass: info.TrafficClass, HopLimit: info.HopLimit,
		PacketLife: min(max(info.AckTimeout, 1)-1, maxPeerTimeout)}
	if !p.Ethernet {
		path.LocalLID, path.RemoteLID = p.LID, info.LocalLID
	}
	return path
}

// mirroredHopLimit makes the way back global exactly if the request came with a
// global route header, whatever the request says. Some ports take nothing else.
func (p *port) mirroredHopLimit(stated uint8, arrival *cm.Path) uint8 {
	switch {
	case p.Ethernet:
		return stated
	case arrival.HopLimit == 0:
		return 0
	}
	return max(stated, 1)
}

// vet applies every check that needs no listener.
func (m *Manager) vet(in *arguments) (no refusal, refused bool) {
	a, p, d := &in.arrival, in.port, &in.datagram
	// Across an InfiniBand router the sender cannot know its LID here.
	if a.path.RemoteLID == mad.PermissiveLID {
		a.path.RemoteLID = d.Path.RemoteLID
	}
	h, hasIP := ipHeader(a.req.ServiceID, d.MAD.PrivateData())
	a.peerIP = h.Source.Addr().Unmap()
	a.isForeign = m.hearsInDefault(p, a)
	if a.isForeign {
		a.path.PKey = mad.DefaultPKey
	}
	switch {
	case p.closed:
		return refusal{reason: mad.RejectInvalidServiceID, drop: DropNoListener}, true
	case a.path.LocalGID != d.Path.LocalGID || !p.leadsTo(&a.path, in.from),
		!d.Path.RemoteGID.IsZero() && a.path.RemoteGID != d.Path.RemoteGID,
		hasIP && p.Ethernet && (a.peerIP != d.Path.RemoteGID.IP() || h.Destination.Unmap() != d.Path.LocalGID.IP()):
		return refusal{reason: mad.RejectInvalidGID, drop: DropForgedAddress}, true
	case !p.PKey.Admits(a.req.PKey) && !a.isForeign:
		// To the sender, a service in another partition does not exist.
		return refusal{reason: mad.RejectInvalidServiceID, drop: DropWrongPartition}, true
	}
	if err := m.admitInbound(in, a.req.ServiceID); err != nil {
		return refusal{reason: mad.RejectConsumer, drop: DropPolicy, info: DeniedInfo, err: err}, true
	}
	if a.sidr {
		return no, false
	}
	if t := a.req.Transport(); t == mad.RD || t == mad.ReservedTransport {
		return refusal{reason: mad.RejectInvalidTransport, drop: DropUnsupported}, true
	}
	if !a.req.MTU.Valid() || a.req.MTU > p.MTU {
		return refusal{reason: mad.RejectInvalidMTU, drop: DropUnsupported, info: string(rune(p.MTU << 4))}, true
	}
	if alt := &a.req.Alternate; !alt.LocalGID.IsZero() {
		a.altPort = m.portFor(alt.RemoteGID, p.PKey)
		if !a.altPort.sameAdapterAndPartition(p) {
			return refusal{reason: mad.RejectInvalidAltGID, drop: DropUnsupported}, true
		}
		a.alt = reversed(alt, a.altPort, a.req.MTU)
		if err := m.admitAlternate(a.altPort, &a.alt, a.req.ServiceID, true); err != nil {
			return refusal{reason: mad.RejectInvalidAltGID, drop: DropPolicy, err: err}, true
		}
	}
	if old := m.holderOf(in.peer, a.req.CAGUID, a.req.QPN); old != nil {
		m.breakStale(old)
		return refusal{reason: mad.RejectStaleConnection, drop: DropStale}, true
	}
	return no, false
}

func (m *Manager) hearsInDefault(p *port, a *arrival) bool {
	isOtherPartition := a.req.PKey == mad.DefaultPKey && p.PKey.Partition() != mad.DefaultPKey.Partition()
	return isOtherPartition && p.Ethernet && m.cfg.HearsDefault != nil && m.cfg.HearsDefault(p.ID, a.path.RemoteGID)
}

// DeniedInfo is the additional reject information of a denial by policy.
const DeniedInfo = "denied by policy"

// admission is the request in hand as policy sees it.
func (in *arguments) admission() Admission {
	a := &in.arrival
	return Admission{Inbound: true, Port: in.port.ID, ServiceID: a.req.ServiceID, PeerGID: a.path.RemoteGID, PeerIP: a.peerIP,
		PKey: a.req.PKey, Foreign: a.isForeign}
}

func (m *Manager) admitInbound(in *arguments, service mad.ServiceID) error {
	if m.cfg.Admit == nil {
		return nil
	}
	a := in.admission()
	a.ServiceID = service
	return m.cfg.Admit(a)
}

// turnAway refuses a request and remembers nothing, so a flood costs no memory.
func (m *Manager) turnAway(in *arguments, no refusal) {
	a := &in.arrival
	in.port.counters.Drops[no.drop]++
	e := endpoint{port: in.port.ID, version: in.datagram.MAD.Version(), ladder: ladder{born: m.now},
		Connection: cm.Connection{ServiceID: a.req.ServiceID, RemoteID: a.req.LocalID, RemoteQPN: a.req.QPN,
			RemoteGUID: a.req.CAGUID, Transport: a.req.Transport(), Primary: cm.Route{Path: a.path}}}
	// The record names the real sender and the partition that it asked for.
	e.Primary.PKey = a.req.PKey
	if !in.datagram.Path.RemoteGID.IsZero() {
		e.Primary.RemoteGID = in.datagram.Path.RemoteGID
	}
	if no.drop != DropForgedAddress {
		e.noteAddresses(in.datagram.MAD.PrivateData())
	}
	msg := e.rej(mad.SubjectREQ, cm.Rejection{Reason: no.reason, Info: []byte(no.info)})
	if a.sidr {
		status := mad.SIDRRejected
		if no.reason == mad.RejectInvalidServiceID {
			status = mad.SIDRUnsupported
		}
		e.Transport, msg = mad.UD, e.sidrRep(cm.Resolution{Status: status})
	}
	m.replyTo(&in.datagram, &msg)
	e.ladder.add(m.now, in.datagram.MAD.Attr(), false)
	e.ladder.add(m.now, msg.Attr(), true)
	s := m.end(&e, TurnedAway, &msg)
	s.Drop, s.Err = no.drop, no.err
}

// admitRequest gives a request that matched a listener an endpoint of its own.
func admitRequest(m *Manager, owner *endpoint, in *arguments) error {
	l := in.arrival.listener
	if l.Datagram {
		m.Ready.Queries = append(m.Ready.Queries, Query{in.admission(), in.port.route(in.arrival.path, 0), owner.owner})
	}
	if l.Datagram && !l.Notify {
		e := endpoint{Connection: cm.Connection{ServiceID: l.ServiceID, RemoteID: in.arrival.req.LocalID}}
		msg := e.sidrRep(cm.Resolution{QPN: l.QPN, QKey: l.QKey})
		m.replyTo(&in.datagram, &msg)
		return nil
	}
	if l.full() && l.DropWhenFull {
		in.port.counters.Drops[DropBacklog]++
		return nil
	}
	if l.full() {
		m.turnAway(in, refusal{reason: mad.RejectNoResources, drop: DropBacklog})
		return nil
	}
	if err := m.room(); err != nil {
		m.turnAway(in, refusal{reason: mad.RejectNoResources, drop: DropQuota, err: err})
		return nil //nolint:nilerr // the peer gets the error, as a REJ
	}
	e := m.allocate(0)
	m.joinBacklog(e, l, owner)
	if l.Datagram {
		m.force(e, msgSIDRReq)
	} else {
		m.force(e, msgREQ)
	}
	return nil
}

// arrive ties an endpoint to the request in hand, and offers it to the consumer.
func (m *Manager) arrive(e *endpoint, in *arguments, state cm.State) {
	msg := &in.datagram.MAD
	e.port, e.version, e.tid, e.since = in.port.ID, msg.Version(), msg.Header().TID, m.now
	// The active half of a peer-to-peer connect already has its ID and its peer.
	if e.peer == 0 {
		e.ladder.born = m.now
		m.setPeer(e, in.from)
		m.assignID(e)
	}
	in.arrival.admitted = e.LocalID
	m.takeAgreed(e)
	e.ladder.add(m.now, msg.Attr(), false)
	e.noteAddresses(msg.PrivateData())
	m.keep(&e.request, msg)
	m.enter(e, state)
	m.indexRemote(e)
	m.offer(e)
}

func (m *Manager) offer(e *endpoint) {
	kind := cm.EventRequest
	if e.state == cm.SIDRReqRcvd {
		kind = cm.EventSIDRRequest
	}
	if ev := m.emit(e, kind, m.messages.at(e.request)); ev != nil && e.listener != 0 {
		ev.Listener = m.slots.at(e.listener).handle()
	}
}

func takeREQ(m *Manager, e *endpoint, in *arguments) error {
	a, p := &in.arrival, in.port
	req := &a.req
	e.Connection = cm.Connection{ServiceID: req.ServiceID, LocalGUID: p.Adapter, RemoteGUID: req.CAGUID,
		LocalID: e.LocalID, RemoteID: req.LocalID, LocalQPN: e.LocalQPN, RemoteQPN: req.QPN,
		ReceivePSN: m.psn(0), SendPSN: req.StartingPSN, Transport: req.Transport(),
		ResponderResources: req.InitiatorDepth, InitiatorDepth: req.ResponderResources,
		RetryCount: req.RetryCount, RNRRetryCount: req.RNRRetryCount,
		Primary: p.route(a.path, req.Primary.AckTimeout)}
	e.altPort = 0
	e.set(hadAlternate, a.altPort != nil)
	if a.altPort != nil && !e.has(noFailover) {
		e.Alternate, e.altPort = a.altPort.route(a.alt, req.Alternate.AckTimeout), a.altPort.ID
	}
	e.responseTimeout, e.retries = responseTimeout(req.LocalResponseTimeout, a.path.PacketLife), req.MaxCMRetries
	m.arrive(e, in, cm.REQRcvd)
	return nil
}

func sendREP(m *Manager, e *endpoint, in *arguments) error {
	o, p := &in.request.Offer, m.port(e.port)
	if err := checkOffer(mad.AttrREP, o, p, in.terms); err != nil {
		return err
	}
	qpn := cmp.Or(o.QPN&mad.MaxQPN, e.LocalQPN)
	if err := m.checkQP(e, e.LocalGUID, qpn, o.NewQP); err != nil && !in.terms.Linux {
		return err
	}
	m.sampleTurnaround(e)
	m.endWait(e)
	m.drop(&e.answer)
	e.set(unchecked, in.terms.Linux)
	m.claimQP(e, qpn)
	e.ReceivePSN = cmp.Or(o.StartingPSN, e.ReceivePSN)
	if in.terms.Linux {
		e.ResponderResources, e.InitiatorDepth = o.ResponderResources, o.InitiatorDepth
	} else {
		e.ResponderResources = min(e.ResponderResources, o.ResponderResources, p.MaxResponderResources)
		e.InitiatorDepth = min(e.InitiatorDepth, o.InitiatorDepth, p.MaxInitiatorDepth)
	}
	rep := mad.REP{IDPair: e.ids(), VendorID: o.ECE.VendorID, StartingPSN: e.ReceivePSN, CAGUID: e.LocalGUID,
		ResponderResources: e.ResponderResources, TargetAckDelay: p.AckDelay, RNRRetryCount: o.RNRRetryCount}
	if e.Transport == mad.XRC {
		rep.EECN, rep.SRQ, e.InitiatorDepth = uint32(e.LocalQPN), true, 0
	} else {
		rep.QPN, rep.InitiatorDepth, rep.FlowControl, rep.SRQ = e.LocalQPN, e.InitiatorDepth, o.FlowControl, o.SRQ
	}
	if e.has(noFailover) {
		e.Alternate, e.altPort = cm.Route{}, 0
	}
	if e.has(hadAlternate) && e.Alternate.IsZero() {
		rep.Failover = mad.FailoverUnsupported
	}
	copy(rep.PrivateData[:], o.PrivateData)
	var msg mad.MAD
	rep.Encode(&msg)
	msg.Stamp(e.version, e.tid, o.ECE.Options)
	m.enter(e, cm.REPSent)
	m.sendRequest(e, &msg, min(e.retries, m.cfg.REPRetries))
	return nil
}

func repeatREP(m *Manager, e *endpoint, in *arguments) error {
	in.port.counters.Duplicates++
	m.send(e, m.messages.at(e.request))
	return nil
}

func takeRTU(m *Manager, e *endpoint, in *arguments) error {
	m.answered(e)
	m.established(e, &in.datagram.MAD)
	return nil
}

func establish(m *Manager, e *endpoint, _ *arguments) error {
	m.established(e, nil)
	return nil
}
