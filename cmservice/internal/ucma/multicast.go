package ucma

import (
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// multicastQPN is where datagrams for a group are sent.
const multicastQPN = mad.MaxQPN

func (s *Space) joinIP(c *call) unix.Errno {
	args := argsOf[ucmabi.JoinIPArgs](c)
	return s.join(c, args.User, parseSockaddr(args.Group[:]), 0)
}

func (s *Space) joinAny(c *call) unix.Errno {
	args := argsOf[ucmabi.JoinArgs](c)
	a := parseSockaddr(args.Group[:])
	if int(args.GroupSize) != sizeOfFamily(a.family) {
		return unix.EINVAL
	}
	return s.join(c, args.User, a, args.Flags)
}

func (s *Space) join(c *call, user ucmabi.UserID, a sockaddr, flags uint16) unix.Errno {
	i := c.id
	hasAddress := i.state == addrBound || i.state == addrResolved
	isValid := a.family != 0 && flags <= ucmabi.SendOnly
	switch {
	case !isValid || !hasAddress || i.qpType != ucmabi.QPUD:
		return unix.EINVAL
	case a.family == unix.AF_IB || i.src.family == unix.AF_IB:
		return unix.EOPNOTSUPP
	// Any other address would make the kernel's group, and the one that policy sees, differ.
	case !a.ip().IsMulticast() || a.ip().Is4In6():
		return unix.EINVAL
	case len(s.groups.byNumber) >= MaxGroups:
		return unix.ENOMEM
	}
	s.groups.last++
	for s.groups.byNumber[s.groups.last] != nil {
		s.groups.last++
	}
	g := &group{number: s.groups.last, id: i, uid: user, address: a.ip(), port: a.port, sendOnly: flags == ucmabi.SendOnly}
	membership := g.membership()
	if err := s.host.Join(&membership); err != nil {
		return errnoOf(err)
	}
	s.groups.add(g)
	s.groups.save(g)
	*respond[GroupNumber](c) = g.number
	return 0
}

// Joined gives a join its outcome. A join that has succeeded can still fail later.
func (s *Space) Joined(number GroupNumber, route *cm.Route, qkey mad.QKey, err error) {
	g := s.groups.byNumber[number]
	if g == nil || g.state == joinFailed {
		return
	}
	e := &event{about: g.id}
	e.User, e.ID = g.uid, ucmabi.ID(g.number)
	if err != nil {
		g.state = joinFailed
		e.Kind, e.Status = ucmabi.MulticastError, -int32(errnoOf(err))
	} else {
		g.state, g.id.qkey = joined, qkey
		e.Kind = ucmabi.MulticastJoined
		setDatagram(&e.EventResponse, &cm.Resolution{QPN: multicastQPN, QKey: qkey}, route)
		s.ids.invalidate(g.id)
		s.ids.save(g.id)
	}
	s.groups.save(g)
	s.channels.enqueue(e)
}

func (s *Space) leave(c *call) unix.Errno {
	g := s.groups.byNumber[GroupNumber(argsOf[ucmabi.Question](c).ID)]
	switch {
	case g == nil:
		return unix.ENOENT
	case g.id.channel != c.channel:
		return unix.EINVAL
	}
	s.channels.extract(g.id, func(e *event) bool { return s.groups.ofEvent(e) == g })
	s.groups.remove(g)
	*respond[uint32](c) = g.reported
	return 0
}

// Membership finds a join that has not failed.
func (s *Space) Membership(number GroupNumber) (m Membership, found bool) {
	g := s.groups.byNumber[number]
	if g == nil || g.state == joinFailed {
		return m, false
	}
	return g.membership(), true
}

// Memberships lists the joins that have not failed.
func (s *Space) Memberships() (all []Membership) {
	for _, number := range slices.Sorted(maps.Keys(s.groups.byNumber)) {
		if g := s.groups.byNumber[number]; g.state != joinFailed {
			all = append(all, g.membership())
		}
	}
	return all
}

func (s *Space) restoreGroups(records map[uint64][]byte) error {
	for _, number := range slices.Sorted(maps.Keys(records)) {
		var owner IDNumber
		g, c := &group{number: GroupNumber(number)}, codec.Reader(records[number])
		g.walk(&c, &owner)
		g.id = s.ids.find(owner)
		if c.Err() != nil || g.id == nil {
			return fmt.Errorf("multicast join %d is damaged", number)
		}
		s.groups.add(g)
		s.groups.last = max(s.groups.last, g.number)
	}
	return nil
}

// rejoin starts afresh the joins whose outcome may have died with the last agent.
func (s *Space) rejoin() {
	for _, m := range s.Memberships() {
		if s.groups.byNumber[m.Number].state == joined {
			continue
		}
		s.host.Leave(m.Number)
		if err := s.host.Join(&m); err != nil {
			s.Joined(m.Number, nil, 0, err)
		}
	}
}
