package pod

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// join passes a multicast join to the kernel's CM, if the policy allows it.
func (ad *admissions) join(m *ucma.Membership) error {
	s := ad.scopes.linked(m.Port)
	if err := ad.checkJoin(s, m); err != nil {
		cause := nodeapi.CauseMulticast
		if errors.Is(err, cm.ErrDenied) {
			cause = nodeapi.CauseDenied
		}
		reason := "a multicast join failed: " + podproto.FailureOf(err).Detail
		ad.reporter.failed(nodeapi.Failure{Cause: cause, Peer: m.Group.String(), Reason: reason})
		return err
	}
	return ad.carrier.Join(carrier.GroupID(m.Number), carrier.Membership{Owner: m.Channel, Space: m.Space,
		Local: m.Local, Group: m.Group, IfIndex: s.link.InterfaceOf(m.Local).IfIndex, SendOnly: m.SendOnly})
}

func (ad *admissions) checkJoin(s *scope, m *ucma.Membership) error {
	switch {
	case s == nil || ad.clients.byOwner[m.Channel] == nil:
		return unix.ENODEV
	case s.noKernel != nil:
		return fmt.Errorf("%w: it takes the kernel's CM, and %w", unix.EOPNOTSUPP, s.noKernel)
	}
	rules := ad.policies.rulesOf(s)
	err := judgeJoin(s, m, &rules)
	if err != nil {
		ad.cm.Counters(s.id).Drops[cep.DropPolicy]++
		ad.reporter.denied(&rules, new(admissionOfJoin(s, m)), err)
	}
	return err
}

// admissionOfJoin takes the group for a peer.
func admissionOfJoin(s *scope, m *ucma.Membership) cep.Admission {
	a := cep.Admission{Owner: m.Channel, Port: s.id, ServiceID: m.Space.Service(m.ServicePort), PeerGID: mad.GIDFromIP(m.Group), PeerIP: m.Group, PKey: s.PKey}
	// RoCE's groups are all in the default partition, and know no limited members.
	if s.link.Ethernet && s.PKey != mad.DefaultPKey {
		a.PKey, a.Foreign = mad.DefaultPKey, true
	}
	return a
}

// judgeJoin has the pod send to the group and, unless it only sends, receive from it.
func judgeJoin(s *scope, m *ucma.Membership, rules *access.Rules) error {
	a := admissionOfJoin(s, m)
	if err := rules.Judge(a); err != nil {
		return err
	}
	if m.SendOnly {
		return nil
	}
	a.Inbound = true
	return rules.Judge(a)
}

// leaveDeniedGroups takes the pod out of the groups that the policy no longer allows.
func (ad *admissions) leaveDeniedGroups() {
	for _, m := range ad.ids.Memberships() {
		rules := ad.rulesForExisting(m.Port)
		if rules != nil && judgeJoin(ad.scopes.find(m.Port), &m, rules) != nil {
			ad.reporter.failed(nodeapi.Failure{Cause: nodeapi.CauseDenied, Peer: m.Group.String(), Reason: "taken out of the multicast group, because the policy no longer allows it"})
			ad.carrier.Leave(carrier.GroupID(m.Number))
			ad.ids.Joined(m.Number, &cm.Route{}, 0, cm.ErrDenied)
		}
	}
}

// joined gives the program the outcome of its join, and lets it send to the group.
func (ad *admissions) joined(join *carrier.JoinOutcome) {
	number := ucma.GroupNumber(join.Group)
	ad.ids.Joined(number, &join.Route, join.QKey, join.Err)
	m, isMember := ad.ids.Membership(number)
	s := ad.scopes.linked(m.Port)
	if !isMember || s == nil {
		return
	}
	a := admissionOfJoin(s, &m)
	ad.approvals.approveDatagrams(a, &join.Route)
	ad.reporter.datagramsAllowed(a, m.Channel)
	if !m.SendOnly {
		a.Inbound = true
		ad.reporter.datagramsAllowed(a, m.Channel)
	}
}
