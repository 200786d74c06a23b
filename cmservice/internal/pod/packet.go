package pod

import (
	"bytes"
	"cmp"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// wire turns the packets of a scope's port into cep's datagrams, and back.
type wire struct {
	cfg     *Config
	turn    *turn
	cm      *cep.Manager
	carrier *carrier.Carrier
	history *history.History
	scopes  *scopeTable
	router  *router

	// isCaptured asks for Ready.Captured.
	isCaptured bool
}

// Arrived is a MAD for one of the scope's addresses, which its LocalGID names.
type Arrived fabric.Arrival

func (in *Arrived) apply(p *Pod) {
	s := p.scopes.linked(in.Port)
	if s == nil {
		return
	}
	if p.cfg.debug == nil {
		p.wire.receive(s, &in.Datagram)
		return
	}
	before := *p.cm.Counters(s.id)
	decision := p.wire.receive(s, &in.Datagram)
	decision = cmp.Or(decision, decisionIn(&before, p.cm.Counters(s.id)))
	carrier.LogMessage(p.cfg.debug, "received", &in.MAD, in.RemoteGID, zap.String("decision", decision))
}

// receive says what it has done with a message, unless the counters do.
func (w *wire) receive(s *scope, in *gsi.Datagram) (decision string) {
	counters := w.cm.Counters(s.id)
	switch in.Fault {
	case gsi.Malformed:
		counters.Drops[cep.DropMalformed]++
		return ""
	case gsi.NotQP1:
		counters.Drops[cep.DropNotQP1]++
		return ""
	case gsi.NoFault:
	}
	d := cep.Datagram{Port: s.id, MAD: in.MAD, Path: s.pathOf(in)}
	w.capture(s, &d, false)
	switch {
	case gsi.IsQuestion(&in.MAD):
		counters.Received[cep.KindClassPortInfo]++
		return ""
	case gsi.IsDenial(&in.MAD):
		counters.Received[cep.KindClassPortInfoResponse]++
		w.carrier.ReceiveDenial(&d)
		return ""
	}
	reply, isCM := gsi.Screen(&in.MAD, w.cfg.CM.ResponseTimeout)
	if isCM {
		return w.takeMessage(s, &d)
	}
	if reply != nil && reply.Header().Status == 0 {
		counters.Received[cep.KindClassPortInfo]++
		counters.Sent[cep.KindClassPortInfoResponse]++
	} else {
		counters.Drops[cep.DropUnsupported]++
	}
	if reply != nil {
		d.MAD = *reply
		w.send(&d)
	}
	return ""
}

// takeMessage passes a CM message on, unless it is for another pod.
func (w *wire) takeMessage(s *scope, d *cep.Datagram) (decision string) {
	if w.isForAnother(s, &d.MAD) {
		w.cm.Counters(s.id).Drops[cep.DropForgedAddress]++
		w.cm.Disown(d)
		return ""
	}
	return w.carrier.Receive(d)
}

// isForAnother reports a request for an IP address that the pod does not have. On
// InfiniBand pods can share a GID, and a listener on every address would take it.
func (w *wire) isForAnother(s *scope, msg *mad.MAD) bool {
	if s.link.Ethernet || !msg.Attr().IsRequest() {
		return false
	}
	_, _, byPort := msg.ServiceID().Port()
	header, hasHeader := mad.ParseIPHeader(msg.PrivateData())
	to := header.Destination.Unmap()
	if !byPort || !hasHeader || to.IsUnspecified() {
		return false
	}
	return !slices.ContainsFunc(s.link.Addresses, func(a gsi.Address) bool { return a.IP == to }) && !w.router.isLocal(to)
}

// send puts one of cep's datagrams on the wire.
func (w *wire) send(d *cep.Datagram) {
	s := w.scopes.linked(d.Port)
	if s == nil {
		return
	}
	path := &d.Path
	from := slices.IndexFunc(s.link.Addresses, func(a gsi.Address) bool { return a.GID == path.LocalGID })
	if w.cfg.debug != nil {
		carrier.LogMessage(w.cfg.debug, "sending", &d.MAD, path.RemoteGID, zap.Bool("hasSourceGID", from >= 0))
	}
	if from < 0 {
		w.cm.Counters(s.id).Sent[cep.KindFailed]++
		return
	}
	out := gsi.Datagram{MAD: d.MAD, LocalGID: path.LocalGID, RemoteGID: path.RemoteGID, RemoteLID: path.RemoteLID,
		PKeyIndex: s.link.PKeyIndex, GIDIndex: s.link.Addresses[from].Index, Global: s.link.Ethernet || path.HopLimit > 0,
		FlowLabel: path.FlowLabel, SL: path.SL, TrafficClass: path.TrafficClass, HopLimit: path.HopLimit}
	if gsi.IsQuestion(&d.MAD) {
		w.cm.Counters(s.id).Sent[cep.KindClassPortInfo]++
	}
	w.turn.ready.Packets = append(w.turn.ready.Packets, Packet{s.id, out})
	w.capture(s, d, true)
}

// Lost counts MADs that the kernel did not take, and those that came faster than the pod took them.
type Lost struct {
	Port           cep.PortID
	Unsent, Unread int
}

func (in Lost) apply(p *Pod) {
	counters := p.cm.Counters(in.Port)
	counters.Sent[cep.KindFailed] += uint64(in.Unsent)
	counters.Drops[cep.DropQuota] += uint64(in.Unread)
	if p.cfg.debug != nil {
		p.cfg.debug.Debug("messages lost", zap.Int("unsent", in.Unsent), zap.Int("unread", in.Unread))
	}
}

func (w *wire) capture(s *scope, d *cep.Datagram, sent bool) {
	if !w.isCaptured {
		return
	}
	w.turn.ready.Captured = append(w.turn.ready.Captured, nodeapi.Packet{Time: w.history.WallClock(w.turn.now), Sent: sent,
		Ethernet: s.link.Ethernet, PKey: s.link.Granted, LocalGID: d.Path.LocalGID, RemoteGID: d.Path.RemoteGID,
		LocalLID: s.link.LID, RemoteLID: d.Path.RemoteLID, MAD: bytes.Clone(d.MAD[:])})
}

// decisionIn reads from the counters what became of one message.
func decisionIn(before, after *cep.Counters) string {
	for reason := range cep.DropReason(cep.NumDropReasons) {
		if after.Drops[reason] != before.Drops[reason] {
			return "dropped: " + reason.String()
		}
	}
	if after.Duplicates != before.Duplicates {
		return "duplicate"
	}
	return "taken"
}
