package cmservice

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/ucma"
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
			if failure := cmp.Or(err, route.PathErr); failure != nil {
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

// plan does the part of a look-up that needs the pod's state, and returns the part that blocks.
func (p *pod) plan(d ucma.Destination) (func(context.Context) (ucma.Route, error), error) {
	if !d.To.IsValid() || d.To.IsMulticast() {
		return nil, fmt.Errorf("%v is not an address to connect to: %w", d.To, unix.EINVAL)
	}
	to, hop := mad.GIDFromIP(d.To), gsi.Hop{Local: true}
	s, from := p.source(func(_ *scope, a gsi.Address) bool {
		return d.From.IsValid() && a.GID == d.From.As16() || !d.From.IsValid() && [8]byte(a.GID[:]) == [8]byte(to[:])
	})
	if !d.GID {
		var err error
		if hop, err = gsi.FindHop(p.routes.netlink, d.From.Unmap(), d.To.Unmap(), d.IfIndex); err != nil {
			return nil, err
		}
		s, from = p.source(func(s *scope, a gsi.Address) bool {
			return a.IP == hop.Source && (hop.Local || s.link.IfIndex == hop.IfIndex)
		})
	}
	if s == nil {
		return p.wrongInterface(d, hop), nil
	}
	link, sa, ns := s.link, s.sa, p.ns
	route := ucma.Route{Port: s.id, Source: from.IP, Path: cm.Path{LocalGID: from.GID, RemoteGID: to, PKey: link.Granted, MTU: link.MTU,
		TrafficClass: s.TrafficClass, HopLimit: cmp.Or(s.HopLimit, gsi.DefaultHopLimit), PacketLife: gsi.DefaultPacketLife}}
	if d.GID {
		route.Source = netip.AddrFrom16(from.GID)
	} else if d.To.Is4In6() {
		route.Source = netip.AddrFrom16(from.IP.As16())
	}
	if link.Ethernet && s.grantsDefault(to) {
		route.Path.PKey = mad.DefaultPKey
	}
	if !d.GID && hop.Local && !link.Ethernet {
		to = from.GID
	}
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
		if sa != nil {
			found, err := sa.Path(ctx, from.GID, to, link.Granted)
			if errors.Is(err, gsi.ErrNoPath) {
				err = fmt.Errorf("%w: %w", err, unix.EINVAL)
			}
			if route.Path.RemoteGID, route.PathErr = to, err; err == nil {
				route.Path = cm.PathFromRecord(&found)
			}
		}
		return route, nil
	}, nil
}

// wrongInterface explains the commonest mistake: dialling the cluster network's address.
func (p *pod) wrongInterface(d ucma.Destination, hop gsi.Hop) func(context.Context) (ucma.Route, error) {
	var have []string
	p.source(func(s *scope, a gsi.Address) bool {
		if !a.GID.IP().IsLinkLocalUnicast() || !s.link.Ethernet {
			have = append(have, fmt.Sprintf("%v on %s", cmp.Or(a.IP, a.GID.IP()), s.IfName))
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
		return ucma.Route{}, fmt.Errorf("the route to %v leaves through %s, which has no RDMA; the pod's RDMA addresses are %s: %w",
			d.To, name, cmp.Or(strings.Join(have, ", "), "none"), unix.ENODEV)
	}
}
