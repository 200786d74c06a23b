// Package discovery finds out which of a port's peers have an agent, and remembers.
// It does no I/O and has no clock: the caller sends the probes and the messages
// that Ready lists.
//
// Only an agent answers a probe in the private class version, and a kernel ignores one. So a peer that
// is not known gets a question too, which a port without an agent denies at once. An agent may then be
// slow without being passed over: only a peer that answers neither costs the whole wait.
// A request is sent to an agent only just after that has spoken, since it can then take no other
// way: silence would not prove that it has not arrived. A kernel's refusal waits for one more search.
package discovery

import (
	"bytes"
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

const (
	// agentKnownFor is how long after its last word an agent is expected to be there.
	agentKnownFor = cep.Time(10 * time.Minute)
	// A request goes to an agent at once if that has spoken within certainFor. Otherwise it
	// waits for a probe's answer, and a known agent is passed over after silenceLimit.
	certainFor, silenceLimit = cep.Time(time.Second), cep.Time(time.Second)
	// ownStall is how late Expire must be to show that we were not running.
	ownStall = cep.Time(20 * time.Millisecond)
	// restartWait is how long a kernel's refusal waits for an agent that was there lately.
	restartWait = cep.Time(30 * time.Second)
	// refusalsStandFor is how long refusals need no search, after one has found nothing.
	refusalsStandFor = cep.Time(5 * time.Second)
	// deniedWait is how long a search lasts in spite of a denial, since the port of an agent of 0.2.0 gives one too.
	deniedWait = cep.Time(30 * time.Millisecond)
	// doubtWait is how long a request that only an agent can take is given, where the peer's port denies having one.
	// It is over most restarts of an agent, and leaves the program its error within a second.
	doubtWait = cep.Time(800 * time.Millisecond)
	// firstPause follows a search's first probe.
	firstPause = cep.Time(15 * time.Millisecond)
	// probeInterval is the longest pause in a search, and the shortest between the
	// probes that accompany requests to a peer without an agent.
	probeInterval = cep.Time(time.Second)

	maxPeers, maxHeld = 1 << 14, 4096
)

// Config has the two waits.
type Config struct {
	// FirstWait is how long the first request to a peer waits if that answers nothing.
	FirstWait time.Duration
	// RefusalWait is how long a kernel's refusal does.
	RefusalWait time.Duration
}

// Peer is where a remote port's MADs come from.
type Peer struct {
	GID mad.GID
	LID mad.LID
	// ip is set only for an address that the port's agent has disowned.
	ip netip.Addr
}

// PeerAt is the far end of a path. On InfiniBand a MAD has a GID only if the path is global.
func PeerAt(path *cm.Path, ethernet bool) Peer {
	switch {
	case ethernet:
		return Peer{GID: path.RemoteGID}
	case path.HopLimit > 0:
		return Peer{GID: path.RemoteGID, LID: path.RemoteLID}
	}
	return Peer{LID: path.RemoteLID}
}

// Verdict says what to do with a request.
type Verdict uint8

// The verdicts.
const (
	// ToAgent sends it in the private class version.
	ToAgent Verdict = iota
	// NoAgent sends it the other way, if there is one.
	NoAgent
	// Held keeps it until it comes back in Ready.
	Held
)

// Kind is why a message waits for a search.
type Kind uint8

// The kinds.
const (
	// Unsent is a request that has not left.
	Unsent Kind = iota
	// Refusal is a kernel's answer to a request.
	Refusal
	// Sent is a request that has left, and that only an agent can take.
	Sent
)

// Outcome is a message whose search has ended.
type Outcome struct {
	cep.Datagram
	Kind     Kind
	HasAgent bool
	// IsDenied means that the peer's port has said that it has no agent.
	IsDenied bool
}

// Ready is the work that the inputs so far have left for the caller.
type Ready struct {
	Probes   []Probe
	Outcomes []Outcome
}

// Probe is one to send.
type Probe struct {
	Path cm.Path
	// WithQuestion has a gsi.Question follow it.
	WithQuestion bool
}

// knowledge is what is remembered of one peer. A zero time is never.
type knowledge struct {
	// heard is when its agent last spoke.
	heard cep.Time
	// absent means that a search has found no agent since it was last heard.
	absent bool
	// kernel means that a kernel has answered since then.
	kernel bool
	probed cep.Time
	// refusalsStand is until when a refusal needs no search.
	refusalsStand cep.Time
}

func (k *knowledge) hadAgent(now cep.Time) bool { return k.heard != 0 && now-k.heard < agentKnownFor }
func (k *knowledge) hasAgent(now cep.Time) bool { return k.hadAgent(now) && !k.absent }

type held struct {
	cep.Datagram
	kind  Kind
	until cep.Time
}

// search probes one peer, for as long as a message waits for the answer.
type search struct {
	peer  Peer
	path  cm.Path
	began cep.Time
	// held is in the order of arrival; ids has the request that each is, or answers.
	held []held
	ids  map[mad.CommID]bool
	// asks means that a denial would shorten the wait of a request.
	asks bool
	// isDenied means that one has come.
	isDenied bool
	// nextProbe comes pause after the last, and the pause doubles.
	nextProbe, pause cep.Time
	// extension is what a stall of ours adds to the wait. It is zero once that has happened.
	extension cep.Time
}

// Table is one port's knowledge of its peers.
type Table struct {
	cfg      Config
	peers    *simplelru.LRU[Peer, *knowledge]
	searches map[Peer]*search
	held     int
	due      cep.Time
	ready    Ready
}

// New makes an empty table.
func New(cfg Config) *Table {
	peers, _ := simplelru.NewLRU[Peer, *knowledge](maxPeers, nil) // it fails only for a size of zero
	return &Table{cfg: cfg, peers: peers, searches: map[Peer]*search{}, due: cep.Never}
}

// Footprint estimates the bytes of what is known of peers, and of the messages held.
func (t *Table) Footprint() (known, held int) {
	const eachPeer, eachMessage = 220, 600
	return t.peers.Len() * eachPeer, t.held * eachMessage
}

// Forget drops what is known of peers, which only costs their next requests a search.
func (t *Table) Forget() { t.peers = New(t.cfg).peers }

// Ready takes the work that has gathered.
func (t *Table) Ready() Ready {
	ready := t.ready
	t.ready = Ready{}
	return ready
}

// Deadline is when Expire may next have work.
func (t *Table) Deadline() cep.Time { return t.due }

func (t *Table) know(peer Peer) *knowledge {
	k, ok := t.peers.Get(peer)
	if !ok {
		k = &knowledge{}
		t.peers.Add(peer, k)
	}
	return k
}

// HasAgent reports a peer whose agent has spoken lately.
func (t *Table) HasAgent(now cep.Time, peer Peer) bool {
	k, ok := t.peers.Peek(peer)
	return ok && k.hasAgent(now)
}

// IsCertain reports a peer whose agent has spoken just now, so that Route will say ToAgent.
func (t *Table) IsCertain(now cep.Time, peer Peer) bool {
	k, ok := t.peers.Get(peer)
	return ok && k.hasAgent(now) && now-k.heard < certainFor
}

// KernelOnly reports a peer whose kernel has answered, and no agent.
func (t *Table) KernelOnly(now cep.Time, peer Peer) bool {
	k, ok := t.peers.Peek(peer)
	return ok && k.absent && k.kernel && !k.hadAgent(now)
}

// AgentSpoke takes any message in the private class version.
func (t *Table) AgentSpoke(now cep.Time, peer Peer) {
	*t.know(peer) = knowledge{heard: now}
	if s := t.searches[peer]; s != nil {
		t.release(s, true, func(*held) bool { return true })
	}
}

// Denied takes a port's word that it has no agent. One that had an agent lately is waited for all the same.
func (t *Table) Denied(now cep.Time, peer Peer) {
	s := t.searches[peer]
	if s == nil || !s.asks {
		return
	}
	s.isDenied = true
	s.asks, s.extension = false, min(s.extension, deniedWait)
	for i := range s.held {
		h := &s.held[i]
		if h.kind == Unsent {
			h.until = min(h.until, max(now, s.began+deniedWait))
			t.due = min(t.due, h.until)
		}
	}
}

// Disowned takes an agent's word that an address on its port is none of its pods'.
func (t *Table) Disowned(now cep.Time, peer Peer, ip netip.Addr) {
	peer.ip = ip
	t.know(peer).refusalsStand = now + refusalsStandFor
}

// IsDisowned reports an address for which the peer's kernel has the last word.
func (t *Table) IsDisowned(now cep.Time, peer Peer, ip netip.Addr) bool {
	peer.ip = ip
	k, ok := t.peers.Peek(peer)
	return ok && now < k.refusalsStand
}

// KernelSpoke takes an answer that the kernel's CM has had.
func (t *Table) KernelSpoke(peer Peer) { t.know(peer).kernel = true }

// Route judges a REQ or SIDR_REQ that has not been on the wire yet, and that has another way than to an agent.
func (t *Table) Route(now cep.Time, peer Peer, request *cep.Datagram) Verdict {
	k, wait := t.know(peer), cep.Time(t.cfg.FirstWait)
	switch {
	case k.absent:
		t.Recheck(now, peer, request.Path)
		return NoAgent
	case t.IsCertain(now, peer):
		return ToAgent
	case k.hasAgent(now):
		wait = max(wait, silenceLimit)
	}
	if t.hold(now, peer, held{*request, Unsent, now + wait}) {
		return Held
	}
	return ToAgent
}

// Doubt asks whether the peer of a request that has left has an agent. The request comes back in Ready, unless one was there lately.
func (t *Table) Doubt(now cep.Time, peer Peer, request *cep.Datagram) {
	if !t.know(peer).hadAgent(now) {
		t.hold(now, peer, held{*request, Sent, now + doubtWait})
	}
}

// Recheck probes a peer without waiting, so that a new agent there is soon noticed.
func (t *Table) Recheck(now cep.Time, peer Peer, path cm.Path) {
	if k := t.know(peer); now-k.probed >= probeInterval {
		k.probed = now
		t.ready.Probes = append(t.ready.Probes, Probe{Path: path})
	}
}

// Refused takes a refusal that a kernel also gives when an agent behind it has the
// listener. It reports whether it holds the message, which then comes back in Ready.
func (t *Table) Refused(now cep.Time, peer Peer, refusal *cep.Datagram) bool {
	k := t.know(peer)
	if now < k.refusalsStand {
		return false
	}
	wait := cep.Time(t.cfg.RefusalWait)
	if k.hadAgent(now) {
		wait = max(wait, restartWait)
	}
	return t.hold(now, peer, held{*refusal, Refusal, now + wait})
}

// Holds reports a request that waits for a search, or whose refusal does.
func (t *Table) Holds(peer Peer, request mad.CommID) bool {
	s := t.searches[peer]
	return s != nil && s.ids[request]
}

// requestOf is our ID for the request that a message is, or answers.
func requestOf(msg *mad.MAD) mad.CommID {
	sender, receiver := msg.IDs()
	if receiver != 0 {
		return receiver
	}
	return sender
}

// hold reports false if there is no room.
func (t *Table) hold(now cep.Time, peer Peer, h held) bool {
	s, id := t.searches[peer], requestOf(&h.MAD)
	if s != nil && s.ids[id] {
		return true
	}
	if t.held >= maxHeld {
		return false
	}
	if s == nil {
		s = &search{peer: peer, path: h.Path, began: now, ids: map[mad.CommID]bool{}, pause: firstPause, extension: cep.Time(t.cfg.FirstWait)}
		s.asks = h.kind != Refusal && !t.know(peer).hadAgent(now)
		t.searches[peer] = s
		t.probe(now, s)
	}
	s.held, s.ids[id] = append(s.held, h), true
	t.held++
	t.due = min(t.due, h.until)
	return true
}

func (t *Table) probe(now cep.Time, s *search) {
	t.ready.Probes = append(t.ready.Probes, Probe{s.path, s.asks})
	t.know(s.peer).probed = now
	s.nextProbe = now + s.pause
	s.pause = min(2*s.pause, probeInterval)
	t.due = min(t.due, s.nextProbe)
}

func (t *Table) release(s *search, hasAgent bool, which func(*held) bool) {
	s.held = slices.DeleteFunc(s.held, func(h held) bool {
		if !which(&h) {
			return false
		}
		t.ready.Outcomes = append(t.ready.Outcomes, Outcome{h.Datagram, h.kind, hasAgent, s.isDenied})
		delete(s.ids, requestOf(&h.MAD))
		t.held--
		return true
	})
	if len(s.held) == 0 {
		delete(t.searches, s.peer)
	}
}

// Expire sends the probes that are due, and gives up on the agents that have had their time.
func (t *Table) Expire(now cep.Time) {
	stall := now - t.due
	t.due = cep.Never
	for _, peer := range slices.SortedFunc(maps.Keys(t.searches), Peer.compare) {
		s := t.searches[peer]
		if stall > ownStall {
			t.allowForStall(now, s)
		}
		t.giveUp(now, s)
		if len(s.held) == 0 {
			continue
		}
		if now >= s.nextProbe {
			t.probe(now, s)
		}
		t.due = min(t.due, s.nextProbe)
		for i := range s.held {
			t.due = min(t.due, s.held[i].until)
		}
	}
}

// allowForStall gives a search one more round after a stall of ours, in which no answer could be read.
// Only one, since on an overloaded node every call is late.
func (t *Table) allowForStall(now cep.Time, s *search) {
	if s.extension == 0 {
		return
	}
	for i := range s.held {
		s.held[i].until = max(s.held[i].until, now+s.extension)
	}
	s.extension, s.nextProbe = 0, now
}

// giveUp lets all requests go once one has had its time, and the same for refusals.
func (t *Table) giveUp(now cep.Time, s *search) {
	var requests, refusals bool
	for i := range s.held {
		if h := &s.held[i]; now >= h.until {
			requests, refusals = true, refusals || h.kind == Refusal
		}
	}
	if !requests {
		return
	}
	k := t.know(s.peer)
	k.absent = true
	if refusals {
		k.heard, k.refusalsStand = 0, now+refusalsStandFor
	}
	t.release(s, false, func(h *held) bool { return refusals || h.kind != Refusal })
}

func (p Peer) compare(q Peer) int {
	return cmp.Or(bytes.Compare(p.GID[:], q.GID[:]), cmp.Compare(p.LID, q.LID))
}
