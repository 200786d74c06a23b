package pod

import (
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// admissions holds requests and connections to the policies, and acts on a denial.
type admissions struct {
	cfg         *Config
	turn        *turn
	cm          *cep.Manager
	carrier     *carrier.Carrier
	ids         *ucma.Space
	scopes      *scopeTable
	clients     *clientTable
	policies    *Policies
	reporter    *reporter
	revocations *revocations
	approvals   *approvals

	// cursor is the next slot to hold against a new policy, or zero.
	cursor cep.Slot
}

func (ad *admissions) admit(a cep.Admission) error {
	s := ad.scopes.find(a.Port)
	rules := ad.policies.rulesOf(s)
	err := rules.Judge(a)
	if err == nil {
		if ad.cfg.debug != nil {
			ad.cfg.debug.Debug("allowed", zap.Bool("inbound", a.Inbound), zap.Stringer("peer", a.PeerGID),
				zap.Stringer("service", a.ServiceID), zap.String("by", rules.Allowing(a)))
		}
		return nil
	}
	ad.cfg.Log.Warn("denied", zap.Bool("inbound", a.Inbound), zap.Stringer("peer", a.PeerGID), zap.Stringer("service", a.ServiceID), zap.Error(err))
	ad.reporter.denied(&rules, &a, err)
	// cep records an inbound denial itself.
	if !a.Inbound {
		ad.cm.Counters(s.id).Drops[cep.DropPolicy]++
		ad.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseDenied, Interface: s.IfName, PKey: s.PKey, Peer: a.PeerGID.String(),
			Reason: podproto.FailureOf(err).Detail, PeerPod: rules.NamePeer(rules.PeerAddress(a))})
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
	rules := ad.policies.rulesOf(s)
	return (!a.Foreign || s.link.Ethernet) && rules.Judge(*a) == nil
}

func (ad *admissions) hearsDefault(port cep.PortID, peer mad.GID) bool {
	rules := ad.policies.rulesOf(ad.scopes.find(port))
	return rules.GrantsDefault(peer)
}

// isPod is false unless policy by label knows a RoCE peer.
func (ad *admissions) isPod(port cep.PortID, peer mad.GID) bool {
	rules := ad.policies.rulesOf(ad.scopes.find(port))
	return rules.NamePeer(peer.IP()) != ""
}

// rulesForExisting is nil unless the scope's rules say to end what they no longer allow.
func (ad *admissions) rulesForExisting(port cep.PortID) *access.Rules {
	s := ad.scopes.linked(port)
	if s == nil {
		return nil
	}
	rules := ad.policies.rulesOf(s)
	if !rules.Disconnects() {
		return nil
	}
	return rules.Certain()
}

// startPass begins to end what the policies no longer allow, if they say to.
func (ad *admissions) startPass() {
	ad.cursor = 0
	if slices.ContainsFunc(ad.scopes.all, func(s *scope) bool { return ad.rulesForExisting(s.id) != nil }) {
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
	rules := ad.rulesForExisting(snap.Port)
	if rules == nil || snap.Info.State == cm.TimeWait || ad.revocations.has(&snap) {
		return
	}
	if rules.Judge(rules.AdmissionOf(&snap.Info)) == nil {
		return
	}
	why := cep.ByPolicy
	if rules.IsQuarantined {
		why = cep.Quarantined
	}
	ad.revocations.revoke(&snap, why, nil)
	ad.approvals.follow(slot)
}
