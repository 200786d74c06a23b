package ucma

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// MaxGroups bounds a pod's multicast joins.
const MaxGroups = 4096

// GroupNumber is what the program calls a join.
type GroupNumber uint32

// Membership is a join, as the host needs it.
type Membership struct {
	Number       GroupNumber
	Channel      cep.Owner
	Port         cep.PortID
	Local, Group netip.Addr
	// Space and ServicePort are what policy's port conditions see.
	Space       mad.PortSpace
	ServicePort uint16
	SendOnly    bool
}

// groupState is how far a join has got. The values are stored.
type groupState uint8

const (
	joining groupState = iota
	joined
	// A failed join stays until the program leaves it, as on Linux.
	joinFailed
)

// group is one join.
type group struct {
	number   GroupNumber
	id       *id
	uid      ucmabi.UserID
	address  netip.Addr
	port     uint16
	sendOnly bool
	state    groupState
	// reported counts the join's events that the program has had.
	reported uint32
}

func (g *group) membership() Membership {
	i := g.id
	return Membership{Number: g.number, Channel: i.channel, Port: i.port, Local: i.src.ip(), Group: g.address,
		Space: i.space, ServicePort: g.port, SendOnly: g.sendOnly}
}

// walk is the stored format. A change to it needs a new journal version.
func (g *group) walk(c *codec.Coder, id *IDNumber) {
	codec.Int(c, id)
	codec.Int(c, &g.uid)
	c.Addr(&g.address)
	codec.Int(c, &g.port)
	c.Bool(&g.sendOnly)
	codec.Int(c, &g.state)
	codec.Int(c, &g.reported)
}

// groupTable has a pod's multicast joins.
type groupTable struct {
	host     Host
	byNumber map[GroupNumber]*group
	ofID     map[*id][]*group
	// last is the number of the latest join.
	last GroupNumber
}

func (gt *groupTable) add(g *group) {
	gt.byNumber[g.number] = g
	gt.ofID[g.id] = append(gt.ofID[g.id], g)
}

// ofEvent is the join that an event is about, if it is about one.
func (gt *groupTable) ofEvent(e *event) *group {
	if kind := e.Kind; kind != ucmabi.MulticastJoined && kind != ucmabi.MulticastError {
		return nil
	}
	return gt.byNumber[GroupNumber(e.ID)]
}

func (gt *groupTable) remove(g *group) {
	gt.host.Leave(g.number)
	gt.host.Store(journal.Group, uint64(g.number), nil)
	delete(gt.byNumber, g.number)
	gt.ofID[g.id] = slices.DeleteFunc(gt.ofID[g.id], func(o *group) bool { return o == g })
	if len(gt.ofID[g.id]) == 0 {
		delete(gt.ofID, g.id)
	}
}

func (gt *groupTable) leaveAll(i *id) {
	for _, g := range slices.Clone(gt.ofID[i]) {
		gt.remove(g)
	}
}

func (gt *groupTable) save(g *group) {
	c := codec.Writer(nil)
	g.walk(&c, &g.id.number)
	gt.host.Store(journal.Group, uint64(g.number), c.Buf)
}
