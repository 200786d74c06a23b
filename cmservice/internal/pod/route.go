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

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/queued"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// router finds the scope, the source address and the path for a destination.
type router struct {
	cfg      *Config
	turn     *turn
	routes   *resolver.Cache
	queued   *queued.Server
	scopes   *scopeTable
	policies *Policies
	quotas   *quotas
	reporter *reporter
}

// RoutesChanged says that a link, an address or a route of the pod has changed.
type RoutesChanged struct{}

func (RoutesChanged) apply(p *Pod) { p.router.forget() }

// forget takes back, too, what libraries have been told of the outcome of a command.
func (rt *router) forget() {
	rt.routes.Forget()
	rt.queued.Revoke()
}

// Resolved answers one of Ready.LookUps.
type Resolved struct{ *resolver.Result }

func (in Resolved) apply(p *Pod) {
	failure := cmp.Or(in.Err, in.Route.PathErr)
	if p.cfg.debug != nil {
		p.cfg.debug.Debug("resolved", zap.Stringer("to", in.To), zap.Stringer("source", in.Route.Source), zap.Stringer("peer", in.Route.Path.RemoteGID), zap.Error(failure))
	}
	if failure != nil {
		p.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseResolution, Peer: in.To.String(), Reason: failure.Error()})
	}
	if s := p.scopes.find(in.Route.Port); s != nil && in.Classes != nil {
		s.classes[in.Route.Source.Unmap()] = *in.Classes
	}
	p.routes.Finish(p.turn.now, in.Result)
}

// resolve fails at once if there is no route, and else calls done, now or later.
func (rt *router) resolve(d resolver.Destination, timeout time.Duration, done resolver.Callback) error {
	// Only a subnet administrator chooses by service, so RoCE's ports share a route.
	if !slices.ContainsFunc(rt.scopes.devices, func(device ucma.Device) bool { return !device.Ethernet }) {
		d.Service = 0
	}
	if route, ok := rt.routes.Known(rt.turn.now, d); ok {
		done(route, nil)
		return nil
	}
	if err := rt.quotas.checkMemory(); err != nil {
		return err
	}
	key := resolver.KeyFor(d, rt.turn.now, timeout)
	if rt.routes.Has(key) {
		return rt.routes.Wait(key, done)
	}
	return rt.startLookUp(key, done)
}

var errGroup = fmt.Errorf("a multicast address is not one to connect to: %w", unix.EINVAL)

func (rt *router) startLookUp(key resolver.Key, done resolver.Callback) error {
	s, from, hop, err := rt.findSource(key.Destination)
	if err != nil {
		rt.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseResolution, Peer: key.To.String(), Reason: err.Error()})
		return err
	}
	if s == nil {
		err = rt.explainWrongInterface(key.To, hop)
		rt.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseResolution, Peer: key.To.String(), Reason: err.Error()})
		done(resolver.Route{}, err)
		return nil
	}
	route := rt.draftRoute(s, key.Destination, from, hop)
	// A group's address resolves, for a join, but nothing can connect to it.
	if key.To.IsMulticast() {
		route.PathErr = errGroup
		done(route, nil)
		return nil
	}
	if err := rt.routes.Wait(key, done); err != nil {
		return err
	}
	rt.turn.ready.LookUps = append(rt.turn.ready.LookUps, resolver.LookUp{Key: key, Route: route, Link: s.link, From: from, Hop: hop,
		AskKernel: s.link.Ethernet && s.noKernel == nil, HasClass: s.TrafficClass != 0 || s.HasTrafficClass})
	return nil
}

