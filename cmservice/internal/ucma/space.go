// Package ucma is the agent's side of the kernel's rdma_user_cm.h: the IDs,
// port spaces, commands and events that librdmacm expects, on top of cep. Its
// results and errno values follow Linux's. It has no socket: commands come in
// as bytes, and what it needs from the node it asks of a Host.
package ucma

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Host is what a Space needs from its pod. Errors should wrap a unix.Errno.
type Host interface {
	// Devices lists the pod's scopes that are in service.
	Devices() Devices
	// IsLocal reports whether any interface of the pod has the address.
	IsLocal(netip.Addr) bool
	// Resolve fails at once if there is no route, and else calls done, now or later.
	Resolve(d resolver.Destination, timeout time.Duration, done func(resolver.Route, error)) error
	// ServiceLevel is that of a traffic class, on RoCE.
	ServiceLevel(port cep.PortID, source netip.Addr, class uint8) uint8
	// HasRoom reports whether the node has memory for one more of the pod's IDs.
	HasRoom() bool
	// FreePort has Space.FreePort called for each channel whose program has exited.
	FreePort(mad.ServiceID)
	// WouldConnect reports whether policy allows a request now, and the quotas have room to spare.
	WouldConnect(*cep.Admission) bool
	// Terms gives the agent's part of a request over a path.
	Terms(*cm.Path) cep.Terms
	// StartExpecting says that a channel may listen on a service at any moment, and
	// StopExpecting that it now does, or will not. In a burst no more is done than to remember that.
	StartExpecting(cep.Owner, mad.ServiceID) (isBurst bool)
	StopExpecting(mad.ServiceID)
	// Join starts a multicast join, whose outcome comes to Joined. Leave ends it, and
	// Transfer says that it has moved to another channel.
	Join(*Membership) error
	Leave(GroupNumber)
	Transfer(GroupNumber, cep.Owner)
	// Store puts a record in the journal, or with nil deletes it.
	Store(kind journal.Kind, n uint64, record []byte)
}

// Sessions are told what happens to their channels.
type Sessions interface {
	// Pending says that a channel's queue has gained an event.
	Pending(cep.Owner)
	// Removed says that an event has left a channel's queue without being taken.
	Removed(cep.Owner, EventSerial)
	// Invalidate says that the answers granted for a channel no longer hold.
	Invalidate(cep.Owner)
}

// Config has a pod's limits and defaults.
type Config struct {
	MaxIDs int
	// MaxOwnEvents is how many events may wait when a program adds one of its own.
	MaxOwnEvents int
	// V6Only is the namespace's net.ipv6.bindv6only.
	V6Only bool
}

// Space holds one pod's IDs and event channels. A channel is named by the
// owner that its endpoints have in cep.
type Space struct {
	cfg  Config
	cm   *cep.Manager
	host Host
	rand cep.Rand

	// Each of these uses only those before it.
	ids       *idTable
	groups    *groupTable
	channels  *channelTable
	binder    *binder
	queries   *queries
	granter   *granter
	finder    *finder
	connector *connector

	listeners map[IDNumber]bool
	// running is the command that is being run, or was last.
	running call
}

// New makes an empty space.
func New(cfg Config, manager *cep.Manager, table *ports.Table, host Host, sessions Sessions, rand cep.Rand) *Space {
	s := &Space{cfg: cfg, cm: manager, host: host, rand: rand, listeners: map[IDNumber]bool{}}
	s.ids = &idTable{cfg: cfg, cm: manager, host: host, sessions: sessions, unpacked: map[IDNumber]*id{}, packed: newPackedIDs()}
	s.groups = &groupTable{host: host, byNumber: map[GroupNumber]*group{}, ofID: map[*id][]*group{}}
	s.channels = &channelTable{host: host, sessions: sessions, ids: s.ids, groups: s.groups,
		byOwner: map[cep.Owner]*channel{}, eventsOf: map[IDNumber][]*event{}}
	s.binder = &binder{cfg: cfg, host: host, rand: rand, ports: table,
		closedListeners: map[mad.ServiceID]cep.Owner{}, chosenPorts: map[mad.ServiceID]IDNumber{}, reserved: map[mad.ServiceID]*Reservation{}}
	s.queries = &queries{cm: manager, host: host}
	s.granter = &granter{cm: manager, host: host}
	s.finder = &finder{host: host, ids: s.ids, channels: s.channels, binder: s.binder, granter: s.granter}
	s.connector = &connector{cm: manager, host: host, ids: s.ids, channels: s.channels}
	return s
}

