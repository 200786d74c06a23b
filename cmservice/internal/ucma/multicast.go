package ucma

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// MaxGroups bounds a pod's multicast joins.
const MaxGroups = 4096

// multicastQPN is where datagrams for a group are sent.
const multicastQPN = mad.MaxQPN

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
	uid      uint64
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

func (s *Space) joinIP(c *call) unix.Errno { return s.join(c, parseSockaddr(c.in[16:44]), 0) }

func (s *Space) joinAny(c *call) unix.Errno {
	a := parseSockaddr(c.in[24:152])
	if int(le.Uint16(c.in[20:])) != sizeOfFamily(a.family) {
		return unix.EINVAL
	}
	return s.join(c, a, le.Uint16(c.in[22:]))
}

func (s *Space) join(c *call, a sockaddr, flags uint16) unix.Errno {
	i := c.id
	switch {
	case a.family == 0 || flags > ucmabi.SendOnly || i.qpType != ucmabi.QPUD || i.state != addrBound && i.state != addrResolved:
		return unix.EINVAL
	case a.family == unix.AF_IB || i.src.family == unix.AF_IB:
		return unix.EOPNOTSUPP
	// Any other address would make the kernel's group, and the one that policy sees, differ.
	case !a.ip().IsMulticast() || a.ip().Is4In6():
		return unix.EINVAL
	case len(s.groups) >= MaxGroups:
		return unix.ENOMEM
	}
	for s.nextGroup++; s.groups[s.nextGroup] != nil; {
		s.nextGroup++
	}
	g := &group{number: s.nextGroup, id: i, uid: le.Uint64(c.in[8:]), address: a.ip(), port: a.port, sendOnly: flags == ucmabi.SendOnly}
	membership := g.membership()
	if err := s.host.Join(&membership); err != nil {
		return errnoOf(err)
	}
	s.addGroup(g)
	s.saveGroup(g)
	le.PutUint32(c.respond(4), uint32(g.number))
	return 0
}

func (s *Space) addGroup(g *group) {
	s.groups[g.number] = g
	s.groupsOf[g.id] = append(s.groupsOf[g.id], g)
}

// Joined gives a join its outcome. A join that has succeeded can still fail later.
func (s *Space) Joined(number GroupNumber, route *cm.Route, qkey mad.QKey, err error) {
	g := s.groups[number]
	if g == nil || g.state == joinFailed {
		return
	}
	e := &event{about: g.id}
	le.PutUint64(e.bytes[:], g.uid)
	le.PutUint32(e.bytes[8:], uint32(g.number))
	if err != nil {
		g.state = joinFailed
		le.PutUint32(e.bytes[12:], uint32(ucmabi.MulticastError))
		le.PutUint32(e.bytes[16:], uint32(-int32(errnoOf(err))))
	} else {
		g.state, g.id.qkey = joined, qkey
		le.PutUint32(e.bytes[12:], uint32(ucmabi.MulticastJoined))
		e.bytes.setDatagram(&cm.Resolution{QPN: multicastQPN, QKey: qkey}, route)
		s.invalidate(g.id)
		s.save(g.id)
	}
	s.saveGroup(g)
	s.enqueue(e)
}

// groupOf is the join that an event is about, if it is about one.
func (s *Space) groupOf(e *event) *group {
	if kind := e.bytes.kind(); kind != ucmabi.MulticastJoined && kind != ucmabi.MulticastError {
		return nil
	}
	return s.groups[GroupNumber(e.bytes.id())]
}

func (s *Space) leave(c *call) unix.Errno {
	g := s.groups[GroupNumber(c.u32(8))]
	switch {
	case g == nil:
		return unix.ENOENT
	case g.id.channel != c.channel:
		return unix.EINVAL
	}
	s.extract(g.id, func(e *event) bool { return s.groupOf(e) == g })
	s.removeGroup(g)
	le.PutUint32(c.respond(4), g.reported)
	return 0
}

func (s *Space) removeGroup(g *group) {
	s.host.Leave(g.number)
	s.host.Store(journal.Group, uint64(g.number), nil)
	delete(s.groups, g.number)
	s.groupsOf[g.id] = slices.DeleteFunc(s.groupsOf[g.id], func(o *group) bool { return o == g })
	if len(s.groupsOf[g.id]) == 0 {
		delete(s.groupsOf, g.id)
	}
}

func (s *Space) leaveAll(i *id) {
	for _, g := range slices.Clone(s.groupsOf[i]) {
		s.removeGroup(g)
	}
}

// Memberships lists the joins that have not failed.
func (s *Space) Memberships() (all []Membership) {
	for _, number := range slices.Sorted(maps.Keys(s.groups)) {
		if g := s.groups[number]; g.state != joinFailed {
			all = append(all, g.membership())
		}
	}
	return all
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

func (s *Space) saveGroup(g *group) {
	c := codec.Writer(nil)
	g.walk(&c, &g.id.number)
	s.host.Store(journal.Group, uint64(g.number), c.Buf)
}

func (s *Space) restoreGroups(records map[uint64][]byte) error {
	for _, number := range slices.Sorted(maps.Keys(records)) {
		var owner IDNumber
		g, c := &group{number: GroupNumber(number)}, codec.Reader(records[number])
		g.walk(&c, &owner)
		g.id = s.find(owner)
		if c.Err() != nil || g.id == nil {
			return fmt.Errorf("multicast join %d is damaged", number)
		}
		s.addGroup(g)
		s.nextGroup = max(s.nextGroup, g.number)
	}
	return nil
}

// rejoin starts afresh the joins whose outcome may have died with the last agent.
func (s *Space) rejoin() {
	for _, m := range s.Memberships() {
		if s.groups[m.Number].state == joined {
			continue
		}
		s.host.Leave(m.Number)
		if err := s.host.Join(&m); err != nil {
			s.Joined(m.Number, nil, 0, err)
		}
	}
}
