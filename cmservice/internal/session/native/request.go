package native

import (
	"cmp"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

const resolveTimeout = 3 * time.Second

func (s *Session) handle(frame []byte) error {
	var r podproto.Request
	c := codec.Reader(frame)
	r.Walk(&c)
	if c.Err() != nil {
		return c.Err()
	}
	s.acknowledge(r.Ack)
	if r.Op == podproto.OpAck {
		return nil
	}
	isNew := int32(r.Seq-s.record.LastSeq) > 0
	if isNew {
		s.record.LastSeq = r.Seq
		s.markUnsaved()
	}
	var outcome podproto.Failure
	switch {
	case r.Op == podproto.OpResolve || r.Op == podproto.OpResolveGID:
		// This runs again after a restart, since its reply may never have been made.
		s.resolve(&r)
	case isNew:
		reply := podproto.Frame{Kind: podproto.Reply, Seq: r.Seq}
		outcome = podproto.FailureOf(s.run(&r, &reply))
		reply.Failure = outcome
		if !r.Quiet {
			s.send(&reply)
		}
	}
	if log := s.server.host.Debug(); log != nil {
		log.Debug("request", zap.Uint32("client", uint32(s.owner)), zap.Stringer("verb", r.Op), zap.Uint32("seq", r.Seq),
			zap.Bool("repeat", !isNew), zap.Error(outcome.Err()))
	}
	return nil
}

func (s *Session) resolve(r *podproto.Request) {
	seq := r.Seq
	answer := func(route resolver.Route, err error) {
		if s.closed {
			return
		}
		err = cmp.Or(err, route.PathErr)
		if err != nil && !errors.Is(err, cm.ErrLimit) {
			err = cm.ErrNoPath.With("%v", err)
		}
		reply := podproto.Frame{Kind: podproto.ReplyRequest, Seq: seq, Source: route.Source}
		if err == nil {
			reply.Request, err = s.server.cm.Prepare(route.Path, cm.Path{}, mad.RC)
		}
		if err == nil {
			reply.Adapter = s.server.host.AdapterOf(route.Port)
		}
		reply.Failure = podproto.FailureOf(err)
		s.send(&reply)
	}
	d := resolver.Destination{From: r.From, To: r.To, GID: r.Op == podproto.OpResolveGID, IfIndex: int(r.IfIndex), Service: r.ServiceID}
	if err := s.server.host.Resolve(d, resolveTimeout, answer); err != nil {
		answer(resolver.Route{}, err)
	}
}

func (s *Session) run(r *podproto.Request, reply *podproto.Frame) (err error) {
	m := s.server.cm
	opens := r.Op == podproto.OpListen || r.Op == podproto.OpConnect || r.Op == podproto.OpQuery
	switch {
	case r.Op == podproto.OpPrepare:
		reply.Kind = podproto.ReplyRequest
		reply.Request, err = m.Prepare(r.Path, r.Alternate, r.Transport)
		return err
	case r.Op == podproto.OpCreate:
		reply.Event.Endpoint, err = m.Create(s.owner, r.Options)
		return err
	case opens && r.Handle == 0:
		return s.createAndRun(r, reply)
	case m.OwnerOf(r.Handle) != s.owner:
		return cm.ErrStaleHandle
	}
	return s.verb(r.Handle, r, reply)
}

func (s *Session) createAndRun(r *podproto.Request, reply *podproto.Frame) error {
	h, err := s.server.cm.Create(s.owner, r.Options)
	if err != nil {
		return err
	}
	reply.Event.Endpoint = h
	err = s.verb(h, r, reply)
	if err != nil {
		_ = s.server.cm.Destroy(h) // it was made a moment ago
	}
	return err
}

func (s *Session) verb(h cm.Handle, r *podproto.Request, reply *podproto.Frame) (err error) {
	m, host := s.server.cm, s.server.host
	switch r.Op {
	case podproto.OpDestroy:
		return m.Destroy(h)
	case podproto.OpOptions:
		return m.SetOptions(h, r.Options)
	case podproto.OpInfo:
		reply.Kind = podproto.ReplyInfo
		reply.Event.Info, err = m.Info(h)
		return err
	case podproto.OpListen:
		return s.server.listen(h, &r.Listening)
	case podproto.OpConnect:
		if err := host.CheckReach(&r.Request); err != nil {
			return err
		}
		return s.server.dial(h, &r.Request, func() error { return m.Connect(h, r.Request, host.Terms(&r.Path)) })
	case podproto.OpQuery:
		return s.server.dial(h, &r.Request, func() error {
			return m.Query(h, cm.Query{ServiceID: r.ServiceID, Path: r.Path, PrivateData: r.PrivateData}, host.Terms(&r.Path))
		})
	case podproto.OpAccept:
		return m.Accept(h, r.Offer, cep.Terms{})
	case podproto.OpEstablish:
		return m.Establish(h)
	case podproto.OpReject:
		return m.Reject(h, cm.Rejection{Reason: mad.RejectReason(r.Code), Info: r.Info, PrivateData: r.PrivateData})
	case podproto.OpMRA:
		return m.MRA(h, mad.Timeout(r.Code), r.PrivateData)
	case podproto.OpHandOff:
		return m.HandOff(h, r.ServiceID)
	case podproto.OpCancel:
		return m.Cancel(h)
	case podproto.OpLoadAlternate:
		return m.LoadAlternate(h, r.Alternate, r.PrivateData)
	case podproto.OpAnswerAlternate:
		return m.AnswerAlternate(h, mad.APStatus(r.Code), r.PrivateData)
	case podproto.OpMigrated:
		return m.Migrated(h)
	case podproto.OpDisconnect:
		return m.Disconnect(h, r.PrivateData)
	case podproto.OpRespond:
		return m.Respond(h, cm.Resolution{Status: mad.SIDRStatus(r.Code), QPN: r.QPN, QKey: r.QKey, ECE: r.ECE, PrivateData: r.PrivateData})
	default:
		return cm.ErrInvalid.With("the agent does not know verb %d", r.Op)
	}
}

type stream struct{ session *Session }

func (s stream) Handle(frame []byte) error { return s.session.handle(frame) }

func (s stream) Owner() cep.Owner { return s.session.owner }

func (s stream) Output() []byte { return s.session.frames.bytes[s.session.frames.written:] }

func (s stream) Wrote(n int) { s.session.frames.written += n }

func (s stream) Close() { s.session.hasOutput = nil }
