package cep

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// A request is matched as one string of bytes, with its parts at these offsets.
// Then addresses and discriminators need only one notion of "more specific".
const (
	atLocalGID  = 0
	atRemoteGID = 16
	atAdapter   = 32
	atLocalLID  = 40
	atRemoteLID = 42
	atPrivate   = 44
	keySize     = atPrivate + 216
)

type key [keySize]byte

func requestKey(adapter mad.GUID, path *cm.Path, private []byte) (k key) {
	copy(k[atLocalGID:], path.LocalGID[:])
	copy(k[atRemoteGID:], path.RemoteGID[:])
	binary.BigEndian.PutUint64(k[atAdapter:], uint64(adapter))
	binary.BigEndian.PutUint16(k[atLocalLID:], uint16(path.LocalLID))
	binary.BigEndian.PutUint16(k[atRemoteLID:], uint16(path.RemoteLID))
	copy(k[atPrivate:], private)
	return k
}

// pattern is the bytes that a listener demands, by offset.
type pattern map[int]byte

func patternOf(f *cm.Filter) pattern {
	p := pattern{}
	demand := func(at int, b []byte) {
		for i, v := range b {
			p[at+i] = v
		}
	}
	k := requestKey(f.Adapter, &cm.Path{LocalGID: f.LocalGID, RemoteGID: f.RemoteGID, LocalLID: f.LocalLID, RemoteLID: f.RemoteLID}, nil)
	bounds := []int{atLocalGID, atRemoteGID, atAdapter, atLocalLID, atRemoteLID, atPrivate}
	for i, at := range bounds[:len(bounds)-1] {
		if part := k[at:bounds[i+1]]; slices.Max(part) != 0 {
			demand(at, part)
		}
	}
	if f.LocalIP.IsValid() {
		header := mad.IPHeader{Destination: f.LocalIP}.Append(nil)
		demand(atPrivate, header[:mad.IPVersionOffset+1])
		if !f.LocalIP.IsUnspecified() {
			demand(atPrivate+mad.IPDestinationFrom, header[mad.IPDestinationFrom:])
		}
	}
	demand(atPrivate+int(f.Offset), f.Discriminator)
	return p
}

func (p pattern) matches(k *key) bool {
	for at, v := range p {
		if k[at] != v {
			return false
		}
	}
	return true
}

// ambiguous reports whether some request matches both, with neither the more specific.
func (p pattern) ambiguous(q pattern) bool {
	shared := 0
	for at, v := range p {
		if w, ok := q[at]; ok && v != w {
			return false
		} else if ok {
			shared++
		}
	}
	return (shared == len(p)) == (shared == len(q))
}

type listener struct {
	cm.Listening
	slot    Slot
	pattern pattern
	// pending has the requests in the backlog.
	pending map[Slot]bool
}

func (l *listener) full() bool { return len(l.pending) >= int(l.Backlog) }

// reachable reports whether some open port can bring the filter a request.
func (m *Manager) reachable(f *cm.Filter) bool {
	anyIP := !f.LocalIP.IsValid() || f.LocalIP.IsUnspecified()
	return slices.ContainsFunc(m.ports, func(p *port) bool {
		return !p.closed && cmp.Or(f.Adapter, p.Adapter) == p.Adapter && cmp.Or(f.LocalLID, p.LID) == p.LID &&
			(anyIP && f.LocalGID.IsZero() || slices.ContainsFunc(p.Addresses, func(a Address) bool {
				return cmp.Or(f.LocalGID, a.GID) == a.GID && (anyIP || a.IP == f.LocalIP)
			}))
	})
}

func startListening(m *Manager, e *endpoint, in *arguments) error {
	l := &listener{Listening: in.listening, slot: e.slot}
	attr, state := mad.AttrREQ, cm.Listen
	if l.Datagram {
		attr, state = mad.AttrSIDRReq, cm.Registered
	}
	switch end := int(l.Offset) + len(l.Discriminator); {
	case len(m.listeners) >= m.cfg.MaxListeners:
		return cm.ErrLimit.With("the pod has its %d listeners (setting pod-listeners)", m.cfg.MaxListeners)
	case end > attr.PrivateDataSize():
		return cm.ErrPrivateData.With("the discriminator ends at byte %d, and a %v holds %d", end, attr, attr.PrivateDataSize())
	case l.QPN > mad.MaxQPN:
		return cm.ErrInvalid.With("a QP number has 24 bits")
	case !m.reachable(&l.Filter):
		return cm.ErrNoPort.With("no port of the pod has the address to listen on")
	}
	l.Discriminator, l.pattern = bytes.Clone(l.Discriminator), patternOf(&l.Filter)
	for _, other := range m.services[l.ServiceID] {
		if other.Datagram == l.Datagram && other.pattern.ambiguous(l.pattern) {
			return cm.ErrServiceInUse.With("another listener on %v would match the same requests", l.ServiceID)
		}
	}
	if l.Backlog == 0 || l.Backlog > uint32(m.cfg.MaxBacklog) {
		l.Backlog = uint32(m.cfg.MaxBacklog)
	}
	e.ServiceID = l.ServiceID
	m.addListener(l)
	m.enter(e, state)
	return nil
}

