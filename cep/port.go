package cep

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// PortID is the caller's name for a port. It is stored, so it must be the same
// after a restart. Zero is none.
type PortID uint32

// MaxPorts bounds the ports of one manager.
const MaxPorts = 64

// Address is one of a port's GIDs, and the IP address that stands for it, if any.
type Address struct {
	// GID is the address on the fabric.
	GID mad.GID
	// Index is its place in the port's table of GIDs.
	Index uint8
	// IP is the zero value if there is none.
	IP netip.Addr
}

// Port is one scope: an adapter's port in one partition.
type Port struct {
	// ID must not be zero.
	ID PortID
	// Adapter is the RDMA device's GUID.
	Adapter mad.GUID
	// Num is the port's number on it, counted from 1.
	Num uint8
	// PKey is the partition, with the port's membership.
	PKey mad.PKey
	// PKeyIndex is its place in the port's table.
	PKeyIndex uint16
	// LID is the port's address in an InfiniBand subnet. It is zero on RoCE.
	LID mad.LID
	// Ethernet is set on RoCE.
	Ethernet bool
	// Addresses are those that connections may use.
	Addresses []Address
	// MTU is the largest that a path may have.
	MTU mad.MTU
	// AckDelay is the longest that the adapter takes to acknowledge a packet.
	AckDelay mad.Timeout

	// MaxResponderResources and MaxInitiatorDepth are the adapter's limits for those of a [cm.Offer].
	MaxResponderResources, MaxInitiatorDepth uint8
	// Version is the class version that requests go out under by default.
	Version mad.Version
	// AgentsUseStandard means that a peer in the standard version may be an agent, and so is worth an inquiry.
	AgentsUseStandard bool
}

type port struct {
	Port
	counters Counters
	// closed ports only finish their disconnects.
	closed bool
}

func (p *port) address(gid mad.GID) (Address, bool) {
	for _, a := range p.Addresses {
		if a.GID == gid {
			return a, true
		}
	}
	return Address{}, false
}

func (p *port) peerAddress(path *cm.Path) peerAddress {
	switch {
	case p.Ethernet:
		return peerAddress{port: p.ID, gid: path.RemoteGID}
	case path.HopLimit > 0:
		return peerAddress{port: p.ID, gid: path.RemoteGID, lid: path.RemoteLID}
	}
	return peerAddress{port: p.ID, lid: path.RemoteLID}
}

// leadsTo reports whether a path ends at a message's sender. The GID counts if the
// message had one, which on InfiniBand it need not.
func (p *port) leadsTo(path *cm.Path, sender peerAddress) bool {
	if p.Ethernet {
		return path.RemoteGID == sender.gid
	}
	return path.RemoteLID == sender.lid && (sender.gid.IsZero() || path.RemoteGID == sender.gid)
}

// route completes a path that starts at this port.
func (p *port) route(path cm.Path, ackTimeout mad.Timeout) cm.Route {
	a, _ := p.address(path.LocalGID)
	return cm.Route{Path: path, PKeyIndex: p.PKeyIndex, GIDIndex: a.Index, PortNum: p.Num,
		AckTimeout: ackTimeout, Global: p.Ethernet || path.HopLimit > 0}
}

func (m *Manager) port(id PortID) *port {
	for _, p := range m.ports {
		if p.ID == id {
			return p
		}
	}
	return nil
}

// portFor finds the open port that has a GID, in the given partition if it can.
func (m *Manager) portFor(gid mad.GID, pkey mad.PKey) *port {
	var found *port
	for _, p := range m.ports {
		if _, ok := p.address(gid); ok && !p.closed && (found == nil || p.PKey.Partition() == pkey.Partition()) {
			found = p
		}
	}
	return found
}

// SetPort adds a port, or updates it. Endpoints on an address that it has lost
// are told that their port is gone, and so are all if its LID has changed.
func (m *Manager) SetPort(update Port) error {
	p := m.port(update.ID)
	if p == nil {
		if len(m.ports) >= MaxPorts {
			return cm.ErrLimit.With("a pod has at most %d ports", MaxPorts)
		}
		m.ports = append(m.ports, &port{Port: update})
		return nil
	}
	before := p.Port
	p.Port, p.closed = update, false
	switch {
	case update.Adapter != before.Adapter:
		m.review(p, true, callPortGone)
	case update.LID != before.LID:
		m.endAfterMove(p)
	default:
		m.review(p, false, callPortGone)
	}
	return nil
}

// endAfterMove ends the connections of a port whose LID has changed, since the peers' QPs still send
// to the old one. The DREQs have a global route header: a peer now knows us only by our GID.
func (m *Manager) endAfterMove(p *port) {
	m.each(func(e *endpoint) bool {
		if e.port == p.ID {
			e.Primary.HopLimit = max(e.Primary.HopLimit, 1)
		}
		return true
	})
	m.review(p, true, callPortClosing)
}

// ClosePort starts to take a port away: consumers get EventPortGone, and
// connections are disconnected, with retries, until RemovePort.
func (m *Manager) ClosePort(id PortID) {
	if p := m.port(id); p != nil {
		p.closed = true
		m.review(p, true, callPortClosing)
	}
}

// Disconnecting counts the port's DREQs that are unanswered, sent or not.
func (m *Manager) Disconnecting(id PortID) int { return m.disconnecting[id] }

func (m *Manager) countDisconnecting(id PortID, change int) {
	m.disconnecting[id] += change
	if m.disconnecting[id] == 0 {
		delete(m.disconnecting, id)
	}
}

// RemovePort takes a port away at once.
func (m *Manager) RemovePort(id PortID) {
	if p := m.port(id); p != nil {
		p.closed = true
		m.review(p, true, callPortGone)
		m.ports = slices.DeleteFunc(m.ports, func(q *port) bool { return q == p })
	}
}

// review brings every endpoint into line with a port that has changed.
func (m *Manager) review(p *port, lostAll bool, loss input) {
	follow := func(e *endpoint, r *cm.Route) bool {
		a, ok := p.address(r.LocalGID)
		r.PKeyIndex = p.PKeyIndex
		// The kernel may have chosen the address's entry for another RoCE version.
		if !e.delegated() {
			r.GIDIndex = a.Index
		}
		return ok && !lostAll
	}
	m.each(func(e *endpoint) bool {
		if e.altPort == p.ID && !follow(e, &e.Alternate) {
			e.Alternate, e.altPort = cm.Route{}, 0
			m.markChanged(e)
		}
		if e.port == p.ID && !follow(e, &e.Primary) {
			m.force(e, loss)
		}
		return true
	})
	// Listeners come last, so that their pending requests have heard "port gone" too.
	for _, slot := range slices.Sorted(maps.Keys(m.listeners)) {
		if !m.reachable(&m.listeners[slot].Filter) {
			m.force(m.slots.at(slot), loss)
		}
	}
}

func portGone(m *Manager, e *endpoint, _ *arguments) error {
	m.end(e, PortLost, nil)
	m.emit(e, cm.EventPortGone, nil)
	e.set(lastEventSent, true)
	return nil
}

// release frees a connection without a time-wait: its port has no QPs any more.
func release(m *Manager, e *endpoint, _ *arguments) error {
	if e.state == cm.TimeWait {
		return timeWaitOver(m, e, nil)
	}
	m.reset(e)
	return nil
}
