package kernelcm

import (
	"errors"
	"math/rand/v2"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// readEvents handles about limit events, or as many as there are. With wait, it
// first sleeps until there is an event or an Op.
func (w *worker) readEvents(limit int, wait bool) {
	var ready [16]unix.EpollEvent
	timeout := 0
	if wait {
		timeout = -1
	}
	for limit > 0 {
		count, err := unix.EpollWait(w.epoll, ready[:], timeout)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		before := limit
		for _, r := range ready[:max(count, 0)] {
			if f := w.byDescriptor[file(r.Fd)]; f != nil {
				w.readEvent(f)
				limit--
			}
		}
		if limit == before {
			return
		}
		timeout = 0
	}
}

func (w *worker) readEvent(f *keptFile) {
	ev, err := f.nextEvent()
	if err != nil {
		return
	}
	if ev.Kind == ucmabi.ConnectRequest {
		w.request(f, ev)
		return
	}
	e := w.entries[ev.User]
	if e == nil {
		return
	}
	if err := w.translate(e, ev); err != nil {
		w.fail(e.Key, "on an event", err)
	}
}

func (w *worker) translate(e *entry, ev *ucmabi.EventResponse) error {
	r := Report{Key: e.Key}
	switch {
	case ev.Kind == ucmabi.AddrResolved && e.dial != nil:
		return w.addressResolved(e)
	case ev.Kind == ucmabi.AddrError, ev.Kind == ucmabi.ConnectError, ev.Kind == ucmabi.MulticastError:
		return unix.Errno(-ev.Status)
	case ev.Kind == ucmabi.DeviceRemoval:
		return unix.ENODEV
	case ev.Kind == ucmabi.MulticastJoined:
		r.Kind, r.QKey, r.Agreed.Route = Joined, ev.Datagram.QKey, ev.Datagram.Vector.Route()
	case ev.Kind == ucmabi.Unreachable && ev.Status < 0, ev.Kind == ucmabi.Disconnected && ev.Status < 0:
		r.Kind = TimedOut
	case e.Datagram && (ev.Kind == ucmabi.Established || ev.Kind == ucmabi.Unreachable):
		r.Kind, r.Status, r.Offer = Resolved, mad.SIDRStatus(ev.Status), datagramOfferIn(ev)
		r.QKey, r.Agreed.Route = ev.Datagram.QKey, ev.Datagram.Vector.Route()
	case ev.Kind == ucmabi.ConnectResponse:
		r.Kind = Replied
		r.Offer, _ = offerIn(ev)
		err := e.readAgreement(&r)
		if err != nil {
			return nil //nolint:nilerr // the peer has given up already, and its reject is the next event
		}
	case ev.Kind == ucmabi.Rejected:
		r.Kind, r.Reason = Rejected, mad.RejectReason(ev.Status)
		r.Offer, _ = offerIn(ev)
	case ev.Kind == ucmabi.Established:
		r.Kind = Established
	case ev.Kind == ucmabi.Disconnected:
		r.Kind = Disconnected
	default:
		return nil
	}
	w.report(r)
	return nil
}

// readAgreement adds what the event lacks, from the QP attributes.
func (e *entry) readAgreement(r *Report) error {
	toReceive, err := e.file.attributes(e.ID, ucmabi.StateRTR)
	if err != nil {
		return err
	}
	toSend, err := e.file.attributes(e.ID, ucmabi.StateRTS)
	if err != nil {
		return err
	}
	queried, err := e.file.route(e.ID)
	if err != nil {
		return err
	}
	r.Offer.StartingPSN = toSend.SendPSN & mad.MaxPSN
	r.Agreed = cep.Agreed{Route: toReceive.Vector.Route(), ReceivePSN: toReceive.ReceivePSN & mad.MaxPSN}
	route := &r.Agreed.Route
	route.MTU, route.AckTimeout = mad.MTU(toReceive.MTU), toSend.AckTimeout
	completePath(&route.Path, &queried.Path)
	switch {
	case toSend.Mask&ucmabi.MaskRetryCount != 0:
		r.Transport = mad.RC
	case toSend.Mask&ucmabi.MaskTimeout != 0:
		r.Transport = mad.XRC
	default:
		r.Transport = mad.UC
	}
	return nil
}

// request reports a new ID. One that cannot be read is destroyed, which rejects it.
func (w *worker) request(f *keptFile, ev *ucmabi.EventResponse) {
	queried, err := f.route(ev.ID)
	if errors.Is(err, unix.EINVAL) && w.claim(ev.ID, f) {
		queried, err = f.route(ev.ID)
	}
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return // its file has been closed
	}
	e := w.add(KeptID{Key: Key(rand.Uint64() | 1), ID: ev.ID, Role: Connection, Datagram: queried.Paths == 0}, f)
	listener := w.entries[ev.User]
	if err != nil || listener == nil {
		w.destroy(e)
		return
	}
	e.Service = listener.Service
	r := Report{Kind: Requested, Key: e.Key, ID: e.ID, Keeper: f.keeper, Service: e.Service,
		Local: addrPortOf(&queried.Local), Remote: addrPortOf(&queried.Remote)}
	// The event has the layout of the listener's type, whatever the request's is.
	if listener.Datagram {
		r.Offer = datagramOfferIn(ev)
	} else {
		r.Offer, r.RetryCount = offerIn(ev)
	}
	if e.Datagram {
		err = w.readQuery(&r, queried)
	} else {
		err = e.readAgreement(&r)
	}
	if err != nil {
		w.destroy(e)
		return
	}
	w.report(r)
}

// readQuery makes up a SIDR_REQ's path, of which the kernel tells little.
func (w *worker) readQuery(r *Report, queried *ucmabi.RouteResponse) (err error) {
	path := &r.Agreed.Route.Path
	completePath(path, &queried.Path)
	r.Transport = mad.UD
	if path.RemoteGID.IsZero() {
		path.RemoteGID, err = w.PeerGID(r.Local.Addr(), r.Remote.Addr())
	}
	return err
}

// claim fetches a request's ID from the file that its listener has left: the
// event moves with the listener, but the ID does not.
func (w *worker) claim(id ID, to *keptFile) bool {
	for _, from := range w.former {
		if to.take(id, from) == nil {
			return true
		}
	}
	for _, from := range w.files {
		if from != to && !w.has(from, id) && to.take(id, from.file) == nil {
			return true
		}
	}
	return false
}

// has guards against a number that the kernel has since given to another of our IDs.
func (w *worker) has(f *keptFile, id ID) bool {
	for _, e := range w.entries {
		if e.file == f && e.ID == id {
			return true
		}
	}
	return false
}

// addressResolved gives the kernel the very path that policy has judged.
func (w *worker) addressResolved(e *entry) error {
	op := e.dial
	e.dial = nil
	if err := e.file.setPath(e.ID, &op.Path); err != nil {
		return err
	}
	command := ucmabi.ConnectArgs{Param: newConnParam(&op.Offer, op.RetryCount), ID: e.ID, ECE: op.Offer.ECE}
	return send(e.file.file, ucmabi.Connect, command)
}
