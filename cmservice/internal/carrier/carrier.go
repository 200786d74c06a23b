// Package carrier decides which connection manager carries each of a pod's requests, and
// stands between cep and both of them. cep's datagrams go in; datagrams for the wire and
// commands for the kernel's CM come out. It does no I/O, and knows nothing of policy or sessions.
//
// A request takes one of three ways. An agent is asked in the private class version. Any other
// peer is asked in the standard one: by cep if the port has that class, and else by the kernel's
// CM, through package bridge. Package discovery says which peer is which.
package carrier

import (
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Config is all that a carrier is given, beside cep.
type Config struct {
	Discovery discovery.Config
	Rand      cep.Rand
	// ExpectsListener reports a service that has no listener, and may be about to get one.
	ExpectsListener func(mad.ServiceID) bool
	// IsPod, if set, reports a peer that is known to be a pod. If that has no agent, it will soon have one again.
	IsPod func(cep.PortID, mad.GID) bool
	// Store puts a record in the journal, or with nil deletes it.
	Store func(kind journal.Kind, n uint64, record []byte)
	// Debug is nil unless each decision is to be logged.
	Debug *zap.Logger
}

// Ready is what the calls so far have left for the caller, but for TakeOps' part.
type Ready struct {
	// Send is for the wire.
	Send []cep.Datagram
	// Failures are those that cep's own account would not show.
	Failures []nodeapi.Failure
	Joins    []JoinOutcome
	// Listening has the clients for which IsStarting no longer holds.
	Listening []cep.Owner
}

// JoinOutcome gives a multicast group's address and Q_Key, or why the pod is not in it.
type JoinOutcome struct {
	Group GroupID
	Route cm.Route
	QKey  mad.QKey
	Err   error
}

// Carrier is one pod's.
type Carrier struct {
	// Ready is the caller's to read, and then to empty with Advance.
	Ready Ready

	cfg   Config
	cm    *cep.Manager
	now   cep.Time
	ports ports
	// dispatched counts those of cep's datagrams of this turn that have been given a way.
	dispatched int

	// early has the requests that wait for an expected listener, until earlyUntil at most.
	early      []cep.Datagram
	earlyUntil cep.Time

	bridge *bridge.Bridge
	// listenAddresses follows ports.
	listenAddresses []bridge.Address
	// hasKernel means that the bridge follows cep. It stays so once any port has needed it.
	hasKernel bool
	// kernelBusy means that the driver is too far behind to be given a new ID.
	kernelBusy bool
	clients    map[cep.Owner]Client
	// keepers counts the clients of each keeper.
	keepers map[kernelcm.Keeper]int
}

// New makes a carrier without ports.
func New(cfg Config, manager *cep.Manager) *Carrier {
	c := &Carrier{cfg: cfg, cm: manager, earlyUntil: cep.Never, clients: map[cep.Owner]Client{}, keepers: map[kernelcm.Keeper]int{}}
	c.bridge = bridge.New(manager, bridgeHost{c}, cfg.Rand)
	return c
}

// SetPort adds a port, or says what has become of one.
func (c *Carrier) SetPort(update Port) {
	p := c.ports.find(update.ID)
	if p == nil {
		p = &port{peers: discovery.New(c.cfg.Discovery)}
		c.ports = append(c.ports, p)
	}
	p.Port = update
	c.followAddresses()
}

func (c *Carrier) followAddresses() {
	addresses := c.ports.listenAddresses()
	if !slices.Equal(addresses, c.listenAddresses) {
		c.listenAddresses = addresses
		c.bridge.Listeners.FollowAddresses()
	}
}

// PortOpened says that a port's messages now flow, so that the kernel's CM may be used there.
func (c *Carrier) PortOpened(id cep.PortID) {
	if !c.hasKernel && c.ports.find(id).usesKernel() {
		c.hasKernel = true
		c.FollowAll()
	}
}

// RemovePort forgets a port and its peers.
func (c *Carrier) RemovePort(id cep.PortID) {
	c.ports = slices.DeleteFunc(c.ports, func(p *port) bool { return p.ID == id })
	c.followAddresses()
}

// SetTime moves the clock that later calls see.
func (c *Carrier) SetTime(now cep.Time) {
	c.now = now
	c.bridge.SetTime(now)
}

// Deadline is when Expire next has work.
func (c *Carrier) Deadline() cep.Time {
	next := min(c.bridge.Deadline(), c.earlyUntil)
	for _, p := range c.ports {
		next = min(next, p.peers.Deadline())
	}
	return next
}

// Expire does what is due.
func (c *Carrier) Expire() {
	if c.bridge.Deadline() <= c.now {
		c.bridge.Expire()
	}
	for _, p := range c.ports {
		if p.peers.Deadline() <= c.now {
			p.peers.Expire(c.now)
		}
	}
	if c.earlyUntil <= c.now {
		c.releaseEarly(func(*cep.Datagram) bool { return true })
	}
}

// Advance says that Ready has been dealt with.
func (c *Carrier) Advance() {
	// A burst must not leave an idle pod with a large buffer.
	const usual = 64
	send := c.Ready.Send[:0]
	if cap(send) > usual {
		send = nil
	}
	c.Ready = Ready{Send: send}
}

// EndTurn follows cep's Advance, which has emptied its list of datagrams.
func (c *Carrier) EndTurn() { c.dispatched = 0 }

// Footprint estimates the carrier's bytes. cache is the part of them that ForgetPeers frees.
func (c *Carrier) Footprint() (all, cache int) {
	const eachKernelID = 1 << 10
	for _, p := range c.ports {
		known, held := p.peers.Footprint()
		all += known + held
		cache += known
	}
	return all + c.bridge.Connections()*eachKernelID, cache
}

// ForgetPeers costs the next request to each peer a search, and nothing else.
func (c *Carrier) ForgetPeers() {
	for _, p := range c.ports {
		p.peers.Forget()
	}
}
