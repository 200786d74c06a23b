package pod

import (
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// recentEndings is how many a pod remembers, of those in order and again of failures.
const recentEndings = 64

// ending is a connection that is over, or a failure that had none.
type ending struct {
	snapshot cep.Snapshot
	process  nodeapi.Process
	scope    scopeSnapshot
	// failure has only its Time, Count and PeerPod, if there was a connection.
	failure nodeapi.Failure
}

// scopeSnapshot is a scope as it was at one moment. An ending is explained by that, and not by what the scope has since become.
type scopeSnapshot struct {
	ifName, device string
	// link is nil if the scope had none.
	link *gsi.Link
	// agentsOnly says why it reached only peers that have an agent, or is nil.
	agentsOnly error
}

func (p *Pod) snapshotScope(port cep.PortID) scopeSnapshot {
	s := p.scope(port)
	if i := slices.IndexFunc(p.removed, func(gone *scope) bool { return gone.id == port }); s == nil && i >= 0 {
		s = p.removed[i]
	}
	if s == nil {
		return scopeSnapshot{}
	}
	at := scopeSnapshot{ifName: s.IfName, device: s.deviceName(), link: s.link}
	if s.otherPeers() == nodeapi.NoCM {
		at.agentsOnly = s.noKernel
	}
	return at
}

func (p *Pod) fillEnding(e *ending, s *cep.Snapshot) {
	e.snapshot, e.process, e.scope = *s, p.processOf(s.Owner), p.snapshotScope(s.Port)
	e.failure.Time = p.wallClock(s.At)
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
	// causes counts every failure that there has been.
	causes map[nodeapi.Cause]uint64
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
	p.removed = nil
	for _, d := range ready.Setups {
		p.history.setups.observe(d)
	}
	p.history.kernelSetups += uint64(ready.DelegatedSetups)
}

func (p *Pod) remember(s *cep.Snapshot) {
	if p.debug != nil {
		p.debug.Debug("ended", zap.String("id", nodeapi.ConnID(s.Info.LocalID)), zap.String("because", p.explainNow(s)))
	}
	if p.cfg.Audit {
		p.auditClosing(s)
	}
	if s.Outcome == cep.Closed {
		p.fillEnding(p.history.closed.add(), s)
		p.ready.NewClosed = true
		return
	}
	p.countFailure(causeOf(s))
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
	p.fillEnding(e, s)
	e.failure.Count = count
	if scope := p.linkedScope(s.Port); scope != nil {
		e.failure.PeerPod = p.namePeer(scope.IfName, scope.peerAddress(scope.admissionOf(&s.Info)))
	}
}

func (p *Pod) countFailure(cause nodeapi.Cause) {
	if p.history.causes == nil {
		p.history.causes = map[nodeapi.Cause]uint64{}
	}
	p.history.causes[cause]++
	p.ready.NewFailure = true
}

func isSameRefusal(a, b *cep.Snapshot) bool {
	return a.Outcome == cep.TurnedAway && b.Outcome == cep.TurnedAway && a.Drop == b.Drop && a.Reason == b.Reason && a.Version == b.Version &&
		a.Info.ServiceID == b.Info.ServiceID && a.Info.Primary.RemoteGID == b.Info.Primary.RemoteGID && a.Info.Primary.PKey == b.Info.Primary.PKey
}

// noteFailure records what went wrong before there was a connection.
func (p *Pod) noteFailure(f nodeapi.Failure) {
	if p.debug != nil {
		p.debug.Debug("failed", zap.String("peer", f.Peer), zap.String("because", f.Reason))
	}
	p.countFailure(f.Cause)
	f.Count, f.Time, f.Identity = 1, p.wallClock(p.now), p.cfg.Identity
	if f.PeerPod == "" {
		f.PeerPod = p.namePeer(f.Interface, nodeapi.AddressIn(f.Peer))
	}
	e := p.history.failed.last()
	if e.failure.Reason == f.Reason && e.failure.Peer == f.Peer {
		f.Count += e.failure.Count
	} else {
		e = p.history.failed.add()
	}
	e.failure = f
}

// DataPathFailure is one that was found on the pod's device, and not by a connection manager.
type DataPathFailure nodeapi.Failure

// A fault that lasts is found each time that somebody looks, and must not push out the other failures.
const sameFaultWithin = 10 * time.Minute

func (in DataPathFailure) apply(p *Pod) {
	f := nodeapi.Failure(in)
	f.Count, f.Time, f.Identity = 1, p.wallClock(p.now), p.cfg.Identity
	p.countFailure(f.Cause)
	for i := range p.history.failed.entries {
		old := &p.history.failed.entries[i].failure
		if old.Cause == f.Cause && old.Interface == f.Interface && f.Time.Sub(old.Time).Abs() < sameFaultWithin {
			f.Count += old.Count
			*old = f
			return
		}
	}
	p.history.failed.add().failure = f
}

// ClosedQP is the QP of a connection that has ended.
type ClosedQP struct {
	Device string
	QPN    mad.QPN
}

// ClosedQPs has those of the endings that the pod remembers.
func (p *Pod) ClosedQPs() map[ClosedQP]bool {
	all := map[ClosedQP]bool{}
	for _, list := range [][]ending{p.history.failed.entries, p.history.closed.entries} {
		for i := range list {
			all[ClosedQP{list[i].scope.device, list[i].snapshot.Info.LocalQPN}] = true
		}
	}
	return all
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
