package cmservice

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

const (
	routeKnownFor = 30 * time.Second
	// One pod's limits: routes remembered, look-ups running, look-ups waiting, and their askers.
	maxRoutes, maxLookUps, maxWaiting, maxAskers = 1 << 14, 64, 4096, 1 << 16
	defaultResolveTimeout                        = 3 * time.Second
)

type knownRoute struct {
	ucma.Route
	until cep.Time
}

// routes turns a pod's destinations into paths, and remembers them.
type routes struct {
	netlink *netlink.Handle
	known   map[ucma.Destination]knownRoute
	asking  map[ucma.Destination][]func(ucma.Route, error)
	askers  int
	running chan struct{}
	epoch   int
}

func (r *routes) forget() {
	r.known = nil
	r.epoch++
}

// resolve fails at once if there is no route, and else calls done, now or later.
func (p *pod) resolve(d ucma.Destination, timeout time.Duration, done func(ucma.Route, error)) error {
	r := &p.routes
	// Only a subnet administrator chooses by service, so RoCE's ports share a route.
	if !slices.ContainsFunc(p.devices, func(device ucma.Device) bool { return !device.Ethernet }) {
		d.Service = 0
	}
	if k := r.known[d]; p.agent.now < k.until {
		done(k.Route, nil)
		return nil
	}
	if r.askers >= maxAskers || len(r.asking) >= maxWaiting {
		return cm.ErrLimit.With("%d calls are waiting for %d addresses to resolve", r.askers, len(r.asking))
	}
	if r.asking[d] == nil {
		p.charge(routeLookUp)
		find, err := p.plan(d)
		if err != nil {
			p.noteFailure(nodeapi.Failure{Peer: d.To.String(), Reason: err.Error()})
			return err
		}
		if r.asking == nil {
			r.asking, r.running = map[ucma.Destination][]func(ucma.Route, error){}, make(chan struct{}, maxLookUps)
		}
		p.lookUp(d, min(max(timeout, 100*time.Millisecond), 30*time.Second), find)
	}
	r.asking[d] = append(r.asking[d], done)
	r.askers++
	return nil
}

func (p *pod) lookUp(d ucma.Destination, timeout time.Duration, find func(context.Context) (ucma.Route, error)) {
	r, a, epoch := &p.routes, p.agent, p.routes.epoch
	a.offload(func() func() {
		r.running <- struct{}{}
		ctx, cancel := context.WithTimeout(a.ctx, timeout)
		route, err := find(ctx)
		cancel()
		<-r.running
		return func() {
			p.touch()
			if failure := cmp.Or(err, route.PathErr); failure != nil && !errors.Is(failure, errGroup) {
				p.noteFailure(nodeapi.Failure{Peer: d.To.String(), Reason: failure.Error()})
			} else if epoch == r.epoch {
				if r.known == nil || len(r.known) >= maxRoutes {
					r.known = map[ucma.Destination]knownRoute{}
				}
				r.known[d] = knownRoute{route, a.now + cep.Time(routeKnownFor)}
			}
			askers := r.asking[d]
			delete(r.asking, d)
			r.askers -= len(askers)
			for _, done := range askers {
				done(route, err)
			}
		}
	})
}

// source finds the scope that has an address: on the given interface, if any has it there.
func (p *pod) source(match func(*scope, gsi.Address) bool) (*scope, gsi.Address) {
	for _, s := range p.scopes {
		if s.link != nil && !s.leaving {
			for _, a := range s.link.Addresses {
				if match(s, a) {
					return s, a
				}
			}
		}
	}
	return nil, gsi.Address{}
}

// findSource picks the scope and the address that a destination is reached from.
// The scope is nil if the route leaves through an interface without RDMA.
func (p *pod) findSource(d ucma.Destination) (s *scope, from gsi.Address, hop gsi.Hop, err error) {
	if d.GID {
		to := mad.GIDFromIP(d.To)
		s, from = p.source(func(_ *scope, a gsi.Address) bool {
			return d.From.IsValid() && a.GID == d.From.As16() || !d.From.IsValid() && [8]byte(a.GID[:]) == [8]byte(to[:])
		})
		return s, from, gsi.Hop{Local: true}, nil
	}
	// As in the kernel's CM, a source address chooses its interface.
	source, ifIndex := d.From.Unmap(), d.IfIndex
	if bound, _ := p.source(func(_ *scope, a gsi.Address) bool { return source.IsValid() && a.IP == source }); bound != nil && ifIndex == 0 {
		ifIndex = bound.link.InterfaceOf(source).IfIndex
	}
	hop, err = gsi.FindHop(p.routes.netlink, source, d.To.Unmap(), ifIndex)
	if err != nil {
		if source.IsValid() && ifIndex == 0 && !p.isLocal(source) {
			err = fmt.Errorf("the source, %v, is not an address of the pod: %w", source, unix.EADDRNOTAVAIL)
		}
		return nil, from, hop, err
	}
	s, from = p.source(func(s *scope, a gsi.Address) bool {
		return a.IP == hop.Source && (hop.Local || s.link.InterfaceOf(a.IP).IfIndex == hop.IfIndex)
	})
	return s, from, hop, nil
}

