// Package history remembers how a pod's last connections ended and what else has failed, and
// has the words for it: the answers of why and describe, and the audit log's lines.
// It is told of events, and calls nothing back. It does no I/O and has no clock.
package history

import (
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Config says whose history it is.
type Config struct {
	Identity nodeapi.Identity
	// Epoch is the wall clock's reading at cep.Time zero.
	Epoch time.Time
	// PeerTimeout is the setting, which an explanation may name.
	PeerTimeout time.Duration
	// Audit asks for Ready.Audit.
	Audit bool
	// Debug is nil unless each ending is to be logged.
	Debug *zap.Logger
}

// Side is the pod's own side of an endpoint, at one moment. An ending is explained
// by that, and not by what the interface has since become.
type Side struct {
	IfName, Device string
	// Link is nil if the interface had none.
	Link *gsi.Link
	// AgentsOnly says why it reached only peers that have an agent, or is nil.
	AgentsOnly error
	Process    nodeapi.Process
}

// Ready is what is new since the last TakeReady.
type Ready struct {
	Audit []nodeapi.AuditEntry
	// NewFailure and NewClosed say that Past has a new failure, or a new connection that was closed in order.
	NewFailure, NewClosed bool
}

// History is one pod's.
type History struct {
	cfg   Config
	ready Ready
	// Failures have a list of their own, so that healthy traffic cannot push them out.
	closed, failed recent
	counts         Counts
}

// New makes a history in which nothing has happened.
func New(cfg Config) *History { return &History{cfg: cfg} }

// SetEpoch follows a step of the wall clock.
func (h *History) SetEpoch(epoch time.Time) { h.cfg.Epoch = epoch }

// WallClock is the time as people read it.
func (h *History) WallClock(t cep.Time) time.Time { return h.cfg.wallClock(t) }

// TakeReady returns what is new.
func (h *History) TakeReady() Ready {
	ready := h.ready
	h.ready = Ready{}
	return ready
}

// Counts copies the counts.
func (h *History) Counts() Counts {
	counts := h.counts
	counts.Failures = maps.Clone(counts.Failures)
	return counts
}

// SetUp takes the times that connections took to be established. The kernel's CM carried byKernel of them.
func (h *History) SetUp(times []time.Duration, byKernel int) {
	for _, took := range times {
		h.counts.Setups.observe(took)
	}
	h.counts.KernelSetups += uint64(byKernel)
}

// Ended takes a connection, or an attempt at one, that is over. peerPod names the peer, if it is known.
func (h *History) Ended(s *cep.Snapshot, side *Side, peerPod string) {
	if h.cfg.Debug != nil {
		h.cfg.Debug.Debug("ended", zap.String("id", nodeapi.ConnID(s.Info.LocalID)), zap.String("because", h.Explain(s, side)))
	}
	if h.cfg.Audit {
		h.auditClosing(s, side, peerPod)
	}
	failure := nodeapi.Failure{Time: h.cfg.wallClock(s.At), Count: 1, PeerPod: peerPod}
	var e *ending
	switch last := h.failed.last(); {
	case s.Outcome == cep.Closed:
		e, h.ready.NewClosed = h.closed.add(), true
	case isSameRefusal(&last.snapshot, s):
		h.countFailure(causeOf(s))
		e = last
		failure.Count += last.failure.Count
	default:
		h.countFailure(causeOf(s))
		e = h.failed.add()
	}
	e.snapshot, e.side, e.failure = *s, *side, failure
}

// isSameRefusal lets a flood of requests take one entry.
func isSameRefusal(a, b *cep.Snapshot) bool {
	bothRefused := a.Outcome == cep.TurnedAway && b.Outcome == cep.TurnedAway
	sameReason := a.Drop == b.Drop && a.Reason == b.Reason && a.Version == b.Version
	samePeer := a.Info.Primary.RemoteGID == b.Info.Primary.RemoteGID && a.Info.Primary.PKey == b.Info.Primary.PKey
	return bothRefused && sameReason && samePeer && a.Info.ServiceID == b.Info.ServiceID
}

// Failed takes what went wrong without an endpoint. It fills in the time and the pod. A count of zero is one.
func (h *History) Failed(now cep.Time, f nodeapi.Failure) {
	if h.cfg.Debug != nil {
		h.cfg.Debug.Debug("failed", zap.String("peer", f.Peer), zap.String("because", f.Reason))
	}
	f.Count, f.Time, f.Identity = max(f.Count, 1), h.cfg.wallClock(now), h.cfg.Identity
	h.counts.addFailures(f.Cause, uint64(f.Count))
	h.ready.NewFailure = true
	e := h.failed.last()
	if e.failure.Reason == f.Reason && e.failure.Peer == f.Peer {
		f.Count += e.failure.Count
	} else {
		e = h.failed.add()
	}
	e.failure = f
}

// A fault that lasts is found each time that somebody looks, and must not push out the other failures.
const sameFaultWithin = 10 * time.Minute

// FoundOnDevice is Failed for a fault of the data path, which no connection manager has seen.
func (h *History) FoundOnDevice(now cep.Time, f nodeapi.Failure) {
	h.countFailure(f.Cause)
	f.Count, f.Time, f.Identity = 1, h.cfg.wallClock(now), h.cfg.Identity
	for i := range h.failed.entries {
		old := &h.failed.entries[i].failure
		isSame := old.Cause == f.Cause && old.Interface == f.Interface && nodeapi.HostIn(old.Peer) == nodeapi.HostIn(f.Peer)
		if isSame && f.Time.Sub(old.Time).Abs() < sameFaultWithin {
			f.Count += old.Count
			*old = f
			return
		}
	}
	h.failed.add().failure = f
}

func (h *History) countFailure(cause nodeapi.Cause) {
	h.counts.addFailures(cause, 1)
	h.ready.NewFailure = true
}

// ClosedQP is the QP of a connection that has ended.
type ClosedQP struct {
	Device string
	QPN    mad.QPN
}

// ClosedQPs has those of the endings that are remembered.
func (h *History) ClosedQPs() map[ClosedQP]bool {
	all := map[ClosedQP]bool{}
	for _, list := range [][]ending{h.failed.entries, h.closed.entries} {
		for i := range list {
			all[ClosedQP{list[i].side.Device, list[i].snapshot.Info.LocalQPN}] = true
		}
	}
	return all
}
