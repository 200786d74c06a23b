package ucma

import (
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// The library queues a command, and tells the program that it has succeeded, if a rule
// from this file says that it will. Each rule must ask at least what its command does.
// BIND and LISTEN have none: a program tells its peer as soon as they return.

// span is some bytes of a command's structure.
type span struct{ at, size int }

func between(at int, least, most uint8) podqueue.Range {
	return podqueue.Range{At: uint16(header + at), Min: least, Max: most}
}

// equals is the conditions that the structure has some bytes at an offset.
func equals(at int, bytes ...byte) (conditions []podqueue.Range) {
	for n, b := range bytes {
		conditions = append(conditions, between(at+n, b, b))
	}
	return conditions
}

// The header's last two fields, as offsets from the structure.
const sizeAt, roomAt = -4, -2

func rule(cmd ucmabi.Command, flags podqueue.RuleFlags, conditions ...podqueue.Range) []byte {
	return podqueue.AppendRule(nil, uint8(cmd), flags, conditions...)
}

func createRule(space mad.PortSpace) []byte {
	return rule(ucmabi.CreateID, podqueue.NewID.Flags(), append(equals(16, byte(space), byte(space>>8)), between(roomAt, 4, math.MaxUint8))...)
}

func destroyRuleFor(class podqueue.Class) []byte {
	return rule(ucmabi.DestroyID, podqueue.Lasting|class.Flags(), between(roomAt, 4, math.MaxUint8))
}

// byteOptionRule is for an option of one byte, any value of which is taken.
func byteOptionRule(class podqueue.Class, name byte) []byte {
	const size, levelAt = 24, 12
	return rule(ucmabi.SetOption, podqueue.KeepsRules|class.Flags(), slices.Concat(equals(sizeAt, size, 0), equals(levelAt, ucmabi.LevelID, 0, 0, 0, name, 0, 0, 0, 1, 0, 0, 0))...)
}

// offerRule is for a command that has a struct rdma_ucm_conn_param at an offset.
func offerRule(cmd ucmabi.Command, at, privateRoom int) []byte {
	return rule(cmd, 0, between(at+privateSizeAt, 0, uint8(privateRoom)), between(at+validAt, 1, math.MaxUint8))
}

const privateSizeAt, validAt = 264, 271

var (
	destroyRule    = destroyRuleFor(podqueue.NoClass)
	disconnectRule = rule(ucmabi.Disconnect, podqueue.Lasting)
	tosRule        = byteOptionRule(podqueue.NoClass, ucmabi.OptionTOS)
	ackTimeoutRule = byteOptionRule(podqueue.NoClass, ucmabi.OptionAckTimeout)
	// The timeout must not be zero.
	routeRules = slices.Concat(rule(ucmabi.ResolveRoute, 0, between(4, 1, math.MaxUint8)), rule(ucmabi.ResolveRoute, 0, between(5, 1, math.MaxUint8)))
	// Only an address of IP has a rule, so the request has an IP header.
	connectRule = offerRule(ucmabi.Connect, 0, mad.AttrREQ.PrivateDataSize()-mad.IPHeaderSize)
	replyRule   = offerRule(ucmabi.Accept, 8, mad.AttrREP.PrivateDataSize())
	confirmRule = rule(ucmabi.Accept, 0, equals(8+validAt, 0)...)
)

// NewIDRules are those that hold for every new ID. Result.Rule adds to them.
func NewIDRules() []byte {
	return slices.Concat(createRule(mad.SpaceTCP), createRule(mad.SpaceUDP), createRule(mad.SpaceIB), createRule(mad.SpaceIPoIB),
		destroyRuleFor(podqueue.NewID), byteOptionRule(podqueue.NewID, ucmabi.OptionTOS))
}

// classOf puts the IDs that are bound to one address, and have yet to resolve, in one class.
func (s *Space) classOf(i *id) podqueue.Class {
	if i.state == idle {
		return podqueue.NewID
	}
	if i.state != addrBound || i.src.family == unix.AF_IB {
		return podqueue.NoClass
	}
	const first, room = podqueue.NewID + 1, int(podqueue.MaxClass - podqueue.NewID)
	source := i.src
	source.port = 0
	if !slices.Contains(s.sources, source) && len(s.sources) < room {
		s.sources = append(s.sources, source)
	}
	if n := slices.Index(s.sources, source); n >= 0 {
		return first + podqueue.Class(n)
	}
	return podqueue.NoClass
}

// addressAt is an address, and where its command has it.
type addressAt struct {
	at int
	*sockaddr
}

// spans leaves out the port, and whatever parseSockaddr ignores.
func (a addressAt) spans() []span {
	family := span{a.at, 2}
	switch a.family {
	case unix.AF_INET:
		return []span{family, {a.at + 4, 4}}
	case unix.AF_INET6:
		return []span{family, {a.at + 24, 4}, {a.at + 8, 16}}
	}
	return []span{family}
}

// allowSameResolve follows a look-up that has started. Until the pod's routes change, so
// will any other of that class between the same addresses, to whichever port. rest must be the same too.
func (c *call) allowSameResolve(cmd ucmabi.Command, class podqueue.Class, src, dst addressAt, rest span) {
	if class == podqueue.NoClass || src.family == unix.AF_IB || dst.family == unix.AF_IB || src.port != 0 {
		return
	}
	conditions := equals(sizeAt, byte(c.size), byte(c.size>>8))
	if src.family != 0 {
		conditions = append(conditions, equals(src.at+2, 0, 0)...)
	}
	for _, part := range slices.Concat([]span{rest}, src.spans(), dst.spans()) {
		conditions = append(conditions, equals(part.at, c.in[part.at:part.at+part.size]...)...)
	}
	// The library then starts with the destination's last byte, which differs soonest.
	slices.Reverse(conditions)
	c.result.Rule = podqueue.AppendRule(c.result.Rule, uint8(cmd), class.Flags(), conditions...)
}

// Grant fills in what the space knows of a grant for an ID, and reuses its buffers.
func (s *Space) Grant(number IDNumber, g *podqueue.Grant) {
	i := s.find(number)
	*g = podqueue.Grant{ID: uint32(number), Reported: i.reported, Class: s.classOf(i), Rules: g.Rules[:0], Answers: g.Answers[:0]}
	// A listener's port must be free, for its peers too, once its destruction returns.
	if i.state == idle || i.state == listening || i.state == removed {
		return
	}
	g.Rules = append(g.Rules, destroyRule...)
	if i.state == addrBound {
		g.Rules = append(g.Rules, tosRule...)
		g.Answers, i.hasPrefetched = s.appendAnswers(g.Answers, i, []question{addr, gid}), true
		return
	}
	if s.device(i) == nil {
		return
	}
	if i.handle != 0 {
		g.Rules = append(g.Rules, disconnectRule...)
	}
	rules, questions := s.nextStep(i)
	if questions == nil {
		return
	}
	g.Rules = append(append(g.Rules, rules...), tosRule...)
	if i.qpType == ucmabi.QPRC {
		g.Rules = append(g.Rules, ackTimeoutRule...)
	}
	g.Answers, i.hasPrefetched = s.appendAnswers(g.Answers, i, questions), true
}

// nextStep is what an ID that waits for its program may do, and what librdmacm asks first.
func (s *Space) nextStep(i *id) (rules []byte, questions []question) {
	switch i.state {
	case addrResolved:
		return routeRules, questionsAfter[ucmabi.AddrResolved]
	case routeResolved:
		if s.wouldConnect(i) {
			rules = connectRule
		}
		return rules, questionsAfter[ucmabi.RouteResolved]
	case connecting:
		switch info, _ := s.cm.Info(i.handle); info.State {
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

func (s *Space) wouldConnect(i *id) bool {
	transport, connected := transports[i.qpType]
	if !connected || i.src.family == unix.AF_IB {
		return false
	}
	if _, err := s.cm.Prepare(i.path, cm.Path{}, transport); err != nil {
		return false
	}
	return s.host.WouldConnect(&cep.Admission{Port: i.port, ServiceID: i.service(&i.dst), PeerGID: i.path.RemoteGID, PeerIP: i.dst.ip(), PKey: i.path.PKey})
}
