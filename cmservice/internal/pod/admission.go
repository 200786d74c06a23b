package pod

import (
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// admissions holds requests and connections to the policies, and acts on a denial.
type admissions struct {
	cfg      *Config
	turn     *turn
	cm       *cep.Manager
	carrier  *carrier.Carrier
	ids      *ucma.Space
	scopes   *scopeTable
	clients  *clientTable
	policies *policies
	reporter *reporter

	// cursor is the next slot to hold against a new policy, or zero.
	cursor cep.Slot
}

func (ad *admissions) admit(a cep.Admission) error {
	s := ad.scopes.find(a.Port)
	err := ad.policies.judge(s, a)
	if err == nil {
		return nil
	}
	ad.cfg.Log.Warn("denied", zap.Bool("inbound", a.Inbound), zap.Stringer("peer", a.PeerGID), zap.Stringer("service", a.ServiceID), zap.Error(err))
	ad.reporter.denied(&a, err)
	// cep records an inbound denial itself.
	if !a.Inbound {
		ad.cm.Counters(s.id).Drops[cep.DropPolicy]++
		ad.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseDenied, Interface: s.IfName, PKey: s.PKey, Peer: a.PeerGID.String(),
			Reason: podproto.FailureOf(err).Detail, PeerPod: ad.reporter.namePeer(s.IfName, s.peerAddress(a))})
	}
	return err
}

// wouldConnect is admit for a request that has yet to be made. It notes nothing.
func (ad *admissions) wouldConnect(a *cep.Admission) bool {
	s := ad.scopes.linked(a.Port)
	if s == nil {
		return false
	}
	a.Foreign = a.PKey.Partition() != s.link.Granted.Partition()
	return (!a.Foreign || s.link.Ethernet) && ad.policies.judge(s, *a) == nil
}

// startPass begins to end what the policy no longer allows, if it says to.
func (ad *admissions) startPass() {
	ad.cursor = 0
	if ad.policies.agent.Disconnects() {
		ad.leaveDeniedGroups()
		ad.cursor = 1
		ad.continuePass()
	}
}

// continuePass judges a slice. What is newer than the pass was judged on admission.
func (ad *admissions) continuePass() {
	if ad.cursor == 0 {
		return
	}
	for end := ad.cursor + cep.Slot(ad.cfg.Slice); ad.cursor < end; ad.cursor++ {
		if ad.cursor > ad.cm.Slots() {
			ad.cursor = 0
			return
		}
		ad.judgeAgain(ad.cursor)
	}
	ad.turn.arm(policyTimer, slicePause)
}

func (ad *admissions) judgeAgain(slot cep.Slot) {
	snap, _ := ad.cm.Inspect(slot)
	s, i := ad.scopes.linked(snap.Port), &snap.Info
	if s == nil || i.State == cm.TimeWait {
		return
	}
	if ad.policies.judgeByAddress(s, s.admissionOf(i)) != nil {
		_ = ad.cm.Abort(snap.Handle, cep.ByPolicy) // it fails only for one that is already closing
	}
}

// NewPolicy replaces the agent's policy.
type NewPolicy struct{ Judge *policy.Judge }

func (in NewPolicy) apply(p *Pod) {
	p.policies.agent = in.Judge
	p.router.forget() // a route's partition can come from the policy
	p.admissions.startPass()
}

// NewLabelPolicy replaces the policy by label. Connections that exist are left alone.
type NewLabelPolicy struct{ Judge *labelpolicy.Judge }

func (in NewLabelPolicy) apply(p *Pod) {
	p.policies.labels = in.Judge
	p.queued.Revoke() // programs were told whom they may dial
}
