package cmservice

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// wire is an open gsi port. Pods that share an RDMA device share its wire.
type wire struct {
	agent  *agent
	key    wireKey
	port   gsi.Port
	scopes []*scope
	out    []*gsi.Datagram
	closed chan struct{}
}

// wireKey is a device and port number for umad, and a scope's address for udp.
type wireKey struct {
	device  uint32
	portNum uint8
	scope   *scope
	address mad.GID
	ifIndex int
}

// plugIn opens the wires that the link needs, and closes those that it has lost.
func (s *scope) plugIn() (err error) {
	a, link, ns := s.pod.agent, s.link, s.pod.ns
	keys := []wireKey{{device: link.DeviceIndex, portNum: link.PortNum}}
	if link.Transport == gsi.UDP {
		keys = nil
		for _, address := range link.Addresses {
			keys = append(keys, wireKey{scope: s, address: address.GID, ifIndex: link.InterfaceOf(address.IP).IfIndex})
		}
	}
	s.unplug(func(w *wire) bool { return !slices.Contains(keys, w.key) })
	for _, key := range keys {
		w := a.wires[key]
		if w == nil {
			w = &wire{agent: a, key: key, closed: make(chan struct{})}
			if link.Transport == gsi.UDP {
				w.port, err = gsi.OpenUDP(ns, key.ifIndex, key.address.IP(), a.pool)
			} else {
				w.port, err = gsi.OpenUmad(ns, link, a.cfg.wireMode == "auto", a.pool)
			}
			if err != nil {
				return err
			}
			if err = a.watch(w.port.Fd(), w.receive); err != nil {
				w.port.Close()
				return err
			}
			a.wires[key] = w
		}
		if !slices.Contains(s.wires, w) {
			s.wires, w.scopes = append(s.wires, w), append(w.scopes, s)
		}
	}
	if s.sa != nil {
		s.sa.Follow(link)
	} else if !link.Ethernet {
		s.sa, err = gsi.OpenSA(ns, link)
	}
	return err
}

func (s *scope) unplug(which func(*wire) bool) {
	a := s.pod.agent
	s.wires = slices.DeleteFunc(slices.Clone(s.wires), func(w *wire) bool {
		if !which(w) {
			return false
		}
		w.send()
		if w.scopes = slices.DeleteFunc(w.scopes, func(o *scope) bool { return o == s }); len(w.scopes) == 0 {
			a.unwatch(w.port.Fd())
			delete(a.wires, w.key)
			release := func() {
				w.port.Close()
				close(w.closed)
			}
			// A UDP address may be bound again in this very turn; a umad file takes time to close.
			if w.key.scope != nil {
				release()
			} else {
				a.background.Go(release)
			}
		}
		return true
	})
	if len(s.wires) == 0 && s.sa != nil {
		a.background.Go(s.sa.Close)
		s.sa = nil
	}
}

func (w *wire) send() {
	if len(w.out) == 0 {
		return
	}
	if failed := w.port.Send(w.out); failed > 0 {
		counters := &w.agent.retired
		if len(w.scopes) == 1 {
			counters = w.scopes[0].pod.cm.Counters(w.scopes[0].id)
		}
		counters.Sent[cep.KindFailed] += uint64(failed)
	}
	w.out = w.out[:0]
}

// send queues one of cep's datagrams for the end of the turn.
func (p *pod) send(d *cep.Datagram) {
	s := p.scope(d.Port)
	if s == nil || s.link == nil {
		return
	}
	a, path := p.agent, &d.Path
	address := slices.IndexFunc(s.link.Addresses, func(a gsi.Address) bool { return a.GID == path.LocalGID })
	w := slices.IndexFunc(s.wires, func(w *wire) bool { return w.key.scope == nil || w.key.address == path.LocalGID })
	var out *gsi.Datagram
	if address >= 0 && w >= 0 {
		out = a.pool.Get()
	}
	if out == nil {
		p.cm.Counters(s.id).Sent[cep.KindFailed]++
		return
	}
	*out = gsi.Datagram{LocalGID: path.LocalGID, RemoteGID: path.RemoteGID, RemoteLID: path.RemoteLID, FlowLabel: path.FlowLabel,
		PKeyIndex: s.link.PKeyIndex, GIDIndex: s.link.Addresses[address].Index, SL: path.SL, TrafficClass: path.TrafficClass,
		HopLimit: path.HopLimit, Global: s.link.Ethernet || path.HopLimit > 0, MAD: d.MAD}
	wire := s.wires[w]
	if wire.out = append(wire.out, out); len(wire.out) == 1 {
		a.sending = append(a.sending, wire)
	}
	s.capture(d, true)
}

