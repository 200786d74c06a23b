package carrier

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// maxEarly bounds the requests that wait for a listener. One more is refused at once.
const maxEarly = 64

// Receive gives cep a message from the wire, whose port has a link. If the message is to wait, it says why.
func (c *Carrier) Receive(d *cep.Datagram) (heldFor string) {
	p := c.ports.linked(d.Port)
	c.learnFrom(p, d)
	if c.followDisowning(p, d) {
		return "not its agent's address, so the request goes the other way"
	}
	if c.holdRefusal(p, d) {
		return "held while an agent is looked for"
	}
	if d.MAD.Attr().IsRequest() && len(c.early) < maxEarly && c.cfg.ExpectsListener(d.MAD.ServiceID()) {
		c.early = append(c.early, *d)
		c.earlyUntil = min(c.earlyUntil, c.now+cep.Time(bridge.ListenGrace))
		return "held for an expected listener"
	}
	// A receipt would say that a request which waits here has been lost.
	if len(c.early) > 0 && d.MAD.IsInquiry() {
		return "not answered while a request is held for an expected listener"
	}
	c.cm.Receive(d)
	return ""
}

// ReceiveDenial takes a peer's answer to a gsi.Question.
func (c *Carrier) ReceiveDenial(d *cep.Datagram) {
	p := c.ports.linked(d.Port)
	p.peers.Denied(c.now, p.peerAt(&d.Path))
}

// followDisowning sends a request the other way if the peer's agent says that the address is not its
// own, and reports whether it has. On InfiniBand, pods can share their port with the host.
func (c *Carrier) followDisowning(p *port, d *cep.Datagram) bool {
	if p.Link.Ethernet || !cep.IsDisowning(&d.MAD) || !c.cm.Awaits(d) {
		return false
	}
	_, id := d.MAD.IDs()
	if !c.hasOtherWay(p, id) {
		return false
	}
	p.peers.Disowned(c.now, p.peerAt(&d.Path), c.destinationOf(id))
	c.cm.Redirect(id, p.otherVersion())
	c.cm.Resend(id)
	return true
}

// destinationOf is the IP address that an unanswered request is for, or zero.
func (c *Carrier) destinationOf(id mad.CommID) netip.Addr {
	request, _ := c.cm.Unanswered(id)
	header, _ := mad.ParseIPHeader(request.PrivateData)
	return header.Destination
}

// learnFrom notes what a message shows of its sender.
func (c *Carrier) learnFrom(p *port, d *cep.Datagram) {
	// A port that starts in the standard version stays there, however slow an answer has been.
	if p.FirstVersion() == mad.VersionStandard && (d.MAD.IsInquiry() || d.MAD.IsReceipt()) {
		return
	}
	switch d.MAD.Version() {
	case mad.VersionPrivate:
		p.peers.AgentSpoke(c.now, p.peerAt(&d.Path))
	case cep.Delegated:
		if attr := d.MAD.Attr(); attr == mad.AttrREP || attr == mad.AttrSIDRRep {
			p.peers.KernelSpoke(p.peerAt(&d.Path))
		}
	default:
	}
}

// holdRefusal keeps a kernel's refusal while an agent is looked for behind it, and reports whether it has.
func (c *Carrier) holdRefusal(p *port, d *cep.Datagram) (held bool) {
	if d.MAD.Version() == mad.VersionPrivate || !isKernelRefusal(&d.MAD) || !c.cm.Awaits(d) {
		return false
	}
	peer := p.peerAt(&d.Path)
	_, id := d.MAD.IDs()
	return !p.peers.IsDisowned(c.now, peer, c.destinationOf(id)) && p.peers.Refused(c.now, peer, d)
}

// isKernelRefusal reports a refusal that a kernel gives when it has no such listener, partition or namespace.
func isKernelRefusal(msg *mad.MAD) bool {
	switch msg.Attr() {
	case mad.AttrREJ:
		var rej mad.REJ
		rej.Decode(msg)
		isBare := rej.Reason == mad.RejectConsumer && rej.PrivateData == [len(rej.PrivateData)]byte{}
		isUnknown := rej.Reason == mad.RejectInvalidServiceID || rej.Reason == mad.RejectInvalidGID
		return !cep.FromAgent(msg) && (isBare || isUnknown)
	case mad.AttrSIDRRep:
		var rep mad.SIDRRep
		rep.Decode(msg)
		return rep.Status != mad.SIDRSuccess && !cep.FromAgent(msg)
	default:
		return false
	}
}

// ReviewEarly passes on the requests whose expected listener has come, or will not.
func (c *Carrier) ReviewEarly() {
	c.releaseEarly(func(d *cep.Datagram) bool { return !c.cfg.ExpectsListener(d.MAD.ServiceID()) })
}

func (c *Carrier) releaseEarly(which func(*cep.Datagram) bool) {
	var still []cep.Datagram
	for i := range c.early {
		if d := &c.early[i]; which(d) {
			c.cm.Receive(d)
		} else {
			still = append(still, *d)
		}
	}
	c.early = still
	if len(still) == 0 {
		c.earlyUntil = cep.Never
	}
}
