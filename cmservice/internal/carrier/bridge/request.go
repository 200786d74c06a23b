package bridge

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

const (
	// maxWaiting bounds a pod's requests that wait for room in a backlog, and
	// maxWait is about how long their senders keep asking.
	maxWaiting = 1024
	maxWait    = time.Minute
	// offerInterval is how often they are offered again.
	offerInterval = 20 * time.Millisecond
	// ListenGrace is how long a request waits for a listener that is expected.
	ListenGrace = 200 * time.Millisecond
	// retries is what Linux puts in each REQ, and responseTimeout too.
	retries, responseTimeout = 15, 20
)

// request is one that has no endpoint yet.
type request struct {
	link     *link
	service  mad.ServiceID
	datagram cep.Datagram
	agreed   cep.Agreed
	arrived  cep.Time
}

func (b *Bridge) requested(r *kernelcm.Report) {
	l := &link{key: r.Key, role: kernelcm.Connection, keeper: r.Keeper, id: r.ID}
	path := &r.Agreed.Route.Path
	port, served := b.host.PortOf(r.Local.Addr().Unmap(), path.PKey)
	if !served || len(b.waiting) >= maxWaiting {
		reason := fmt.Sprintf("a request for %v came through the kernel's CM to %v, which is not an address that the agent serves", r.Service, r.Local.Addr())
		if served {
			reason = fmt.Sprintf("the backlog of %v is full, and %d more requests wait in the kernel's CM", r.Service, maxWaiting)
		}
		b.host.Explain(r.Remote.Addr(), reason)
		b.links.release(l)
		return
	}
	if port.Ethernet {
		path.RemoteLID = 0
	}
	q := &request{link: l, service: r.Service, agreed: r.Agreed, arrived: b.clock.now, datagram: cep.Datagram{Port: port.ID, Path: *path}}
	requestMessage(r).Encode(&q.datagram.MAD)
	q.datagram.MAD.Stamp(cep.Delegated, 0, r.Offer.ECE.Options)
	// A request must not overtake those that wait for the same listener.
	behind := slices.ContainsFunc(b.waiting, func(o *request) bool { return o.service == q.service })
	if behind || !b.offer(q) {
		b.waiting = append(b.waiting, q)
		b.clock.wakeAt(b.clock.after(offerInterval))
	}
}

// requestMessage is the REQ or SIDR_REQ that the kernel must have had.
func requestMessage(r *kernelcm.Report) mad.Message {
	o, route := &r.Offer, &r.Agreed.Route
	private := append(mad.IPHeader{Source: r.Remote, Destination: r.Local.Addr()}.Append(nil), o.PrivateData...)
	if r.Transport == mad.UD {
		query := &mad.SIDRReq{RequestID: peerID(r.Key), PKey: route.PKey, ServiceID: r.Service}
		copy(query.PrivateData[:], private)
		return query
	}
	req := &mad.REQ{LocalID: peerID(r.Key), ServiceID: r.Service, VendorID: o.ECE.VendorID, QPN: o.QPN, StartingPSN: o.StartingPSN,
		ResponderResources: o.ResponderResources, InitiatorDepth: o.InitiatorDepth, FlowControl: o.FlowControl, SRQ: o.SRQ,
		RetryCount: r.RetryCount, RNRRetryCount: o.RNRRetryCount, PKey: route.PKey, MTU: route.MTU,
		MaxCMRetries: retries, LocalResponseTimeout: responseTimeout, RemoteResponseTimeout: responseTimeout,
		Primary: mad.PathInfo{LocalGID: route.RemoteGID, RemoteGID: route.LocalGID, LocalLID: route.RemoteLID, FlowLabel: route.FlowLabel,
			Rate: route.Rate, TrafficClass: route.TrafficClass, HopLimit: route.HopLimit, SL: route.SL, AckTimeout: route.AckTimeout}}
	req.SetTransport(r.Transport)
	copy(req.PrivateData[:], private)
	return req
}

// offer gives cep a request, and reports whether that has dealt with it. cep drops
// one over a backlog for its sender to repeat, but the kernel passes on no repeats.
func (b *Bridge) offer(q *request) bool {
	waited := time.Duration(b.clock.now - q.arrived)
	if waited > maxWait {
		b.links.release(q.link)
		return true
	}
	if waited < ListenGrace && b.host.ExpectsListener(q.service) {
		return false
	}
	l, sent := q.link, len(b.cm.Ready.Send)
	id := b.cm.ReceiveDelegated(&q.datagram, q.agreed)
	if id != 0 {
		snap, _ := b.cm.Lookup(id)
		l.subject, l.created = uint64(id), true
		b.links.admit(l, &snap)
		b.links.save(l)
		return true
	}
	// Without an endpoint, the answer is among the datagrams that cep has just made.
	for i := range b.cm.Ready.Send[sent:] {
		msg := &b.cm.Ready.Send[sent+i].MAD
		if _, receiver := msg.IDs(); receiver != peerID(l.key) {
			continue
		}
		if msg.Attr() == mad.AttrSIDRRep {
			b.sendResolution(l, msg)
		}
		b.links.release(l)
		return true
	}
	return false
}

func (b *Bridge) offerWaiting() {
	var still []*request
	full := map[mad.ServiceID]bool{}
	for _, q := range b.waiting {
		if full[q.service] || !b.offer(q) {
			full[q.service] = true
			still = append(still, q)
		}
	}
	b.waiting = still
	if len(still) > 0 {
		b.clock.wakeAt(b.clock.after(offerInterval))
	}
}

func (b *Bridge) answerQuery(peerID mad.CommID, msg *mad.MAD) {
	if l := b.links.queries[peerID]; l != nil {
		b.sendResolution(l, msg)
	}
}

func (b *Bridge) sendResolution(l *link, msg *mad.MAD) {
	var rep mad.SIDRRep
	rep.Decode(msg)
	op := kernelcm.Op{Kind: kernelcm.OpReject, Key: l.key, Reason: mad.RejectConsumer, Offer: cm.Offer{QPN: rep.QPN, PrivateData: rep.PrivateData[:],
		ECE: cm.ECE{VendorID: rep.VendorID, Options: msg.Header().AttrMod}}}
	switch {
	case rep.Status != mad.SIDRSuccess:
	case rep.QKey != rep.ServiceID.QKey():
		b.host.Explain(netip.Addr{}, fmt.Sprintf("%v is registered with Q_Key %#x, and the kernel's CM can answer only with %#x, so a query was rejected",
			rep.ServiceID, uint32(rep.QKey), uint32(rep.ServiceID.QKey())))
	default:
		op.Kind = kernelcm.OpAccept
	}
	b.links.submit(op)
}
