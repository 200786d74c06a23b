package ucma

import (
	"container/list"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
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
	ucmabi.EventResponse
}

// channelTable has a pod's event channels, with their IDs and their waiting events.
type channelTable struct {
	host     Host
	sessions Sessions
	ids      *idTable
	groups   *groupTable

	byOwner map[cep.Owner]*channel
	// eventsOf has each ID's waiting events, oldest first, and events counts them all.
	eventsOf map[IDNumber][]*event
	events   int
	// serial is the latest event's.
	serial EventSerial
}

func (ct *channelTable) join(i *id) {
	c := ct.byOwner[i.channel]
	if c == nil {
		ct.byOwner[i.channel] = &channel{first: i.number}
		i.previous, i.next = i.number, i.number
		return
	}
	first := ct.ids.find(c.first)
	last := ct.ids.find(first.previous)
	i.previous, i.next = last.number, first.number
	last.next, first.previous = i.number, i.number
}

// leave takes an ID that has no queued events.
func (ct *channelTable) leave(i *id) {
	if i.next == i.number {
		delete(ct.byOwner, i.channel)
		return
	}
	if c := ct.byOwner[i.channel]; c.first == i.number {
		c.first = i.next
	}
	ct.ids.find(i.previous).next = i.next
	ct.ids.find(i.next).previous = i.previous
}

func (ct *channelTable) enqueue(e *event) {
	ct.serial++
	e.serial = ct.serial
	ct.queue(e)
	ct.saveEvent(e)
}

func (ct *channelTable) queue(e *event) {
	i := e.about
	e.place = ct.byOwner[i.channel].queue.PushBack(e)
	ct.eventsOf[i.number] = append(ct.eventsOf[i.number], e)
	ct.events++
	ct.sessions.Pending(i.channel)
}

// dequeue takes the first event of a channel that has one, and counts it as reported.
func (ct *channelTable) dequeue(owner cep.Owner) *event {
	queue := &ct.byOwner[owner].queue
	e := queue.Remove(queue.Front()).(*event)
	own := ct.eventsOf[e.about.number]
	own[0] = nil
	ct.setEvents(e.about, own[1:])
	ct.host.Store(journal.CMEvent, uint64(e.serial), nil)
	ct.events--
	e.about.reported++
	if g := ct.groups.ofEvent(e); g != nil {
		g.reported++
		ct.groups.save(g)
	}
	return e
}

func everyEvent(*event) bool { return true }

// extract takes some of an ID's events out of its channel, and out of the journal.
func (ct *channelTable) extract(i *id, which func(*event) bool) (taken []*event) {
	var kept []*event
	for _, e := range ct.eventsOf[i.number] {
		if which(e) {
			ct.byOwner[i.channel].queue.Remove(e.place)
			ct.host.Store(journal.CMEvent, uint64(e.serial), nil)
			ct.sessions.Removed(i.channel, e.serial)
			taken = append(taken, e)
		} else {
			kept = append(kept, e)
		}
	}
	ct.setEvents(i, kept)
	ct.events -= len(taken)
	return taken
}

func (ct *channelTable) setEvents(i *id, events []*event) {
	if len(events) == 0 {
		delete(ct.eventsOf, i.number)
	} else {
		ct.eventsOf[i.number] = events
	}
}

func setOffer(e *ucmabi.EventResponse, o *cm.Offer, retryCount uint8) {
	e.Conn().Set(o, retryCount)
	e.ECE = o.ECE
}

// setDatagram leaves the address vector empty without a route.
func setDatagram(e *ucmabi.EventResponse, r *cm.Resolution, route *cm.Route) {
	p := &e.Datagram
	p.QPN, p.QKey = r.QPN, r.QKey
	p.PrivateSize = uint8(copy(p.Private[:], r.PrivateData))
	if route != nil {
		p.Vector = ucmabi.VectorOf(route)
	}
}

// report queues an event, unless the program has not yet claimed the ID by accepting it.
func (ct *channelTable) report(i *id, kind ucmabi.Event, status int32, fill func(*ucmabi.EventResponse)) {
	if i.uid != 0 {
		ct.post(i, i, kind, status, fill)
	}
}

func (ct *channelTable) post(about, subject *id, kind ucmabi.Event, status int32, fill func(*ucmabi.EventResponse)) {
	e := &event{about: about}
	e.User, e.ID, e.Kind, e.Status = about.uid, subject.number, kind, status
	if fill != nil {
		fill(&e.EventResponse)
	}
	ct.enqueue(e)
}

// requestOf is the new ID that an event announces, if it announces one.
func (ct *channelTable) requestOf(e *event) *id {
	if e.Kind != ucmabi.ConnectRequest {
		return nil
	}
	return ct.ids.find(e.ID)
}

func (ct *channelTable) saveEvent(e *event) {
	c := codec.Writer(ct.ids.scratch[:0])
	codec.Int(&c, &e.about.number)
	c.Padded(ucmabi.Bytes(&e.EventResponse))
	ct.ids.scratch = c.Buf
	ct.host.Store(journal.CMEvent, uint64(e.serial), c.Buf)
}
