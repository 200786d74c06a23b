// Package resolver turns a pod's destinations into paths. A Cache, which does no I/O,
// remembers the answers and who waits for one. A Resolver does the look-ups that the
// cache lacks. Neither knows of scopes, sessions or policy.
package resolver

import (
	"net/netip"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

const (
	// A route on InfiniBand has the neighbour's GID and LID, which change without a word to us.
	routeKnownFor, pathKnownFor = cep.Time(30 * time.Second), cep.Time(time.Second)
	// One pod's limits: routes remembered, look-ups under way, and the calls that wait for them.
	maxRoutes, maxLookUps, maxCalls = 1 << 14, 4096, 1 << 16
	// A call's timeout is kept within these.
	minTimeout, maxTimeout = 100 * time.Millisecond, 30 * time.Second
	// deadlineStep is what deadlines are rounded up to, so that calls can share a look-up.
	deadlineStep = cep.Time(50 * time.Millisecond)
)

// Route is a resolved destination. If PathErr is set, the address resolved but
// the subnet administrator gave no path.
type Route struct {
	Port    cep.PortID
	Source  netip.Addr
	Path    cm.Path
	PathErr error
}

func (r *Route) knownFor() cep.Time {
	if r.Path.RemoteLID != 0 {
		return pathKnownFor
	}
	return routeKnownFor
}

// Destination asks for a Route. From and IfIndex are optional.
type Destination struct {
	From, To netip.Addr
	IfIndex  int
	// GID means that the addresses are GIDs.
	GID bool
	// Service and QoSClass are for the subnet administrator's QoS policy.
	Service  mad.ServiceID
	QoSClass uint8
}

// Key names a look-up.
type Key struct {
	Destination
	Deadline cep.Time
}

// KeyFor starts a call's timeout.
func KeyFor(d Destination, now cep.Time, timeout time.Duration) Key {
	deadline := now + cep.Time(min(max(timeout, minTimeout), maxTimeout))
	return Key{d, (deadline + deadlineStep - 1) / deadlineStep * deadlineStep}
}

// Callback takes the answer to a call.
type Callback func(Route, error)

type knownRoute struct {
	Route
	until cep.Time
}

// waiting is the calls that share one look-up.
type waiting struct {
	calls []Callback
	// generation is the cache's when the look-up began.
	generation int
}

// Cache is one pod's.
type Cache struct {
	known   *simplelru.LRU[Destination, knownRoute]
	waiting map[Key]*waiting
	calls   int
	// generation counts the calls of Forget, so that no older answer is remembered.
	generation int
}

// NewCache makes an empty cache.
func NewCache() *Cache {
	c := &Cache{waiting: map[Key]*waiting{}}
	c.Forget()
	return c
}

// Forget drops every route, after a change that may have outdated any.
func (c *Cache) Forget() {
	c.generation++
	if c.known == nil || c.known.Len() > 0 {
		c.known, _ = simplelru.NewLRU[Destination, knownRoute](maxRoutes, nil) // it fails only for a size of zero
	}
}

// Known gives a route that is still fresh.
func (c *Cache) Known(now cep.Time, d Destination) (Route, bool) {
	k, _ := c.known.Get(d)
	return k.Route, now < k.until
}

// Has reports whether the look-up is under way.
func (c *Cache) Has(key Key) bool { return c.waiting[key] != nil }

// Wait adds a call to a look-up, which the caller starts if it is new.
func (c *Cache) Wait(key Key, done Callback) error {
	if c.calls >= maxCalls || !c.Has(key) && len(c.waiting) >= maxLookUps {
		return cm.ErrLimit.With("%d calls are waiting for %d addresses to resolve", c.calls, len(c.waiting))
	}
	if !c.Has(key) {
		c.waiting[key] = &waiting{generation: c.generation}
	}
	c.waiting[key].calls = append(c.waiting[key].calls, done)
	c.calls++
	return nil
}

// Finish ends a look-up, and answers its calls.
func (c *Cache) Finish(now cep.Time, r *Result) {
	w := c.waiting[r.Key]
	if w == nil {
		return
	}
	delete(c.waiting, r.Key)
	c.calls -= len(w.calls)
	if r.Err == nil && r.Route.PathErr == nil && w.generation == c.generation {
		c.known.Add(r.Destination, knownRoute{r.Route, now + r.Route.knownFor()})
	}
	for _, done := range w.calls {
		done(r.Route, r.Err)
	}
}

// Footprint estimates the bytes of the routes, and of the look-ups under way.
func (c *Cache) Footprint() (routes, lookUps int) {
	// A look-up can have two goroutines.
	const eachRoute, eachLookUp, eachCall = 400, 10 << 10, 200
	return c.known.Len() * eachRoute, len(c.waiting)*eachLookUp + c.calls*eachCall
}
