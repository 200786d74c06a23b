package ucma

import (
	"cmp"
	"math"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// report queues an event, unless the program has not yet claimed the ID by accepting it.
func (s *Space) report(i *id, kind ucmabi.Event, status int32, fill func(*eventBytes)) {
	if i.uid != 0 {
		s.post(i, i, kind, status, fill)
	}
}

func (s *Space) post(about, subject *id, kind ucmabi.Event, status int32, fill func(*eventBytes)) {
	e := &event{about: about}
	le.PutUint64(e.bytes[:], about.uid)
	le.PutUint32(e.bytes[8:], uint32(subject.number))
	le.PutUint32(e.bytes[12:], uint32(kind))
	le.PutUint32(e.bytes[16:], uint32(status))
	if fill != nil {
		fill(&e.bytes)
	}
	s.enqueue(e)
}

// writeEvent queues an event of the program's own. librdmacm reports with one, too,
// that rdma_resolve_addrinfo has finished.
func (s *Space) writeEvent(c *call) unix.Errno {
	const kindAt, statusAt, argumentAt = 8, 12, 16
	kind := ucmabi.Event(c.u32(kindAt))
	switch {
	case kind != ucmabi.User && kind != ucmabi.Internal, c.id.uid == 0:
		return unix.EINVAL
	case s.events >= s.cfg.MaxOwnEvents:
		return unix.ENOMEM
	}
	s.report(c.id, kind, int32(c.u32(statusAt)), func(e *eventBytes) { copy(e[eventParam:], c.in[argumentAt:argumentAt+8]) })
	return 0
}

// Deliver turns an event of cep into what Linux would report, if anything.
func (s *Space) Deliver(ev *cm.Event) {
	if ev.Listener != 0 {
		s.newRequest(ev)
		return
	}
	i := s.withHandle(ev.Endpoint)
	if i == nil {
		return
	}
	s.invalidate(i)
	switch {
	case i.state == listening && ev.Kind == cm.EventPortGone:
		s.detach(i)
		s.save(i)
	case i.state == disconnected && ev.Kind == cm.EventTimeWaitOver:
		s.report(i, ucmabi.TimeWaitExit, 0, nil)
	case i.state == connecting:
		s.progress(i, ev)
	}
}

const timedOut = -int32(unix.ETIMEDOUT)

func (s *Space) progress(i *id, ev *cm.Event) {
	hangUp := func(status int32) {
		i.state = disconnected
		s.report(i, ucmabi.Disconnected, status, nil)
		s.save(i)
	}
	switch {
	case ev.Kind == cm.EventReply:
		// If the kernel's CM carries the connection, it has chosen the PSN.
		if i.psn != ev.Info.ReceivePSN {
			i.psn = ev.Info.ReceivePSN
			s.save(i)
		}
		s.report(i, ucmabi.ConnectResponse, 0, func(e *eventBytes) { e.setConn(replyParam(ev)) })
	case ev.Kind == cm.EventEstablished && !ev.Info.Active:
		s.report(i, ucmabi.Established, 0, nil)
	case ev.MAD.Attr() == mad.AttrREJ:
		r := ev.Rejection()
		s.report(i, ucmabi.Rejected, int32(r.Reason), func(e *eventBytes) { e.setConn(&connParam{Offer: cm.Offer{PrivateData: r.PrivateData}}) })
	case ev.Kind == cm.EventSIDRReply:
		s.resolution(i, ev)
	case ev.Kind == cm.EventTimedOut && (ev.Info.State == cm.DREQSent || ev.Info.State == cm.SimDREQRcvd):
		hangUp(timedOut)
	case ev.Kind == cm.EventTimedOut:
		s.report(i, ucmabi.Unreachable, timedOut, nil)
	case ev.Kind == cm.EventBroken && !ev.Info.State.Connected():
		s.report(i, ucmabi.Unreachable, -int32(unix.EACCES), nil) // only policy breaks a handshake
	case ev.Kind == cm.EventPortGone && !ev.Info.State.Connected() && ev.Info.State != cm.DREQSent:
		s.report(i, ucmabi.Unreachable, -int32(unix.EADDRNOTAVAIL), nil)
	case ev.Kind == cm.EventDisconnectRequest, ev.Kind == cm.EventDisconnectReply, ev.Kind == cm.EventBroken, ev.Kind == cm.EventPortGone:
		hangUp(0)
	case ev.Kind == cm.EventAltPathRequest:
		_ = s.cm.AnswerAlternate(i.handle, mad.APUnsupported, nil) // librdmacm has no word for it
	}
}

// Each side's read depths are the other's, swapped.
func replyParam(ev *cm.Event) *connParam {
	var rep mad.REP
	rep.Decode(&ev.MAD)
	return &connParam{Offer: cm.Offer{QPN: ev.Info.RemoteQPN, PrivateData: ev.PrivateData(), SRQ: rep.SRQ,
		ResponderResources: rep.InitiatorDepth, InitiatorDepth: rep.ResponderResources, FlowControl: rep.FlowControl,
		RNRRetryCount: rep.RNRRetryCount, ECE: cm.ECE{VendorID: rep.VendorID, Options: ev.MAD.Header().AttrMod}}}
}

func (s *Space) resolution(i *id, ev *cm.Event) {
	r := ev.Resolution()
	switch {
	case r.Status != mad.SIDRSuccess:
		s.report(i, ucmabi.Unreachable, int32(r.Status), func(e *eventBytes) { e.setDatagram(&cm.Resolution{PrivateData: r.PrivateData}, nil) })
	case i.qkey != 0 && i.qkey != r.QKey:
		s.report(i, ucmabi.AddrError, -int32(unix.EINVAL), nil)
	default:
		i.qkey = r.QKey
		s.report(i, ucmabi.Established, 0, func(e *eventBytes) { e.setDatagram(&r, &ev.Info.Primary) })
		s.save(i)
	}
}

var passiveTypes = map[mad.Transport]ucmabi.QPType{mad.RC: ucmabi.QPRC, mad.UC: ucmabi.QPUC, mad.XRC: ucmabi.QPXRCTarget, mad.UD: ucmabi.QPUD}

func (s *Space) newRequest(ev *cm.Event) {
	l := s.withHandle(ev.Listener)
	t := passiveTypes[ev.Info.Transport]
	var i *id
	if l != nil && (l.qpType == t || l.qpType == 0) && (l.src.family == unix.AF_IB || ev.Info.Local.IsValid()) {
		i = s.newID(l.channel, l.space, t)
	}
	if i == nil {
		_ = s.cm.Destroy(ev.Endpoint) // which rejects it
		return
	}
	s.attach(i, ev.Endpoint)
	i.state, i.path, i.port = connecting, ev.Info.Primary.Path, s.cm.PortOf(ev.Endpoint)
	i.psn = cmp.Or(ev.Info.ReceivePSN, i.psn) // a datagram request has none
	i.tos, i.tosSet, i.afOnly = l.tos, l.tosSet, l.afOnly
	d, private := s.device(i), ev.PrivateData()
	if d == nil {
		s.destroy(i)
		return
	}
	if l.src.family == unix.AF_IB {
		i.src = ibAddress(i.path.LocalGID, i.path.PKey, ev.Info.ServiceID)
		i.dst = ibAddress(i.path.RemoteGID, i.path.PKey, 0)
	} else {
		i.src, i.dst, private = fromAddrPort(ev.Info.Local), fromAddrPort(ev.Info.Remote), private[mad.IPHeaderSize:]
		if i.src.family == unix.AF_INET6 && i.src.ip().IsLinkLocalUnicast() {
			i.src.scope, i.dst.scope = uint32(d.IfIndex), uint32(d.IfIndex)
		}
	}
	s.save(i)
	s.post(l, i, ucmabi.ConnectRequest, 0, func(e *eventBytes) {
		if t == ucmabi.QPUD {
			e.setDatagram(&cm.Resolution{PrivateData: private}, nil)
			return
		}
		var req mad.REQ
		req.Decode(&ev.MAD)
		e.setConn(&connParam{retryCount: req.RetryCount, Offer: cm.Offer{QPN: req.QPN, PrivateData: private, SRQ: req.SRQ,
			ResponderResources: req.InitiatorDepth, InitiatorDepth: req.ResponderResources, FlowControl: req.FlowControl,
			RNRRetryCount: req.RNRRetryCount, ECE: cm.ECE{VendorID: req.VendorID, Options: ev.MAD.Header().AttrMod}}})
	})
}

func ibAddress(gid mad.GID, pkey mad.PKey, service mad.ServiceID) sockaddr {
	a := sockaddr{family: unix.AF_IB, address: pack(netip.AddrFrom16(gid)), pkey: pkey, sid: service, port: uint16(service)}
	if service != 0 {
		a.sidMask = math.MaxUint64
	}
	return a
}
