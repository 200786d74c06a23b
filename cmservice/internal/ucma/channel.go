package ucma

import (
	"container/list"
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// channel is one event channel. It exists while it has an ID.
type channel struct {
	// first is the oldest of its IDs, which form a ring.
	first IDNumber
	// queue has the events that the program has not had, oldest first.
	queue list.List
}

// EventSerial grows along a channel's queue.
type EventSerial uint64

type event struct {
	serial EventSerial
	// about is the ID that counts the event as its own: for a request, the listener.
	about *id
	// place is the event's element of its channel's queue.
	place *list.Element
	bytes eventBytes
}

// Channels lists those that have an ID.
func (s *Space) Channels() []cep.Owner { return slices.Sorted(maps.Keys(s.channels)) }

// Queued is how many events wait on a channel.
func (s *Space) Queued(owner cep.Owner) int {
	if c := s.channels[owner]; c != nil {
		return c.queue.Len()
	}
	return 0
}

func (s *Space) joinChannel(i *id) {
	c := s.channels[i.channel]
	if c == nil {
		s.channels[i.channel] = &channel{first: i.number}
		i.previous, i.next = i.number, i.number
		return
	}
	first := s.find(c.first)
	last := s.find(first.previous)
	i.previous, i.next = last.number, first.number
	last.next, first.previous = i.number, i.number
}

// leaveChannel takes an ID that has no queued events.
func (s *Space) leaveChannel(i *id) {
	if i.next == i.number {
		delete(s.channels, i.channel)
		return
	}
	if c := s.channels[i.channel]; c.first == i.number {
		c.first = i.next
	}
	s.find(i.previous).next = i.next
	s.find(i.next).previous = i.previous
}

// CloseChannel destroys up to limit IDs of a channel, as closing the device would
// destroy them all. It reports whether none is left.
func (s *Space) CloseChannel(owner cep.Owner, limit int) (done bool) {
	for ; limit > 0 && s.channels[owner] != nil; limit-- {
		s.destroy(s.find(s.channels[owner].first))
	}
	maps.DeleteFunc(s.closedListeners, func(_ mad.ServiceID, c cep.Owner) bool { return c == owner })
	return s.channels[owner] == nil
}

// DiscardEvents empties the queue of a channel that nobody reads any more. The IDs
// of the requests in it stay on the channel.
func (s *Space) DiscardEvents(owner cep.Owner) {
	for s.Queued(owner) > 0 {
		first := s.channels[owner].queue.Front().Value.(*event)
		s.extract(first.about, everyEvent)
	}
}

func (s *Space) enqueue(e *event) {
	s.serial++
	e.serial = s.serial
	s.queue(e)
	s.saveEvent(e)
}

func (s *Space) queue(e *event) {
	i := e.about
	e.place = s.channels[i.channel].queue.PushBack(e)
	s.eventsOf[i.number] = append(s.eventsOf[i.number], e)
	s.events++
	s.host.Pending(i.channel)
}

// dequeue takes the first event of a channel that has one, and counts it as reported.
func (s *Space) dequeue(owner cep.Owner) *event {
	queue := &s.channels[owner].queue
	e := queue.Remove(queue.Front()).(*event)
	own := s.eventsOf[e.about.number]
	own[0] = nil
	s.setEvents(e.about, own[1:])
	s.host.Store(journal.CMEvent, uint64(e.serial), nil)
	s.events--
	e.about.reported++
	if g := s.groupOf(e); g != nil {
		g.reported++
		s.saveGroup(g)
	}
	return e
}

func everyEvent(*event) bool { return true }

// extract takes some of an ID's events out of its channel, and out of the journal.
func (s *Space) extract(i *id, which func(*event) bool) (taken []*event) {
	var kept []*event
	for _, e := range s.eventsOf[i.number] {
		if which(e) {
			s.channels[i.channel].queue.Remove(e.place)
			s.host.Store(journal.CMEvent, uint64(e.serial), nil)
			s.host.Removed(i.channel, e.serial)
			taken = append(taken, e)
		} else {
			kept = append(kept, e)
		}
	}
	s.setEvents(i, kept)
	s.events -= len(taken)
	return taken
}

func (s *Space) setEvents(i *id, events []*event) {
	if len(events) == 0 {
		delete(s.eventsOf, i.number)
	} else {
		s.eventsOf[i.number] = events
	}
}
