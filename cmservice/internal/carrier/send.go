package carrier

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Terms starts a request in the private class version if the peer is known to have an agent.
func (c *Carrier) Terms(path *cm.Path) cep.Terms {
	if p := c.ports.startOf(path); p != nil && p.peers.HasAgent(c.now, p.peerAt(path)) {
		return cep.Terms{Version: mad.VersionPrivate}
	}
	return cep.Terms{}
}

// CheckReach refuses at once what could only time out: a request that the kernel's
// CM cannot carry, to a peer that is known to have nothing else.
func (c *Carrier) CheckReach(r *cm.Request) error {
	p := c.ports.startOf(&r.Path)
	if p == nil || p.Standard || !p.peers.KernelOnly(c.now, p.peerAt(&r.Path)) {
		return nil
	}
	err := bridge.CanCarry(r, p.Link.Ethernet)
	if err == nil {
		return nil
	}
	p.peers.Recheck(c.now, p.peerAt(&r.Path), r.Path)
	return cm.ErrUnsupported.With("only a kernel's CM has answered from the peer, "+
		"and this kernel's CM cannot carry the request: %v", err)
}

// Dispatch gives each of cep's new datagrams its way, and does what the searches for agents have
// left to do. Both can give cep new events and datagrams; it reports whether datagrams are left.
func (c *Carrier) Dispatch() (more bool) {
	for ; c.dispatched < len(c.cm.Ready.Send); c.dispatched++ {
		c.dispatch(&c.cm.Ready.Send[c.dispatched])
	}
	for _, p := range c.ports {
		c.followSearches(p)
	}
	return c.dispatched < len(c.cm.Ready.Send)
}

func (c *Carrier) dispatch(d *cep.Datagram) {
	version, p := d.MAD.Version(), c.ports.linked(d.Port)
	sender, _ := d.MAD.IDs()
	switch {
	case version == cep.Delegated:
		c.logWay(d, "given to the kernel's CM")
		c.bridge.Send(d)
	case p == nil:
		// Its port has gone since cep made it.
	case !d.MAD.Attr().IsRequest():
		c.send(d)
	case version == mad.VersionPrivate:
		c.chooseWay(p, d)
	case p.peers.Holds(p.peerAt(&d.Path), sender):
		// The kernel that has refused it may listen by now, and its agent is about to be asked too.
		c.logWay(d, "not repeated while its refusal is held")
	default:
		c.send(d)
	}
}

func (c *Carrier) send(d *cep.Datagram) { c.Ready.Send = append(c.Ready.Send, *d) }

// chooseWay is for a request in the private class version. One that has left in it stays there.
// The agent may have it, however long it is silent, and a second way would give its program a second request.
func (c *Carrier) chooseWay(p *port, request *cep.Datagram) {
	if c.cm.HasLeft(request) {
		c.send(request)
		return
	}
	peer := p.peerAt(&request.Path)
	id, _ := request.MAD.IDs()
	if p.peers.IsCertain(c.now, peer) {
		c.sendToAgent(request)
		return
	}
	if !c.hasOtherWay(p, id) {
		c.sendToAgent(request)
		c.askForAgent(p, request)
		return
	}
	switch p.peers.Route(c.now, peer, request) {
	case discovery.ToAgent:
		c.sendToAgent(request)
	case discovery.NoAgent:
		c.sendOtherWay(p, request)
	case discovery.Held:
		c.cm.Withhold(request, true)
		c.logWay(request, "held while an agent is looked for")
	}
}

// askForAgent follows a request that has left in a RoCE partition. A kernel has no such partition, and would let it time out.
func (c *Carrier) askForAgent(p *port, request *cep.Datagram) {
	isInPartition := p.Link.Ethernet && request.Path.PKey.Partition() != mad.DefaultPKey.Partition()
	isPod := c.cfg.IsPod != nil && c.cfg.IsPod(p.ID, request.Path.RemoteGID)
	if isInPartition && !isPod {
		p.peers.Doubt(c.now, p.peerAt(&request.Path), request)
	}
}

// hasOtherWay reports whether a request can reach a peer without an agent. If it cannot,
// that is no failure yet: the peer's agent may only be restarting.
func (c *Carrier) hasOtherWay(p *port, id mad.CommID) bool {
	if p.Standard || p.NoKernel != nil {
		return p.Standard
	}
	r, unanswered := c.cm.Unanswered(id)
	return !unanswered || bridge.CanCarry(&r, p.Link.Ethernet) == nil
}

func (c *Carrier) sendToAgent(request *cep.Datagram) {
	c.cm.Withhold(request, false)
	c.send(request)
}

// sendOtherWay is for a request that has not left, and has such a way.
func (c *Carrier) sendOtherWay(p *port, request *cep.Datagram) {
	version := p.otherVersion()
	c.cm.Withhold(request, false)
	id, _ := request.MAD.IDs()
	unanswered := c.cm.Redirect(id, version)
	if !unanswered {
		return
	}
	c.logWay(request, "no agent answers there")
	header := request.MAD.Header()
	request.MAD.Stamp(version, header.TID, header.AttrMod)
	c.dispatch(request)
}

func (c *Carrier) followSearches(p *port) {
	ready := p.peers.Ready()
	if p.Link == nil {
		return
	}
	for _, probe := range ready.Probes {
		c.cm.Probe(p.ID, probe.Path, mad.VersionPrivate)
		if probe.WithQuestion {
			c.cm.SendOther(cep.Datagram{Port: p.ID, Path: probe.Path, MAD: gsi.Question(mad.TID(c.cfg.Rand.Uint64()))})
		}
	}
	for i := range ready.Outcomes {
		c.concludeSearch(p, &ready.Outcomes[i])
	}
}

func (c *Carrier) concludeSearch(p *port, o *discovery.Outcome) {
	d := &o.Datagram
	id, _ := d.MAD.IDs()
	switch {
	case o.Kind == discovery.Refusal && o.HasAgent:
		c.logWay(d, "an agent answers behind the kernel, and is asked instead")
		c.cm.Reissue(d, mad.VersionPrivate)
	case o.Kind == discovery.Refusal:
		c.logWay(d, "no agent answers there, so the refusal stands")
		c.cm.Receive(d)
	case o.Kind == discovery.Sent:
		if _, isUnanswered := c.cm.Unanswered(id); isUnanswered && o.IsDenied && !o.HasAgent {
			c.logWay(d, "only a kernel answers there, and that has no such partition")
			c.cm.GiveUp(id)
		}
	case !c.cm.IsWithheld(id):
		// Its program has given it up meanwhile.
	case o.HasAgent || !c.hasOtherWay(p, id):
		c.sendToAgent(d)
	default:
		c.sendOtherWay(p, d)
	}
}