// addListener keeps each service's listeners most specific first.
func (m *Manager) addListener(l *listener) {
	l.pending = map[Slot]bool{}
	m.listeners[l.slot] = l
	m.services[l.ServiceID] = append(m.services[l.ServiceID], l)
	slices.SortStableFunc(m.services[l.ServiceID], func(a, b *listener) int { return len(b.pattern) - len(a.pattern) })
}

// HasListener reports whether a service has a listener or a registration, whatever its filter.
func (m *Manager) HasListener(service mad.ServiceID) bool { return len(m.services[service]) > 0 }

func (m *Manager) match(service mad.ServiceID, datagram bool, p *port, path *cm.Path, private []byte) *listener {
	k := requestKey(p.Adapter, path, private)
	for _, l := range m.services[service] {
		if l.Datagram == datagram && l.pattern.matches(&k) {
			return l
		}
	}
	return nil
}

func stopListening(m *Manager, e *endpoint, _ *arguments) error {
	l := m.listeners[e.slot]
	for _, slot := range slices.Sorted(maps.Keys(l.pending)) {
		request := m.slots.at(slot)
		m.markChanged(request)
		m.emit(request, cm.EventCancelled, nil)
		if l.Datagram {
			m.answerQuery(request, cm.Resolution{Status: mad.SIDRRejected})
		} else {
			m.sendREJ(request, cm.Rejection{Reason: mad.RejectConsumer})
		}
	}
	delete(m.listeners, l.slot)
	m.services[l.ServiceID] = slices.DeleteFunc(m.services[l.ServiceID], func(o *listener) bool { return o == l })
	if len(m.services[l.ServiceID]) == 0 {
		delete(m.services, l.ServiceID)
	}
	m.reset(e)
	return nil
}

// joinBacklog gives a request to a listener's owner, with the listener's options.
func (m *Manager) joinBacklog(e *endpoint, l *listener, parent *endpoint) {
	const inherited = timeWaitEvent | noFailover
	m.own(e, parent.owner)
	e.listener, e.turnaround, e.flags = l.slot, parent.turnaround, e.flags&^inherited|parent.flags&inherited
	l.pending[e.slot] = true
}

func (m *Manager) leaveBacklog(e *endpoint) {
	if e.listener != 0 {
		delete(m.listeners[e.listener].pending, e.slot)
		e.listener = 0
	}
}

// Claim takes a pending request out of its listener's backlog: it no longer
// counts against it, and outlives the listener.
func (m *Manager) Claim(h cm.Handle) {
	if e, err := m.find(h); err == nil {
		m.leaveBacklog(e)
		m.markChanged(e)
	}
}

func handOff(m *Manager, e *endpoint, in *arguments) error {
	to, p := in.request.ServiceID, m.port(e.port)
	l := m.match(to, e.state == cm.SIDRReqRcvd, p, &e.Primary.Path, m.messages.at(e.request).PrivateData())
	switch {
	case e.has(holdsLocalQP):
		return cm.ErrRole.With("a peer-to-peer connect has no listener to hand off from")
	case l == nil || l.Datagram && !l.Notify:
		return cm.ErrInvalid.With("no listener on %v takes this request", to)
	case l.full():
		return cm.ErrLimit.With("the backlog of %v is full", to)
	}
	in.port, in.arrival = p, arrival{path: e.Primary.Path, peerIP: e.info().Remote.Addr(), req: mad.REQ{PKey: e.Primary.PKey}}
	if err := m.admitInbound(in, to); err != nil {
		return err
	}
	m.leaveBacklog(e)
	m.joinBacklog(e, l, m.slots.at(l.slot))
	e.serial, e.ServiceID, e.localPort = m.nextSerial(), to, uint16(to)
	m.offer(e)
	return nil
}