// Usage counts the IDs, and the events on all channels.
func (s *Space) Usage() (ids, events int) { return s.ids.count(), s.channels.events }

// Footprint estimates the bytes that the space holds.
func (s *Space) Footprint() int {
	const eachID, eachMapEntry, eachEvent, eachGroup = 224, 45, 520, 200
	mapEntries := s.ids.mostIDs + len(s.binder.chosenPorts) + len(s.binder.reserved)
	return len(s.ids.unpacked)*eachID + mapEntries*eachMapEntry + s.channels.events*eachEvent + len(s.groups.byNumber)*eachGroup + s.ids.packed.footprint()
}

// Shrink gives back the room that a burst of IDs has left in the maps, if that is most of it.
func (s *Space) Shrink() {
	s.ids.packed.shrink()
	if len(s.ids.unpacked) < s.ids.mostIDs/2 {
		s.ids.unpacked = maps.Collect(maps.All(s.ids.unpacked))
		s.ids.bySlot = slices.Clone(s.ids.bySlot[:min(len(s.ids.bySlot), int(s.cm.Slots())+1)])
		s.binder.chosenPorts = maps.Collect(maps.All(s.binder.chosenPorts))
		s.channels.eventsOf, s.ids.mostIDs = maps.Collect(maps.All(s.channels.eventsOf)), len(s.ids.unpacked)
	}
}

// Channels lists those that have an ID.
func (s *Space) Channels() []cep.Owner { return slices.Sorted(maps.Keys(s.channels.byOwner)) }

// EndTurn stores the IDs that have changed, and packs the connections that have become idle.
// Call it between commands and events, before the turn's records are written.
func (s *Space) EndTurn() {
	s.ids.storeUnsaved()
	s.ids.pack(s.isIdleConnection)
}

func (s *Space) isIdleConnection(i *id) bool {
	if i.state != connecting || i.hasAnswers || s.channels.eventsOf[i.number] != nil || s.groups.ofID[i] != nil {
		return false
	}
	slot := cep.Slot(i.handle)
	// A packed ID keeps its place until it is needed, though its endpoint may have gone.
	isFree := s.ids.packed.pages[slot/pageSize] == nil || s.ids.packed.at(slot).handle == 0
	return s.cm.State(i.handle) == cm.Established && isFree
}

// Deliver turns an event of cep into what Linux would report, if anything.
func (s *Space) Deliver(ev *cm.Event) {
	if ev.Listener != 0 {
		s.newRequest(ev)
		return
	}
	i := s.ids.withHandle(ev.Endpoint)
	if i == nil {
		return
	}
	s.ids.invalidate(i)
	switch {
	case i.state == listening && ev.Kind == cm.EventPortGone:
		s.ids.detach(i)
		s.ids.save(i)
	case i.state == disconnected && ev.Kind == cm.EventTimeWaitOver:
		s.channels.report(i, ucmabi.TimeWaitExit, 0, nil)
	case i.state == connecting:
		s.connector.progress(i, ev)
	}
}

// Review follows a change in the pod's devices. Call it before cep hears of it.
func (s *Space) Review() {
	numbers := s.ids.numbers()
	slices.Sort(numbers)
	for _, number := range numbers {
		if i, isPacked := s.ids.packed.get(number); isPacked && s.host.Devices().at(i.port) != nil && i.addressLost == (s.host.Devices().with(&i.src) == nil) {
			continue
		}
		i := s.ids.find(number)
		if i == nil || i.port == 0 || i.state == removed {
			continue
		}
		s.ids.invalidate(i)
		if s.host.Devices().at(i.port) == nil {
			s.channels.report(i, ucmabi.DeviceRemoval, 0, nil)
			i.state = removed
			s.binder.unbind(i)
			for _, g := range s.groups.ofID[i] {
				s.host.Leave(g.number)
				g.state = joinFailed
				s.groups.save(g)
			}
			s.ids.save(i)
		} else if lost := s.host.Devices().with(&i.src) == nil; lost != i.addressLost {
			i.addressLost = lost
			if lost {
				s.channels.report(i, ucmabi.AddrChange, 0, nil)
			}
			s.ids.save(i)
		}
	}
}
