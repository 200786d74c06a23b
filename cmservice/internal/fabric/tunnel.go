package fabric

import (
	"net/netip"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/tunnel"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// tunnels gives a RoCE scope's tunnel.Table its sockets. An address has one from its first burst on.
type tunnels struct {
	scope   *Scope
	link    *gsi.Link
	table   *tunnel.Table
	sockets map[mad.GID]*socket
}

// Listen implements tunnel.Port. After a failure the MADs stay on QP 1, so it needs no report.
func (t *tunnels) Listen(local mad.GID) (port uint16, ok bool) {
	if t.sockets[local] == nil && (!t.has(local) || t.open(local) != nil) {
		return 0, false
	}
	return t.sockets[local].local.Port(), true
}

func (t *tunnels) open(local mad.GID) error {
	var s *socket
	err := t.scope.ns.Do(func() (err error) {
		s, err = openSocket(local.IP(), t.link.InterfaceOf(local.IP()).IfIndex)
		return err
	})
	if err != nil {
		return err
	}
	if err := t.scope.inbox.poller.Watch(s.fd, func() { t.read(local, s) }); err != nil {
		s.close()
		return err
	}
	t.sockets[local] = s
	return nil
}

// SendPacket implements tunnel.Port.
func (t *tunnels) SendPacket(from mad.GID, to netip.AddrPort, trafficClass uint8, packet []byte) {
	if s := t.sockets[from]; s != nil {
		s.send(to, trafficClass, packet)
	}
}

// SendMAD implements tunnel.Port.
func (t *tunnels) SendMAD(d *gsi.Datagram) { t.scope.sendOnPort(d) }

func (t *tunnels) read(local mad.GID, s *socket) {
	// One byte more than a packet tells a longer one from one that fits.
	var buffer [tunnel.MaxPacket + 1]byte
	now, scope := time.Now(), t.scope
	deliver := func(d *gsi.Datagram) { scope.inbox.put(scope.id, d) }
	for range gsi.Batch {
		packet, from, ok := s.receive(buffer[:])
		if !ok {
			return
		}
		if !t.table.Receive(now, local, from, packet, deliver) {
			scope.fabric.Unaddressed.Add(1)
		}
	}
}

// TakeInvitation reports whether a MAD that has arrived is about a tunnel, and so not for the CM.
func (s *Scope) TakeInvitation(d *gsi.Datagram) bool {
	if s.tunnels == nil || d.Fault != gsi.NoFault || !tunnel.IsInvitation(&d.MAD) {
		return false
	}
	s.tunnels.table.Invited(time.Now(), d)
	s.sendBatch()
	return true
}
