package ucma

import (
	"cmp"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func (s *Space) listen(c *call) unix.Errno {
	i := c.id
	if i.state != addrBound {
		if errno := s.binder.bind(i, anyAddress(unix.AF_INET), nil); errno != 0 {
			return errno
		}
	}
	// A listener shares its port with nobody, whatever it allowed until now.
	if errno := s.binder.conflictWithoutReuse(i); errno != 0 {
		return errno
	}
	i.backlog = uint32(max(int32(argsOf[ucmabi.Order](c).Argument), 0))
	// A wildcard listener with no device yet waits for one.
	if errno := s.startListening(i); errno != 0 && errno != unix.ENODEV {
		return errno
	}
	s.binder.rebind(i, func() { i.reuseAddr = false })
	i.state = listening
	s.listeners[i.number] = true
	delete(s.binder.closedListeners, i.service(&i.src))
	s.binder.stopExpecting(i)
	return 0
}

func (s *Space) startListening(i *id) unix.Errno {
	l := cm.Listening{ServiceID: i.service(&i.src), Backlog: i.backlog, DropWhenFull: true, Datagram: i.qpType == ucmabi.QPUD, Notify: true}
	switch {
	case i.src.family == unix.AF_IB && !i.src.wildcard():
		l.LocalGID = i.src.ip().As16()
	case i.src.family == unix.AF_IB:
	case !i.src.wildcard():
		l.LocalIP = i.src.ip()
	case i.afOnly:
		wildcard := anyAddress(i.src.family)
		l.LocalIP = wildcard.ip()
	}
	return s.ids.open(i, func(h cm.Handle) error { return s.cm.Listen(h, l) })
}

// Relisten restarts the listeners whose address has come back, after cep has its port.
func (s *Space) Relisten() {
	for _, number := range slices.Sorted(maps.Keys(s.listeners)) {
		i := s.ids.unpacked[number]
		if i.state == listening && i.handle == 0 && s.startListening(i) == 0 {
			s.ids.save(i)
		}
	}
}

// ExpectsListener reports a service that has no listener, and may be about to get one.
func (s *Space) ExpectsListener(service mad.ServiceID) bool {
	likely := s.binder.closedListeners[service] != 0 || s.binder.chosenPorts[service] != 0 || s.binder.reserved[service] != nil
	return likely && !s.cm.HasListener(service)
}

var passiveTypes = map[mad.Transport]ucmabi.QPType{mad.RC: ucmabi.QPRC, mad.UC: ucmabi.QPUC, mad.XRC: ucmabi.QPXRCTarget, mad.UD: ucmabi.QPUD}

func (s *Space) newRequest(ev *cm.Event) {
	l := s.ids.withHandle(ev.Listener)
	t := passiveTypes[ev.Info.Transport]
	var i *id
	if l != nil && (l.qpType == t || l.qpType == 0) && (l.src.family == unix.AF_IB || ev.Info.Local.IsValid()) {
		i = s.newID(l.channel, l.space, t)
	}
	if i == nil {
		_ = s.cm.Destroy(ev.Endpoint) // which rejects it
		return
	}
	s.ids.attach(i, ev.Endpoint)
	i.state, i.path, i.port = connecting, ev.Info.Primary.Path, s.cm.PortOf(ev.Endpoint)
	i.psn = cmp.Or(ev.Info.ReceivePSN, i.psn) // a datagram request has none
	i.tos, i.tosSet, i.afOnly = l.tos, l.tosSet, l.afOnly
	d, private := s.host.Devices().at(i.port), ev.PrivateData()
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
			i.src.scope = d.ifIndexOf(i.src.ip())
			i.dst.scope = i.src.scope
		}
	}
	s.ids.save(i)
	s.channels.post(l, i, ucmabi.ConnectRequest, 0, func(e *ucmabi.EventResponse) {
		if t == ucmabi.QPUD {
			setDatagram(e, &cm.Resolution{PrivateData: private}, nil)
			return
		}
		var req mad.REQ
		req.Decode(&ev.MAD)
		setOffer(e, &cm.Offer{QPN: req.QPN, PrivateData: private, SRQ: req.SRQ,
			ResponderResources: req.InitiatorDepth, InitiatorDepth: req.ResponderResources, FlowControl: req.FlowControl,
			RNRRetryCount: req.RNRRetryCount, ECE: cm.ECE{VendorID: req.VendorID, Options: ev.MAD.Header().AttrMod}}, req.RetryCount)
	})
}
