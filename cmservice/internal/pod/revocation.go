package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// revocations ends connections over their programs' heads. A program need not heed a disconnect,
// so its QP is stopped first, and the connection shows as it was until then.
type revocations struct {
	turn   *turn
	cm     *cep.Manager
	scopes *scopeTable
	// bySlot has the connections that have been revoked, until they have no remote QP any more.
	bySlot map[cep.Slot]revocation
}

type revocation struct {
	id  mad.CommID
	why cep.Outcome
}

// Stop asks for a connection's QP to be stopped.
type Stop struct {
	// RemoteQPs has what it sends to, by each of the connection's paths.
	RemoteQPs []access.RemoteQP

	revocation
	// finished is nil unless somebody waits.
	finished func(error)
}

func (rv *revocations) has(snap *cep.Snapshot) bool {
	r, found := rv.bySlot[cep.Slot(snap.Handle)]
	return found && r.id == snap.Info.LocalID
}

// revoke calls finished, unless that is nil, once the QP has stopped or could not be.
func (rv *revocations) revoke(snap *cep.Snapshot, why cep.Outcome, finished func(error)) {
	s, info := rv.scopes.withDevice(snap.Port), &snap.Info
	stop := Stop{revocation: revocation{info.LocalID, why}, finished: finished}
	if s == nil || !hasRemoteQP(info.State) {
		rv.finish(&stop, nil)
		return
	}
	stop.RemoteQPs = []access.RemoteQP{{Destination: access.DestinationOf(s.link, &info.Primary), QPN: info.RemoteQPN}}
	if !info.Alternate.IsZero() {
		stop.RemoteQPs = append(stop.RemoteQPs, access.RemoteQP{Destination: access.DestinationOf(s.link, &info.Alternate), QPN: info.RemoteQPN})
	}
	rv.bySlot[cep.Slot(snap.Handle)] = stop.revocation
	rv.turn.ready.Stops = append(rv.turn.ready.Stops, stop)
}

// finish tells both programs even if the QP has not stopped, since either may heed that.
func (rv *revocations) finish(stop *Stop, failure error) {
	snap, isLive := rv.cm.Lookup(stop.id)
	if failure != nil {
		stop.why = cep.NotStopped
	}
	if isLive && rv.has(&snap) {
		rv.bySlot[cep.Slot(snap.Handle)] = stop.revocation
	}
	_ = rv.cm.Abort(snap.Handle, stop.why) // it fails only for one that is gone, or already closing
	if stop.finished != nil {
		stop.finished(failure)
	}
}

// correct gives an ending its true cause. A program whose QP has failed often disconnects before we do.
func (rv *revocations) correct(ended *cep.Snapshot) {
	if rv.has(ended) {
		ended.Outcome = rv.bySlot[cep.Slot(ended.Handle)].why
	}
}

// follow takes a slot that has changed.
func (rv *revocations) follow(slot cep.Slot) {
	r, found := rv.bySlot[slot]
	if !found {
		return
	}
	snap, _ := rv.cm.Inspect(slot)
	if snap.Info.LocalID != r.id || !hasRemoteQP(snap.Info.State) {
		delete(rv.bySlot, slot)
	}
}

// Stopped answers Ready.Stops. With Err, their QPs may still run.
type Stopped struct {
	Stops []Stop
	Err   error
}

func (in Stopped) apply(p *Pod) {
	for i := range in.Stops {
		p.revocations.finish(&in.Stops[i], in.Err)
	}
}

// Break is an operator's disconnect.
type Break struct {
	ID mad.CommID
	// Finished is called once, if IsAccepted. Its error says why the QP may still run.
	Finished func(error)
	// IsAccepted is set if the connection was established.
	IsAccepted bool
}

func (in *Break) apply(p *Pod) {
	snap, _ := p.cm.Lookup(in.ID)
	in.IsAccepted = snap.Info.State.Connected()
	if in.IsAccepted {
		p.revocations.revoke(&snap, cep.ByOperator, in.Finished)
		p.approvals.follow(cep.Slot(snap.Handle))
	}
}

// GateFailure is something that the gate could not do.
type GateFailure nodeapi.Failure

func (in GateFailure) apply(p *Pod) { p.reporter.failed(nodeapi.Failure(in)) }
