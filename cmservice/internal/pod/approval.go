package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
)

// approvals keeps Ready.Approvals in step with cep.
type approvals struct {
	turn        *turn
	cm          *cep.Manager
	scopes      *scopeTable
	revocations *revocations
	// bySlot has what Ready has told of. It is nil for a pod without a gate.
	bySlot map[cep.Slot]approvedQPs
	// hasAll holds once the gate has asked. Until then an approval lasts only while its program sets its QP up, so that
	// the gate does not take that for a QP without a CM. A pod that nothing restricts thus pays no memory.
	hasAll bool
}

// approvedQPs are a connection's by its primary and its alternate path. Either is zero if there is none.
type approvedQPs [2]access.RemoteQP

// hasRemoteQP holds from the REQ or REP that names one until time-wait. A program may use its QP all that time.
func hasRemoteQP(state cm.State) bool { return state >= cm.REPRcvd && state <= cm.SimDREQRcvd }

// follow takes a slot that may have changed.
func (ap *approvals) follow(slot cep.Slot) {
	if ap.bySlot == nil {
		return
	}
	before, now := ap.bySlot[slot], ap.approvedAt(slot)
	if before == now {
		return
	}
	// The new ones go first, so that a QP which is among both is never without one.
	ap.tell(now, false)
	ap.tell(before, true)
	if now == (approvedQPs{}) {
		delete(ap.bySlot, slot)
	} else {
		ap.bySlot[slot] = now
	}
}

func (ap *approvals) tell(qps approvedQPs, isWithdrawn bool) {
	for _, qp := range qps {
		if qp != (access.RemoteQP{}) {
			ap.turn.ready.Approvals = append(ap.turn.ready.Approvals, access.Approval{RemoteQP: qp, IsWithdrawn: isWithdrawn})
		}
	}
}

func (ap *approvals) approvedAt(slot cep.Slot) (qps approvedQPs) {
	if !hasRemoteQP(ap.cm.StateAt(slot)) {
		return qps
	}
	snap, _ := ap.cm.Inspect(slot)
	s, info := ap.scopes.withDevice(snap.Port), &snap.Info
	if s == nil || ap.revocations.has(&snap) {
		return qps
	}
	qps[0] = access.RemoteQP{Destination: access.DestinationOf(s.link, &info.Primary), QPN: info.RemoteQPN}
	// A program loads a path that is on offer before it answers.
	alternate := info.Alternate
	if offered, isOnOffer := ap.cm.OfferedPath(slot); isOnOffer {
		alternate = offered
	}
	if !alternate.IsZero() {
		qps[1] = access.RemoteQP{Destination: access.DestinationOf(s.link, &alternate), QPN: access.AlternatePath}
	}
	if !ap.hasAll && info.State >= cm.Established {
		qps[0] = access.RemoteQP{}
	}
	return qps
}

// approveDatagrams does not wait for the gate to ask: no endpoint stays, from which it could be done later.
func (ap *approvals) approveDatagrams(a cep.Admission, route *cm.Route) {
	s := ap.scopes.withDevice(a.Port)
	if s == nil {
		return
	}
	for _, to := range access.DestinationsOf(s.link, route) {
		to.Port = s.link.PortNum
		ap.turn.ready.DatagramApprovals = append(ap.turn.ready.DatagramApprovals, access.DatagramApproval{Destination: to, Admission: a})
	}
}

// footprint estimates the bytes here, in the gate and in the kernel.
func (ap *approvals) footprint() int {
	const each = 400
	return len(ap.bySlot) * each
}

// Gated says that the pod has a gate, and so wants Ready.Approvals.
type Gated struct{}

func (Gated) apply(p *Pod) {
	if p.approvals.bySlot == nil {
		p.approvals.bySlot = map[cep.Slot]approvedQPs{}
	}
}

// ListApprovals has Ready tell of each change to an approval from now on, and of a slice of those that there are.
type ListApprovals struct {
	// Next is the slot to go on from, beginning with 1. It is zero after the last slice.
	Next cep.Slot
}

func (in *ListApprovals) apply(p *Pod) {
	Gated{}.apply(p)
	p.approvals.hasAll = true
	for end := in.Next + cep.Slot(p.cfg.Slice); in.Next < end; in.Next++ {
		if in.Next > p.cm.Slots() {
			in.Next = 0
			return
		}
		p.approvals.follow(in.Next)
	}
}

// Refused is news from the gate.
type Refused access.Refusal

func (in Refused) apply(p *Pod) { p.reporter.refused(access.Refusal(in)) }
