package cmservice

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Join passes a multicast join to the kernel's CM, if the policy allows it.
func (h commandHost) Join(m *ucma.Membership) error {
	err := h.checkJoin(m)
	if err != nil {
		h.noteFailure(nodeapi.Failure{Peer: m.Group.String(), Reason: "a multicast join failed: " + podproto.FailureOf(err).Detail})
		return err
	}
	link := h.scope(m.Port).link
	return h.kernel.bridge.Join(kernelcm.GroupID(m.Number), kernelcm.Membership{Owner: m.Channel, Space: m.Space,
		Local: m.Local, Group: m.Group, IfIndex: link.InterfaceOf(m.Local).IfIndex, SendOnly: m.SendOnly})
}

func (p *pod) checkJoin(m *ucma.Membership) error {
	s, client := p.scope(m.Port), p.sessions[m.Channel]
	switch {
	case s == nil || s.link == nil || client == nil:
		return unix.ENODEV
	case s.noKernel != nil:
		return fmt.Errorf("%w: it takes the kernel's CM, and %w", unix.EOPNOTSUPP, s.noKernel)
	// A library without a keeper would not pass the join's number on either.
	case client.keeper == 0:
		return fmt.Errorf("%w: the program's preload library is from an earlier release; restart the program", unix.EOPNOTSUPP)
	}
	err := s.judgeJoin(m)
	if err != nil {
		p.cm.Counters(s.id).Drops[cep.DropPolicy]++
	}
	return err
}

// judgeJoin takes the group for a peer, which the pod sends to and, unless it only sends, receives from.
func (s *scope) judgeJoin(m *ucma.Membership) error {
	a := cep.Admission{Port: s.id, ServiceID: m.Space.Service(m.ServicePort), PeerGID: mad.GIDFromIP(m.Group), PeerIP: m.Group, PKey: s.PKey}
	// RoCE's groups are all in the default partition, and know no limited members.
	if s.link.Ethernet && s.PKey != mad.DefaultPKey {
		a.PKey, a.Foreign = mad.DefaultPKey, true
	}
	if err := s.judge(a); err != nil || m.SendOnly {
		return err
	}
	a.Inbound = true
	return s.judge(a)
}

func (h commandHost) Leave(group ucma.GroupNumber) { h.kernel.bridge.Leave(kernelcm.GroupID(group)) }

func (h commandHost) Transfer(group ucma.GroupNumber, to cep.Owner) {
	h.kernel.bridge.Transfer(kernelcm.GroupID(group), to)
}

// enforceGroupPolicy takes the pod out of the groups that the policy no longer allows.
func (p *pod) enforceGroupPolicy() {
	for _, m := range p.ids.Memberships() {
		if s := p.scope(m.Port); s != nil && s.link != nil && s.judgeJoin(&m) != nil {
			p.noteFailure(nodeapi.Failure{Peer: m.Group.String(), Reason: "taken out of the multicast group, because the policy no longer allows it"})
			p.kernel.bridge.Leave(kernelcm.GroupID(m.Number))
			p.ids.Joined(m.Number, &cm.Route{}, 0, cm.ErrDenied)
		}
	}
}
