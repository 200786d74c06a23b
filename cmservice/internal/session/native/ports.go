package native

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// claim is an endpoint's entry in the port table.
type claim struct {
	ports.Claim
	owner cep.Owner
	// id is a connection's, and zero for a listener.
	id mad.CommID
}

func (c *claim) service() mad.ServiceID { return c.Space.Service(c.Port) }

// claimOf reports false for a service ID that stands for no port.
func claimOf(l *cm.Listening) (ports.Claim, bool) {
	space, port, ok := l.ServiceID.Port()
	user := ports.User{Family: unix.AF_INET6, FamilyOnly: l.LocalIP.IsValid(), Filtered: true}
	c := ports.Claim{Space: space, Port: port, User: user}
	if l.LocalIP.Is4() {
		c.Family = unix.AF_INET
	}
	if !l.LocalIP.IsUnspecified() {
		c.IP = l.LocalIP
	}
	return c, ok
}

func (s *Server) listen(h cm.Handle, l *cm.Listening) error {
	s.host.FreePort(l.ServiceID)
	if c, ok := claimOf(l); ok && s.ports.Conflict(c) != 0 {
		return cm.ErrServiceInUse.With("a librdmacm program has bound %v, or a connection has it as its source", l.ServiceID)
	}
	if err := s.cm.Listen(h, *l); err != nil {
		return err
	}
	s.claimListener(cep.Slot(h), s.cm.OwnerOf(h), l)
	return nil
}

func (s *Server) claimListener(slot cep.Slot, owner cep.Owner, l *cm.Listening) {
	if c, ok := claimOf(l); ok {
		s.add(slot, claim{Claim: c, owner: owner})
	}
}

// firstDynamicPort starts the range that clients draw a source port from, without knowing which are free.
const firstDynamicPort = 49152

func sourceClaim(space mad.PortSpace, source, peer netip.AddrPort) ports.Claim {
	user := ports.User{Family: unix.AF_INET6, IP: source.Addr()}
	if source.Addr().Is4() {
		user.Family, user.FamilyOnly = unix.AF_INET, true
	}
	return ports.Claim{Space: space, Port: source.Port(), User: user, Peer: peer}
}

// chooseSource replaces a drawn source port that is taken, in the request's IP header. It reports false
// if the request is to have no entry in the table: it has no port, or its own choice, or none is left.
func (s *Server) chooseSource(r *cm.Request) (c ports.Claim, ok bool) {
	space, port, hasPort := r.ServiceID.Port()
	header, hasHeader := mad.ParseIPHeader(r.PrivateData)
	if !hasPort || !hasHeader || header.Source.Port() == 0 {
		return c, false
	}
	c = sourceClaim(space, header.Source, netip.AddrPortFrom(header.Destination, port))
	if s.ports.Conflict(c) == 0 {
		return c, true
	}
	if c.Port < firstDynamicPort {
		return c, false
	}
	c.Port = s.ports.Ephemeral(c, uint64(c.Port))
	if c.Port == 0 {
		return c, false
	}
	header.Source = netip.AddrPortFrom(header.Source.Addr(), c.Port)
	r.PrivateData = append(header.Append(nil), r.PrivateData[mad.IPHeaderSize:]...)
	return c, true
}

// dial runs a connect or a query, whose source port is then taken as a librdmacm program's would be.
func (s *Server) dial(h cm.Handle, r *cm.Request, start func() error) error {
	c, hasSource := s.chooseSource(r)
	if err := start(); err != nil {
		return err
	}
	if slot := cep.Slot(h); hasSource {
		s.add(slot, claim{Claim: c, owner: s.cm.OwnerOf(h), id: s.cm.IDAt(slot)})
	}
	return nil
}

func (s *Server) restoreSource(slot cep.Slot) {
	snap, live := s.cm.Inspect(slot)
	info := &snap.Info
	space, _, hasPort := info.ServiceID.Port()
	if !live || !info.Active || !hasPort || info.Local.Port() == 0 || s.sessions[s.cm.OwnerOf(snap.Handle)] == nil {
		return
	}
	if c := sourceClaim(space, info.Local, info.Remote); s.ports.Conflict(c) == 0 {
		s.add(slot, claim{Claim: c, owner: snap.Owner, id: info.LocalID})
	}
}

func (s *Server) add(slot cep.Slot, c claim) {
	s.release(slot) // the slot's last use may have ended in this very turn
	s.ports.Add(c.Claim)
	s.claims[slot] = c
}

func (s *Server) release(slot cep.Slot) {
	if c, ok := s.claims[slot]; ok {
		s.ports.Remove(c.Claim)
		delete(s.claims, slot)
	}
}

// FreePort takes a port from a closed session, and ends its listeners there.
func (s *Server) FreePort(owner cep.Owner, service mad.ServiceID) {
	for _, l := range s.cm.Listeners() {
		if l.Owner == owner && l.ServiceID == service {
			snap, _ := s.cm.Inspect(l.Slot)
			_ = s.cm.Destroy(snap.Handle) // it has just been listed
		}
	}
	for slot, c := range s.claims {
		if c.owner == owner && c.service() == service {
			s.release(slot)
		}
	}
}

// Follow takes a slot of cep that has changed, and frees the port of an endpoint that has ended, or been destroyed.
func (s *Server) Follow(slot cep.Slot) {
	c, ok := s.claims[slot]
	if !ok {
		return
	}
	if c.id != 0 {
		if s.cm.IDAt(slot) != c.id || s.cm.OwnerAt(slot) == 0 {
			s.release(slot)
		}
		return
	}
	if snap, _ := s.cm.Inspect(slot); !snap.Info.State.Listening() || snap.Info.ServiceID != c.service() {
		s.release(slot)
	}
}
