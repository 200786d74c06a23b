package bridge

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// GroupID is the caller's name for one join of a multicast group.
type GroupID uint32

// Membership is a join.
type Membership struct {
	Owner        cep.Owner
	Space        mad.PortSpace
	Local, Group netip.Addr
	IfIndex      int
	SendOnly     bool
}

// Join has the kernel join a group, and later calls the host's Joined.
func (b *Bridge) Join(id GroupID, m Membership) error {
	if b.host.Busy() {
		return cm.ErrLimit.With("the pod has too many calls waiting for the kernel's CM")
	}
	l := b.links.add(kernelcm.Member, b.host.KeeperOf(m.Owner), uint64(id))
	b.members[id] = l
	b.links.submit(kernelcm.Op{Kind: kernelcm.OpJoin, Key: l.key, Keeper: l.keeper, Service: m.Space.Service(0), Transport: mad.UD,
		Local: netip.AddrPortFrom(m.Local, 0), Remote: m.Group, IfIndex: m.IfIndex, SendOnly: m.SendOnly})
	return nil
}

// Leave ends a join, if there is one.
func (b *Bridge) Leave(id GroupID) {
	if l := b.members[id]; l != nil {
		delete(b.members, id)
		b.links.release(l)
	}
}

// Transfer says that a join now belongs to another client.
func (b *Bridge) Transfer(id GroupID, to cep.Owner) {
	if l := b.members[id]; l != nil {
		b.links.keepWith(l, to)
	}
}

func (b *Bridge) memberReport(l *link, r *kernelcm.Report) {
	id := GroupID(l.subject)
	switch r.Kind {
	case kernelcm.Joined:
		b.host.Joined(id, r.Agreed.Route, r.QKey, nil)
	case kernelcm.Failed:
		b.Leave(id)
		b.host.Joined(id, cm.Route{}, 0, r.Err)
	default:
	}
}
