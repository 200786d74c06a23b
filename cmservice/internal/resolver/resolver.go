package resolver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// maxPathQueries bounds one pod's questions to the subnet administrator at a time.
const maxPathQueries = 64

// LookUp is the part of finding a route that has to wait for something.
type LookUp struct {
	Key
	// Route lacks only what the neighbour, the subnet administrator or the kernel's CM gives.
	Route Route
	Link  *gsi.Link
	From  gsi.Address
	Hop   gsi.Hop
	// AskKernel means that on RoCE the kernel's CM knows the service levels, and the
	// traffic class too unless HasClass.
	AskKernel, HasClass bool
}

// Result is the end of a look-up.
type Result struct {
	Key
	Route Route
	Err   error
	// Classes is what the kernel's CM said of the source address, if it was asked.
	Classes *qos.Classes
}

// Config connects a Resolver to its pod.
type Config struct {
	NS  *netns.NS
	Log *zap.Logger
	// QueryClasses asks the kernel's CM how it marks traffic from an address. It may block.
	QueryClasses func(ns *netns.NS, from netip.Addr, ifIndex int) (qos.Classes, error)
	// Done takes each result, on any goroutine.
	Done func(*Result)
}

// Resolver does one pod's look-ups. Only that pod's goroutine may call it.
type Resolver struct {
	cfg     Config
	routes  *netlink.Handle
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	neighbours *neighbours
	classes    map[netip.Addr]*classQuery
	// pathQueries has a token for each question to the subnet administrator.
	pathQueries chan struct{}
}

// New makes a resolver. The namespace must stay open until Close returns.
func New(cfg Config) (*Resolver, error) {
	routes, err := cfg.NS.Netlink()
	if err != nil {
		return nil, err
	}
	r := &Resolver{cfg: cfg, routes: routes, classes: map[netip.Addr]*classQuery{}, pathQueries: make(chan struct{}, maxPathQueries)}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.neighbours = newNeighbours(r.ctx, &r.running, func() (neighbourTable, error) { return openKernelTable(cfg.NS) })
	return r, nil
}

// Close gives up the look-ups under way.
func (r *Resolver) Close() {
	r.cancel()
	r.running.Wait()
	r.routes.Close()
}

// FindHop asks the pod's routing table, which answers at once.
func (r *Resolver) FindHop(from, to netip.Addr, ifIndex int) (gsi.Hop, error) {
	return gsi.FindHop(r.routes, from, to, ifIndex)
}

// InterfaceName is for messages.
func (r *Resolver) InterfaceName(ifIndex int) string {
	nic, err := r.routes.LinkByIndex(ifIndex)
	if err != nil {
		return "no interface"
	}
	return nic.Attrs().Name
}

// job is a look-up under way.
type job struct {
	LookUp
	deadline time.Time
	// sa is nil on RoCE, and classes unless AskKernel.
	sa      *gsi.SA
	classes *classQuery
}

// Start begins a look-up that must end by the deadline. sa is the link's, on InfiniBand.
func (r *Resolver) Start(l *LookUp, deadline time.Time, sa *gsi.SA) {
	j := &job{LookUp: *l, deadline: deadline, sa: sa}
	if l.AskKernel {
		j.classes = r.classesOf(l.Link, l.From.IP)
	}
	if l.Hop.Local {
		r.finish(j)
		return
	}
	r.neighbours.find(l.Hop, deadline, func(hardware net.HardwareAddr, err error) {
		if err != nil && !j.Link.Up {
			err = fmt.Errorf("%s is down: %w", j.Link.IfName, err)
		}
		if err != nil {
			r.cfg.Done(&Result{Key: j.Key, Route: j.Route, Err: err})
			return
		}
		if gid, ok := gsi.GIDOfNeighbour(hardware); ok {
			j.Route.Path.RemoteGID = gid
		}
		r.finish(j)
	})
}

// finish takes a job whose peer's GID is known.
func (r *Resolver) finish(j *job) {
	result := &Result{Key: j.Key, Route: j.Route}
	if j.Link.Ethernet && j.classes == nil {
		r.cfg.Done(result)
		return
	}
	r.running.Go(func() {
		if j.Link.Ethernet {
			j.mark(result)
		} else {
			result.Route.PathErr = r.askAdministrator(j, &result.Route)
		}
		r.cfg.Done(result)
	})
}

func (r *Resolver) askAdministrator(j *job, route *Route) error {
	if j.sa == nil {
		return fmt.Errorf("the agent has no way to the subnet administrator just now: %w", unix.ENETDOWN)
	}
	ctx, cancel := context.WithDeadline(r.ctx, j.deadline)
	defer cancel()
	select {
	case r.pathQueries <- struct{}{}:
		defer func() { <-r.pathQueries }()
	case <-ctx.Done():
		return fmt.Errorf("the subnet administrator has not yet answered %d earlier queries: %w", maxPathQueries, unix.ETIMEDOUT)
	}
	// Linux gives a QoS class for IPv4 only.
	found, err := j.sa.PathFor(ctx, mad.PathRequest{SGID: j.From.GID, DGID: route.Path.RemoteGID, PKey: j.Link.Granted,
		ServiceID: j.Service, QoSClass: uint16(j.QoSClass), HasQoSClass: j.To.Is4()})
	if errors.Is(err, gsi.ErrNoPath) {
		return fmt.Errorf("%w: %w", err, unix.EINVAL)
	}
	if err == nil {
		route.Path = cm.PathFromRecord(&found)
	}
	return err
}
