package pod

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Routes is the pod's routing table, which answers at once.
type Routes interface {
	// FindHop's source and interface are optional.
	FindHop(from, to netip.Addr, ifIndex int) (gsi.Hop, error)
	InterfaceName(ifIndex int) string
}

// RoutesChanged says that a link, an address or a route of the pod has changed.
type RoutesChanged struct{}

func (RoutesChanged) apply(p *Pod) { p.forgetRoutes() }

// forgetRoutes takes back, too, what libraries have been told of the outcome of a command.
func (p *Pod) forgetRoutes() {
	p.routes.Forget()
	p.queued.Revoke()
}

// Resolved answers one of Ready.LookUps.
type Resolved struct{ *resolver.Result }

func (in Resolved) apply(p *Pod) {
	failure := cmp.Or(in.Err, in.Route.PathErr)
	if p.debug != nil {
		p.debug.Debug("resolved", zap.Stringer("to", in.To), zap.Stringer("source", in.Route.Source), zap.Stringer("peer", in.Route.Path.RemoteGID), zap.Error(failure))
	}
	if failure != nil {
		p.noteFailure(nodeapi.Failure{Cause: nodeapi.CauseResolution, Peer: in.To.String(), Reason: failure.Error()})
	}
	if s := p.scope(in.Route.Port); s != nil && in.Classes != nil {
		s.classes[in.Route.Source.Unmap()] = *in.Classes
	}
	p.routes.Finish(p.now, in.Result)
}

// resolve fails at once if there is no route, and else calls done, now or later.
func (p *Pod) resolve(d resolver.Destination, timeout time.Duration, done resolver.Callback) error {
	// Only a subnet administrator chooses by service, so RoCE's ports share a route.
	if !slices.ContainsFunc(p.devices, func(device ucma.Device) bool { return !device.Ethernet }) {
		d.Service = 0
	}
	if route, ok := p.routes.Known(p.now, d); ok {
		done(route, nil)
		return nil
	}
	if err := p.CheckMemory(); err != nil {
		return err
	}
	key := resolver.KeyFor(d, p.now, timeout)
	if p.routes.Has(key) {
		return p.routes.Wait(key, done)
	}
	return p.startLookUp(key, done)
}

var errGroup = fmt.Errorf("a multicast address is not one to connect to: %w", unix.EINVAL)

func (p *Pod) startLookUp(key resolver.Key, done resolver.Callback) error {
	s, from, hop, err := p.findSource(key.Destination)
	if err != nil {
		p.noteFailure(nodeapi.Failure{Cause: nodeapi.CauseResolution, Peer: key.To.String(), Reason: err.Error()})
		return err
	}
	if s == nil {
		err = p.explainWrongInterface(key.To, hop)
		p.noteFailure(nodeapi.Failure{Cause: nodeapi.CauseResolution, Peer: key.To.String(), Reason: err.Error()})
		done(resolver.Route{}, err)
		return nil
	}
	route := p.draftRoute(s, key.Destination, from, hop)
	// A group's address resolves, for a join, but nothing can connect to it.
	if key.To.IsMulticast() {
		route.PathErr = errGroup
		done(route, nil)
		return nil
	}
	if err := p.routes.Wait(key, done); err != nil {
		return err
	}
	p.ready.LookUps = append(p.ready.LookUps, resolver.LookUp{Key: key, Route: route, Link: s.link, From: from, Hop: hop,
		AskKernel: s.link.Ethernet && s.noKernel == nil, HasClass: s.TrafficClass != 0 || s.HasTrafficClass})
	return nil
}

// draftRoute has what the pod's own state says of a route.
func (p *Pod) draftRoute(s *scope, d resolver.Destination, from gsi.Address, hop gsi.Hop) resolver.Route {
	to := mad.GIDFromIP(d.To)
	route := resolver.Route{Port: s.id, Source: from.IP, Path: cm.Path{LocalGID: from.GID, RemoteGID: to, PKey: s.link.Granted,
		MTU: s.link.InterfaceOf(from.IP).MTU, HopLimit: s.hopLimit(hop, d.To), TrafficClass: s.TrafficClass, PacketLife: gsi.DefaultPacketLife}}
	if d.GID {
		route.Source = netip.AddrFrom16(from.GID)
	} else if d.To.Is4In6() {
		route.Source = netip.AddrFrom16(from.IP.As16())
	}
	if s.link.Ethernet && p.grantsDefault(s, to) {
		route.Path.PKey = mad.DefaultPKey
	}
	if !s.link.Ethernet && !d.GID && hop.Local {
		route.Path.RemoteGID = from.GID
	}
	return route
}

