package cep

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// Changed lists the slots whose record is out of date since the last Advance.
func (m *Manager) Changed() []Slot { return m.changed }

// Record appends all that Restore needs to bring a slot back. If the slot is
// empty, ok is false and its record is to be deleted.
func (m *Manager) Record(buf []byte, slot Slot) (record []byte, ok bool) {
	if slot > m.slots.size() || !m.slots.at(slot).live() {
		return buf, false
	}
	e := m.slots.at(slot)
	c, extra := codec.Writer(buf), stored{deadline: Never, listener: m.listeners[slot], pathChange: m.pathChanges[slot]}
	if e.timer != 0 {
		extra.deadline = m.timers[e.timer-1].at
	}
	if e.peer != 0 {
		extra.peer = m.peers.at(e.peer).address
	}
	m.walk(&c, e, &extra)
	return c.Buf, true
}

// stored is what a record holds that lives outside the endpoint.
type stored struct {
	deadline   Time
	peer       peerAddress
	listener   *listener
	pathChange *pathChange
	// hasConnection means that the record goes on with a port, a peer, a timer and messages.
	hasConnection bool
}

// walk is the stored format. A change to it needs a new journal version.
func (m *Manager) walk(c *codec.Coder, e *endpoint, x *stored) {
	codec.Int(c, &e.state)
	codec.Int(c, &e.serial)
	codec.Int(c, &e.owner)
	codec.Int(c, &e.flags)
	codec.Int(c, &e.turnaround)
	if c.Optional(x.listener != nil) {
		if c.Reading() {
			x.listener = &listener{slot: e.slot}
		}
		c.Listening(&x.listener.Listening)
	}
	x.hasConnection = c.Optional(e.port != 0)
	if !x.hasConnection {
		return
	}
	c.Connection(&e.Connection)
	codec.Int(c, &e.port)
	codec.Int(c, &e.altPort)
	codec.Int(c, &e.listener)
	codec.Int(c, &e.version)
	codec.Int(c, &e.tid)
	codec.Int(c, &e.responseTimeout)
	codec.Int(c, &e.retries)
	codec.Int(c, &e.since)
	codec.Int(c, &x.peer.port)
	c.Array(x.peer.gid[:])
	codec.Int(c, &x.peer.lid)
	if c.Optional(x.deadline != Never) {
		codec.Int(c, &x.deadline)
		codec.Int(c, &e.giveUp)
		codec.Int(c, &e.tries)
		codec.Int(c, &e.service)
	}
	codec.Int(c, &e.ipVersion)
	if e.ipVersion != 0 {
		c.Array(e.localIP[:])
		c.Array(e.remoteIP[:])
		codec.Int(c, &e.localPort)
		codec.Int(c, &e.remotePort)
	}
	e.ladder.walk(c)
	for _, slot := range [...]*Slot{&e.request, &e.answer} {
		if c.Optional(*slot != 0) {
			if c.Reading() {
				*slot = m.messages.take()
			}
			c.Padded(m.messages.at(*slot)[:])
		}
	}
	if c.Optional(x.pathChange != nil) {
		if c.Reading() {
			x.pathChange = &pathChange{}
		}
		c.Route(&x.pathChange.offered)
		c.Route(&x.pathChange.former)
		codec.Int(c, &x.pathChange.offeredPort)
		codec.Int(c, &x.pathChange.formerPort)
	}
}

func (l *ladder) walk(c *codec.Coder) {
	codec.Int(c, &l.born)
	n := l.len()
	codec.Int(c, &n)
	n = min(n, ladderSize)
	for i := range n {
		bits := math.Float32bits(l.at[i])
		codec.Int(c, &bits)
		l.at[i] = math.Float32frombits(bits)
	}
	c.Array(l.what[:n])
	c.Array(l.count[:n])
}

// Saved is one slot's record.
type Saved struct {
	// Slot is the one that [Manager.Record] was called for.
	Slot Slot
	// Record is what that returned.
	Record []byte
}

// maxSlot bounds the memory that a damaged record can make us take.
const maxSlot = 1 << 25

