package ucma

import (
	"fmt"
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// SaveAll stores every record again. The space may change while pause runs;
// if pause returns false, so does SaveAll.
func (s *Space) SaveAll(pause func() bool) bool {
	for _, events := range s.channels.eventsOf {
		for _, e := range events {
			s.channels.saveEvent(e)
		}
	}
	for _, g := range s.groups.byNumber {
		s.groups.save(g)
	}
	for _, number := range s.ids.numbers() {
		if i, isPacked := s.ids.packed.get(number); isPacked {
			s.ids.store(&i)
		} else if s.ids.unpacked[number] != nil {
			s.ids.store(s.ids.unpacked[number])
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
		if c.Err() != nil || i.number == 0 || s.ids.unpacked[i.number] != nil {
			return fmt.Errorf("librdmacm ID %d is damaged", number)
		}
		s.addID(i)
		s.ids.nextID = i.number
		if i.handle != 0 && cep.Slot(i.handle) <= s.cm.Slots() {
			s.ids.attach(i, i.handle)
		}
		if i.bound {
			s.binder.ports.Add(i.claim())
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
		c.Padded(ucmabi.Bytes(&e.EventResponse))
		e.about, s.channels.serial = s.ids.find(about), e.serial
		if e.about == nil || c.Err() != nil {
			return fmt.Errorf("librdmacm event %d is damaged", serial)
		}
		s.channels.queue(e)
	}
	for _, number := range numbers {
		s.finder.resumeLookUp(s.ids.unpacked[IDNumber(number)])
	}
	s.Review()
	s.rejoin()
	return nil
}