// draftRoute has what the pod's own state says of a route.
func (rt *router) draftRoute(s *scope, d resolver.Destination, from gsi.Address, hop gsi.Hop) resolver.Route {
	to := mad.GIDFromIP(d.To)
	route := resolver.Route{Port: s.id, Source: from.IP, Path: cm.Path{LocalGID: from.GID, RemoteGID: to, PKey: s.link.Granted,
		MTU: s.link.InterfaceOf(from.IP).MTU, HopLimit: s.hopLimit(hop, d.To), TrafficClass: s.TrafficClass, PacketLife: gsi.DefaultPacketLife}}
	if d.GID {
		route.Source = netip.AddrFrom16(from.GID)
	} else if d.To.Is4In6() {
		route.Source = netip.AddrFrom16(from.IP.As16())
	}
	rules := rt.policies.rulesOf(s)
	if s.link.Ethernet && rules.GrantsDefault(to) {
		route.Path.PKey = mad.DefaultPKey
	}
	if !s.link.Ethernet && !d.GID && hop.Local {
		route.Path.RemoteGID = from.GID
	}
	return route
}

// findSource picks the scope and the address that a destination is reached from.
// The scope is nil if the route leaves through an interface without RDMA.
func (rt *router) findSource(d resolver.Destination) (s *scope, from gsi.Address, hop gsi.Hop, err error) {
	if !d.To.IsValid() || (d.GID && d.To.IsMulticast()) {
		return nil, from, hop, fmt.Errorf("%v is not an address to connect to: %w", d.To, unix.EINVAL)
	}
	if d.GID {
		to := mad.GIDFromIP(d.To)
		s, from = rt.scopes.findAddress(func(_ *scope, a gsi.Address) bool {
			if d.From.IsValid() {
				return a.GID == d.From.As16()
			}
			const prefixSize = 8
			return [prefixSize]byte(a.GID[:]) == [prefixSize]byte(to[:])
		})
		return s, from, gsi.Hop{Local: true}, nil
	}
	// As in the kernel's CM, a source address chooses its interface.
	source, ifIndex := d.From.Unmap(), d.IfIndex
	bound, _ := rt.scopes.findAddress(func(_ *scope, a gsi.Address) bool { return source.IsValid() && a.IP == source })
	if bound != nil && ifIndex == 0 {
		ifIndex = bound.link.InterfaceOf(source).IfIndex
	}
	hop, err = rt.cfg.Routes.FindHop(source, d.To.Unmap(), ifIndex)
	if err != nil {
		if source.IsValid() && ifIndex == 0 && !rt.isLocal(source) {
			err = fmt.Errorf("the source, %v, is not an address of the pod: %w", source, unix.EADDRNOTAVAIL)
		}
		return nil, from, hop, err
	}
	s, from = rt.scopes.findAddress(func(s *scope, a gsi.Address) bool {
		// On IPv6 a chosen source does not confine the route, and the kernel sends from its port all the same.
		isChosen := s == bound && s.link.Transport == gsi.Umad
		return a.IP == hop.Source && (hop.Local || isChosen || s.link.InterfaceOf(a.IP).IfIndex == hop.IfIndex)
	})
	return s, from, hop, nil
}

// isLocal reports whether any interface of the pod has an address.
func (rt *router) isLocal(ip netip.Addr) bool {
	hop, err := rt.cfg.Routes.FindHop(netip.Addr{}, ip, 0)
	return err == nil && hop.Local
}

// explainWrongInterface is for the commonest mistake: dialling the cluster network's address.
func (rt *router) explainWrongInterface(to netip.Addr, hop gsi.Hop) error {
	var have []string
	problem := "which has no RDMA"
	for _, s := range rt.scopes.all {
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
		to, rt.cfg.Routes.InterfaceName(hop.IfIndex), problem, cmp.Or(strings.Join(have, ", "), "none"), unix.ENODEV)
}

// doubt follows a request that got no answer. What we knew of the way to its peer may be why.
func (rt *router) doubt(ended *cep.Snapshot) {
	s := rt.scopes.linked(ended.Port)
	if s == nil {
		return
	}
	rt.routes.Forget()
	stale := StalePath{ended.Port, ended.Info.Primary.RemoteGID}
	if !s.link.Ethernet && !slices.Contains(rt.turn.ready.StalePaths, stale) {
		rt.turn.ready.StalePaths = append(rt.turn.ready.StalePaths, stale)
	}
}
