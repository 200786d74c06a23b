package ucma

import (
	"cmp"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// connector takes an ID through its connection: the program's commands go to cep, and cep's events come back.
type connector struct {
	cm       *cep.Manager
	host     Host
	ids      *idTable
	channels *channelTable
}

// offerOf cuts each value to the range that the wire has for it, as Linux does.
func offerOf(p *ucmabi.ConnParam, ece cm.ECE) cm.Offer {
	return cm.Offer{QPN: p.QPN & mad.MaxQPN, PrivateData: p.Private[:p.PrivateSize], SRQ: p.SRQ.IsSet(),
		ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth, FlowControl: p.FlowControl&1 != 0,
		RNRRetryCount: min(p.RNRRetryCount, maxRetryCount), ECE: ece}
}

const maxRetryCount = 7

func (cn *connector) connect(c *call) unix.Errno {
	i, args := c.id, argsOf[ucmabi.ConnectArgs](c)
	p := offerOf(&args.Param, args.ECE)
	if !args.Param.Valid.IsSet() || i.state != routeResolved {
		return unix.EINVAL
	}
	if i.src.family != unix.AF_IB {
		header := mad.IPHeader{Source: netip.AddrPortFrom(i.src.ip(), i.src.port), Destination: i.dst.ip()}
		p.PrivateData = append(header.Append(make([]byte, 0, mad.Size)), p.PrivateData...)
	}
	terms := cn.host.Terms(&i.path)
	terms.Linux, p.StartingPSN = true, i.psn
	errno := cn.ids.open(i, func(h cm.Handle) error {
		if i.qpType == ucmabi.QPUD {
			return cn.cm.Query(h, cm.Query{ServiceID: i.service(&i.dst), Path: i.path, PrivateData: p.PrivateData}, terms)
		}
		transport, ok := transports[i.qpType]
		if !ok {
			return unix.EINVAL
		}
		return cn.cm.Connect(h, cm.Request{Offer: p, ServiceID: i.service(&i.dst), Transport: transport, Path: i.path,
			RetryCount: min(args.Param.RetryCount, maxRetryCount)}, terms)
	})
	if errno == 0 {
		i.state = connecting
	}
	return errno
}

func (cn *connector) accept(c *call) unix.Errno {
	i, args := c.id, argsOf[ucmabi.AcceptArgs](c)
	p, hasOffer := offerOf(&args.Param, args.ECE), args.Param.Valid.IsSet()
	if i.state != connecting {
		return unix.EINVAL
	}
	info, _ := cn.cm.Info(i.handle)
	var err error
	switch {
	case i.qpType == ucmabi.QPUD:
		if i.src.family == unix.AF_IB {
			i.qkey = cmp.Or(i.qkey, args.Param.QKey)
		}
		err = cn.cm.Respond(i.handle, cm.Resolution{QPN: p.QPN, QKey: i.effectiveQKey(), ECE: p.ECE, PrivateData: p.PrivateData})
	case hasOffer == info.Active:
		// Parameters mean a REP, and none an RTU.
		err = unix.EINVAL
	case hasOffer:
		p.StartingPSN = i.psn
		err = cn.cm.Accept(i.handle, p, cep.Terms{Linux: true})
	default:
		err = cn.cm.Accept(i.handle, cm.Offer{}, cep.Terms{Linux: true})
	}
	if err != nil {
		_ = cn.refuse(i, mad.RejectConsumer, nil) // as Linux does, in whatever state
		return errnoOf(err)
	}
	if hasOffer {
		i.uid = args.User
	}
	return 0
}

func (cn *connector) reject(c *call) unix.Errno {
	args := argsOf[ucmabi.RejectArgs](c)
	reason := cmp.Or(mad.RejectReason(args.Reason), mad.RejectConsumer)
	if reason != mad.RejectConsumer && reason != mad.RejectVendorOptionAbsent {
		return unix.EINVAL
	}
	return errnoOf(cn.refuse(c.id, reason, args.Private[:args.PrivateSize]))
}

func (cn *connector) refuse(i *id, reason mad.RejectReason, private []byte) error {
	switch info, _ := cn.cm.Info(i.handle); {
	case i.qpType == ucmabi.QPUD:
		return cn.cm.Respond(i.handle, cm.Resolution{Status: mad.SIDRRejected, PrivateData: private})
	case info.State == cm.REQSent || info.State == cm.REPWait:
		return cn.cm.Cancel(i.handle)
	default:
		return cn.cm.Reject(i.handle, cm.Rejection{Reason: reason, PrivateData: private})
	}
}

func (cn *connector) disconnect(c *call) unix.Errno {
	if c.id.handle == 0 {
		return unix.EINVAL
	}
	_ = cn.cm.Disconnect(c.id.handle, nil) // Linux succeeds in every state
	return 0
}

func (cn *connector) notify(c *call) unix.Errno {
	if argsOf[ucmabi.Order](c).Argument != ucmabi.CommunicationEstablished {
		return unix.EINVAL
	}
	if info, _ := cn.cm.Info(c.id.handle); info.State.Connected() {
		return unix.EISCONN
	}
	return errnoOf(cn.cm.Establish(c.id.handle))
}

const timedOut = -int32(unix.ETIMEDOUT)

func (cn *connector) progress(i *id, ev *cm.Event) {
	hangUp := func(status int32) {
		i.state = disconnected
		cn.channels.report(i, ucmabi.Disconnected, status, nil)
		cn.ids.save(i)
	}
	switch {
	case ev.Kind == cm.EventReply:
		// If the kernel's CM carries the connection, it has chosen the PSN.
		if i.psn != ev.Info.ReceivePSN {
			i.psn = ev.Info.ReceivePSN
			cn.ids.save(i)
		}
		cn.channels.report(i, ucmabi.ConnectResponse, 0, func(e *ucmabi.EventResponse) { setOffer(e, replyOffer(ev), 0) })
	case ev.Kind == cm.EventEstablished && !ev.Info.Active:
		cn.channels.report(i, ucmabi.Established, 0, nil)
	case ev.MAD.Attr() == mad.AttrREJ:
		r := ev.Rejection()
		cn.channels.report(i, ucmabi.Rejected, int32(r.Reason), func(e *ucmabi.EventResponse) {
			setOffer(e, &cm.Offer{PrivateData: r.PrivateData}, 0)
		})
	case ev.Kind == cm.EventSIDRReply:
		cn.resolution(i, ev)
	case ev.Kind == cm.EventTimedOut && (ev.Info.State == cm.DREQSent || ev.Info.State == cm.SimDREQRcvd):
		hangUp(timedOut)
	case ev.Kind == cm.EventTimedOut:
		cn.channels.report(i, ucmabi.Unreachable, timedOut, nil)
	case ev.Kind == cm.EventBroken && !ev.Info.State.Connected():
		cn.channels.report(i, ucmabi.Unreachable, -int32(unix.EACCES), nil) // only policy breaks a handshake
	case ev.Kind == cm.EventPortGone && !ev.Info.State.Connected() && ev.Info.State != cm.DREQSent:
		cn.channels.report(i, ucmabi.Unreachable, -int32(unix.EADDRNOTAVAIL), nil)
	case ev.Kind == cm.EventDisconnectRequest, ev.Kind == cm.EventDisconnectReply, ev.Kind == cm.EventBroken, ev.Kind == cm.EventPortGone:
		hangUp(0)
	case ev.Kind == cm.EventAltPathRequest:
		_ = cn.cm.AnswerAlternate(i.handle, mad.APUnsupported, nil) // librdmacm has no word for it
	}
}

// Each side's read depths are the other's, swapped.
func replyOffer(ev *cm.Event) *cm.Offer {
	var rep mad.REP
	rep.Decode(&ev.MAD)
	return &cm.Offer{QPN: ev.Info.RemoteQPN, PrivateData: ev.PrivateData(), SRQ: rep.SRQ,
		ResponderResources: rep.InitiatorDepth, InitiatorDepth: rep.ResponderResources, FlowControl: rep.FlowControl,
		RNRRetryCount: rep.RNRRetryCount, ECE: cm.ECE{VendorID: rep.VendorID, Options: ev.MAD.Header().AttrMod}}
}

func (cn *connector) resolution(i *id, ev *cm.Event) {
	r := ev.Resolution()
	switch {
	case r.Status != mad.SIDRSuccess:
		cn.channels.report(i, ucmabi.Unreachable, int32(r.Status), func(e *ucmabi.EventResponse) { setDatagram(e, &cm.Resolution{PrivateData: r.PrivateData}, nil) })
	case i.qkey != 0 && i.qkey != r.QKey:
		cn.channels.report(i, ucmabi.AddrError, -int32(unix.EINVAL), nil)
	default:
		i.qkey = r.QKey
		cn.channels.report(i, ucmabi.Established, 0, func(e *ucmabi.EventResponse) { setDatagram(e, &r, &ev.Info.Primary) })
		cn.ids.save(i)
	}
}