func (w *wire) receive() {
	a := w.agent
	n, err := w.port.Receive(a.received[:])
	for i := range a.received[:n] {
		d := &a.received[i]
		if s, local := w.addressee(d); s != nil {
			s.receive(d, local)
		} else {
			a.retired.Drops[cep.DropNoScope]++
		}
	}
	if err != nil {
		for _, s := range slices.Clone(w.scopes) {
			s.pod.touch()
			s.takeDown(fmt.Errorf("RDMA device %s %w: %w", s.deviceName(), gsi.ErrGone, err))
		}
	}
}

// addressee finds the scope that a MAD arrived for, by destination GID and partition.
func (w *wire) addressee(d *gsi.Datagram) (found *scope, local mad.GID) {
	if w.key.scope != nil {
		return w.key.scope, w.key.address
	}
	for _, s := range w.scopes {
		for _, address := range s.link.Addresses {
			switch {
			case s.link.Ethernet && address.Index == d.GIDIndex:
				return s, address.GID
			case s.link.Ethernet || s.link.PKeyIndex != d.PKeyIndex:
			case found == nil || s.recognises(&d.MAD, address):
				found, local = s, address.GID
			}
		}
	}
	return found, local
}

// recognises tells apart pods that share an InfiniBand port and partition, and
// so a GID: by the IP address that a request is for, or by the ID it names.
func (s *scope) recognises(msg *mad.MAD, address gsi.Address) bool {
	if _, id := msg.IDs(); id != 0 {
		_, ours := s.pod.cm.Lookup(id)
		return ours
	}
	h, ok := mad.ParseIPHeader(msg.PrivateData())
	return ok && h.Destination == address.IP
}

// takeMessage gives cep a CM message, unless it is to wait.
func (s *scope) takeMessage(d *cep.Datagram) {
	s.learnFrom(d)
	if s.holdRefusal(d) {
		return
	}
	if s.pod.holdEarly(d) {
		return
	}
	s.pod.cm.Receive(d)
}

func (s *scope) receive(in *gsi.Datagram, local mad.GID) {
	m := s.pod.touch()
	if in.Fault != gsi.NoFault {
		m.Counters(s.id).Drops[map[gsi.Fault]cep.DropReason{gsi.Malformed: cep.DropMalformed, gsi.NotQP1: cep.DropNotQP1}[in.Fault]]++
		return
	}
	d := cep.Datagram{Port: s.id, MAD: in.MAD, Path: cm.Path{LocalGID: local, RemoteGID: in.RemoteGID, SL: in.SL, TrafficClass: cmp.Or(in.TrafficClass, s.TrafficClass)}}
	if !s.link.Ethernet {
		d.Path.LocalLID, d.Path.RemoteLID = s.link.LID, in.RemoteLID
	}
	if in.Global {
		d.Path.HopLimit = cmp.Or(s.HopLimit, gsi.DefaultHopLimit)
	}
	s.capture(&d, false)
	reply, ok := gsi.Screen(&in.MAD, s.pod.agent.cfg.cm.ResponseTimeout)
	switch counters := m.Counters(s.id); {
	case ok:
		s.takeMessage(&d)
	case reply != nil && reply.Header().Status == 0:
		counters.Received[cep.KindClassPortInfo]++
		counters.Sent[cep.KindClassPortInfoResponse]++
	default:
		counters.Drops[cep.DropUnsupported]++
	}
	if reply != nil {
		d.MAD = *reply
		s.pod.send(&d)
	}
}
