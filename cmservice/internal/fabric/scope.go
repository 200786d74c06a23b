package fabric

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/tunnel"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Scope is one attachment's ports. Only its pod's goroutine may use it.
type Scope struct {
	fabric *Fabric
	inbox  *Inbox
	ns     *netns.NS
	id     cep.PortID

	// ports has the device's, or for udp one for each address.
	ports []*port
	// sa is nil but on InfiniBand.
	sa *gsi.SA
	// tunnels is nil but on a RoCE device.
	tunnels *tunnels
	// closing has the files that are being closed.
	closing sync.WaitGroup
	// batch is for one port, which is batchPort.
	batch     []*gsi.Datagram
	batchPort *port
	unsent    int
}

// NewScope makes a scope without ports. The namespace must stay open until Wait returns.
func (f *Fabric) NewScope(ns *netns.NS, id cep.PortID, inbox *Inbox) *Scope {
	return &Scope{fabric: f, inbox: inbox, ns: ns, id: id}
}

func keysOf(link *gsi.Link) (keys []portKey) {
	if link.Transport == gsi.Umad {
		return []portKey{{device: link.DeviceIndex, portNum: link.PortNum}}
	}
	for _, address := range link.Addresses {
		keys = append(keys, portKey{address: address.GID, ifIndex: link.InterfaceOf(address.IP).IfIndex})
	}
	return keys
}

// Follow opens the ports that a link needs, and closes those that it has lost. It reports
// whether they have the standard CM class. After an error, those that did open stay open.
func (s *Scope) Follow(link *gsi.Link) (standard bool, err error) {
	s.followTunnels(link)
	keys := keysOf(link)
	s.leave(func(p *port) bool { return !slices.Contains(keys, p.key) || p.broken.Load() })
	for _, key := range keys {
		if i := slices.IndexFunc(s.ports, func(p *port) bool { return p.key == key }); i >= 0 {
			s.ports[i].update(s, link)
		} else {
			failure := s.join(key, link)
			err = cmp.Or(err, failure)
		}
	}
	if s.sa != nil {
		s.sa.Follow(link)
	} else if !link.Ethernet && err == nil {
		s.sa, err = gsi.OpenSA(s.ns, link)
	}
	return len(s.ports) == 0 || s.ports[0].gsi.Standard(), err
}

func (s *Scope) join(key portKey, link *gsi.Link) (err error) {
	f := s.fabric
	if !key.isUDP() {
		f.mu.Lock()
		defer f.mu.Unlock()
	}
	var p *port
	if !key.isUDP() && f.devices[key] != nil && !f.devices[key].broken.Load() {
		p = f.devices[key]
		err = p.share()
	} else {
		p, err = s.open(key, link)
	}
	if err != nil {
		return err
	}
	if !key.isUDP() {
		f.devices[key] = p
	}
	p.update(s, link)
	s.ports = append(s.ports, p)
	return nil
}

func (s *Scope) open(key portKey, link *gsi.Link) (p *port, err error) {
	cfg := s.fabric.cfg
	p = &port{fabric: s.fabric, key: key}
	if key.isUDP() {
		p.gsi, err = gsi.OpenUDP(s.ns, key.ifIndex, key.address.IP(), cfg.Pool)
	} else {
		p.gsi, err = gsi.OpenUmad(s.ns, link, cfg.WantStandard, cfg.Pool)
	}
	if err != nil {
		return nil, err
	}
	if err := s.inbox.poller.Watch(p.gsi.Fd(), func() { p.read(p.shared.Load()) }); err != nil {
		p.gsi.Close()
		return nil, err
	}
	return p, nil
}

func (s *Scope) leave(which func(*port) bool) {
	var kept []*port
	for _, p := range s.ports {
		if !which(p) {
			kept = append(kept, p)
			continue
		}
		s.inbox.poller.Unwatch(p.gsi.Fd())
		if p.key.isUDP() {
			p.close() // the address may be bound again in this very turn
		} else {
			s.leaveDevice(p)
		}
	}
	s.ports = kept
	if len(s.ports) == 0 && s.sa != nil {
		s.closing.Go(s.sa.Close)
		s.sa = nil
	}
}

