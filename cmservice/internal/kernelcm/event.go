package kernelcm

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func (w *worker) readEvent(f *keptFile) {
	ev, err := f.nextEvent()
	if err != nil {
		return
	}
	if ev.kind == ucmabi.ConnectRequest {
		w.request(f, ev)
		return
	}
	e := w.entries[ev.key]
	if e == nil {
		return
	}
	if err := w.translate(e, ev); err != nil {
		w.fail(e.Key, "on an event", err)
	}
}

func (w *worker) translate(e *entry, ev *event) error {
	r := Report{Key: e.Key}
	switch {
	case ev.kind == ucmabi.AddrResolved && e.dial != nil:
		return w.addressResolved(e)
	case ev.kind == ucmabi.AddrError, ev.kind == ucmabi.ConnectError, ev.kind == ucmabi.MulticastError:
		return unix.Errno(-ev.status)
	case ev.kind == ucmabi.DeviceRemoval:
		return unix.ENODEV
	case ev.kind == ucmabi.MulticastJoined:
		r.Kind, r.QKey, r.Agreed.Route = Joined, ev.datagram.qkey, ev.datagram.vector.route()
	case ev.kind == ucmabi.Unreachable && ev.status < 0, ev.kind == ucmabi.Disconnected && ev.status < 0:
		r.Kind = TimedOut
	case e.Datagram && (ev.kind == ucmabi.Established || ev.kind == ucmabi.Unreachable):
		r.Kind, r.Status, r.Offer = Resolved, mad.SIDRStatus(ev.status), ev.datagramOffer()
		r.QKey, r.Agreed.Route = ev.datagram.qkey, ev.datagram.vector.route()
	case ev.kind == ucmabi.ConnectResponse:
		r.Kind = Replied
		r.Offer, _ = ev.offer()
		err := e.readAgreement(&r)
		if err != nil {
			return nil //nolint:nilerr // the peer has given up already, and its reject is the next event
		}
	case ev.kind == ucmabi.Rejected:
		r.Kind, r.Reason = Rejected, mad.RejectReason(ev.status)
		r.Offer, _ = ev.offer()
	case ev.kind == ucmabi.Established:
		r.Kind = Established
	case ev.kind == ucmabi.Disconnected:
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
	r.Offer.StartingPSN = toSend.sendPSN & mad.MaxPSN
	r.Agreed = cep.Agreed{Route: toReceive.vector.route(), ReceivePSN: toReceive.receivePSN & mad.MaxPSN}
	route := &r.Agreed.Route
	route.MTU, route.AckTimeout = mad.MTU(toReceive.mtu), toSend.ackTimeout
	queried.path.fill(&route.Path)
	switch {
	case toSend.mask&ucmabi.MaskRetryCount != 0:
		r.Transport = mad.RC
	case toSend.mask&ucmabi.MaskTimeout != 0:
		r.Transport = mad.XRC
	default:
		r.Transport = mad.UC
	}
	return nil
}

// fill adds what an address vector lacks. One without a global route header has no GID either.
func (p *pathRecord) fill(path *cm.Path) {
	path.LocalGID, path.RemoteGID, path.PKey = p.localGID, p.remoteGID, mad.PKey(binary.BigEndian.Uint16(p.pkey[:]))
}

// request reports a new ID. One that cannot be read is destroyed, which rejects it.
func (w *worker) request(f *keptFile, ev *event) {
	queried, err := f.route(ev.id)
	if errors.Is(err, unix.EINVAL) && w.claim(ev.id, f) {
		queried, err = f.route(ev.id)
	}
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return // its file has been closed
	}
	e := w.add(KeptID{Key: Key(rand.Uint64() | 1), ID: ev.id, Role: Connection, Datagram: queried.paths == 0}, f)
	listener := w.entries[ev.key]
	if err != nil || listener == nil {
		w.destroy(e)
		return
	}
	e.Service = listener.Service
	r := Report{Kind: Requested, Key: e.Key, ID: e.ID, Keeper: f.keeper, Service: e.Service,
		Local: queried.local.addrPort(), Remote: queried.remote.addrPort()}
	// The event has the layout of the listener's type, whatever the request's is.
	if listener.Datagram {
		r.Offer = ev.datagramOffer()
	} else {
		r.Offer, r.RetryCount = ev.offer()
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
func (w *worker) readQuery(r *Report, queried *routeResponse) (err error) {
	path := &r.Agreed.Route.Path
	queried.path.fill(path)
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