// isLocal reports whether any interface of the pod has an address.
func (p *pod) isLocal(ip netip.Addr) bool {
	hop, err := gsi.FindHop(p.routes.netlink, netip.Addr{}, ip, 0)
	return err == nil && hop.Local
}

// plan does the part of a look-up that needs the pod's state, and returns the part that blocks.
func (p *pod) plan(d ucma.Destination) (func(context.Context) (ucma.Route, error), error) {
	if !d.To.IsValid() || d.GID && d.To.IsMulticast() {
		return nil, fmt.Errorf("%v is not an address to connect to: %w", d.To, unix.EINVAL)
	}
	s, from, hop, err := p.findSource(d)
	if err != nil {
		return nil, err
	}
	if s == nil {
		return p.wrongInterface(d, hop), nil
	}
	link, sa, ns, to := s.link, s.sa, p.ns, mad.GIDFromIP(d.To)
	route := ucma.Route{Port: s.id, Source: from.IP, Path: cm.Path{LocalGID: from.GID, RemoteGID: to, PKey: link.Granted,
		MTU: link.InterfaceOf(from.IP).MTU, HopLimit: s.hopLimit(hop, d.To), PacketLife: gsi.DefaultPacketLife}}
	if d.GID {
		route.Source = netip.AddrFrom16(from.GID)
	} else if d.To.Is4In6() {
		route.Source = netip.AddrFrom16(from.IP.As16())
	}
	if link.Ethernet && s.grantsDefault(to) {
		route.Path.PKey = mad.DefaultPKey
	}
	// A group's address resolves, for a join, but nothing can connect to it.
	if d.To.IsMulticast() {
		route.PathErr = errGroup
		return func(context.Context) (ucma.Route, error) { return route, nil }, nil
	}
	if !d.GID && hop.Local && !link.Ethernet {
		to = from.GID
	}
	mark := s.marker(from.IP)
	return func(ctx context.Context) (ucma.Route, error) {
		if !hop.Local {
			hardware, err := gsi.FindNeighbour(ctx, ns, hop)
			if err != nil && !link.Up {
				err = fmt.Errorf("%s is down: %w", link.IfName, err)
			}
			if err != nil {
				return route, err
			}
			if gid, ok := gsi.GIDOfNeighbour(hardware); ok {
				to = gid
			}
		}
		if sa == nil {
			mark(&route.Path)
			return route, nil
		}
		// Linux gives a QoS class for IPv4 only.
		found, err := sa.PathFor(ctx, mad.PathRequest{SGID: from.GID, DGID: to, PKey: link.Granted,
			ServiceID: d.Service, QoSClass: uint16(d.QoSClass), HasQoSClass: d.To.Is4()})
		if errors.Is(err, gsi.ErrNoPath) {
			err = fmt.Errorf("%w: %w", err, unix.EINVAL)
		}
		route.Path.RemoteGID, route.PathErr = to, err
		if err == nil {
			route.Path = cm.PathFromRecord(&found)
		}
		return route, nil
	}, nil
}

var errGroup = fmt.Errorf("a multicast address is not one to connect to: %w", unix.EINVAL)

// hopLimit is what the kernel will give the QP, which takes it from the route.
func (s *scope) hopLimit(hop gsi.Hop, to netip.Addr) uint8 {
	if to.Unmap().Is4() {
		return cmp.Or(hop.HopLimit, s.HopLimit, s.link.HopLimit4)
	}
	return cmp.Or(hop.HopLimit, s.HopLimit, s.link.HopLimit6)
}

// wrongInterface explains the commonest mistake: dialling the cluster network's address.
func (p *pod) wrongInterface(d ucma.Destination, hop gsi.Hop) func(context.Context) (ucma.Route, error) {
	var have []string
	served := slices.ContainsFunc(p.scopes, func(s *scope) bool { return s.link != nil && s.link.IfIndex == hop.IfIndex })
	p.source(func(s *scope, a gsi.Address) bool {
		if !a.GID.IP().IsLinkLocalUnicast() || !s.link.Ethernet {
			have = append(have, fmt.Sprintf("%v on %s", cmp.Or(a.IP, a.GID.IP()), s.link.InterfaceOf(a.IP).IfName))
		}
		return false
	})
	ns := p.ns
	return func(context.Context) (ucma.Route, error) {
		name := "no interface"
		_ = ns.Do(func() error {
			nic, err := netlink.LinkByIndex(hop.IfIndex)
			if err == nil {
				name = nic.Attrs().Name
			}
			return err
		})
		problem := "which has no RDMA"
		if served {
			problem = fmt.Sprintf("where its source address, %v, has no GID", hop.Source)
		}
		return ucma.Route{}, fmt.Errorf("the route to %v leaves through %s, %s; the pod's RDMA addresses are %s: %w",
			d.To, name, problem, cmp.Or(strings.Join(have, ", "), "none"), unix.ENODEV)
	}
}
