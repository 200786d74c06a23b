package ucma

import (
	"fmt"
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// walk is the stored format. A change to it needs a new journal version.
func (i *id) walk(c *codec.Coder) {
	codec.Int(c, &i.channel)
	codec.Int(c, &i.uid)
	codec.Int(c, &i.space)
	codec.Int(c, &i.qpType)
	codec.Int(c, &i.state)
	i.src.walk(c)
	i.dst.walk(c)
	codec.Int(c, &i.port)
	c.Path(&i.path)
	codec.Int(c, &i.pathErr)
	codec.Int(c, &i.timeout)
	codec.Int(c, &i.handle)
	for _, flag := range [...]*bool{&i.bound, &i.addressLost, &i.reuseAddr, &i.afOnly, &i.afOnlySet, &i.tosSet, &i.ackTimeoutSet} {
		c.Bool(flag)
	}
	codec.Int(c, &i.tos)
	codec.Int(c, &i.ackTimeout)
	codec.Int(c, &i.qkey)
	codec.Int(c, &i.psn)
	codec.Int(c, &i.reported)
	codec.Int(c, &i.backlog)
}

func (s *Space) save(i *id) {
	s.offerToPack(i)
	s.store(i)
}

func (s *Space) store(i *id) {
	c := codec.Writer(s.scratch[:0])
	i.walk(&c)
	s.scratch = c.Buf
	s.host.Store(journal.CMID, uint64(i.number), c.Buf)
}

func (s *Space) saveEvent(e *event) {
	c := codec.Writer(s.scratch[:0])
	codec.Int(&c, &e.about.number)
	c.Padded(e.bytes[:])
	s.scratch = c.Buf
	s.host.Store(journal.CMEvent, uint64(e.serial), c.Buf)
}

// SaveAll stores every record again. The space may change while pause runs;
// if pause returns false, so does SaveAll.
func (s *Space) SaveAll(pause func() bool) bool {
	for _, events := range s.eventsOf {
		for _, e := range events {
			s.saveEvent(e)
		}
	}
	for _, g := range s.groups {
		s.saveGroup(g)
	}
	for _, number := range s.numbers() {
		if i, isPacked := s.packed.get(number); isPacked {
			s.store(&i)
		} else if s.ids[number] != nil {
			s.store(s.ids[number])
		}
		if !pause() {
			return false
		}
	}
	return true
}

// Restore loads a pod's records into an empty space.
func (s *Space) Restore(records *journal.Records) error {
	numbers := slices.Sorted(maps.Keys(records[journal.CMID]))
	for _, number := range numbers {
		i, c := &id{number: IDNumber(number)}, codec.Reader(records[journal.CMID][number])
		i.walk(&c)
		if c.Err() != nil || i.number == 0 || s.ids[i.number] != nil {
			return fmt.Errorf("librdmacm ID %d is damaged", number)
		}
		s.addID(i)
		s.nextID = i.number
		if i.handle != 0 && cep.Slot(i.handle) <= s.cm.Slots() {
			s.attach(i, i.handle)
		}
		if i.bound {
			s.ports.Add(i.claim())
		}
		if i.state == listening {
			s.listeners[i.number] = true
		}
	}
	if err := s.restoreGroups(records[journal.Group]); err != nil {
		return err
	}
	for _, serial := range slices.Sorted(maps.Keys(records[journal.CMEvent])) {
		var about IDNumber
		e, c := &event{serial: EventSerial(serial)}, codec.Reader(records[journal.CMEvent][serial])
		codec.Int(&c, &about)
		c.Padded(e.bytes[:])
		e.about, s.serial = s.find(about), e.serial
		if e.about == nil || c.Err() != nil {
			return fmt.Errorf("librdmacm event %d is damaged", serial)
		}
		s.queue(e)
	}
	for _, number := range numbers {
		s.resumeLookUp(s.ids[IDNumber(number)])
	}
	s.Review()
	s.rejoin()
	return nil
}

// resumeLookUp starts again a look-up that died with the last agent.
func (s *Space) resumeLookUp(i *id) {
	switch i.state {
	case addrQuery:
		if errno := s.lookUp(i); errno != 0 {
			s.resolved(i, i.dst.ip(), nil, errno)
			s.save(i)
		}
	case routeQuery:
		s.lookUpPath(i)
	default:
	}
}
