package gate

import (
	"cmp"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/stop"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// situation is what one turn of the enforcer leaves for the sweeper.
type situation struct {
	// before is the layout of the last turn.
	layout, before layout
	// orders are the remote QPs of connections that are to end.
	orders []access.RemoteQP

	isQuarantined, hasNewPlan bool
	// isFirst means that nothing restricted the pod until now, so that all its QPs were allowed when they were made.
	isFirst bool
	// hasCheated means that a process has gone round the first check. The pod then keeps only what policy allows now.
	hasCheated bool
	// mustLook means that the QPs are to be looked at, whatever the table of named peers says.
	mustLook bool
}

// verdict is that on a QP which exists.
type verdict uint8

const (
	// allowed could be made now.
	allowed verdict = iota
	// tolerated was allowed when it was made, and its policy does not say to disconnect.
	tolerated
	// unknown leads to an InfiniBand port that may be allowed, for all that we could find out.
	unknown
	denied
)

// judge gives verdicts for one sweep. Nothing in it changes, but for the approvals.
type judge struct {
	*situation
	approvals *approvals
	named     map[bpf.Named]access.Peer
	// datagramPeers has those of named, by process.
	datagramPeers map[int32][]bpf.Named
	// isOrdered has the orders, and judgesAll is false if nothing else is to be stopped.
	isOrdered map[access.RemoteQP]bool
	judgesAll bool
}

func newJudge(s *situation, a *approvals, named map[bpf.Named]access.Peer) *judge {
	j := &judge{situation: s, approvals: a, named: named, datagramPeers: map[int32][]bpf.Named{}, isOrdered: map[access.RemoteQP]bool{}}
	for n := range named {
		if n.DatagramPID != 0 {
			j.datagramPeers[n.DatagramPID] = append(j.datagramPeers[n.DatagramPID], n)
		}
	}
	for _, qp := range s.orders {
		j.isOrdered[qp] = true
	}
	return j
}

func (s *situation) revokes(n *nic) bool { return s.hasCheated || n.Disconnects() }

// rulesOf gives a pod that has cheated no benefit of the doubt.
func (s *situation) rulesOf(n *nic) *access.Rules {
	if s.hasCheated {
		return &n.Rules
	}
	return n.Certain()
}

// judgeTarget gives the mildest verdict of the interfaces that carry it.
func (j *judge) judgeTarget(n bpf.Named) verdict {
	siblings := j.layout.on(n.Device)
	if !siblings.isRestricted() {
		return allowed
	}
	then, wasNamed := j.named[n]
	mildest := denied
	if (wasNamed || j.isFirst) && !slices.ContainsFunc(siblings, j.revokes) {
		mildest = tolerated
	}
	for _, carrier := range j.layout.carrying(n.Target) {
		v := j.judgeOn(carrier, n.Destination, then)
		if v != allowed && (wasNamed || j.isFirst) && !j.revokes(carrier) {
			v = tolerated
		}
		mildest = min(mildest, v)
	}
	return mildest
}

// judgeOn takes the peer that an InfiniBand destination was when the pod named it, which is zero if that is not known.
func (j *judge) judgeOn(n *nic, to access.Destination, then access.Peer) verdict {
	rules := j.rulesOf(n)
	peer, isKnown := n.identifyOr(to, then)
	couldHaveFound := n.isSearched && rules == &n.Rules
	switch {
	case !n.isRestricted(), isKnown && rules.AllowsPeer(peer):
		return allowed
	case !isKnown && !couldHaveFound && !j.hasCheated && rules.ExplainShut() == "":
		return unknown
	}
	return denied
}

func namedOf(qp *stop.QP, to access.Destination) bpf.Named {
	n := bpf.Named{Target: bpf.Target{Destination: to}}
	if !to.GID.IsZero() {
		n.Source = qp.Source
	}
	return n
}

// isApproved allows for a QP that has moved to its alternate path before the CM has heard so.
func (j *judge) isApproved(to access.Destination, qpn mad.QPN) bool {
	return j.approvals.hasConnection(access.RemoteQP{Destination: to, QPN: qpn}) ||
		j.approvals.hasConnection(access.RemoteQP{Destination: to, QPN: access.AlternatePath})
}

// pathsOf has those of a connected QP that no connection accounts for.
func (j *judge) pathsOf(qp *stop.QP) (paths []bpf.Named) {
	for _, to := range [...]access.Destination{qp.Primary, qp.Alternate} {
		if to != (access.Destination{}) && !j.isApproved(to, qp.RemoteQPN) {
			paths = append(paths, namedOf(qp, to))
		}
	}
	return paths
}

func (j *judge) isOfOrder(qp *stop.QP) bool {
	return j.isOrdered[access.RemoteQP{Destination: qp.Primary, QPN: qp.RemoteQPN}]
}

// stops is a stop.Order's.
func (j *judge) stops(qp *stop.QP) bool {
	switch {
	case j.isQuarantined, j.isOfOrder(qp):
		return true
	case !j.judgesAll:
		return false
	case qp.IsDatagram():
		return j.stopsDatagramQP(qp)
	}
	return slices.ContainsFunc(j.pathsOf(qp), func(path bpf.Named) bool { return j.judgeTarget(path) == denied })
}

// suspects is a stop.Order's. A QP that was hidden before any policy applied is let be, until one says to disconnect.
func (j *judge) suspects(remote mad.QPN) bool {
	isTolerated := j.isFirst && !slices.ContainsFunc(j.layout, j.revokes)
	return (j.judgesAll && !isTolerated) || slices.ContainsFunc(j.orders, func(qp access.RemoteQP) bool { return qp.QPN == remote })
}

// stopsDatagramQP spares one whose process still has an allowed peer. Such a QP serves all of them, and cannot be stopped for one.
func (j *judge) stopsDatagramQP(qp *stop.QP) bool {
	if j.isShut(qp) {
		return true
	}
	deniedPeers, hasOthers := j.datagramPeersOf(qp)
	return len(deniedPeers) > 0 && !hasOthers
}

func (j *judge) isShut(qp *stop.QP) bool {
	siblings := j.layout.on(qp.Primary.Device)
	mayStillSpeak := func(n *nic) bool { return !j.revokes(n) || j.rulesOf(n).ExplainShut() == "" }
	return len(siblings) > 0 && !slices.ContainsFunc(siblings, mayStillSpeak)
}

// datagramPeersOf goes by the address handles that the QP's processes have made, but for those to the pod itself.
func (j *judge) datagramPeersOf(qp *stop.QP) (deniedPeers []bpf.Named, hasOthers bool) {
	for _, holder := range qp.Holders {
		for _, n := range j.datagramPeers[holder.PID] {
			switch {
			case n.Device != qp.Primary.Device, j.isOwn(n), j.hasLeft(n):
			case j.deniesDatagrams(n):
				deniedPeers = append(deniedPeers, n)
			default:
				hasOthers = true
			}
		}
	}
	return deniedPeers, hasOthers
}

func (j *judge) deniesDatagrams(n bpf.Named) bool {
	return !j.approvals.hasDatagrams(n.Destination) && j.judgeTarget(n) == denied
}

func (j *judge) isOwn(n bpf.Named) bool {
	return slices.ContainsFunc(j.layout.carrying(n.Target), func(carrier *nic) bool {
		peer, isKnown := carrier.identify(n.Destination)
		return isKnown && carrier.IsOwn(peer.GID)
	})
}

// hasLeft reports a peer that is denied only because its pod has gone. Servers keep address handles to such peers for ever.
func (j *judge) hasLeft(n bpf.Named) bool {
	address := cmp.Or(j.named[n].IP, n.GID.IP())
	was := j.before.carrying(n.Target).nameOf(address)
	return was != "" && j.layout.carrying(n.Target).nameOf(address) != was
}
