package ucma

import (
	"iter"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
)

// Queued is how many events wait on a channel.
func (s *Space) Queued(owner cep.Owner) int {
	if c := s.channels.byOwner[owner]; c != nil {
		return c.queue.Len()
	}
	return 0
}

// Waiting is an event in a channel's queue. It is valid until the space changes.
type Waiting struct{ event *event }

// Waiting lists a channel's events, oldest first.
func (s *Space) Waiting(owner cep.Owner) iter.Seq[Waiting] {
	return func(yield func(Waiting) bool) {
		if s.Queued(owner) == 0 {
			return
		}
		for place := s.channels.byOwner[owner].queue.Front(); place != nil; place = place.Next() {
			if !yield(Waiting{place.Value.(*event)}) {
				return
			}
		}
	}
}

// Serial is what Host.Removed calls the event.
func (w Waiting) Serial() EventSerial { return w.event.serial }

// About is the ID that takes the event along when it is destroyed.
func (w Waiting) About() IDNumber { return w.event.about.number }

// Bytes is what GET_EVENT answers.
func (w Waiting) Bytes() []byte { return ucmabi.Bytes(&w.event.EventResponse) }

// CrowdsBacklog reports a request whose listener could soon refuse another.
func (s *Space) CrowdsBacklog(w Waiting) bool {
	const usualBacklog = 1024
	l := w.event.about
	backlog := l.backlog
	if backlog == 0 || backlog > usualBacklog {
		backlog = usualBacklog
	}
	return l.state == listening && 2*len(s.channels.eventsOf[l.number]) >= int(backlog)
}

// Taken says that the program has had the first events of a channel.
func (s *Space) Taken(channel cep.Owner, count int) {
	for range min(count, s.Queued(channel)) {
		e := s.channels.dequeue(channel)
		s.ids.save(e.about)
		if request := s.channels.requestOf(e); request != nil {
			s.cm.Claim(request.handle)
		}
	}
}

// DiscardEvents empties the queue of a channel that nobody reads any more. The IDs
// of the requests in it stay on the channel.
func (s *Space) DiscardEvents(owner cep.Owner) {
	for s.Queued(owner) > 0 {
		first := s.channels.byOwner[owner].queue.Front().Value.(*event)
		s.channels.extract(first.about, everyEvent)
	}
}
