package kernelcm

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

const (
	// listenRetry is the pause after the kernel has refused a listener.
	listenRetry = time.Second
	// listenLinger is how long the kernel listens for a program that is expected to.
	listenLinger = time.Minute
	// maxAheadPerSecond bounds the work that is wasted on programs that bind in order to dial.
	maxAheadPerSecond = 16
)

// service is a port that the pod listens on. The kernel has one listener for it,
// however many share it in cep.
type service struct {
	id mad.ServiceID
	// listeners has cep's, with their owners.
	listeners map[cep.Slot]cep.Owner
	// link is nil while the kernel does not listen.
	link *link
	// starters are the clients that wait for the kernel's answer.
	starters []cep.Owner
	// notBefore holds back the next try, or with no listeners, the end.
	notBefore cep.Time
	// refused means that the last try failed, and the pod has been told.
	refused bool
}

// Hears reports whether the kernel listens on a service for the pod.
func (b *Bridge) Hears(id mad.ServiceID) bool {
	s := b.services[id]
	return s != nil && s.link != nil && s.link.created
}

// Starting reports whether a client has a listener that the kernel does not have
// yet. Its program must not hear of it until then, or it might call a peer too soon.
func (b *Bridge) Starting(owner cep.Owner) bool { return b.starting[owner] > 0 }

func (b *Bridge) followListener(slot cep.Slot, snap *cep.Snapshot) {
	id := snap.Info.ServiceID
	_, port, hasPort := id.Port()
	listening := snap.Info.State.Listening() && hasPort && port != 0
	if s := b.serviceOf[slot]; s != nil && (!listening || s.id != id) {
		delete(b.serviceOf, slot)
		delete(s.listeners, slot)
		if len(s.listeners) == 0 {
			s.notBefore = b.after(listenLinger)
		}
		b.reviewService(s)
	}
	if !listening {
		return
	}
	s := b.service(id)
	if len(s.listeners) == 0 {
		s.notBefore = 0
	}
	_, known := s.listeners[slot]
	b.serviceOf[slot], s.listeners[slot] = s, snap.Owner
	b.reviewService(s)
	if !known && s.link != nil && !s.link.created {
		b.addStarter(s, snap.Owner)
	}
}

// ListenAhead has the kernel listen for a client that is expected to.
func (b *Bridge) ListenAhead(owner cep.Owner, id mad.ServiceID) {
	if b.now >= b.aheadUntil {
		b.ahead, b.aheadUntil = 0, b.after(time.Second)
	}
	if b.services[id] != nil || b.ahead >= maxAheadPerSecond || b.host.Busy() {
		return
	}
	b.ahead++
	s := b.service(id)
	s.notBefore = b.after(listenLinger)
	b.startListening(s, owner)
	b.addStarter(s, owner)
	b.reviewLater(s, s.notBefore)
}

// Review frees the port of a service that is no longer expected, in time for a dial from it.
func (b *Bridge) Review(id mad.ServiceID) {
	if s := b.services[id]; s != nil {
		b.reviewService(s)
	}
}

func (b *Bridge) addStarter(s *service, owner cep.Owner) {
	s.starters = append(s.starters, owner)
	b.starting[owner]++
}

func (b *Bridge) service(id mad.ServiceID) *service {
	if b.services[id] == nil {
		b.services[id] = &service{id: id, listeners: map[cep.Slot]cep.Owner{}}
	}
	return b.services[id]
}

// reviewService brings the kernel's listener into line with cep's.
func (b *Bridge) reviewService(s *service) {
	delete(b.putOff, s)
	if len(s.listeners) == 0 {
		b.reviewUnused(s)
		return
	}
	owner := s.listeners[slices.Min(slices.Collect(maps.Keys(s.listeners)))]
	switch {
	case s.link != nil:
		b.keepWith(s.link, owner)
		if s.link.keeper != b.host.KeeperOf(owner) {
			b.reviewLater(s, b.after(listenRetry))
		}
	case b.now < s.notBefore:
		b.reviewLater(s, s.notBefore)
	case b.host.Busy():
		b.reviewLater(s, b.after(listenRetry))
	default:
		b.startListening(s, owner)
	}
}

// reviewUnused ends a service without listeners, unless one is on its way.
func (b *Bridge) reviewUnused(s *service) {
	switch {
	case s.link != nil && b.cm.HasListener(s.id):
		// It is new in this turn, at whose end Follow shows it to us.
		b.reviewLater(s, b.after(listenRetry))
	case s.link != nil && b.now < s.notBefore && b.host.ExpectsListener(s.id):
		b.reviewLater(s, s.notBefore)
	default:
		b.stopListening(s)
		delete(b.services, s.id)
	}
}

func (b *Bridge) startListening(s *service, owner cep.Owner) {
	s.link = b.newLink(Listener, b.host.KeeperOf(owner), uint64(s.id))
	op := Op{Kind: OpListen, Key: s.link.key, Keeper: s.link.keeper, Service: s.id}
	if space, _, _ := s.id.Port(); isDatagramSpace(space) {
		op.Transport = mad.UD
	}
	b.submit(op)
}

func (b *Bridge) reviewLater(s *service, at cep.Time) {
	b.putOff[s] = true
	b.wakeAt(at)
}

func (b *Bridge) reviewPutOff() {
	// A review may put its service off again.
	for _, s := range slices.Collect(maps.Keys(b.putOff)) {
		b.reviewService(s)
	}
}

// ClientClosed ends the lingering of listeners whose program has gone.
func (b *Bridge) ClientClosed() { b.reviewPutOff() }

func (b *Bridge) stopListening(s *service) {
	if s.link != nil {
		b.release(s.link)
		s.link = nil
	}
	b.started(s)
}

func (b *Bridge) started(s *service) {
	for _, owner := range s.starters {
		b.starting[owner]--
		if b.starting[owner] == 0 {
			delete(b.starting, owner)
			b.host.Listening(owner)
		}
	}
	s.starters = nil
}

func (b *Bridge) listenerReport(l *link, r *Report) {
	s := b.services[mad.ServiceID(l.subject)]
	switch r.Kind {
	case Created:
		s.refused = false
		b.started(s)
	case Failed:
		b.stopListening(s)
		// One that no client kept is simply made anew, and one that nobody uses yet is not missed.
		if !l.created && len(s.listeners) > 0 {
			s.notBefore = b.after(listenRetry)
			b.explainRefusal(s, r.Err)
		}
		b.reviewService(s)
	default:
	}
}

func (b *Bridge) explainRefusal(s *service, err error) {
	if !s.refused {
		s.refused = true
		b.host.Explain(netip.Addr{}, fmt.Sprintf("peers without an agent cannot reach %v yet; the kernel's CM failed while %v", s.id, err))
	}
}
