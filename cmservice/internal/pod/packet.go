package pod

import (
	"bytes"
	"cmp"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Arrived is a MAD for one of the scope's addresses, which its LocalGID names.
type Arrived fabric.Arrival

func (in *Arrived) apply(p *Pod) {
	s := p.linkedScope(in.Port)
	if s == nil {
		return
	}
	if p.debug == nil {
		p.receive(s, &in.Datagram)
		return
	}
	before := *p.cm.Counters(s.id)
	decision := p.receive(s, &in.Datagram)
	p.logMessage("received", &in.MAD, in.RemoteGID, zap.String("decision", cmp.Or(decision, decisionIn(&before, p.cm.Counters(s.id)))))
}

// receive says what it has done with a message, unless the counters do.
func (p *Pod) receive(s *scope, in *gsi.Datagram) (decision string) {
	counters := p.cm.Counters(s.id)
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
	p.capture(s, &d, false)
	reply, isCM := gsi.Screen(&in.MAD, p.cfg.CM.ResponseTimeout)
	if isCM {
		return p.takeMessage(s, &d)
	}
	if reply != nil && reply.Header().Status == 0 {
		counters.Received[cep.KindClassPortInfo]++
		counters.Sent[cep.KindClassPortInfoResponse]++
	} else {
		counters.Drops[cep.DropUnsupported]++
	}
	if reply != nil {
		d.MAD = *reply
		p.send(&d)
	}
	return ""
}

// pathOf leads back to a message's sender.
func (s *scope) pathOf(in *gsi.Datagram) cm.Path {
	path := cm.Path{LocalGID: in.LocalGID, RemoteGID: in.RemoteGID, SL: in.SL, TrafficClass: cmp.Or(in.TrafficClass, s.TrafficClass)}
	if !s.link.Ethernet {
		path.LocalLID, path.RemoteLID = s.link.LID, in.RemoteLID
	}
	if in.Global {
		path.HopLimit = cmp.Or(s.HopLimit, gsi.DefaultHopLimit)
	}
	return path
}

// takeMessage gives cep a CM message, unless it is to wait.
func (p *Pod) takeMessage(s *scope, d *cep.Datagram) (decision string) {
	if p.isForAnother(s, &d.MAD) {
		p.cm.Counters(s.id).Drops[cep.DropForgedAddress]++
		return ""
	}
	p.learnFrom(s, d)
	if p.holdRefusal(s, d) {
		return "held while an agent is looked for"
	}
	if p.isEarly(d) {
		p.holdEarly(d)
		return "held for an expected listener"
	}
	p.cm.Receive(d)
	return ""
}

// isRequest reports the messages that look for a listener.
func isRequest(attr mad.Attr) bool { return attr == mad.AttrREQ || attr == mad.AttrSIDRReq }

// isForAnother reports a request for an IP address that the pod does not have. On
// InfiniBand pods can share a GID, and a listener on every address would take it.
func (p *Pod) isForAnother(s *scope, msg *mad.MAD) bool {
	if s.link.Ethernet || !isRequest(msg.Attr()) {
		return false
	}
	_, _, byPort := msg.ServiceID().Port()
	header, hasHeader := mad.ParseIPHeader(msg.PrivateData())
	to := header.Destination.Unmap()
	if !byPort || !hasHeader || to.IsUnspecified() {
		return false
	}
	return !slices.ContainsFunc(s.link.Addresses, func(a gsi.Address) bool { return a.IP == to }) && !p.isLocal(to)
}

// send puts one of cep's datagrams on the wire.
func (p *Pod) send(d *cep.Datagram) {
	s := p.linkedScope(d.Port)
	if s == nil {
		return
	}
	path := &d.Path
	from := slices.IndexFunc(s.link.Addresses, func(a gsi.Address) bool { return a.GID == path.LocalGID })
	if p.debug != nil {
		p.logMessage("sending", &d.MAD, path.RemoteGID, zap.Bool("hasSourceGID", from >= 0))
	}
	if from < 0 {
		p.cm.Counters(s.id).Sent[cep.KindFailed]++
		return
	}
	p.ready.Packets = append(p.ready.Packets, Packet{s.id, gsi.Datagram{LocalGID: path.LocalGID, RemoteGID: path.RemoteGID, RemoteLID: path.RemoteLID,
		FlowLabel: path.FlowLabel, PKeyIndex: s.link.PKeyIndex, GIDIndex: s.link.Addresses[from].Index, SL: path.SL, TrafficClass: path.TrafficClass,
		HopLimit: path.HopLimit, Global: s.link.Ethernet || path.HopLimit > 0, MAD: d.MAD}})
	p.capture(s, d, true)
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
	if p.debug != nil {
		p.debug.Debug("messages lost", zap.Int("unsent", in.Unsent), zap.Int("unread", in.Unread))
	}
}

func (p *Pod) capture(s *scope, d *cep.Datagram, sent bool) {
	if p.overhead.Captured {
		p.ready.Captured = append(p.ready.Captured, nodeapi.Packet{Time: p.wallClock(p.now), Sent: sent, Ethernet: s.link.Ethernet, PKey: s.link.Granted,
			LocalGID: d.Path.LocalGID, RemoteGID: d.Path.RemoteGID, LocalLID: s.link.LID, RemoteLID: d.Path.RemoteLID, MAD: bytes.Clone(d.MAD[:])})
	}
}

func (p *Pod) logMessage(what string, msg *mad.MAD, peer mad.GID, decision zap.Field) {
	sender, receiver := msg.IDs()
	p.debug.Debug(what, zap.Stringer("message", msg.Attr()), zap.String("wireMode", modeName(msg.Version())), zap.Stringer("peer", peer),
		zap.String("senderID", nodeapi.ConnID(sender)), zap.String("receiverID", nodeapi.ConnID(receiver)), decision)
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
