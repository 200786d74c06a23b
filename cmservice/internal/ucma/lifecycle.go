package ucma

import (
	"maps"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func (s *Space) createID(c *call) unix.Errno {
	args := argsOf[ucmabi.CreateIDArgs](c)
	space, t := args.Space, args.QPType
	switch space {
	case mad.SpaceTCP:
		t = ucmabi.QPRC
	case mad.SpaceUDP, mad.SpaceIPoIB:
		t = ucmabi.QPUD
	case mad.SpaceIB:
	default:
		return unix.EINVAL
	}
	switch {
	case c.number == 0:
		c.id = s.newID(c.channel, space, t)
	case !s.ids.exists(c.number):
		c.id = s.newNumberedID(c.number, c.channel, space, t)
	}
	if c.id == nil {
		return unix.ENOMEM
	}
	c.id.uid = args.User
	*respond[IDNumber](c) = c.id.number
	return 0
}

func (s *Space) newID(channel cep.Owner, space mad.PortSpace, t ucmabi.QPType) *id {
	if !s.ids.hasRoom() {
		return nil
	}
	return s.newNumberedID(s.ReserveNumbers(1), channel, space, t)
}

func (s *Space) newNumberedID(number IDNumber, channel cep.Owner, space mad.PortSpace, t ucmabi.QPType) *id {
	i := &id{number: number, channel: channel, space: space, qpType: t, psn: max(mad.PSN(s.rand.Uint64())&mad.MaxPSN, 1)}
	s.addID(i)
	return i
}

func (s *Space) addID(i *id) {
	s.ids.keepUnpacked(i)
	s.channels.join(i)
}

// ReserveNumbers returns the first of so many numbers in a row that no ID has, and that
// it gives to no other until the numbers wrap around.
func (s *Space) ReserveNumbers(count int) IDNumber {
	for free := 0; free < count; free++ {
		s.ids.nextID++
		if s.ids.nextID == 0 || s.ids.exists(s.ids.nextID) {
			free = -1
		}
	}
	return s.ids.nextID - IDNumber(count-1)
}

// SkipNumbers keeps the last agent's reservations, which end at last.
func (s *Space) SkipNumbers(last IDNumber) { s.ids.nextID = max(s.ids.nextID, last) }

func (s *Space) destroyID(c *call) unix.Errno {
	s.destroy(c.id)
	*respond[uint32](c) = c.id.reported
	return 0
}

func (s *Space) destroy(i *id) {
	for _, e := range s.channels.extract(i, everyEvent) {
		// Nobody will ever hear of a request that the listener had not reported.
		if request := s.channels.requestOf(e); request != nil {
			s.destroy(request)
		}
	}
	if i.state == listening {
		s.binder.expectOnClosedPort(i)
	}
	s.groups.leaveAll(i)
	s.binder.unbind(i)
	s.ids.detach(i)
	s.channels.leave(i)
	delete(s.listeners, i.number)
	delete(s.ids.unpacked, i.number)
	s.host.Store(journal.CMID, uint64(i.number), nil)
}

// CloseChannel destroys up to limit IDs of a channel, as closing the device would
// destroy them all. It reports whether none is left.
func (s *Space) CloseChannel(owner cep.Owner, limit int) (done bool) {
	for ; limit > 0 && s.channels.byOwner[owner] != nil; limit-- {
		s.destroy(s.ids.find(s.channels.byOwner[owner].first))
	}
	maps.DeleteFunc(s.binder.closedListeners, func(_ mad.ServiceID, c cep.Owner) bool { return c == owner })
	return s.channels.byOwner[owner] == nil
}

// FreePort destroys those IDs of a closed channel that have a port.
func (s *Space) FreePort(owner cep.Owner, service mad.ServiceID) {
	c := s.channels.byOwner[owner]
	if c == nil {
		return
	}
	var holders []IDNumber
	for i, more := s.ids.find(c.first), true; more; i = s.ids.find(i.next) {
		if i.bound && i.service(&i.src) == service {
			holders = append(holders, i.number)
		}
		more = i.next != c.first
	}
	for _, number := range holders {
		// A listener takes its unreported requests along.
		if i := s.ids.find(number); i != nil {
			s.destroy(i)
		}
	}
}

func (s *Space) migrateID(c *call) unix.Errno {
	i := s.ids.find(argsOf[ucmabi.Question](c).ID)
	switch {
	case i == nil:
		return unix.ENOENT
	case i.channel != c.from:
		return unix.EINVAL
	}
	s.migrate(i, c.channel)
	c.result.Subject = i.number
	*respond[uint32](c) = i.reported
	return 0
}

// migrate moves an ID to a channel, with its events and the requests that they announce.
func (s *Space) migrate(i *id, channel cep.Owner) {
	events := s.channels.extract(i, everyEvent)
	s.channels.leave(i)
	i.channel = channel
	s.channels.join(i)
	s.cm.Transfer(i.handle, channel)
	for _, g := range s.groups.ofID[i] {
		s.host.Transfer(g.number, channel)
	}
	s.ids.save(i)
	for _, e := range events {
		s.channels.enqueue(e)
		if request := s.channels.requestOf(e); request != nil {
			s.migrate(request, channel)
		}
	}
}