// hopLimit is what the kernel will give the QP, which takes it from the route.
func (s *scope) hopLimit(hop gsi.Hop, to netip.Addr) uint8 {
	if to.Unmap().Is4() {
		return cmp.Or(hop.HopLimit, s.HopLimit, s.link.HopLimit4)
	}
	return cmp.Or(hop.HopLimit, s.HopLimit, s.link.HopLimit6)
}

// findAddress gives the first of the pod's RDMA addresses that matches, with its scope.
func (p *Pod) findAddress(match func(*scope, gsi.Address) bool) (*scope, gsi.Address) {
	for _, s := range p.scopes {
		if !s.takesConnections() {
			continue
		}
		for _, a := range s.link.Addresses {
			if match(s, a) {
				return s, a
			}
		}
	}
	return nil, gsi.Address{}
}

// findSource picks the scope and the address that a destination is reached from.
// The scope is nil if the route leaves through an interface without RDMA.
func (p *Pod) findSource(d resolver.Destination) (s *scope, from gsi.Address, hop gsi.Hop, err error) {
	if !d.To.IsValid() || d.GID && d.To.IsMulticast() {
		return nil, from, hop, fmt.Errorf("%v is not an address to connect to: %w", d.To, unix.EINVAL)
	}
	if d.GID {
		to := mad.GIDFromIP(d.To)
		s, from = p.findAddress(func(_ *scope, a gsi.Address) bool {
			return d.From.IsValid() && a.GID == d.From.As16() || !d.From.IsValid() && [8]byte(a.GID[:]) == [8]byte(to[:])
		})
		return s, from, gsi.Hop{Local: true}, nil
	}
	// As in the kernel's CM, a source address chooses its interface.
	source, ifIndex := d.From.Unmap(), d.IfIndex
	bound, _ := p.findAddress(func(_ *scope, a gsi.Address) bool { return source.IsValid() && a.IP == source })
	if bound != nil && ifIndex == 0 {
		ifIndex = bound.link.InterfaceOf(source).IfIndex
	}
	hop, err = p.cfg.Routes.FindHop(source, d.To.Unmap(), ifIndex)
	if err != nil {
		if source.IsValid() && ifIndex == 0 && !p.isLocal(source) {
			err = fmt.Errorf("the source, %v, is not an address of the pod: %w", source, unix.EADDRNOTAVAIL)
		}
		return nil, from, hop, err
	}
	s, from = p.findAddress(func(s *scope, a gsi.Address) bool {
		return a.IP == hop.Source && (hop.Local || s.link.InterfaceOf(a.IP).IfIndex == hop.IfIndex)
	})
	return s, from, hop, nil
}

// isLocal reports whether any interface of the pod has an address.
func (p *Pod) isLocal(ip netip.Addr) bool {
	hop, err := p.cfg.Routes.FindHop(netip.Addr{}, ip, 0)
	return err == nil && hop.Local
}

// explainWrongInterface is for the commonest mistake: dialling the cluster network's address.
func (p *Pod) explainWrongInterface(to netip.Addr, hop gsi.Hop) error {
	var have []string
	problem := "which has no RDMA"
	for _, s := range p.scopes {
		if !s.takesConnections() {
			continue
		}
		if s.link.IfIndex == hop.IfIndex {
			problem = fmt.Sprintf("where its source address, %v, has no GID", hop.Source)
		}
		for _, a := range s.link.Addresses {
			if !a.GID.IP().IsLinkLocalUnicast() || !s.link.Ethernet {
				have = append(have, fmt.Sprintf("%v on %s", cmp.Or(a.IP, a.GID.IP()), s.link.InterfaceOf(a.IP).IfName))
			}
		}
	}
	return fmt.Errorf("the route to %v leaves through %s, %s; the pod's RDMA addresses are %s: %w",
		to, p.cfg.Routes.InterfaceName(hop.IfIndex), problem, cmp.Or(strings.Join(have, ", "), "none"), unix.ENODEV)
}
