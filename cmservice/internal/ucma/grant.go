package ucma

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// granter knows which rules an ID may be given.
type granter struct {
	cm   *cep.Manager
	host Host
	// sources has the address of each class of bound IDs.
	sources []sockaddr
}

// classOf puts the IDs that are bound to one address, and have yet to resolve, in one class.
func (gr *granter) classOf(i *id) podqueue.Class {
	if i.state == idle {
		return podqueue.NewID
	}
	if i.state != addrBound || i.src.family == unix.AF_IB {
		return podqueue.NoClass
	}
	const first, room = podqueue.NewID + 1, int(podqueue.MaxClass - podqueue.NewID)
	source := i.src
	source.port = 0
	if !slices.Contains(gr.sources, source) && len(gr.sources) < room {
		gr.sources = append(gr.sources, source)
	}
	if n := slices.Index(gr.sources, source); n >= 0 {
		return first + podqueue.Class(n)
	}
	return podqueue.NoClass
}

// Grant fills in what the space knows of a grant for an ID, and reuses its buffers.
func (s *Space) Grant(number IDNumber, g *podqueue.Grant) {
	i := s.ids.find(number)
	*g = podqueue.Grant{ID: uint32(number), Reported: i.reported, Class: s.granter.classOf(i), Rules: g.Rules[:0], Answers: g.Answers[:0]}
	// A listener's port must be free, for its peers too, once its destruction returns.
	if i.state == idle || i.state == listening || i.state == removed {
		return
	}
	g.Rules = append(g.Rules, destroyRule...)
	if i.state == addrBound {
		g.Rules = append(g.Rules, tosRule...)
		g.Answers, i.hasAnswers = s.queries.appendAnswers(g.Answers, i, []question{addr, gid}), true
		return
	}
	if s.host.Devices().at(i.port) == nil {
		return
	}
	if i.handle != 0 {
		g.Rules = append(g.Rules, disconnectRule...)
	}
	rules, questions := s.granter.nextStep(i)
	if questions == nil {
		return
	}
	g.Rules = append(append(g.Rules, rules...), tosRule...)
	if i.qpType == ucmabi.QPRC {
		g.Rules = append(g.Rules, ackTimeoutRule...)
	}
	g.Answers, i.hasAnswers = s.queries.appendAnswers(g.Answers, i, questions), true
}

// nextStep is what an ID that waits for its program may do, and what librdmacm asks first.
func (gr *granter) nextStep(i *id) (rules []byte, questions []question) {
	switch i.state {
	case addrResolved:
		return routeRules, questionsAfter[ucmabi.AddrResolved]
	case routeResolved:
		if gr.wouldConnect(i) {
			rules = connectRule
		}
		return rules, questionsAfter[ucmabi.RouteResolved]
	case connecting:
		switch gr.cm.State(i.handle) {
		case cm.REQRcvd, cm.MRAREQSent:
			return replyRule, questionsAfter[ucmabi.ConnectRequest]
		case cm.REPRcvd, cm.MRAREPSent:
			return confirmRule, questionsAfter[ucmabi.ConnectResponse]
		default:
		}
	default:
	}
	return nil, nil
}

func (gr *granter) wouldConnect(i *id) bool {
	transport, connected := transports[i.qpType]
	if !connected || i.src.family == unix.AF_IB {
		return false
	}
	if _, err := gr.cm.Prepare(i.path, cm.Path{}, transport); err != nil {
		return false
	}
	return gr.host.WouldConnect(&cep.Admission{Port: i.port, ServiceID: i.service(&i.dst), PeerGID: i.path.RemoteGID, PeerIP: i.dst.ip(), PKey: i.path.PKey})
}

var (
	addr, gid, path = question{ucmabi.Query, ucmabi.QueryAddr}, question{ucmabi.Query, ucmabi.QueryGID}, question{ucmabi.Query, ucmabi.QueryPath}
	toInit          = question{ucmabi.InitQPAttr, ucmabi.StateInit}
	toRTR, toRTS    = question{ucmabi.InitQPAttr, ucmabi.StateRTR}, question{ucmabi.InitQPAttr, ucmabi.StateRTS}

	questionsAfter = [ucmabi.NumEvents][]question{
		ucmabi.AddrResolved:    {addr, gid, toInit},
		ucmabi.RouteResolved:   {path, toInit},
		ucmabi.ConnectRequest:  {addr, gid, path, toInit, toRTR, toRTS},
		ucmabi.ConnectResponse: {toInit, toRTR, toRTS},
	}
)

// GrantWith is Grant for the ID that an event is about, or that it announces.
func (s *Space) GrantWith(w Waiting, g *podqueue.Grant) {
	e := w.event
	if request := s.channels.requestOf(e); request != nil {
		s.Grant(request.number, g)
		return
	}
	s.Grant(e.about.number, g)
	g.Reported += uint32(slices.Index(s.channels.eventsOf[e.about.number], e) + 1)
}
