package pod

import (
	"fmt"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// A request takes one of three ways. An agent is asked in the private class
// version. Any other peer is asked in the standard one: by cep if the port has
// that class, and else by the kernel's CM. Package discovery says which peer is which.

func (s *scope) peerAt(path *cm.Path) discovery.Peer { return discovery.PeerAt(path, s.link.Ethernet) }

// firstVersion is what a request starts in. A port without an RDMA device spares
// itself the search, since a peer's kernel serves it as well as an agent would.
func (s *scope) firstVersion() mad.Version {
	if s.link.Transport == gsi.UDP {
		return mad.VersionStandard
	}
	return mad.VersionPrivate
}

func (s *scope) wireMode() string {
	if s.standard {
		return modeName(mad.VersionStandard)
	}
	return modeName(mad.VersionPrivate)
}

// modeName calls the kernel's messages standard, which they are on the wire.
func modeName(v mad.Version) string {
	if v == mad.VersionPrivate {
		return "private"
	}
	return "standard"
}

func carrierName(v mad.Version) nodeapi.CM {
	if v == cep.Delegated {
		return nodeapi.Kernel
	}
	return nodeapi.CEP
}

// usesKernel reports whether the kernel's CM carries the scope's connections with peers that have no agent.
func (s *scope) usesKernel() bool { return s.link != nil && s.noKernel == nil && !s.standard }

// otherPeers names the CM that serves the scope's peers without an agent.
func (s *scope) otherPeers() nodeapi.CM {
	switch {
	case s.standard:
		return nodeapi.CEP
	case s.usesKernel():
		return nodeapi.Kernel
	}
	return nodeapi.NoCM
}

// scopeOf finds the scope that a path starts at.
func (p *Pod) scopeOf(path *cm.Path) *scope {
	s, _ := p.findAddress(func(_ *scope, a gsi.Address) bool { return a.GID == path.LocalGID })
	return s
}

func (p *Pod) terms(path *cm.Path) cep.Terms {
	if s := p.scopeOf(path); s != nil && s.peers.HasAgent(p.now, s.peerAt(path)) {
		return cep.Terms{Version: mad.VersionPrivate}
	}
	return cep.Terms{}
}

// otherWay is how a request reaches a peer without an agent, or why it cannot.
func (p *Pod) otherWay(s *scope, request *cep.Datagram) (mad.Version, error) {
	if s.standard {
		return mad.VersionStandard, nil
	}
	if s.noKernel != nil {
		return 0, fmt.Errorf("this port can use neither the standard CM class nor the kernel's CM: %w", s.noKernel)
	}
	id, _ := request.MAD.IDs()
	if r, unanswered := p.cm.Unanswered(id); unanswered {
		if err := bridge.CanCarry(&r, s.link.Ethernet); err != nil {
			return 0, fmt.Errorf("the kernel's CM cannot carry the request: %w", err)
		}
	}
	return cep.Delegated, nil
}

// checkReach refuses at once what could only time out: a request that the kernel's
// CM cannot carry, to a peer that is known to have nothing else.
func (p *Pod) checkReach(r *cm.Request) error {
	s := p.scopeOf(&r.Path)
	if s == nil || s.standard || !s.peers.KernelOnly(p.now, s.peerAt(&r.Path)) {
		return nil
	}
	err := bridge.CanCarry(r, s.link.Ethernet)
	if err == nil {
		return nil
	}
	s.peers.Recheck(p.now, s.peerAt(&r.Path), r.Path)
	return cm.ErrUnsupported.With("only a kernel's CM has answered from the peer, and this kernel's CM cannot carry the request: %v", err)
}

// dispatch sends one of cep's datagrams on its way.
func (p *Pod) dispatch(d *cep.Datagram) {
	version, attr := d.MAD.Version(), d.MAD.Attr()
	switch {
	case version == cep.Delegated:
		p.logWay(d, "given to the kernel's CM")
		p.kernel.bridge.Send(d)
	case version == mad.VersionPrivate && isRequest(attr):
		if s := p.linkedScope(d.Port); s != nil {
			p.chooseWay(s, d)
		}
	default:
		p.send(d)
	}
}

func (p *Pod) logWay(d *cep.Datagram, decision string) {
	if p.debug != nil {
		p.logMessage("routing", &d.MAD, d.Path.RemoteGID, zap.String("decision", decision))
	}
}

// chooseWay is for a request in the private class version. One that has left in it stays there.
// The agent may have it, however long it is silent, and a second way would give its program a second request.
func (p *Pod) chooseWay(s *scope, request *cep.Datagram) {
	if p.cm.HasLeft(request) {
		p.send(request)
		return
	}
	peer := s.peerAt(&request.Path)
	if s.peers.IsCertain(p.now, peer) {
		p.sendToAgent(request)
		return
	}
	if _, err := p.otherWay(s, request); err != nil {
		p.sendToAgent(request)
		return
	}
	switch s.peers.Route(p.now, peer, request) {
	case discovery.ToAgent:
		p.sendToAgent(request)
	case discovery.NoAgent:
		p.sendOtherWay(s, request)
	case discovery.Held:
		p.cm.Withhold(request, true)
		p.logWay(request, "held while an agent is looked for")
	}
}

func (p *Pod) sendToAgent(request *cep.Datagram) {
	p.cm.Withhold(request, false)
	p.send(request)
}

// sendOtherWay is for a request that has not left. If it has no other way, that is no failure
// yet: the peer's agent may only be restarting.
func (p *Pod) sendOtherWay(s *scope, request *cep.Datagram) {
	version, err := p.otherWay(s, request)
	if err != nil {
		p.sendToAgent(request)
		return
	}
	p.cm.Withhold(request, false)
	id, _ := request.MAD.IDs()
	unanswered := p.cm.Redirect(id, version)
	if !unanswered {
		return
	}
	p.logWay(request, "no agent answers there")
	header := request.MAD.Header()
	request.MAD.Stamp(version, header.TID, header.AttrMod)
	p.dispatch(request)
}

// kernelHears is cep's. On RoCE, a request through the kernel's CM is in the default partition.
func (p *Pod) kernelHears(port cep.PortID, service mad.ServiceID) bool {
	s := p.linkedScope(port)
	if s == nil || !s.usesKernel() {
		return false
	}
	isAdmitted := !s.link.Ethernet || s.link.Granted.Admits(mad.DefaultPKey)
	return isAdmitted && p.kernel.bridge.Listeners.Hears(service)
}

// kernelRefusal reports a refusal that a kernel gives when it has no such
// listener, partition or namespace.
func kernelRefusal(msg *mad.MAD) bool {
	switch msg.Attr() {
	case mad.AttrREJ:
		var rej mad.REJ
		rej.Decode(msg)
		return !cep.FromAgent(msg) && (rej.Reason == mad.RejectInvalidServiceID || rej.Reason == mad.RejectInvalidGID ||
			rej.Reason == mad.RejectConsumer && rej.PrivateData == [len(rej.PrivateData)]byte{})
	case mad.AttrSIDRRep:
		var rep mad.SIDRRep
		rep.Decode(msg)
		return rep.Status != mad.SIDRSuccess && !cep.FromAgent(msg)
	default:
		return false
	}
}

// learnFrom notes what a message shows of its sender.
func (p *Pod) learnFrom(s *scope, d *cep.Datagram) {
	switch d.MAD.Version() {
	case mad.VersionPrivate:
		s.peers.AgentSpoke(p.now, s.peerAt(&d.Path))
	case cep.Delegated:
		if attr := d.MAD.Attr(); attr == mad.AttrREP || attr == mad.AttrSIDRRep {
			s.peers.KernelSpoke(s.peerAt(&d.Path))
		}
	default:
	}
}

// holdRefusal keeps a kernel's refusal while an agent is looked for behind it, and
// reports whether it has.
func (p *Pod) holdRefusal(s *scope, d *cep.Datagram) (held bool) {
	if d.MAD.Version() == mad.VersionPrivate || !kernelRefusal(&d.MAD) || !p.cm.Awaits(d) {
		return false
	}
	return s.peers.Refused(p.now, s.peerAt(&d.Path), d)
}

// followSearches does what discovery has left to do.
func (p *Pod) followSearches(s *scope) {
	ready := s.peers.Ready()
	if s.link == nil {
		return
	}
	for _, path := range ready.Probes {
		p.cm.Probe(s.id, path, mad.VersionPrivate)
	}
	for i := range ready.Outcomes {
		p.concludeSearch(s, &ready.Outcomes[i])
	}
}

func (p *Pod) concludeSearch(s *scope, o *discovery.Outcome) {
	d := &o.Datagram
	id, _ := d.MAD.IDs()
	switch {
	case o.Kind == discovery.Refusal && o.HasAgent:
		p.logWay(d, "an agent answers behind the kernel, and is asked instead")
		p.cm.Reissue(d, mad.VersionPrivate)
	case o.Kind == discovery.Refusal:
		p.logWay(d, "no agent answers there, so the refusal stands")
		p.cm.Receive(d)
	case !p.cm.IsWithheld(id):
	case o.HasAgent:
		p.sendToAgent(d)
	default:
		p.sendOtherWay(s, d)
	}
}
