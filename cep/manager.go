// Package cep is the connection endpoint state machine of one network
// namespace, with its tables. It is a pure value: MADs, calls and the time go
// in; MADs to send, events to deliver and records to store come out of Ready.
// It has no socket, goroutine, lock or clock.
//
// It is a part of the agent. The API for programs is
// [github.com/rdma-cm-plugin/rdma-cm-plugin/client]; use this package only to build
// or to simulate a connection manager. Package [cm] explains the messages, which travel
// as management datagrams (MADs), and docs/states.md has the states' diagram.
//
// A caller makes a [Manager] with [New], gives it ports with [Manager.SetPort], and then repeats:
//
//  1. Call [Manager.SetTime].
//  2. Give it inputs: [Manager.Receive] for a MAD, a verb such as [Manager.Connect] for a
//     consumer's call, and [Manager.Expire] once [Manager.Deadline] has come.
//  3. Store the [Manager.Record] of each slot in [Manager.Changed].
//  4. Send the datagrams and deliver the events of [Ready].
//  5. Call [Manager.Advance].
package cep

import (
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Time is nanoseconds on any monotonic clock.
type Time int64

// Never is the deadline of a manager that waits for nothing.
const Never Time = math.MaxInt64

func (t Time) add(d time.Duration) Time { return t + Time(d) }

// Owner tells the caller whose an endpoint is. Zero is nobody's: the consumer
// has gone and the protocol is finishing by itself.
type Owner uint32

// Config holds a manager's settings.
type Config struct {
	// ResponseTimeout is how long we give a peer, and promise it, to answer.
	ResponseTimeout mad.Timeout
	// REQRetries is how often a REQ, DREQ or LAP is sent again, and REPRetries a REP. The most is 15.
	REQRetries, REPRetries uint8
	// RetryFloor is the earliest that a message is sent again on a guess. Another agent is asked whether it has
	// the message after an eighth of that. Zero retries only at the spec's interval, and asks nothing.
	RetryFloor time.Duration
	// Window bounds the unanswered REQs and DREQs towards one peer; zero is no bound. When more than four
	// peers have any, they share four windows.
	Window int
	// SIDRTimeout is how long a query waits for its answer, retries included.
	SIDRTimeout time.Duration

	// TurnaroundInitial is the first guess at how long consumers take to answer, which sets the time that
	// an MRA asks for. It follows what they do take, between TurnaroundMin and TurnaroundMax.
	TurnaroundInitial, TurnaroundMin, TurnaroundMax time.Duration

	// MaxEndpoints and MaxListeners are the manager's quotas. MaxBacklog bounds one listener's unanswered
	// requests.
	MaxEndpoints, MaxListeners, MaxBacklog int
	// ReuseQP lets a QP connect while it is in a connection or in time-wait.
	ReuseQP bool

	// OthersQueueTime, if set, sums the QueueTime of the node's managers on other goroutines.
	// Early retries wait that much longer.
	OthersQueueTime func() time.Duration
	// Room, if set, can refuse a new endpoint that the other limits allow.
	Room func() error
	// Admit, if set, judges every request in either direction.
	Admit func(Admission) error
	// HearsDefault, if set, reports whether a RoCE port of another partition takes a peer's requests in the default one.
	HearsDefault func(PortID, mad.GID) bool
	// KernelHears, if set, reports whether a peer's requests for a service also reach a port's consumers through the kernel's CM.
	KernelHears func(PortID, mad.ServiceID, mad.GID) bool
}

// DefaultConfig has the agent's defaults.
func DefaultConfig() Config {
	return Config{
		ResponseTimeout: 20, REQRetries: 15, REPRetries: 15,
		RetryFloor: 200 * time.Millisecond, Window: 64, SIDRTimeout: 10 * time.Second,
		TurnaroundInitial: 500 * time.Millisecond, TurnaroundMin: 250 * time.Millisecond, TurnaroundMax: 8 * time.Second,
		MaxEndpoints: 1 << 18, MaxListeners: 1024, MaxBacklog: 1024,
	}
}

// Admission is a request as policy sees it.
type Admission struct {
	// Inbound is a peer's request, and not a consumer's.
	Inbound bool
	// Port is where it arrives or leaves.
	Port PortID
	// ServiceID is what it asks for.
	ServiceID mad.ServiceID
	// PeerGID is the other end's address.
	PeerGID mad.GID
	// PeerIP is valid if the request has an IP addressing header.
	PeerIP netip.Addr
	// PKey is the partition that the request is made in.
	PKey mad.PKey
	// Foreign means that the request wants a partition that is not its port's.
	Foreign bool
	// Owner is the consumer that makes an outbound request, and else zero.
	Owner Owner
}

// Rand supplies IDs and PSNs. Off the test bench it must be unpredictable.
type Rand interface{ Uint64() uint64 }

// Delivery is an event and who gets it.
type Delivery struct {
	// Owner is the consumer that has the endpoint. It is never zero.
	Owner Owner
	// Event is what it is to hear.
	cm.Event
}

// Ready is the work that the inputs so far have left for the caller, who must
// store what Changed lists before any datagram or event leaves.
type Ready struct {
	// Send has the MADs for the wire, in order.
	Send []Datagram
	// Events has what consumers are to hear, in order.
	Events []Delivery
	// Ended lists connections and attempts that are over, refused ones too.
	Ended []Snapshot
	// Queries has the SIDR queries that a peer has answered, and those of peers that have reached a registration.
	Queries []Query
	// Setups has the set-up time of each connection just established.
	Setups []time.Duration
	// DelegatedSetups counts those of them that the kernel's CM carries.
	DelegatedSetups int
}

// Manager is the CM of one network namespace. Each of its ports is a scope.
type Manager struct {
	// Ready is the caller's to consume; Advance empties it.
	Ready Ready

	cfg   Config
	rand  Rand
	now   Time
	ports []*port

	slots   slab[endpoint]
	serial  uint32
	changed []Slot
	// owned has the first of each owner's endpoints, which form a ring in the order of their coming.
	owned map[Owner]Slot
	// disconnecting counts each port's endpoints in DREQ_SENT.
	disconnecting map[PortID]int
	census        [cm.NumStates]int
	messages      slab[mad.MAD]
	timers        timers
	peers         peers
	listeners     map[Slot]*listener
	services      map[mad.ServiceID][]*listener
	pathChanges   map[Slot]*pathChange

	byID       map[mad.CommID]Slot
	byRemoteID map[peerKey]Slot
	byRemoteQP map[peerKey]Slot
	byLocalQP  map[localQP]Slot
	crossing   map[crossKey]Slot
	adapters   []mad.GUID

	// watched is when Watch last ran.
	watched Time

	turnaround time.Duration
	in         arguments
	// load paces early retries.
	load load
	// losses finds lost messages sooner, where the peer is an agent. inquiriesIn wait for their receipts.
	losses      losses
	inquiriesIn []Datagram
}

// New makes a manager without ports.
func New(cfg Config, rand Rand) *Manager {
	m := &Manager{cfg: cfg, rand: rand, turnaround: cfg.TurnaroundInitial, serial: uint32(rand.Uint64())}
	m.resetTables(0)
	return m
}

func (m *Manager) resetTables(size int) {
	m.slots, m.messages, m.timers = slab[endpoint]{}, slab[mad.MAD]{}, nil
	m.peers = peers{byAddress: map[peerAddress]peerID{}}
	m.losses = losses{due: Never}
	m.owned, m.pathChanges = map[Owner]Slot{}, map[Slot]*pathChange{}
	m.disconnecting = map[PortID]int{}
	m.listeners, m.services = map[Slot]*listener{}, map[mad.ServiceID][]*listener{}
	m.byID, m.byLocalQP = make(map[mad.CommID]Slot, size), make(map[localQP]Slot, size)
	m.byRemoteID, m.byRemoteQP = make(map[peerKey]Slot, size), make(map[peerKey]Slot, size)
	m.crossing = map[crossKey]Slot{}
}

// SetTime moves the clock that later inputs see. It fires no timer.
func (m *Manager) SetTime(now Time) { m.now = max(m.now, now) }

// Advance says that Ready has been dealt with and that Changed is stored.
func (m *Manager) Advance() {
	for _, slot := range m.changed {
		m.slots.at(slot).changed = false
	}
	r := &m.Ready
	r.Send, r.Events, r.Ended, r.Setups = emptied(r.Send), emptied(r.Events), emptied(r.Ended), emptied(r.Setups)
	r.Queries = emptied(r.Queries)
	r.DelegatedSetups = 0
	m.changed = emptied(m.changed)
	// Maps never shrink by themselves, so a pod that has gone quiet starts afresh.
	if m.slots.used == 0 && m.slots.size() > 4096 {
		m.resetTables(0)
	}
}

// Shrink gives back the memory that a burst of endpoints has left unused. Its cost
// follows Slots. Call it right after Advance.
func (m *Manager) Shrink() {
	before := m.slots.size()
	m.slots.trim()
	m.messages.trim()
	if m.slots.size() > before/2 {
		return
	}
	m.timers = slices.Clone(m.timers)
	m.byID, m.byLocalQP = compacted(m.byID), compacted(m.byLocalQP)
	m.byRemoteID, m.byRemoteQP = compacted(m.byRemoteID), compacted(m.byRemoteQP)
}

// compacted differs from maps.Clone, which keeps the empty room.
func compacted[K comparable](index map[K]Slot) map[K]Slot { return maps.Collect(maps.All(index)) }

// Footprint estimates the bytes that the manager holds, freed slots included.
func (m *Manager) Footprint() int {
	// An endpoint's figure has its entries in the indexes, and a listener's its pattern.
	const endpoint, peer, listener, pathChange = 500, 300, 2000, 200
	// A list can have twice the room that it uses.
	const trackedPeer, trackedMessage = 200, 64
	return int(m.slots.size())*endpoint + int(m.messages.size())*mad.Size + int(m.peers.size())*peer +
		len(m.listeners)*listener + len(m.pathChanges)*pathChange + len(m.losses.peers)*trackedPeer + m.losses.count*trackedMessage
}

// emptied keeps a buffer for the next turn, unless a burst made it large.
func emptied[T any](s []T) []T {
	if cap(s) > 2048 {
		return nil
	}
	return s[:0]
}

// Usage counts what a manager holds. All of it is zero when nothing is open.
type Usage struct {
	// Endpoints counts those in every state, listeners and time-waits included.
	Endpoints int
	// Listeners counts listeners and SIDR registrations.
	Listeners int
	// Timers counts the endpoints that wait for a time.
	Timers int
	// Datagrams counts the MADs that are kept, to be sent or offered again.
	Datagrams int
	// Peers counts the remote ports that endpoints refer to.
	Peers int
	// IndexEntries sums the look-up tables, so that a test can see a leak.
	IndexEntries int
}

// Usage reports the current counts.
func (m *Manager) Usage() Usage {
	return Usage{m.slots.used, len(m.listeners), len(m.timers), m.messages.used, len(m.peers.byAddress),
		len(m.byID) + len(m.byRemoteID) + len(m.byRemoteQP) + len(m.byLocalQP) +
			len(m.crossing) + len(m.pathChanges) + len(m.services) + len(m.owned) + len(m.disconnecting) + m.peers.asked + len(m.losses.peers)}
}

// Census counts the endpoints in each state.
func (m *Manager) Census() [cm.NumStates]int { return m.census }
