package client

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Route is the way to a destination.
type Route struct {
	Source, Destination netip.Addr
	Adapter             mad.GUID
	// Defaults is a prepared RC request over the route's path.
	Defaults cm.Request
}

// Request is Defaults addressed as librdmacm would: a port's service ID, and
// the IP header before the private data.
func (r *Route) Request(space mad.PortSpace, port uint16, private []byte) (cm.Request, error) {
	attr := mad.AttrREQ
	if space == mad.SpaceUDP || space == mad.SpaceIPoIB {
		attr = mad.AttrSIDRReq
	}
	if room := attr.PrivateDataSize() - mad.IPHeaderSize; len(private) > room {
		return cm.Request{}, cm.ErrPrivateData.With("%d bytes given, and a %v to an IP address holds %d", len(private), attr, room)
	}
	// The agent gives the request another source port, if this one is taken.
	header := mad.IPHeader{Source: netip.AddrPortFrom(r.Source, 49152+rand.N[uint16](16384)), Destination: r.Destination}
	request := r.Defaults
	request.ServiceID = space.Service(port)
	request.PrivateData = append(header.Append(make([]byte, 0, mad.IPHeaderSize+len(private))), private...)
	return request, nil
}

// The agent remembers routes, and hears when they change. A client does so only to
// spare a burst of connections a round trip each.
const routeKnownFor, maxRoutes = time.Second / 4, 4096

type cachedRoute struct {
	Route
	until time.Time
}

type routeCache = lru.Cache[routeKey, *cachedRoute]

func newRouteCache() *routeCache {
	cache, _ := lru.New[routeKey, *cachedRoute](maxRoutes) // it fails only for a size of zero
	return cache
}

// Resolve finds the route to an IP address. The source is optional.
func (c *Client) Resolve(ctx context.Context, from, to netip.Addr) (Route, error) {
	return c.resolveService(ctx, from, to, 0)
}

// routeKey has the service, by which an InfiniBand subnet's QoS policy may choose the path.
type routeKey struct {
	from, to netip.Addr
	service  mad.ServiceID
}

func (c *Client) resolveService(ctx context.Context, from, to netip.Addr, service mad.ServiceID) (Route, error) {
	key := routeKey{from.Unmap(), to.Unmap(), service}
	known, found := c.routes.Get(key)
	if found && time.Now().Before(known.until) {
		return known.Route, nil
	}
	r := podproto.Request{Op: podproto.OpResolve, From: key.from, To: key.to, Request: cm.Request{ServiceID: service}}
	if zone := to.Zone(); zone != "" {
		if err := c.cfg.Within(func() error {
			nic, err := net.InterfaceByName(zone)
			if err == nil {
				r.IfIndex = uint32(nic.Index)
			}
			return err
		}); err != nil {
			return Route{}, cm.ErrNoPath.With("the pod has no interface %q", zone)
		}
	}
	route, err := c.resolve(ctx, &r)
	if err == nil {
		c.routes.Add(key, &cachedRoute{route, time.Now().Add(routeKnownFor)})
	}
	return route, err
}

// ResolveGID finds the route between two GIDs.
func (c *Client) ResolveGID(ctx context.Context, from, to mad.GID) (Route, error) {
	return c.resolve(ctx, &podproto.Request{Op: podproto.OpResolveGID, From: netip.AddrFrom16(from), To: netip.AddrFrom16(to)})
}

func (c *Client) resolve(ctx context.Context, r *podproto.Request) (route Route, err error) {
	err = c.do(ctx, r, nil, func(f *podproto.Frame) {
		route = Route{Source: f.Source, Destination: r.To, Adapter: f.Adapter, Defaults: f.Request}
		route.Defaults.StartingPSN = 0 // a route is used many times, so let each connect choose
	})
	return route, err
}

// Prepare fills in a request's defaults for a path, and for an alternate one if that is not zero.
func (c *Client) Prepare(ctx context.Context, path, alternate cm.Path, t mad.Transport) (r cm.Request, err error) {
	request := podproto.Request{Op: podproto.OpPrepare, Request: cm.Request{Path: path, Alternate: alternate, Transport: t}}
	err = c.do(ctx, &request, nil, func(f *podproto.Frame) { r = f.Request })
	return r, err
}