func (s *Scope) leaveDevice(p *port) {
	f := s.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if left := p.update(s, nil); left > 0 {
		return
	}
	if f.devices[p.key] == p {
		delete(f.devices, p.key)
	}
	s.closing.Go(p.close)
}

// Close starts to close every port. Follow can open them again.
func (s *Scope) Close() {
	s.followTunnels(nil)
	s.leave(func(*port) bool { return true })
}

// Wait returns once the kernel has let go of what was closed. Any goroutine may call it, after the last Close.
func (s *Scope) Wait() { s.closing.Wait() }

// SA is nil unless the scope has an open InfiniBand port.
func (s *Scope) SA() *gsi.SA { return s.sa }

// Descriptors counts the files that the scope has open, but for umad's spare ones.
func (s *Scope) Descriptors() int {
	const forDevice = 3 // to read, to send, and for the subnet administrator or the reader
	switch {
	case len(s.ports) != 1 || s.ports[0].key.isUDP():
		return len(s.ports)
	case s.tunnels != nil:
		return forDevice + len(s.tunnels.sockets)
	}
	return forDevice
}

// deliver may be called on any goroutine.
func (s *Scope) deliver(d *gsi.Datagram, wake bool) {
	first := s.inbox.put(s.id, d)
	if first && wake {
		s.inbox.poller.Wake()
	}
}

// Send queues a datagram until Flush.
func (s *Scope) Send(d *gsi.Datagram) {
	if s.tunnels != nil && s.tunnels.table.Send(time.Now(), d) {
		s.fabric.Tunnelled.Add(1)
		return
	}
	s.sendOnPort(d)
}

func (s *Scope) sendOnPort(d *gsi.Datagram) {
	i := slices.IndexFunc(s.ports, func(p *port) bool { return !p.key.isUDP() || p.key.address == d.LocalGID })
	if i < 0 {
		s.unsent++
		return
	}
	if s.ports[i] != s.batchPort || len(s.batch) == gsi.Batch {
		s.sendBatch()
	}
	out := s.fabric.cfg.Pool.Get()
	if out == nil {
		s.unsent++
		return
	}
	*out = *d
	s.batch, s.batchPort = append(s.batch, out), s.ports[i]
}

func (s *Scope) sendBatch() {
	if len(s.batch) == 0 {
		return
	}
	// A port reports a failure later, and so cannot say whose it was.
	if failed := s.batchPort.gsi.Send(s.batch); s.batchPort.shared.Load() {
		s.fabric.Unsent.Add(uint64(failed))
	} else {
		s.unsent += failed
	}
	s.batch = s.batch[:0]
}

// Flush sends what is queued, and returns how many datagrams have failed since the last call.
func (s *Scope) Flush() (unsent int) {
	if s.tunnels != nil {
		s.tunnels.table.Flush()
	}
	s.sendBatch()
	unsent, s.unsent = s.unsent, 0
	return unsent
}

// followTunnels closes the sockets of the addresses that a link has lost, or with nil all.
func (s *Scope) followTunnels(link *gsi.Link) {
	wanted := link != nil && link.Transport == gsi.Umad && link.Ethernet && s.fabric.cfg.Tunnels
	if s.tunnels == nil && !wanted {
		return
	}
	if s.tunnels == nil {
		s.tunnels = &tunnels{scope: s, sockets: map[mad.GID]*socket{}}
		s.tunnels.table = tunnel.New(s.tunnels, randomWord)
	}
	t := s.tunnels
	t.link = link
	for gid, socket := range t.sockets {
		if !wanted || !t.has(gid) || link.InterfaceOf(gid.IP()).IfIndex != socket.ifIndex {
			s.inbox.poller.Unwatch(socket.fd)
			socket.close()
			delete(t.sockets, gid)
			t.table.Forget(gid)
		}
	}
	if !wanted {
		s.tunnels = nil
	}
}

func (t *tunnels) has(gid mad.GID) bool {
	return slices.ContainsFunc(t.link.Addresses, func(a gsi.Address) bool { return a.GID == gid })
}

func randomWord() uint64 {
	var word [8]byte
	_, _ = rand.Read(word[:]) // it cannot fail
	return binary.NativeEndian.Uint64(word[:])
}
