package resolver

import (
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
)

// classesKnownFor is short, since no notification says that default_roce_tos has changed.
const classesKnownFor = 5 * time.Second

// classQuery is one question to the kernel's CM, which the first look-up to need it asks.
type classQuery struct {
	ask   func() qos.Classes
	until time.Time
	// last is the latest answer for the address, to this question or an earlier one.
	last *atomic.Pointer[qos.Classes]
}

func (r *Resolver) classesOf(link *gsi.Link, from netip.Addr) *classQuery {
	now, earlier := time.Now(), r.classes[from]
	if earlier != nil && now.Before(earlier.until) {
		return earlier
	}
	q := &classQuery{until: now.Add(classesKnownFor), last: new(atomic.Pointer[qos.Classes])}
	if earlier != nil {
		q.last = earlier.last
	} else {
		q.last.Store(&qos.Classes{})
	}
	q.ask = sync.OnceValue(func() qos.Classes {
		classes, err := r.cfg.QueryClasses(r.cfg.NS, from, link.InterfaceOf(from).IfIndex)
		if err != nil {
			r.cfg.Log.Warn("cannot ask the kernel's CM for the default traffic class", zap.Stringer("address", from), zap.Error(err))
			return *q.last.Load()
		}
		q.last.Store(&classes)
		return classes
	})
	// Only a pod that keeps changing its addresses gets this far.
	if len(r.classes) > 8*gsi.MaxAddresses {
		maps.DeleteFunc(r.classes, func(_ netip.Addr, old *classQuery) bool { return now.After(old.until) })
	}
	r.classes[from] = q
	return q
}

// mark sets a RoCE path's traffic class and service level. It may block.
func (j *job) mark(result *Result) {
	classes, path := j.classes.ask(), &result.Route.Path
	if !j.HasClass {
		path.TrafficClass = classes.Default
	}
	path.SL = classes.Level(path.TrafficClass)
	result.Classes = &classes
}
