package cep

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// The simulation's checks. They keep their own model, built only from calls and
// events, and do not trust the manager's tables.

func (w *world) fail(format string, args ...any) {
	if w.failure == "" {
		w.failure = fmt.Sprintf(format, args...)
	}
}

// phase is where a consumer believes its endpoint to be.
type phase string

const (
	atRest    phase = ""
	listens   phase = "listening"
	connects  phase = "connecting"
	requested phase = "requested"
	replied   phase = "replied"
	accepted  phase = "accepted"
	confirmed phase = "confirmed"
	isUp      phase = "up"
	loads     phase = "loading"
	hungUp    phase = "hung up"
	hungUpOn  phase = "hung up on"
	bothHung  phase = "both hung up"
	waits     phase = "in time-wait"
	queries   phase = "querying"
	queried   phase = "queried"
)

type consumer struct {
	node   *node
	handle cm.Handle
	phase  phase
}

// afterEvent lists the only events that each phase may see. An attempt's final
// event leads to a phase that allows no second one.
var afterEvent = map[phase]map[cm.EventKind]phase{
	listens: {cm.EventCancelled: atRest, cm.EventPortGone: atRest},
	connects: {cm.EventMRA: connects, cm.EventReply: replied, cm.EventRequest: requested, cm.EventRejected: atRest,
		cm.EventTimedOut: atRest, cm.EventCancelled: atRest, cm.EventBroken: atRest, cm.EventPortGone: atRest},
	requested: {cm.EventBroken: atRest, cm.EventRejected: atRest, cm.EventCancelled: atRest, cm.EventPortGone: atRest},
	replied:   {cm.EventBroken: waits, cm.EventRejected: waits, cm.EventCancelled: waits, cm.EventPortGone: waits},
	accepted: {cm.EventMRA: accepted, cm.EventEstablished: isUp, cm.EventRejected: waits, cm.EventTimedOut: waits,
		cm.EventDisconnectRequest: hungUpOn, cm.EventBroken: waits, cm.EventPortGone: waits},
	confirmed: {cm.EventEstablished: isUp},
	isUp:      {cm.EventAltPathRequest: isUp, cm.EventDisconnectRequest: hungUpOn, cm.EventBroken: waits, cm.EventPortGone: waits},
	loads: {cm.EventMRA: loads, cm.EventAltPathReply: isUp, cm.EventTimedOut: isUp,
		cm.EventDisconnectRequest: hungUpOn, cm.EventBroken: waits, cm.EventPortGone: waits},
	hungUp: {cm.EventDisconnectRequest: bothHung, cm.EventDisconnectReply: waits, cm.EventTimedOut: waits,
		cm.EventBroken: waits, cm.EventPortGone: waits},
	bothHung: {cm.EventDisconnectReply: waits, cm.EventTimedOut: waits, cm.EventPortGone: waits},
	hungUpOn: {cm.EventPortGone: waits},
	waits:    {cm.EventTimeWaitOver: atRest},
	queries:  {cm.EventBroken: atRest, cm.EventSIDRReply: atRest, cm.EventTimedOut: atRest, cm.EventCancelled: atRest, cm.EventPortGone: atRest},
	queried:  {cm.EventBroken: atRest, cm.EventCancelled: atRest, cm.EventPortGone: atRest},
}

// called follows a call that succeeded.
func (w *world) called(c *consumer, on input, was cm.State, qpn mad.QPN) {
	switch on {
	case callListen, callRegister:
		c.phase = listens
	case callConnect:
		c.phase = connects
		w.claim(c, qpn)
	case callQuery:
		c.phase = queries
	case callAccept:
		if c.phase == replied {
			c.phase = confirmed
		} else {
			c.phase = accepted
			w.claim(c, qpn)
		}
	case callReject:
		c.phase = map[bool]phase{true: atRest, false: waits}[c.phase == requested]
	case callRespond:
		c.phase = atRest
	case callLoadAlternate:
		c.phase = loads
	case callDisconnect:
		c.phase = map[bool]phase{true: hungUp, false: waits}[was.Connected()]
	case callDestroy, callHandOff:
		w.consumers = slices.DeleteFunc(w.consumers, func(o *consumer) bool { return o == c })
	default:
	}
}

func (w *world) sawEvent(n *node, ev *Delivery) {
	w.note("%s/%d event %v", n.name, Slot(ev.Endpoint), ev.Kind)
	if ev.Kind == cm.EventRequest || ev.Kind == cm.EventSIDRRequest {
		w.checkScope(n, ev)
	}
	i := slices.IndexFunc(w.consumers, func(c *consumer) bool { return c.node == n && c.handle == ev.Endpoint })
	if i < 0 {
		if ev.Listener == 0 {
			w.fail("event order: %v for an endpoint that nobody holds", ev.Kind)
		}
		w.consumers = append(w.consumers, &consumer{n, ev.Endpoint, map[bool]phase{true: requested, false: queried}[ev.Kind == cm.EventRequest]})
		return
	}
	c := w.consumers[i]
	next, legal := afterEvent[c.phase][ev.Kind]
	if !legal {
		w.fail("event order: %v while %q", ev.Kind, c.phase)
	}
	c.phase = next
}

