package pod

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Join passes a multicast join to the kernel's CM, if the policy allows it.
func (h host) Join(m *ucma.Membership) error {
	p := h.pod
	if err := p.checkJoin(m); err != nil {
		cause := nodeapi.CauseMulticast
		if errors.Is(err, cm.ErrDenied) {
			cause = nodeapi.CauseDenied
		}
		p.noteFailure(nodeapi.Failure{Cause: cause, Peer: m.Group.String(), Reason: "a multicast join failed: " + podproto.FailureOf(err).Detail})
		return err
	}
	link := p.scope(m.Port).link
	return p.kernel.bridge.Join(bridge.GroupID(m.Number), bridge.Membership{Owner: m.Channel, Space: m.Space,
		Local: m.Local, Group: m.Group, IfIndex: link.InterfaceOf(m.Local).IfIndex, SendOnly: m.SendOnly})
}

func (h host) Leave(group ucma.GroupNumber) { h.pod.kernel.bridge.Leave(bridge.GroupID(group)) }

func (h host) Transfer(group ucma.GroupNumber, to cep.Owner) {
	h.pod.kernel.bridge.Transfer(bridge.GroupID(group), to)
}

func (p *Pod) checkJoin(m *ucma.Membership) error {
	s, c := p.linkedScope(m.Port), p.clients[m.Channel]
	switch {
	case s == nil || c == nil:
		return unix.ENODEV
	case s.noKernel != nil:
		return fmt.Errorf("%w: it takes the kernel's CM, and %w", unix.EOPNOTSUPP, s.noKernel)
	}
	err := judgeJoin(s, m, p.judge)
	if err != nil {
		p.cm.Counters(s.id).Drops[cep.DropPolicy]++
		p.auditDenial(s, admissionOfJoin(s, m), err)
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
func judgeJoin(s *scope, m *ucma.Membership, judge func(*scope, cep.Admission) error) error {
	a := admissionOfJoin(s, m)
	if err := judge(s, a); err != nil || m.SendOnly {
		return err
	}
	a.Inbound = true
	return judge(s, a)
}

// leaveDeniedGroups takes the pod out of the groups that the policy no longer allows.
func (p *Pod) leaveDeniedGroups() {
	for _, m := range p.ids.Memberships() {
		if s := p.linkedScope(m.Port); s != nil && judgeJoin(s, &m, p.judgeByAddress) != nil {
			p.noteFailure(nodeapi.Failure{Cause: nodeapi.CauseDenied, Peer: m.Group.String(), Reason: "taken out of the multicast group, because the policy no longer allows it"})
			p.kernel.bridge.Leave(bridge.GroupID(m.Number))
			p.ids.Joined(m.Number, &cm.Route{}, 0, cm.ErrDenied)
		}
	}
}
