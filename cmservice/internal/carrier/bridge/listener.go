package bridge

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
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

// service is a port that the pod listens on. The kernel has one listener for it on each of
// Host.ListenAddresses, however many share it in cep.
type service struct {
	id mad.ServiceID
	// listeners has cep's, with their owners.
	listeners map[cep.Slot]cep.Owner
	// links has the kernel's listeners.
	links []*link
	// starters are the clients that wait for the kernel's answer.
	starters []cep.Owner
	// notBefore holds back the next try, or with no listeners, the end.
	notBefore cep.Time
	// refused means that the last try failed, and the pod has been told.
	refused bool
}

// isStarting reports a listener that the kernel has yet to make.
func (s *service) isStarting() bool {
	return slices.ContainsFunc(s.links, func(l *link) bool { return !l.created })
}

// Listeners has the kernel listen wherever cep does.
type Listeners struct {
	cm    *cep.Manager
	host  Host
	clock *clock
	links *links

	// services has what the pod listens on, and serviceOf each listener's.
	services  map[mad.ServiceID]*service
	serviceOf map[cep.Slot]*service
	// putOff has the services that are to be reviewed again, so that the rest cost nothing.
	putOff map[*service]bool
	// starting counts each client's listeners that the kernel does not yet have.
	starting map[cep.Owner]int
	// ahead counts the binds to port 0 in the second that ends at aheadUntil.
	ahead      int
	aheadUntil cep.Time
}

// Hears reports whether the kernel listens on a service for the pod.
func (ls *Listeners) Hears(id mad.ServiceID) bool {
	s := ls.services[id]
	return s != nil && len(s.links) > 0 && !s.isStarting()
}

// Starting reports whether a client has a listener that the kernel does not have
// yet. Its program must not hear of it until then, or it might call a peer too soon.
func (ls *Listeners) Starting(owner cep.Owner) bool { return ls.starting[owner] > 0 }

// follows reports a slot that has a listener, or had one when it last changed.
func (ls *Listeners) follows(slot cep.Slot) bool {
	return ls.cm.StateAt(slot).Listening() || ls.serviceOf[slot] != nil
}

func (ls *Listeners) follow(slot cep.Slot, snap *cep.Snapshot) {
	id := snap.Info.ServiceID
	_, port, hasPort := id.Port()
	listening := snap.Info.State.Listening() && hasPort && port != 0
	if s := ls.serviceOf[slot]; s != nil && (!listening || s.id != id) {
		delete(ls.serviceOf, slot)
		delete(s.listeners, slot)
		if len(s.listeners) == 0 {
			s.notBefore = ls.clock.after(listenLinger)
		}
		ls.reviewService(s)
	}
	if !listening {
		return
	}
	s := ls.service(id)
	if len(s.listeners) == 0 {
		s.notBefore = 0
	}
	_, known := s.listeners[slot]
	ls.serviceOf[slot], s.listeners[slot] = s, snap.Owner
	ls.reviewService(s)
	if !known && s.isStarting() {
		ls.addStarter(s, snap.Owner)
	}
}

// CountBind reports whether a bind to port 0 is one too many for ListenAhead.
func (ls *Listeners) CountBind() (isBurst bool) {
	if ls.clock.now >= ls.aheadUntil {
		ls.ahead, ls.aheadUntil = 0, ls.clock.after(time.Second)
	}
	ls.ahead++
	return ls.ahead > maxAheadPerSecond
}

// ListenAhead has the kernel listen for a client that is expected to.
func (ls *Listeners) ListenAhead(owner cep.Owner, id mad.ServiceID) {
	if ls.services[id] != nil || ls.host.Busy() {
		return
	}
	s := ls.service(id)
	s.notBefore = ls.clock.after(listenLinger)
	ls.startListening(s, owner, ls.host.ListenAddresses())
	if s.isStarting() {
		ls.addStarter(s, owner)
	}
	ls.reviewLater(s, s.notBefore)
}

// Review frees the port of a service that is no longer expected, in time for a dial from it.
func (ls *Listeners) Review(id mad.ServiceID) {
	if s := ls.services[id]; s != nil {
		ls.reviewService(s)
	}
}

func (ls *Listeners) addStarter(s *service, owner cep.Owner) {
	s.starters = append(s.starters, owner)
	ls.starting[owner]++
}

func (ls *Listeners) service(id mad.ServiceID) *service {
	if ls.services[id] == nil {
		ls.services[id] = &service{id: id, listeners: map[cep.Slot]cep.Owner{}}
	}
	return ls.services[id]
}

// reviewService brings the kernel's listener into line with cep's.
func (ls *Listeners) reviewService(s *service) {
	delete(ls.putOff, s)
	if len(s.listeners) == 0 {
		ls.reviewUnused(s)
		return
	}
	owner := s.listeners[slices.Min(slices.Collect(maps.Keys(s.listeners)))]
	// The end of its listener, or the end of an adoption, brings another review.
	if ls.host.HasLeft(owner) || slices.ContainsFunc(s.links, func(l *link) bool { return l.isAdopting }) {
		return
	}
	missing := ls.keepWanted(s, owner)
	switch {
	case len(missing) == 0:
	case ls.clock.now < s.notBefore:
		ls.reviewLater(s, s.notBefore)
	case ls.host.Busy():
		ls.reviewLater(s, ls.clock.after(listenRetry))
	default:
		ls.startListening(s, owner, missing)
	}
}

