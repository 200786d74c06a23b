package pod

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Surveyed is what a look at a scope's link has found.
type Surveyed struct {
	Port cep.PortID
	fabric.Survey
}

func (in Surveyed) apply(p *Pod) {
	s := p.scopes.find(in.Port)
	if s == nil || s.state == draining {
		return
	}
	if p.cfg.debug != nil {
		p.cfg.debug.Debug("link", zap.String("interface", s.IfName), zap.Reflect("found", in.Link), zap.Error(in.Err))
	}
	switch {
	case errors.Is(in.Err, gsi.ErrNotReady) && s.link != nil:
		p.suspend(s)
		p.setProblem(s, in.Err)
	case in.IsLoss():
		p.takeDown(s)
		p.setProblem(s, in.Err)
	case in.Err != nil && s.state == serving:
		// Failing to look is no reason to end connections.
		p.cfg.Log.Warn("cannot look at the link just now", zap.String("interface", s.IfName), zap.Error(in.Err))
	case in.Err != nil:
		s.noKernel = in.NoKernel
		p.carrier.SetPort(s.ways())
		p.setProblem(s, in.Err)
	default:
		p.takeFromFarther(s, in.Link)
		p.followLink(s, &in)
		p.followQP1(s, in.QP1Failed)
	}
}

// suspend closes the ports of a scope that has lost its partition, whose index may be another's by now.
// As under the kernel's CM, its listeners and connections stay: the loss is often only for a moment.
func (p *Pod) suspend(s *scope) {
	if s.state == serving {
		s.state = suspended
		p.router.forget()
		p.turn.ready.Links = append(p.turn.ready.Links, LinkChange{Port: s.id})
	}
}

// followQP1 ends no connection: those need QP 1 only to end.
func (p *Pod) followQP1(s *scope, failed bool) {
	if failed && !s.qp1Failed {
		p.cfg.Log.Error(s.explainQP1(), zap.String("interface", s.IfName))
		p.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseQPError, Interface: s.IfName, PKey: s.PKey, Reason: s.explainQP1()})
	}
	s.qp1Failed = failed
}

func (p *Pod) setProblem(s *scope, problem error) {
	if problem != nil && fmt.Sprint(s.problem) != problem.Error() {
		p.cfg.Log.Warn("scope out of service", zap.String("interface", s.IfName), zap.Error(problem))
	}
	s.problem = problem
}

// followLink brings a scope into line with its link.
func (p *Pod) followLink(s *scope, found *Surveyed) {
	link := p.scopes.leaveToNearer(s, found.Link)
	s.PKey = link.PKey
	if fabric.SameDevice(s.link, link) {
		lost := s.lostWith(link)
		sameKernel := fmt.Sprint(s.noKernel) == fmt.Sprint(found.NoKernel) && s.besideIWARP == found.BesideIWARP
		unchanged := reflect.DeepEqual(s.link, link) && slices.Equal(s.lost, lost) && sameKernel
		if unchanged && s.state == serving {
			return
		}
		s.lost = lost
	} else {
		p.takeDown(s)
		s.limits, s.state = found.Limits, suspended
	}
	s.link, s.noKernel, s.besideIWARP = link, found.NoKernel, found.BesideIWARP
	maps.DeleteFunc(s.classes, func(ip netip.Addr, _ qos.Classes) bool {
		return !slices.ContainsFunc(link.Addresses, func(a gsi.Address) bool { return a.IP == ip })
	})
	p.usePort(s)
	if s.link != nil {
		p.turn.ready.Links = append(p.turn.ready.Links, LinkChange{Port: s.id, Link: link})
		p.scopes.save(s)
	}
}

// usePort gives ucma and cep the scope's link.
func (p *Pod) usePort(s *scope) {
	p.followDevices()
	if err := p.cm.SetPort(s.port()); err != nil {
		p.takeDown(s)
		p.setProblem(s, err)
		return
	}
	// The listeners that the change has ended must hear so before they start again.
	p.sessions.deliverEvents()
	p.ids.Relisten()
	if !s.link.Ethernet && !p.published.isOn() {
		p.published.catchUp()
	}
}

// PortsOpened answers a LinkChange.
type PortsOpened struct {
	Port cep.PortID
	// Standard means that the port has the standard CM class.
	Standard bool
	Err      error
}

func (in PortsOpened) apply(p *Pod) {
	s := p.scopes.find(in.Port)
	if s == nil || !s.takesConnections() {
		return
	}
	p.setProblem(s, in.Err)
	if in.Err != nil {
		s.state = suspended
		return
	}
	s.state, s.standard = serving, in.Standard
	p.scopes.save(s)
	p.carrier.SetPort(s.ways())
	p.carrier.PortOpened(s.id)
}

// takeDown ends a scope's connections; its consumers hear "port gone".
func (p *Pod) takeDown(s *scope) {
	if s.link == nil {
		return
	}
	s.state = draining
	p.followDevices()
	s.retired.Add(p.cm.Counters(s.id))
	p.cm.RemovePort(s.id)
	// The last DREQs need the link for their addresses.
	p.passOnAll()
	s.lastLink = s.link
	s.state, s.link, s.lost, s.standard = down, nil, nil, true
	p.carrier.SetPort(s.ways())
	p.turn.ready.Links = append(p.turn.ready.Links, LinkChange{Port: s.id})
	p.scopes.save(s)
}

// Link is a scope's link, or nil.
func (p *Pod) Link(port cep.PortID) *gsi.Link {
	if s := p.scopes.find(port); s != nil {
		return s.link
	}
	return nil
}

// Problem says why a scope is out of service, or is nil.
func (p *Pod) Problem(port cep.PortID) error {
	if s := p.scopes.find(port); s != nil {
		return s.problem
	}
	return nil
}

// followDevices tells librdmacm's side and the carrier what the pod has now. They must hear before cep does.
func (p *Pod) followDevices() {
	p.scopes.devices = nil
	for _, s := range p.scopes.all {
		if l := s.link; s.takesConnections() {
			p.scopes.devices = append(p.scopes.devices, ucma.Device{Port: s.id, Adapter: l.Adapter, Index: l.DeviceIndex, IfIndex: l.IfIndex, Others: l.Others,
				PortNum: l.PortNum, PKey: l.Granted, PKeyIndex: l.PKeyIndex, Ethernet: l.Ethernet, Addresses: s.addresses()})
		}
	}
	for _, s := range p.scopes.all {
		p.carrier.SetPort(s.ways())
	}
	p.router.forget()
	p.ids.Review()
	p.turn.ready.HasNewPlan = true
}

func (p *Pod) removeScope(s *scope) {
	p.takeDown(s)
	p.scopes.retired.Add(&s.retired)
	p.scopes.removed = append(p.scopes.removed, s)
	p.scopes.all = slices.DeleteFunc(slices.Clone(p.scopes.all), func(other *scope) bool { return other == s })
	p.carrier.RemovePort(s.id)
	p.turn.ready.HasNewPlan = true
	p.turn.Store(journal.Scope, uint64(s.id), nil)
	p.turn.ready.Links = append(p.turn.ready.Links, LinkChange{Port: s.id, Removed: true})
	p.cfg.Log.Info("detached", zap.String("interface", s.IfName))
}
