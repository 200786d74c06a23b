package kernelcm

import (
	"net/netip"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Port is a scope that the kernel's CM can serve.
type Port struct {
	ID       cep.PortID
	Ethernet bool
	// IfIndex is the interface that has the address asked about.
	IfIndex int
}

// Host is what a Bridge needs from its pod.
type Host interface {
	// PortOf finds the scope that has an address; on InfiniBand, in the given partition.
	PortOf(local netip.Addr, pkey mad.PKey) (Port, bool)
	// KeeperOf gives a client's keeper.
	KeeperOf(cep.Owner) Keeper
	// Busy reports that the driver is too far behind to be given a new ID.
	Busy() bool
	// ExpectsListener reports a service that has no listener, and may be about to get one.
	ExpectsListener(mad.ServiceID) bool
	// Screen sees each message before cep does, and returns false to take it for itself.
	Screen(*cep.Datagram) bool
	// Listening says that a client's listeners are now as ready as they can be.
	Listening(cep.Owner)
	// Joined gives a group's address and Q_Key, or why the pod is not in it.
	Joined(group GroupID, route cm.Route, qkey mad.QKey, err error)
	// Explain records a failure that cep's own account would not show.
	Explain(peer netip.Addr, reason string)
	// Store puts a record in the journal, or with nil deletes it.
	Store(kind journal.Kind, n uint64, record []byte)
}

// Bridge joins one pod's delegated endpoints to their kernel IDs. The caller
// passes it cep's datagrams and changed slots, and the driver's reports; and
// gives Ops to the driver once the journal has the turn's records.
type Bridge struct {
	cm   *cep.Manager
	host Host
	rand cep.Rand
	now  cep.Time
	ops  []Op

	// links has every ID. The other tables find those of one role.
	links   map[Key]*link
	byID    map[mad.CommID]*link
	bySlot  map[cep.Slot]*link
	members map[GroupID]*link
	// displaced have lost their slot to a new endpoint, and may still have a last message to send.
	displaced []*link
	// files has the keepers that have been given a file.
	files map[Keeper]bool

	// services has what the pod listens on, and serviceOf each listener's.
	services  map[mad.ServiceID]*service
	serviceOf map[cep.Slot]*service
	// putOff has the services that are to be reviewed again, so that the rest cost nothing.
	putOff map[*service]bool
	// starting counts each client's listeners that the kernel does not yet have.
	starting map[cep.Owner]int
	// ahead counts the listeners made ahead of their program in the second that ends at aheadUntil.
	ahead      int
	aheadUntil cep.Time
	// waiting has the requests that no listener has room for yet, oldest first.
	waiting []*request
	// queries has the SIDR requests that cep has yet to answer, by their peerID.
	queries map[mad.CommID]*link
	// unsure has the connections whose REP the last agent may not have sent.
	unsure      []*link
	unsureUntil cep.Time
	// due is when Expire next has work.
	due cep.Time
}

// link is one kernel ID.
type link struct {
	key    Key
	role   Role
	keeper Keeper
	// id is valid once created is set.
	id      ID
	created bool
	// subject is the endpoint's communication ID, the service ID or the group, by role.
	subject uint64

	// slot is a connection's place in cep.
	slot cep.Slot
	// established means that the kernel need not be told of data before the RTU.
	established bool
	// again means that the last agent may have sent the REP.
	again bool
}

func (l *link) commID() mad.CommID { return mad.CommID(l.subject) }

// peerID stands in for the peer's communication ID, which the kernel does not tell.
func (k Key) peerID() mad.CommID { return mad.CommID(k) }

// NewBridge makes a bridge without IDs.
func NewBridge(manager *cep.Manager, host Host, rand cep.Rand) *Bridge {
	return &Bridge{cm: manager, host: host, rand: rand, due: cep.Never,
		links: map[Key]*link{}, byID: map[mad.CommID]*link{}, bySlot: map[cep.Slot]*link{}, members: map[GroupID]*link{},
		files: map[Keeper]bool{}, queries: map[mad.CommID]*link{},
		services: map[mad.ServiceID]*service{}, serviceOf: map[cep.Slot]*service{}, putOff: map[*service]bool{},
		starting: map[cep.Owner]int{}}
}

// SetTime moves the clock that later inputs see.
func (b *Bridge) SetTime(now cep.Time) { b.now = now }

// TakeOps returns the work for the driver since the last call.
func (b *Bridge) TakeOps() []Op {
	ops := b.ops
	b.ops = nil
	return ops
}

// Connections counts the endpoints that have a kernel ID.
func (b *Bridge) Connections() int { return len(b.byID) }

// Deadline is when Expire next has work.
func (b *Bridge) Deadline() cep.Time { return b.due }

func (b *Bridge) wakeAt(t cep.Time) { b.due = min(b.due, t) }

func (b *Bridge) after(d time.Duration) cep.Time { return b.now + cep.Time(d) }

// Expire does what was put off.
func (b *Bridge) Expire() {
	b.due = cep.Never
	b.offerWaiting()
	b.reviewPutOff()
	b.confirmUnsure()
}

func (b *Bridge) submit(op Op) { b.ops = append(b.ops, op) }

func (b *Bridge) newLink(role Role, keeper Keeper, subject uint64) *link {
	l := &link{key: Key(b.rand.Uint64() | 1), role: role, keeper: keeper, subject: subject}
	b.links[l.key] = l
	b.noteFile(keeper)
	return l
}

func (b *Bridge) noteFile(keeper Keeper) {
	if !b.files[keeper] {
		b.files[keeper] = true
		b.saveFile(keeper)
	}
}

// release destroys an ID. The kernel then says all that the peer is still owed.
func (b *Bridge) release(l *link) {
	delete(b.links, l.key)
	if l.role == Connection {
		delete(b.byID, l.commID())
		if b.bySlot[l.slot] == l {
			delete(b.bySlot, l.slot)
		}
		delete(b.queries, l.key.peerID())
	}
	if l.created {
		b.host.Store(journal.KernelID, uint64(l.key), nil)
	}
	b.submit(Op{Kind: OpDestroy, Key: l.key})
}

// keepWith has an ID kept by the client that now owns it.
func (b *Bridge) keepWith(l *link, owner cep.Owner) {
	keeper := b.host.KeeperOf(owner)
	if keeper == l.keeper || b.host.Busy() {
		return
	}
	l.keeper = keeper
	b.noteFile(keeper)
	b.save(l)
	b.submit(Op{Kind: OpMove, Key: l.key, Keeper: keeper})
}

// KeeperGone says that the last client of a keeper has closed.
func (b *Bridge) KeeperGone(keeper Keeper) {
	if b.files[keeper] {
		delete(b.files, keeper)
		b.host.Store(journal.KernelFile, uint64(keeper), nil)
		b.submit(Op{Kind: OpCloseFile, Keeper: keeper})
	}
}

// Follow takes a slot of cep that has changed, after that turn's datagrams.
func (b *Bridge) Follow(slot cep.Slot) {
	for _, l := range b.displaced {
		b.release(l)
	}
	b.displaced = nil
	snap, _ := b.cm.Inspect(slot)
	if l := b.bySlot[slot]; l != nil {
		b.followConnection(l, &snap)
	}
	b.followListener(slot, &snap)
}

// Take acts on a report of the driver.
func (b *Bridge) Take(r *Report) {
	if r.Kind == Requested {
		b.requested(r)
		return
	}
	l := b.links[r.Key]
	if l == nil {
		return
	}
	if r.Kind == Created {
		l.id, l.created = r.ID, true
		b.save(l)
	}
	switch l.role {
	case Connection:
		b.connectionReport(l, r)
	case Listener:
		b.listenerReport(l, r)
	case Member:
		b.memberReport(l, r)
	}
}
