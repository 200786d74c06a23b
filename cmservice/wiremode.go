package cmservice

import (
	"fmt"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// A request takes one of three ways. An agent is asked in the private class
// version. Any other peer is asked in the standard one: by cep if the port has
// that class, and else by the kernel's CM. Package discovery says which peer is which.

func (s *scope) peerAt(path *cm.Path) discovery.Peer { return discovery.PeerAt(path, s.link.Ethernet) }

// standard reports whether the port has the standard class.
func (s *scope) standard() bool { return len(s.wires) == 0 || s.wires[0].port.Standard() }

// version is what a request starts in. A port without an RDMA device spares
// itself the search, since a peer's kernel serves it as well as an agent would.
func (s *scope) version() mad.Version {
	if s.link.Transport == gsi.UDP {
		return mad.VersionStandard
	}
	return mad.VersionPrivate
}

func (s *scope) wireMode() string {
	if s.standard() {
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

// scopeOf finds the scope that a path starts at.
func (p *pod) scopeOf(path *cm.Path) *scope {
	s, _ := p.source(func(_ *scope, a gsi.Address) bool { return a.GID == path.LocalGID })
	return s
}

func (p *pod) terms(path *cm.Path) cep.Terms {
	if s := p.scopeOf(path); s != nil && s.peers.HasAgent(p.agent.now, s.peerAt(path)) {
		return cep.Terms{Version: mad.VersionPrivate}
	}
	return cep.Terms{}
}

// otherWay is how a request reaches a peer without an agent, or why it cannot.
func (s *scope) otherWay(request *cep.Datagram) (mad.Version, error) {
	if s.standard() {
		return mad.VersionStandard, nil
	}
	if s.noKernel != nil {
		return 0, fmt.Errorf("this port can use neither the standard CM class nor the kernel's CM: %w", s.noKernel)
	}
	id, _ := request.MAD.IDs()
	if r, unanswered := s.pod.cm.Unanswered(id); unanswered {
		if err := kernelcm.CanCarry(&r, s.link.Ethernet); err != nil {
			return 0, fmt.Errorf("the kernel's CM cannot carry the request: %w", err)
		}
	}
	return cep.Delegated, nil
}

// checkReach refuses at once what could only time out: a request that the kernel's
// CM cannot carry, to a peer that is known to have nothing else.
func (p *pod) checkReach(r *cm.Request) error {
	s := p.scopeOf(&r.Path)
	if s == nil || s.standard() || !s.peers.KernelOnly(p.agent.now, s.peerAt(&r.Path)) {
		return nil
	}
	err := kernelcm.CanCarry(r, s.link.Ethernet)
	if err == nil {
		return nil
	}
	s.peers.Recheck(p.agent.now, s.peerAt(&r.Path), r.Path)
	return cm.ErrUnsupported.With("the peer has no agent, and the kernel's CM cannot carry the request: %v", err)
}

// dispatch sends one of cep's datagrams on its way.
func (p *pod) dispatch(d *cep.Datagram) {
	version, attr := d.MAD.Version(), d.MAD.Attr()
	switch {
	case version == cep.Delegated:
		p.kernel.bridge.Send(d)
	case version == mad.VersionPrivate && (attr == mad.AttrREQ || attr == mad.AttrSIDRReq):
		if s := p.scope(d.Port); s != nil && s.link != nil {
			s.route(d)
		}
	default:
		p.send(d)
	}
}

func (s *scope) route(request *cep.Datagram) {
	now, peer := s.pod.agent.now, s.peerAt(&request.Path)
	// Whether there is another way matters only if there may be no agent.
	mayHold := true
	if !s.peers.HasAgent(now, peer) {
		_, err := s.otherWay(request)
		mayHold = err == nil
	}
	switch s.peers.Route(now, peer, request, mayHold) {
	case discovery.ToAgent:
		s.pod.send(request)
	case discovery.NoAgent:
		if !s.sendOtherWay(request, false) {
			s.pod.send(request)
		}
	case discovery.Held:
	}
}

// sendOtherWay reports false if there is none. The request then stays with the
// agents' class version, in case the peer's agent is only restarting.
func (s *scope) sendOtherWay(request *cep.Datagram, sentBefore bool) bool {
	p := s.pod
	version, err := s.otherWay(request)
	if err != nil {
		p.noteFailure(nodeapi.Failure{PKey: request.Path.PKey, Peer: request.Path.RemoteGID.String(), Reason: "no agent answers there, and " + err.Error()})
		return false
	}
	id, _ := request.MAD.IDs()
	if !p.cm.Redirect(id, version) {
		return true
	}
	header := request.MAD.Header()
	if sentBefore {
		// An agent that was only slow must not offer its program the request twice.
		withdrawal := *request
		(&mad.REJ{IDPair: mad.IDPair{LocalID: id}, Subject: mad.SubjectOther, Reason: mad.RejectTimeout}).Encode(&withdrawal.MAD)
		withdrawal.MAD.Stamp(mad.VersionPrivate, header.TID, 0)
		p.send(&withdrawal)
	}
	request.MAD.Stamp(version, header.TID, header.AttrMod)
	p.dispatch(request)
	return true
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
func (s *scope) learnFrom(d *cep.Datagram) {
	switch d.MAD.Version() {
	case mad.VersionPrivate:
		s.peers.AgentSpoke(s.pod.agent.now, s.peerAt(&d.Path))
	case cep.Delegated:
		if attr := d.MAD.Attr(); attr == mad.AttrREP || attr == mad.AttrSIDRRep {
			s.peers.KernelSpoke(s.peerAt(&d.Path))
		}
	default:
	}
}

// holdRefusal keeps a kernel's refusal while an agent is looked for behind it, and
// reports whether it has.
func (s *scope) holdRefusal(d *cep.Datagram) bool {
	if d.MAD.Version() == mad.VersionPrivate || !kernelRefusal(&d.MAD) || !s.pod.cm.Awaits(d) {
		return false
	}
	return s.peers.Refused(s.pod.agent.now, s.peerAt(&d.Path), d)
}

// followSearches does what discovery has left to do.
func (s *scope) followSearches() {
	ready, m := s.peers.Ready(), s.pod.cm
	if s.link == nil {
		return
	}
	for _, path := range ready.Probes {
		m.Probe(s.id, path, mad.VersionPrivate)
	}
	for i := range ready.Outcomes {
		s.conclude(&ready.Outcomes[i])
	}
}

func (s *scope) conclude(o *discovery.Outcome) {
	p, d := s.pod, &o.Datagram
	id, _ := d.MAD.IDs()
	_, unanswered := p.cm.Unanswered(id)
	switch {
	case o.Kind == discovery.Refusal && o.HasAgent:
		p.cm.Reissue(d, mad.VersionPrivate)
	case o.Kind == discovery.Refusal:
		p.cm.Receive(d)
	case !unanswered:
	case !o.HasAgent:
		s.sendOtherWay(d, o.Kind == discovery.Unanswered)
	case o.Kind == discovery.Unsent:
		p.send(d)
	}
}