// checkScope holds a request against the true partitions of both ports.
func (w *world) checkScope(n *node, ev *Delivery) {
	to, local := w.owner(ev.Info.Primary.LocalGID)
	if _, remote := w.owner(ev.Info.Primary.RemoteGID); to != n || remote != nil &&
		(local.PKey&0x7fff != remote.PKey&0x7fff || (local.PKey|remote.PKey)&0x8000 == 0) {
		w.fail("scope: a request from %v reached %v", ev.Info.Primary.RemoteGID, ev.Info.Primary.LocalGID)
	}
}

// forge sends a copy of a packet from an address that is party to nothing.
func (w *world) forge(p packet) {
	if p.MAD.Attr() == mad.AttrSIDRReq {
		return // it claims no address, so from elsewhere it is just another query
	}
	w.note("a stranger -> %v  %v", p.Path.RemoteGID, p.MAD.Attr())
	p.Path.LocalGID = mad.GIDFromIP(netip.MustParseAddr("198.51.100.1"))
	if to := w.arrive(&p); to != nil && len(to.m.Changed())+len(to.m.Ready.Events) > 0 {
		w.fail("scope: a forged %v had an effect", p.MAD.Attr())
	}
}

// claim is the model's record of a QP.
type claim struct {
	node *node
	port PortID
	qpn  mad.QPN
	id   mad.CommID
	// live means that the QP may have carried packets; after that it is barred until freeAt.
	live   bool
	freeAt Time
}

func (w *world) claim(c *consumer, qpn mad.QPN) {
	s, _ := c.node.m.Inspect(Slot(c.handle))
	w.claims = slices.DeleteFunc(w.claims, func(o *claim) bool { return o.id == s.Info.LocalID })
	for _, o := range w.claims {
		if o.node == c.node && o.qpn == qpn {
			w.fail("QP reuse: QP %d was taken while in a connection or in time-wait", qpn)
		}
	}
	w.claims = append(w.claims, &claim{node: c.node, port: s.Port, qpn: qpn, id: s.Info.LocalID, freeAt: Never})
}

func (w *world) ageClaims() {
	w.claims = slices.DeleteFunc(w.claims, func(c *claim) bool {
		e := c.node.m.slots.at(max(c.node.m.byID[c.id], 1))
		switch {
		case c.freeAt != Never:
		case e.LocalID == c.id && e.state != cm.TimeWait:
			c.port = e.port
			c.live = c.live || !slices.Contains(states(cm.REQSent, cm.REPWait, cm.REQRcvd, cm.MRAREQSent), e.state)
		case c.live:
			c.freeAt = w.now.add(2 * testPacketLife.Duration())
		default:
			return true
		}
		return c.freeAt <= w.now
	})
}

func (w *world) check() {
	var up []*endpoint
	for _, n := range w.nodes {
		w.flush(n, func(d *Delivery) { w.sawEvent(n, d) })
		n.m.each(func(e *endpoint) bool {
			if w.reached |= 1 << e.state; e.state.Connected() {
				up = append(up, e)
			}
			return true
		})
	}
	w.ageClaims()
	for _, a := range up {
		for _, b := range up {
			if a.RemoteID == b.LocalID && (b.RemoteID != a.LocalID || a.Active == b.Active || a.RemoteQPN != b.LocalQPN ||
				a.SendPSN != b.ReceivePSN || a.Primary.MTU != b.Primary.MTU || a.InitiatorDepth > b.ResponderResources) {
				w.fail("agreement: %+v against %+v", a.Connection, b.Connection)
			}
		}
	}
}

// drain lets a faultless network run until nothing is left to happen.
func (w *world) drain() {
	for rounds := 0; w.failure == ""; rounds++ {
		switch {
		case rounds > 10_000:
			w.fail("quiet: the network never fell quiet")
		case len(w.flight) > 0:
			p := w.flight[0]
			w.flight = w.flight[1:]
			w.deliver(&p)
			w.check()
		case w.deadline() != Never:
			w.pass(max(time.Duration(w.deadline()-w.now), 1))
		default:
			return
		}
	}
}

func (w *world) quiesce() {
	w.drain()
	for _, c := range w.consumers {
		if slices.Contains([]phase{connects, accepted, confirmed, loads, hungUp, bothHung, queries}, c.phase) {
			w.fail("event order: no final event while %q", c.phase)
		}
	}
	w.note("every consumer exits")
	for _, n := range w.nodes {
		n.m.DestroySome(1, math.MaxInt)
		// Destroying a listener tells its pending requests, whose owner is going too.
		n.m.Ready.Events = nil
	}
	w.consumers = nil
	w.check()
	w.drain()
	for _, n := range w.nodes {
		if u := n.m.Usage(); u != (Usage{}) || len(n.journal) > 0 || n.m.Census() != [cm.NumStates]int{} {
			w.fail("quiet: %s still holds %+v and %d records", n.name, u, len(n.journal))
		}
	}
}
