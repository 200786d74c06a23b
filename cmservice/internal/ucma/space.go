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

// Device is a scope as librdmacm sees it.
type Device struct {
	Port      cep.PortID
	Adapter   mad.GUID
	Index     uint32
	IfIndex   int
	PortNum   uint8
	PKey      mad.PKey
	PKeyIndex uint16
	Ethernet  bool
	Addresses []cep.Address
}

// Host is what a Space needs from its pod. Errors should wrap a unix.Errno.
type Host interface {
	// Devices lists the pod's scopes that are in service.
	Devices() []Device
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
	// StopExpecting that it now does, or will not.
	StartExpecting(cep.Owner, mad.ServiceID)
	StopExpecting(mad.ServiceID)
	// Pending says that a channel's queue has gained an event.
	Pending(cep.Owner)
	// Removed says that an event has left a channel's queue without being taken.
	Removed(cep.Owner, EventSerial)
	// Invalidate says that answers prefetched for a channel no longer hold.
	Invalidate(cep.Owner)
	// Join starts a multicast join, whose outcome comes to Joined. Leave ends it, and
	// Transfer says that it has moved to another channel.
	Join(*Membership) error
	Leave(GroupNumber)
	Transfer(GroupNumber, cep.Owner)
	// Store puts a record in the journal, or with nil deletes it.
	Store(kind journal.Kind, n uint64, record []byte)
}

// Config has a pod's limits and defaults.
type Config struct {
	MaxIDs int
	// MaxOwnEvents is how many events may wait when a program adds one of its own.
	MaxOwnEvents int
	// V6Only is the namespace's net.ipv6.bindv6only.
	V6Only bool
}

// IDNumber is what the program calls an rdma_cm_id.
type IDNumber uint32

// state is the kernel's rdma_cm_state. The values are stored.
type state uint8

const (
	idle state = iota
	addrBound
	addrQuery
	addrResolved
	routeResolved
	connecting
	disconnected
	listening
	removed
	routeQuery
)

// id is one rdma_cm_id. It has no pointers, and its fields are ordered to leave no gaps.
type id struct {
	number  IDNumber
	channel cep.Owner
	uid     uint64
	space   mad.PortSpace
	qpType  ucmabi.QPType
	state   state

	// pathErr is the errno that the address's path came with.
	pathErr uint16
	bound   bool
	// addressLost means that the program has been told of its source address's loss.
	addressLost bool

	src, dst sockaddr
	port     cep.PortID
	// The neighbours in the ring of the channel's IDs.
	previous, next IDNumber
	path           cm.Path
	timeout        time.Duration
	handle         cm.Handle

	reuseAddr, afOnly, afOnlySet bool
	tos, ackTimeout              uint8
	tosSet, ackTimeoutSet        bool
	// hasPrefetched means that the library may hold answers about this ID.
	hasPrefetched     bool
	qkey              mad.QKey
	psn               mad.PSN
	reported, backlog uint32
}

// Space holds one pod's IDs and event channels. A channel is named by the
// owner that its endpoints have in cep.
type Space struct {
	cfg  Config
	cm   *cep.Manager
	host Host
	rand cep.Rand
	// ports is the pod's, and has other protocols' claims too.
	ports *ports.Table

	// Each ID is in ids or in packed. packable has those that Pack is to look at.
	ids      map[IDNumber]*id
	packed   packedIDs
	packable []IDNumber
	// bySlot has the ID of each of cep's slots, or zero.
	bySlot   []IDNumber
	channels map[cep.Owner]*channel
	// eventsOf has each ID's queued events, oldest first.
	eventsOf  map[IDNumber][]*event
	listeners map[IDNumber]bool
	// mostIDs is the size that the maps have grown to.
	mostIDs   int
	groups    map[GroupNumber]*group
	groupsOf  map[*id][]*group
	nextGroup GroupNumber
	// closedListeners has the services whose listener was destroyed, and its channel.
	closedListeners map[mad.ServiceID]cep.Owner
	// chosenPorts has the services that BIND chose for an ID, until the ID uses the port.
	chosenPorts map[mad.ServiceID]IDNumber
	// sources has the address of each class of bound IDs.
	sources []sockaddr
	events  int
	nextID  IDNumber
	serial  EventSerial

	scratch         []byte
	running, asking call
	answer          Result
}

// New makes an empty space.
func New(cfg Config, manager *cep.Manager, table *ports.Table, host Host, rand cep.Rand) *Space {
	return &Space{cfg: cfg, cm: manager, ports: table, host: host, rand: rand, ids: map[IDNumber]*id{}, packed: newPackedIDs(),
		channels: map[cep.Owner]*channel{}, eventsOf: map[IDNumber][]*event{}, listeners: map[IDNumber]bool{},
		closedListeners: map[mad.ServiceID]cep.Owner{}, chosenPorts: map[mad.ServiceID]IDNumber{},
		groups: map[GroupNumber]*group{}, groupsOf: map[*id][]*group{}}
}

