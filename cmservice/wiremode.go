package cmservice

import (
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// A port that has the standard class asks in it, which costs nothing when that
// works. If the peer's kernel refuses, the peer may still have an agent behind
// it in private mode. The refusal is then held while a probe looks for one: if
// the probe is answered the request goes again in private mode, and if not, the
// refusal stands. Either result is remembered for a while.

const (
	agentKnownFor, kernelKnownFor = 30 * time.Second, 5 * time.Second
	maxKnownPeers, maxHeld        = 1 << 14, 1024
	probeTries                    = 4
)

type peerAddress struct {
	gid mad.GID
	lid mad.LID
}

type knownMode struct {
	private bool
	until   cep.Time
}

type probe struct {
	ids  []mad.CommID
	held []cep.Datagram
}

type modes struct {
	known  map[peerAddress]knownMode
	probes map[peerAddress]*probe
	held   int
}

func (s *scope) peerAt(path *cm.Path) peerAddress {
	if s.link.Ethernet {
		return peerAddress{gid: path.RemoteGID}
	}
	return peerAddress{lid: path.RemoteLID}
}

func (s *scope) version() mad.Version {
	if len(s.wires) > 0 && !s.wires[0].port.Standard() {
		return mad.VersionPrivate
	}
	return mad.VersionStandard
}

func (s *scope) wireMode() string { return modeName(s.version()) }

func modeName(v mad.Version) string {
	if v == mad.VersionPrivate {
		return "private"
	}
	return "standard"
}

func (p *pod) terms(path *cm.Path) cep.Terms {
	for _, s := range p.scopes {
		if len(s.modes.known) > 0 && s.link != nil {
			if k := s.modes.known[s.peerAt(path)]; k.private && p.agent.now < k.until {
				return cep.Terms{Version: mad.VersionPrivate}
			}
		}
	}
	return cep.Terms{}
}

func (s *scope) learn(peer peerAddress, private bool, lasting time.Duration) {
	if s.modes.known == nil || len(s.modes.known) >= maxKnownPeers {
		s.modes.known = map[peerAddress]knownMode{}
	}
	s.modes.known[peer] = knownMode{private, s.pod.agent.now + cep.Time(lasting)}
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

// screenMode reports whether it has taken a message for itself.
func (s *scope) screenMode(d *cep.Datagram) bool {
	if d.MAD.Version() == mad.VersionPrivate {
		peer := s.peerAt(&d.Path)
		if _, id := d.MAD.IDs(); s.modes.probes[peer] != nil && slices.Contains(s.modes.probes[peer].ids, id) {
			s.conclude(peer, true)
		} else if d.MAD.Attr() == mad.AttrREP && s.version() == mad.VersionStandard && s.modes.known[peer].private {
			s.learn(peer, true, agentKnownFor)
		}
		return false
	}
	if !kernelRefusal(&d.MAD) || s.modes.held >= maxHeld || !s.pod.cm.Awaits(d) {
		return false
	}
	peer := s.peerAt(&d.Path)
	if k := s.modes.known[peer]; s.pod.agent.now < k.until {
		if k.private {
			s.pod.cm.Reissue(d, mad.VersionPrivate)
		}
		return k.private
	}
	if s.modes.probes[peer] == nil {
		if s.modes.probes == nil {
			s.modes.probes = map[peerAddress]*probe{}
		}
		s.modes.probes[peer] = &probe{}
		s.probe(peer, s.modes.probes[peer], d.Path)
	}
	s.modes.probes[peer].held = append(s.modes.probes[peer].held, *d)
	s.modes.held++
	return true
}

func (s *scope) probe(peer peerAddress, pr *probe, path cm.Path) {
	switch {
	case s.modes.probes[peer] != pr || s.leaving:
	case len(pr.ids) == probeTries:
		s.conclude(peer, false)
	default:
		pr.ids = append(pr.ids, s.pod.touch().Probe(s.id, path, mad.VersionPrivate))
		s.pod.agent.after(s.pod.agent.cfg.modeProbe/probeTries, func() { s.probe(peer, pr, path) })
	}
}

func (s *scope) conclude(peer peerAddress, private bool) {
	held, m := s.modes.probes[peer].held, s.pod.touch()
	delete(s.modes.probes, peer)
	s.modes.held -= len(held)
	s.learn(peer, private, map[bool]time.Duration{true: agentKnownFor, false: kernelKnownFor}[private])
	for i := range held {
		if private {
			m.Reissue(&held[i], mad.VersionPrivate)
		} else {
			m.Receive(&held[i])
		}
	}
}
