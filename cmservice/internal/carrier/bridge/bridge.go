// Package bridge lets the kernel's CM carry some of cep's endpoints. cep keeps an endpoint for each
// such connection, so that policy, quotas and inspection apply as to any other. A Bridge turns that
// endpoint's messages into kernelcm.Ops, and kernelcm.Reports into messages for it. It does no I/O.
package bridge

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Port is a scope that the kernel's CM can serve.
type Port struct {
	ID       cep.PortID
	Ethernet bool
	// IfIndex is the interface that has the address asked about.
	IfIndex int
}

// Address is one to listen on. The zero value is every address.
type Address struct {
	IP      netip.Addr
	IfIndex int
}

// Host is what a Bridge needs from its pod.
type Host interface {
	// PortOf finds the scope that has an address; on InfiniBand, in the given partition.
	PortOf(local netip.Addr, pkey mad.PKey) (Port, bool)
	// ListenAddresses are those that each service needs a listener on.
	ListenAddresses() []Address
	// KeeperOf gives a client's keeper.
	KeeperOf(cep.Owner) kernelcm.Keeper
	// HasLeft reports a client that has closed. Its endpoints are being destroyed, and need no new ID or file.
	HasLeft(cep.Owner) bool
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
	Listeners *Listeners

	cm    *cep.Manager
	host  Host
	clock *clock
	links *links

	members map[GroupID]*link
	// waiting has the requests that no listener has room for yet, oldest first.
	waiting []*request
	// unsure has the connections whose REP the last agent may not have sent.
	unsure      []*link
	unsureUntil cep.Time
}

// New makes a bridge without IDs.
func New(manager *cep.Manager, host Host, rand cep.Rand) *Bridge {
	b := &Bridge{cm: manager, host: host, clock: &clock{due: cep.Never}, members: map[GroupID]*link{}}
	b.links = &links{host: host, rand: rand, all: map[kernelcm.Key]*link{}, byID: map[mad.CommID]*link{},
		bySlot: map[cep.Slot]*link{}, queries: map[mad.CommID]*link{}, files: map[kernelcm.Keeper]bool{}}
	b.Listeners = &Listeners{cm: manager, host: host, clock: b.clock, links: b.links, services: map[mad.ServiceID]*service{},
		serviceOf: map[cep.Slot]*service{}, putOff: map[*service]bool{}, starting: map[cep.Owner]int{}}
	return b
}

// SetTime moves the clock that later inputs see.
func (b *Bridge) SetTime(now cep.Time) { b.clock.now = now }

// TakeOps returns the work for the driver since the last call.
func (b *Bridge) TakeOps() []kernelcm.Op {
	ops := b.links.ops
	b.links.ops = nil
	return ops
}

// Connections counts the endpoints that have a kernel ID.
func (b *Bridge) Connections() int { return len(b.links.byID) }

// Deadline is when Expire next has work.
func (b *Bridge) Deadline() cep.Time { return b.clock.due }

// Expire does what was put off.
func (b *Bridge) Expire() {
	b.clock.due = cep.Never
	b.offerWaiting()
	b.Listeners.reviewPutOff()
	b.confirmUnsure()
}

// Follow takes a slot of cep that has changed, after that turn's datagrams.
func (b *Bridge) Follow(slot cep.Slot) {
	for _, l := range b.links.displaced {
		b.links.release(l)
	}
	b.links.displaced = nil
	l := b.links.bySlot[slot]
	// Most slots are connections between agents.
	if l == nil && !b.Listeners.follows(slot) {
		return
	}
	snap, _ := b.cm.Inspect(slot)
	if l != nil {
		b.followConnection(l, &snap)
	}
	b.Listeners.follow(slot, &snap)
}

// Take acts on a report of the driver.
func (b *Bridge) Take(r *kernelcm.Report) {
	if r.Kind == kernelcm.Requested {
		b.requested(r)
		return
	}
	l := b.links.all[r.Key]
	if l == nil {
		return
	}
	if r.Kind == kernelcm.Created {
		l.id, l.created = r.ID, true
		b.links.save(l)
	}
	switch l.role {
	case kernelcm.Connection:
		b.connectionReport(l, r)
	case kernelcm.Listener:
		b.Listeners.take(l, r)
	case kernelcm.Member:
		b.memberReport(l, r)
	}
}