// Usage counts the IDs, and the events on all channels.
func (s *Space) Usage() (ids, events int) { return s.count(), s.events }

// Footprint estimates the bytes that the space holds.
func (s *Space) Footprint() int {
	const eachID, eachMapEntry, eachEvent, eachGroup = 224, 45, 520, 200
	return len(s.ids)*eachID + (s.mostIDs+len(s.chosenPorts))*eachMapEntry + s.events*eachEvent + len(s.groups)*eachGroup + s.packed.footprint()
}

// Shrink gives back the room that a burst of IDs has left in the maps, if that is most of it.
func (s *Space) Shrink() {
	s.packed.shrink()
	if len(s.ids) < s.mostIDs/2 {
		s.ids = maps.Collect(maps.All(s.ids))
		s.bySlot = slices.Clone(s.bySlot[:min(len(s.bySlot), int(s.cm.Slots())+1)])
		s.chosenPorts = maps.Collect(maps.All(s.chosenPorts))
		s.eventsOf, s.mostIDs = maps.Collect(maps.All(s.eventsOf)), len(s.ids)
	}
}

func (s *Space) newID(channel cep.Owner, space mad.PortSpace, t ucmabi.QPType) *id {
	if !s.hasRoom() {
		return nil
	}
	return s.newNumberedID(s.ReserveNumbers(1), channel, space, t)
}

func (s *Space) hasRoom() bool { return s.count() < s.cfg.MaxIDs && s.host.HasRoom() }

// ReserveNumbers returns the first of so many numbers in a row that no ID has, and that
// it gives to no other until the numbers wrap around.
func (s *Space) ReserveNumbers(count int) IDNumber {
	for free := 0; free < count; free++ {
		s.nextID++
		if s.nextID == 0 || s.exists(s.nextID) {
			free = -1
		}
	}
	return s.nextID - IDNumber(count-1)
}

// SkipNumbers keeps the last agent's reservations, which end at last.
func (s *Space) SkipNumbers(last IDNumber) { s.nextID = max(s.nextID, last) }

func (s *Space) newNumberedID(number IDNumber, channel cep.Owner, space mad.PortSpace, t ucmabi.QPType) *id {
	i := &id{number: number, channel: channel, space: space, qpType: t, psn: max(mad.PSN(s.rand.Uint64())&mad.MaxPSN, 1)}
	s.addID(i)
	return i
}

func (s *Space) addID(i *id) {
	s.keepUnpacked(i)
	s.joinChannel(i)
}

func (s *Space) device(i *id) *Device {
	devices := s.host.Devices()
	for n := range devices {
		if devices[n].Port == i.port {
			return &devices[n]
		}
	}
	return nil
}

// withHandle is nil for an endpoint that no ID has.
func (s *Space) withHandle(h cm.Handle) *id {
	slot := int(cep.Slot(h))
	if slot >= len(s.bySlot) {
		return nil
	}
	if i := s.find(s.bySlot[slot]); i != nil && i.handle == h {
		return i
	}
	return nil
}

func (s *Space) attach(i *id, h cm.Handle) {
	slot := int(cep.Slot(h))
	for len(s.bySlot) <= slot {
		s.bySlot = append(s.bySlot, 0)
	}
	i.handle, s.bySlot[slot] = h, i.number
}

func (s *Space) detach(i *id) {
	if s.withHandle(i.handle) == i {
		s.bySlot[cep.Slot(i.handle)] = 0
	}
	_ = s.cm.Destroy(i.handle) // an ID without an endpoint has nothing to destroy
	i.handle = 0
}

func (s *Space) destroy(i *id) {
	for _, e := range s.extract(i, everyEvent) {
		// Nobody will ever hear of a request that the listener had not reported.
		if request := s.requestOf(e); request != nil {
			s.destroy(request)
		}
	}
	if i.state == listening {
		s.expectOnClosedPort(i)
	}
	s.leaveAll(i)
	s.unbind(i)
	s.detach(i)
	s.leaveChannel(i)
	delete(s.listeners, i.number)
	delete(s.ids, i.number)
	s.host.Store(journal.CMID, uint64(i.number), nil)
}

// requestOf is the new ID that an event announces, if it announces one.
func (s *Space) requestOf(e *event) *id {
	if e.bytes.kind() != ucmabi.ConnectRequest {
		return nil
	}
	return s.find(e.bytes.id())
}