// Restore loads records into a manager that has its ports and nothing else.
// Endpoints whose port has not come back are told so.
func (m *Manager) Restore(records []Saved) error {
	m.resetTables(len(records))
	for _, r := range records {
		if err := m.restoreOne(r); err != nil {
			return fmt.Errorf("endpoint %d: %w", r.Slot, err)
		}
	}
	var lost []PortID
	for slot := m.slots.size(); slot > 0; slot-- {
		e := m.slots.at(slot)
		if !e.live() {
			m.slots.free = append(m.slots.free, slot)
			continue
		}
		if l := m.listeners[e.listener]; l != nil {
			l.pending[slot] = true
		} else {
			e.listener = 0
		}
		for _, id := range [...]PortID{e.port, e.altPort} {
			if id != 0 && m.port(id) == nil {
				m.ports, lost = append(m.ports, &port{Port: Port{ID: id}, closed: true}), append(lost, id)
			}
		}
		if d := m.pathChanges[slot]; d != nil && d.formerPort != 0 {
			m.watchPrimary(e)
		}
		// Copies of the request were lost while no manager ran.
		if e.isAnsweringStandIn() {
			m.expireAfter(e, e.standInLife())
			m.markChanged(e)
		}
		// The window's count is not stored; whoever was in it or waiting starts anew.
		waiting := e.has(queued)
		e.set(queued|inWindow, false)
		if waiting && m.enterWindow(e) {
			m.markChanged(e)
			m.transmit(e)
		} else if !waiting && e.tries > 0 && table[e.state][timerRetry] != nil {
			m.track(e)
		}
	}
	for _, p := range slices.Clone(m.ports) {
		if slices.Contains(lost, p.ID) {
			m.RemovePort(p.ID)
		} else {
			m.review(p, false, callPortGone)
		}
	}
	return nil
}

func (m *Manager) restoreOne(r Saved) error {
	if r.Slot == 0 || r.Slot > maxSlot {
		return errors.New("no such slot")
	}
	m.slots.growTo(r.Slot)
	e, c, extra := m.slots.at(r.Slot), codec.Reader(r.Record), stored{deadline: Never}
	if e.live() {
		return errors.New("recorded twice")
	}
	e.slot = r.Slot
	m.walk(&c, e, &extra)
	state, owner := e.state, e.owner
	if c.Err() != nil || !e.live() || !m.consistent(e, &extra) {
		*e = endpoint{}
		return errors.New("the record is damaged")
	}
	e.state, e.owner = cm.Idle, 0
	m.slots.used++
	m.census[cm.Idle]++
	m.own(e, owner)
	if e.port != 0 {
		m.setPeer(e, extra.peer)
		m.byID[e.LocalID] = e.slot
	}
	m.enter(e, state)
	m.indexRemote(e)
	if e.has(holdsLocalQP) {
		m.byLocalQP[m.localQP(e.LocalGUID, e.LocalQPN)] = e.slot
	}
	if e.has(peerToPeer) {
		m.crossing[crossKey{e.peer, e.ServiceID}] = e.slot
	}
	if extra.deadline != Never {
		m.arm(e, extra.deadline)
	}
	if extra.pathChange != nil {
		m.pathChanges[e.slot] = extra.pathChange
	}
	if l := extra.listener; l != nil {
		l.Discriminator, l.pattern, e.ServiceID = bytes.Clone(l.Discriminator), patternOf(&l.Filter), l.ServiceID
		m.addListener(l)
	}
	return nil
}

// consistent checks that a record has the parts that its state's rules will use.
func (m *Manager) consistent(e *endpoint, x *stored) bool {
	if e.state >= cm.NumStates || e.state.Listening() != (x.listener != nil) {
		return false
	}
	if e.state == cm.Idle || e.state.Listening() {
		return !x.hasConnection && e.flags&^(timeWaitEvent|noFailover) == 0 &&
			(x.listener == nil || int(x.listener.Offset)+len(x.listener.Discriminator) <= keySize-atPrivate)
	}
	needsRequest := table[e.state][timerRetry] != nil || table[e.state][callHandOff] != nil
	return e.port != 0 && (e.request != 0) == needsRequest && (needsRequest || !e.has(queued))
}
