package pod

import (
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// recentEndings is how many a pod remembers, of those in order and again of failures.
const recentEndings = 64

// ending is a connection that is over, or a failure that had none.
type ending struct {
	snapshot cep.Snapshot
	process  nodeapi.Process
	failure  nodeapi.Failure
}

// recent keeps the last endings.
type recent struct {
	entries []ending
	// next is the oldest, once entries is full.
	next int
}

func (r *recent) add() *ending {
	if len(r.entries) < recentEndings {
		r.entries = append(r.entries, ending{})
	}
	e := &r.entries[r.next]
	*e = ending{}
	r.next = (r.next + 1) % recentEndings
	return e
}

func (r *recent) last() *ending {
	if len(r.entries) == 0 {
		return &ending{}
	}
	return &r.entries[(r.next+len(r.entries)-1)%len(r.entries)]
}

// SetupBounds are the upper bounds of a Histogram's buckets.
var SetupBounds = [...]time.Duration{100 * time.Microsecond, 300 * time.Microsecond, time.Millisecond, 3 * time.Millisecond,
	10 * time.Millisecond, 30 * time.Millisecond, 100 * time.Millisecond, 300 * time.Millisecond, time.Second, 10 * time.Second}

// Histogram counts set-up times.
type Histogram struct {
	// The last bucket has what is over every bound.
	Buckets [len(SetupBounds) + 1]uint64
	Sum     time.Duration
}

func (h *Histogram) observe(d time.Duration) {
	i, _ := slices.BinarySearch(SetupBounds[:], d)
	h.Buckets[i]++
	h.Sum += d
}

type history struct {
	// Failures have a list of their own, so that healthy traffic cannot push them out.
	closed, failed recent
	setups         Histogram
	// kernelSetups counts those of the set-ups that the kernel's CM carried.
	kernelSetups uint64
	// lastClosed is the last client to lose endpoints by closing, which end after it.
	lastClosed *client
}

func (p *Pod) processOf(owner cep.Owner) nodeapi.Process {
	if c := p.clients[owner]; c != nil {
		return c.process
	}
	if c := p.history.lastClosed; c != nil && c.owner == owner {
		return c.process
	}
	return nodeapi.Process{}
}

func (p *Pod) collectEndings() {
	ready := &p.cm.Ready
	for i := range ready.Ended {
		p.remember(&ready.Ended[i])
	}
	for _, d := range ready.Setups {
		p.history.setups.observe(d)
	}
	p.history.kernelSetups += uint64(ready.DelegatedSetups)
}

func (p *Pod) remember(s *cep.Snapshot) {
	if p.debug != nil {
		p.debug.Debug("ended", zap.String("id", nodeapi.ConnID(s.Info.LocalID)), zap.String("because", p.explain(s)))
	}
	if s.Outcome == cep.Closed {
		e := p.history.closed.add()
		e.snapshot, e.process = *s, p.processOf(s.Owner)
		return
	}
	// What we knew of this peer may be why it did not answer.
	if scope := p.linkedScope(s.Port); scope != nil && s.Outcome == cep.Unanswered {
		p.routes.Forget()
		if stale := (StalePath{s.Port, s.Info.Primary.RemoteGID}); !scope.link.Ethernet && !slices.Contains(p.ready.StalePaths, stale) {
			p.ready.StalePaths = append(p.ready.StalePaths, stale)
		}
	}
	e, count := p.history.failed.last(), 1
	if isSameRefusal(&e.snapshot, s) {
		count += e.failure.Count
	} else {
		e = p.history.failed.add()
	}
	e.snapshot, e.process, e.failure.Count = *s, p.processOf(s.Owner), count
}

func isSameRefusal(a, b *cep.Snapshot) bool {
	return a.Outcome == cep.TurnedAway && b.Outcome == cep.TurnedAway && a.Drop == b.Drop && a.Version == b.Version &&
		a.Info.ServiceID == b.Info.ServiceID && a.Info.Primary.RemoteGID == b.Info.Primary.RemoteGID && a.Info.Primary.PKey == b.Info.Primary.PKey
}

// noteFailure records what went wrong before there was a connection.
func (p *Pod) noteFailure(f nodeapi.Failure) {
	if p.debug != nil {
		p.debug.Debug("failed", zap.String("peer", f.Peer), zap.String("because", f.Reason))
	}
	f.Count, f.Time, f.Identity = 1, p.wallClock(p.now), p.cfg.Identity
	e := p.history.failed.last()
	if e.failure.Reason == f.Reason && e.failure.Peer == f.Peer {
		f.Count += e.failure.Count
	} else {
		e = p.history.failed.add()
	}
	e.failure = f
}

// Failures lists the last ones, in no order.
func (p *Pod) Failures() (all []nodeapi.Failure) {
	for i := range p.history.failed.entries {
		all = append(all, p.failureOf(&p.history.failed.entries[i]))
	}
	return all
}

func (p *Pod) failureOf(e *ending) nodeapi.Failure {
	s := &e.snapshot
	if s.Outcome == cep.Open {
		return e.failure
	}
	f := nodeapi.Failure{Time: p.wallClock(s.At), Identity: p.cfg.Identity, PKey: s.Info.Primary.PKey,
		Peer: addressOf(s.Info.Remote, s.Info.Primary.RemoteGID), Reason: p.explain(s), Count: e.failure.Count, CM: carrierName(s.Version)}
	if s.Info.LocalID != 0 {
		f.ID = nodeapi.ConnID(s.Info.LocalID)
	}
	return f
}

// endingOf is nil unless the connection has ended lately.
func (p *Pod) endingOf(id mad.CommID) *ending {
	for _, list := range [][]ending{p.history.failed.entries, p.history.closed.entries} {
		if i := slices.IndexFunc(list, func(e ending) bool { return e.snapshot.Info.LocalID == id }); i >= 0 {
			return &list[i]
		}
	}
	return nil
}
