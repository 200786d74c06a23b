package native

import (
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

type listenerClaim struct {
	ports.Claim
	service mad.ServiceID
}

// claimOf reports false for a service ID that stands for no port.
func claimOf(l *cm.Listening) (ports.Claim, bool) {
	space, port, ok := l.ServiceID.Port()
	c := ports.Claim{Space: space, Port: port, User: ports.User{Family: unix.AF_INET6, FamilyOnly: l.LocalIP.IsValid(), Filtered: true}}
	if l.LocalIP.Is4() {
		c.Family = unix.AF_INET
	}
	if !l.LocalIP.IsUnspecified() {
		c.IP = l.LocalIP
	}
	return c, ok
}

func (s *Server) listen(h cm.Handle, l *cm.Listening) error {
	if c, ok := claimOf(l); ok && s.ports.Conflict(c) != 0 {
		return cm.ErrServiceInUse.With("a librdmacm program has bound %v", l.ServiceID)
	}
	if err := s.cm.Listen(h, *l); err != nil {
		return err
	}
	s.claim(cep.Slot(h), l)
	return nil
}

func (s *Server) claim(slot cep.Slot, l *cm.Listening) {
	s.release(slot) // its last listener may have ended in this very turn
	if c, ok := claimOf(l); ok {
		s.ports.Add(c)
		s.claims[slot] = listenerClaim{c, l.ServiceID}
	}
}

func (s *Server) release(slot cep.Slot) {
	if c, ok := s.claims[slot]; ok {
		s.ports.Remove(c.Claim)
		delete(s.claims, slot)
	}
}

// Follow takes a slot of cep that has changed, and frees the port of a listener that has ended.
func (s *Server) Follow(slot cep.Slot) {
	c, ok := s.claims[slot]
	if !ok {
		return
	}
	if snap, _ := s.cm.Inspect(slot); !snap.Info.State.Listening() || snap.Info.ServiceID != c.service {
		s.release(slot)
	}
}
