package history

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Past is a copy of the endings that a pod remembers. Putting them into words is left to another goroutine.
type Past struct {
	cfg            Config
	closed, failed []ending
}

// Past copies the last endings.
func (h *History) Past() *Past {
	return &Past{cfg: h.cfg, closed: slices.Clone(h.closed.entries), failed: slices.Clone(h.failed.entries)}
}

// Failures lists the last ones, in no order.
func (p *Past) Failures() (all []nodeapi.Failure) {
	for i := range p.failed {
		all = append(all, p.failureOf(&p.failed[i]))
	}
	return all
}

func (p *Past) failureOf(e *ending) nodeapi.Failure {
	s, i := &e.snapshot, &e.snapshot.Info
	if s.Outcome == cep.Open {
		return e.failure
	}
	f := nodeapi.Failure{Time: e.failure.Time, Identity: p.cfg.Identity, Interface: e.side.IfName,
		Local: addressOf(i.Local, i.Primary.LocalGID), Peer: addressOf(i.Remote, i.Primary.RemoteGID),
		Cause: causeOf(s), Reason: p.cfg.explain(s, &e.side), Count: e.failure.Count, PeerPod: e.failure.PeerPod, CM: carrierName(s.Version)}
	// A peer can ask for partition 0, which no reader of the JSON would take. The reason names it.
	if i.Primary.PKey.Partition() != 0 {
		f.PKey = i.Primary.PKey
	}
	if i.LocalID != 0 {
		f.ID = nodeapi.ConnID(i.LocalID)
	}
	if i.RemoteID != 0 && s.Version != cep.Delegated {
		f.RemoteID = nodeapi.ConnID(i.RemoteID)
	}
	return f
}

// Descriptions has one for each ending that had a connection.
func (p *Past) Descriptions() (all []nodeapi.Description) {
	for _, list := range [][]ending{p.failed, p.closed} {
		for i := range list {
			if list[i].snapshot.Info.LocalID != 0 {
				all = append(all, p.cfg.describeEnding(&list[i]))
			}
		}
	}
	return all
}
