package cmservice

import (
	"cmp"
	"errors"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

func (s *session) sendEvent(ev *cm.Event) {
	f := podproto.Frame{Kind: podproto.Event, Event: *ev}
	if ev.Kind == cm.EventTimedOut {
		for i := range slices.Backward(s.pod.cm.Ready.Ended) {
			if ended := &s.pod.cm.Ready.Ended[i]; ended.Handle == ev.Endpoint {
				f.Detail = s.pod.explain(ended)
				break
			}
		}
	}
	s.send(&f)
}

// request runs one frame of the Verbs dialect.
func (s *session) request(frame []byte) error {
	var r podproto.Request
	c := codec.Reader(frame)
	if r.Walk(&c); c.Err() != nil {
		return c.Err()
	}
	s.acknowledge(r.Ack)
	fresh := int32(r.Seq-s.lastSeq) > 0
	if fresh && r.Op != podproto.OpAck {
		s.lastSeq, s.dirty = r.Seq, true
		s.touch()
	}
	switch {
	case r.Op == podproto.OpResolve || r.Op == podproto.OpResolveGID:
		// This runs again after a restart, since its reply may never have been made.
		s.resolve(&r)
	case fresh && r.Op != podproto.OpAck:
		s.pod.deliver()
		reply := podproto.Frame{Kind: podproto.Reply, Seq: r.Seq}
		if reply.Failure = podproto.FailureOf(s.run(&r, &reply)); !r.Quiet {
			s.send(&reply)
		}
	}
	return nil
}

func (s *session) resolve(r *podproto.Request) {
	seq := r.Seq
	answer := func(route ucma.Route, err error) {
		if err = cmp.Or(err, route.PathErr); err != nil && !errors.Is(err, cm.ErrLimit) {
			err = cm.ErrNoPath.With("%v", err)
		}
		reply := podproto.Frame{Kind: podproto.ReplyRequest, Seq: seq, Source: route.Source}
		if err == nil {
			reply.Request, err = s.pod.cm.Prepare(route.Path, cm.Path{}, mad.RC)
		}
		if err == nil {
			reply.Adapter = s.pod.scope(route.Port).adapter()
		}
		if reply.Failure = podproto.FailureOf(err); !s.closed {
			s.send(&reply)
		}
	}
	d := ucma.Destination{From: r.From, To: r.To, GID: r.Op == podproto.OpResolveGID, IfIndex: int(r.IfIndex), Service: r.ServiceID}
	if err := s.pod.resolve(d, defaultResolveTimeout, answer); err != nil {
		answer(ucma.Route{}, err)
	}
}

func (s *session) run(r *podproto.Request, reply *podproto.Frame) (err error) {
	m, h := s.pod.cm, r.Handle
	switch opens := r.Op == podproto.OpListen || r.Op == podproto.OpConnect || r.Op == podproto.OpQuery; {
	case r.Op == podproto.OpPrepare:
		reply.Kind = podproto.ReplyRequest
		reply.Request, err = m.Prepare(r.Path, r.Alternate, r.Transport)
		return err
	case r.Op == podproto.OpCreate || opens && h == 0:
		if h, err = m.Create(s.owner, r.Options); err == nil && opens {
			if err = s.verb(h, r, reply); err != nil {
				_ = m.Destroy(h) // it was made a moment ago
			}
		}
		reply.Event.Endpoint = h
		return err
	case m.OwnerOf(h) != s.owner:
		return cm.ErrStaleHandle
	}
	return s.verb(h, r, reply)
}

func (s *session) verb(h cm.Handle, r *podproto.Request, reply *podproto.Frame) (err error) {
	m := s.pod.cm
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
		return m.Listen(h, r.Listening)
	case podproto.OpConnect:
		if err := s.pod.checkReach(&r.Request); err != nil {
			return err
		}
		return m.Connect(h, r.Request, s.pod.terms(&r.Path))
	case podproto.OpQuery:
		return m.Query(h, cm.Query{ServiceID: r.ServiceID, Path: r.Path, PrivateData: r.PrivateData}, s.pod.terms(&r.Path))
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