// keepWanted has an owner keep the listeners that are still wanted, ends the rest, and returns the addresses that have none.
func (ls *Listeners) keepWanted(s *service, owner cep.Owner) (missing []Address) {
	wanted := ls.host.ListenAddresses()
	ls.stopListening(s, func(l *link) bool {
		return !slices.ContainsFunc(wanted, func(a Address) bool { return a.IP == l.address })
	})
	for _, l := range s.links {
		ls.links.keepWith(l, owner)
		if l.keeper != ls.host.KeeperOf(owner) {
			ls.reviewLater(s, ls.clock.after(listenRetry))
		}
	}
	return slices.DeleteFunc(slices.Clone(wanted), func(a Address) bool {
		return slices.ContainsFunc(s.links, func(l *link) bool { return l.address == a.IP })
	})
}

// reviewUnused ends a service without listeners, unless one is on its way.
func (ls *Listeners) reviewUnused(s *service) {
	switch {
	case len(s.links) > 0 && ls.cm.HasListener(s.id):
		// It is new in this turn, at whose end Follow shows it to us.
		ls.reviewLater(s, ls.clock.after(listenRetry))
	case len(s.links) > 0 && ls.clock.now < s.notBefore && ls.host.ExpectsListener(s.id):
		ls.reviewLater(s, s.notBefore)
	default:
		ls.stopListening(s, func(*link) bool { return true })
		delete(ls.services, s.id)
	}
}

func (ls *Listeners) startListening(s *service, owner cep.Owner, addresses []Address) {
	for _, a := range addresses {
		l := ls.links.add(kernelcm.Listener, ls.host.KeeperOf(owner), uint64(s.id))
		l.address = a.IP
		s.links = append(s.links, l)
		op := kernelcm.Op{Kind: kernelcm.OpListen, Key: l.key, Keeper: l.keeper, Service: s.id, Local: netip.AddrPortFrom(a.IP, 0), IfIndex: a.IfIndex}
		if space, _, _ := s.id.Port(); isDatagramSpace(space) {
			op.Transport = mad.UD
		}
		ls.links.submit(op)
	}
}

func (ls *Listeners) reviewLater(s *service, at cep.Time) {
	ls.putOff[s] = true
	ls.clock.wakeAt(at)
}

func (ls *Listeners) reviewPutOff() {
	// A review may put its service off again. The order is fixed, so that a simulation repeats.
	byID := func(a, b *service) int { return cmp.Compare(a.id, b.id) }
	for _, s := range slices.SortedFunc(maps.Keys(ls.putOff), byID) {
		ls.reviewService(s)
	}
}

// FollowAddresses comes after a change of Host.ListenAddresses.
func (ls *Listeners) FollowAddresses() {
	for _, s := range ls.services {
		ls.reviewLater(s, ls.clock.now)
	}
}

// ClientClosed ends the lingering of listeners whose program has gone.
func (ls *Listeners) ClientClosed() { ls.reviewPutOff() }

func (ls *Listeners) stopListening(s *service, which func(*link) bool) {
	var kept []*link
	for _, l := range s.links {
		if which(l) {
			ls.links.release(l)
		} else {
			kept = append(kept, l)
		}
	}
	s.links = kept
	ls.tellStarters(s)
}

func (ls *Listeners) tellStarters(s *service) {
	if s.isStarting() {
		return
	}
	for _, owner := range s.starters {
		ls.starting[owner]--
		if ls.starting[owner] == 0 {
			delete(ls.starting, owner)
			ls.host.Listening(owner)
		}
	}
	s.starters = nil
}

func (ls *Listeners) take(l *link, r *kernelcm.Report) {
	s := ls.services[mad.ServiceID(l.subject)]
	switch r.Kind {
	case kernelcm.Created:
		s.refused = false
		ls.tellStarters(s)
	case kernelcm.Adopted:
		l.address, l.isAdopting = r.Local.Addr(), false
		ls.reviewLater(s, ls.clock.now)
	case kernelcm.Failed:
		ls.stopListening(s, func(other *link) bool { return other == l })
		// One that no client kept is simply made anew, and one that nobody uses yet is not missed.
		if !l.created && len(s.listeners) > 0 {
			s.notBefore = ls.clock.after(listenRetry)
			ls.explainRefusal(s, r.Err)
		}
		ls.reviewService(s)
	default:
	}
}

func (ls *Listeners) explainRefusal(s *service, err error) {
	if !s.refused {
		s.refused = true
		ls.host.Explain(netip.Addr{}, fmt.Sprintf("peers without an agent cannot reach %v yet; the kernel's CM failed while %v", s.id, err))
	}
}
