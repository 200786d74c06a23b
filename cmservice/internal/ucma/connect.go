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

func (i *id) effectiveQKey() mad.QKey { return cmp.Or(i.qkey, i.space.Service(0).QKey()) }

// transports has the types of QP that can connect.
var transports = map[ucmabi.QPType]mad.Transport{ucmabi.QPRC: mad.RC, ucmabi.QPUC: mad.UC, ucmabi.QPXRCInitiator: mad.XRC}

func (s *Space) connect(c *call) unix.Errno {
	i, p := c.id, parseConnParam(c.in[:], c.in[connParamSize+8:])
	if !p.valid || i.state != routeResolved {
		return unix.EINVAL
	}
	if i.src.family != unix.AF_IB {
		header := mad.IPHeader{Source: netip.AddrPortFrom(i.src.ip(), i.src.port), Destination: i.dst.ip()}
		p.PrivateData = append(header.Append(make([]byte, 0, mad.Size)), p.PrivateData...)
	}
	terms := s.host.Terms(&i.path)
	terms.Linux, p.StartingPSN = true, i.psn
	errno := s.open(i, func(h cm.Handle) error {
		if i.qpType == ucmabi.QPUD {
			return s.cm.Query(h, cm.Query{ServiceID: i.service(&i.dst), Path: i.path, PrivateData: p.PrivateData}, terms)
		}
		transport, ok := transports[i.qpType]
		if !ok {
			return unix.EINVAL
		}
		return s.cm.Connect(h, cm.Request{Offer: p.Offer, ServiceID: i.service(&i.dst), Transport: transport, Path: i.path, RetryCount: p.retryCount}, terms)
	})
	if errno == 0 {
		i.state = connecting
	}
	return errno
}

func (s *Space) accept(c *call) unix.Errno {
	i, p := c.id, parseConnParam(c.in[8:], c.in[8+connParamSize+8:])
	if i.state != connecting {
		return unix.EINVAL
	}
	info, _ := s.cm.Info(i.handle)
	var err error
	switch {
	case i.qpType == ucmabi.QPUD:
		if i.src.family == unix.AF_IB {
			i.qkey = cmp.Or(i.qkey, p.qkey)
		}
		err = s.cm.Respond(i.handle, cm.Resolution{QPN: p.QPN, QKey: i.effectiveQKey(), ECE: p.ECE, PrivateData: p.PrivateData})
	case p.valid == info.Active:
		// Parameters mean a REP, and none an RTU.
		err = unix.EINVAL
	case p.valid:
		p.StartingPSN = i.psn
		err = s.cm.Accept(i.handle, p.Offer, cep.Terms{Linux: true})
	default:
		err = s.cm.Accept(i.handle, cm.Offer{}, cep.Terms{Linux: true})
	}
	if err != nil {
		_ = s.refuse(i, mad.RejectConsumer, nil) // as Linux does, in whatever state
		return errnoOf(err)
	}
	if p.valid {
		i.uid = le.Uint64(c.in[:])
	}
	return 0
}

func (s *Space) reject(c *call) unix.Errno {
	reason := cmp.Or(mad.RejectReason(c.in[5]), mad.RejectConsumer)
	if reason != mad.RejectConsumer && reason != mad.RejectVendorOptionAbsent {
		return unix.EINVAL
	}
	return errnoOf(s.refuse(c.id, reason, c.in[8:8+int(c.in[4])]))
}

func (s *Space) refuse(i *id, reason mad.RejectReason, private []byte) error {
	switch info, _ := s.cm.Info(i.handle); {
	case i.qpType == ucmabi.QPUD:
		return s.cm.Respond(i.handle, cm.Resolution{Status: mad.SIDRRejected, PrivateData: private})
	case info.State == cm.REQSent || info.State == cm.REPWait:
		return s.cm.Cancel(i.handle)
	default:
		return s.cm.Reject(i.handle, cm.Rejection{Reason: reason, PrivateData: private})
	}
}

func (s *Space) disconnect(c *call) unix.Errno {
	if c.id.handle == 0 {
		return unix.EINVAL
	}
	_ = s.cm.Disconnect(c.id.handle, nil) // Linux succeeds in every state
	return 0
}

func (s *Space) notify(c *call) unix.Errno {
	if c.u32(4) != ucmabi.CommunicationEstablished {
		return unix.EINVAL
	}
	if info, _ := s.cm.Info(c.id.handle); info.State.Connected() {
		return unix.EISCONN
	}
	return errnoOf(s.cm.Establish(c.id.handle))
}
