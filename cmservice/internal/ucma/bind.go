package ucma

import (
	"math"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func (s *Space) bindIP(c *call) unix.Errno { return s.bindOnly(c.id, parseSockaddr(c.in[8:36])) }

func (s *Space) bindAny(c *call) unix.Errno {
	a := parseSockaddr(c.in[8:136])
	if int(le.Uint16(c.in[4:])) != sizeOfFamily(a.family) || le.Uint16(c.in[6:]) != 0 {
		return unix.EINVAL
	}
	return s.bindOnly(c.id, a)
}

// bindOnly is a bind that is not part of a listen or a resolve, so either may follow.
func (s *Space) bindOnly(i *id, a sockaddr) unix.Errno {
	errno := s.bind(i, a, nil)
	if errno == 0 && a.port == 0 {
		s.expectOnChosenPort(i)
	}
	return errno
}

// deviceWith finds the device that has an address.
func (s *Space) deviceWith(a *sockaddr) *Device {
	devices := s.host.Devices()
	for n := range devices {
		d := &devices[n]
		if (a.scope == 0 || !a.ip().IsLinkLocalUnicast() || int(a.scope) == d.IfIndex) &&
			slices.ContainsFunc(d.Addresses, func(have cep.Address) bool {
				if a.family == unix.AF_IB {
					return have.GID == a.ip().As16()
				}
				return have.IP == a.ip()
			}) {
			return d
		}
	}
	return nil
}

// bind gives an ID its source address and port. peer is where it will connect, if known.
func (s *Space) bind(i *id, a sockaddr, peer *sockaddr) unix.Errno {
	if a.family == 0 || i.state != idle || a.family == unix.AF_INET6 && a.ip().IsLinkLocalUnicast() && a.scope == 0 {
		return unix.EINVAL
	}
	var port cep.PortID
	if !a.wildcard() {
		switch d := s.deviceWith(&a); {
		case d != nil:
			port = d.Port
		case a.family == unix.AF_IB || s.host.IsLocal(a.ip()) && !a.ip().Is4In6():
			return unix.ENODEV
		default:
			return unix.EADDRNOTAVAIL
		}
	}
	if !i.afOnlySet && a.family != unix.AF_IB {
		i.afOnly = a.family == unix.AF_INET || s.cfg.V6Only
	}
	space := i.space
	if a.family == unix.AF_IB {
		space = ibSpace(i.space, &a)
		if space == 0 {
			return unix.EPROTONOSUPPORT
		}
	}
	claim := i.claimFor(space, &a, peer)
	if a.port == 0 {
		a.port = s.ports.Ephemeral(claim, s.rand.Uint64())
		if a.port == 0 {
			return unix.EADDRNOTAVAIL
		}
	} else if errno := s.conflict(claim); errno != 0 {
		return errno
	}
	if a.family == unix.AF_IB {
		a.sid, a.sidMask = space.Service(a.port), math.MaxUint64
	}
	i.src, i.port, i.state, i.bound = a, port, addrBound, true
	if i.dst.family == 0 {
		i.dst = anyAddress(a.family)
	}
	s.ports.Add(i.claim())
	return 0
}

// ibSpace picks the port space that an AF_IB address's masked service ID allows.
func ibSpace(own mad.PortSpace, a *sockaddr) mad.PortSpace {
	mask := mad.ServiceID(a.sidMask) &^ 0xffff
	for _, space := range []mad.PortSpace{mad.SpaceIB, mad.SpaceTCP, mad.SpaceUDP} {
		if (own == mad.SpaceIB || own == space) && a.sid&mask == space.Service(0)&mask {
			return space
		}
	}
	return 0
}

func (i *id) service(a *sockaddr) mad.ServiceID {
	if a.family == unix.AF_IB {
		return a.sid
	}
	return i.space.Service(a.port)
}

// claimFor describes the use of a port from an address. peer may be nil.
func (i *id) claimFor(space mad.PortSpace, a, peer *sockaddr) ports.Claim {
	c := ports.Claim{Space: space, Port: a.port, User: ports.User{Family: a.family, Reuse: i.reuseAddr, FamilyOnly: i.afOnly}}
	if !a.wildcard() {
		c.IP = a.ip()
	}
	if peer != nil {
		c.Peer = netip.AddrPortFrom(peer.ip(), peer.port)
	}
	return c
}

// claim is what a bound ID has in the port table.
func (i *id) claim() ports.Claim {
	space, _, _ := i.service(&i.src).Port()
	return i.claimFor(space, &i.src, &i.dst)
}

// rebind must surround every change to what claim reads.
func (s *Space) rebind(i *id, change func()) {
	if !i.bound {
		change()
		return
	}
	s.ports.Remove(i.claim())
	change()
	s.ports.Add(i.claim())
}

func (s *Space) unbind(i *id) {
	if i.bound {
		s.stopExpecting(i)
		i.bound = false
		s.ports.Remove(i.claim())
	}
}

// conflict counts only the programs that are still running.
func (s *Space) conflict(c ports.Claim) unix.Errno {
	if s.ports.Conflict(c) == 0 {
		return 0
	}
	s.host.FreePort(c.Space.Service(c.Port))
	return s.ports.Conflict(c)
}

// FreePort destroys those IDs of a closed channel that have a port.
func (s *Space) FreePort(owner cep.Owner, service mad.ServiceID) {
	c := s.channels[owner]
	if c == nil {
		return
	}
	var holders []IDNumber
	for i, more := s.find(c.first), true; more; i = s.find(i.next) {
		if i.bound && i.service(&i.src) == service {
			holders = append(holders, i.number)
		}
		more = i.next != c.first
	}
	for _, number := range holders {
		// A listener takes its unreported requests along.
		if i := s.find(number); i != nil {
			s.destroy(i)
		}
	}
}

// conflictWithoutReuse judges a bound ID as if it had not set REUSEADDR.
func (s *Space) conflictWithoutReuse(i *id) unix.Errno {
	if !i.reuseAddr {
		return 0
	}
	held := i.claim()
	s.ports.Remove(held)
	defer s.ports.Add(held)
	alone := held
	alone.Reuse = false
	return s.conflict(alone)
}

func (s *Space) listen(c *call) unix.Errno {
	i := c.id
	if i.state != addrBound {
		if errno := s.bind(i, anyAddress(unix.AF_INET), nil); errno != 0 {
			return errno
		}
	}
	// A listener shares its port with nobody, whatever it allowed until now.
	if errno := s.conflictWithoutReuse(i); errno != 0 {
		return errno
	}
	i.backlog = uint32(max(int32(c.u32(4)), 0))
	// A wildcard listener with no device yet waits for one.
	if errno := s.startListening(i); errno != 0 && errno != unix.ENODEV {
		return errno
	}
	s.rebind(i, func() { i.reuseAddr = false })
	i.state = listening
	s.listeners[i.number] = true
	delete(s.closedListeners, i.service(&i.src))
	s.stopExpecting(i)
	return 0
}

func (s *Space) startListening(i *id) unix.Errno {
	l := cm.Listening{ServiceID: i.service(&i.src), Backlog: i.backlog, DropWhenFull: true, Datagram: i.qpType == ucmabi.QPUD, Notify: true}
	switch {
	case i.src.family == unix.AF_IB && !i.src.wildcard():
		l.LocalGID = i.src.ip().As16()
	case i.src.family == unix.AF_IB:
	case !i.src.wildcard():
		l.LocalIP = i.src.ip()
	case i.afOnly:
		wildcard := anyAddress(i.src.family)
		l.LocalIP = wildcard.ip()
	}
	return s.open(i, func(h cm.Handle) error { return s.cm.Listen(h, l) })
}

// Linux answers a duplicate with an MRA of about a minute, and programs that
// allocate large buffers before they accept rely on it.
var linuxOptions = cm.Options{TimeWaitEvent: true, Turnaround: mad.Timeout(24).Duration()}

// open gives an ID an endpoint, if the verb that starts it succeeds.
func (s *Space) open(i *id, verb func(cm.Handle) error) unix.Errno {
	h, err := s.cm.Create(i.channel, linuxOptions)
	if err == nil {
		s.attach(i, h)
		err = verb(h)
		if err != nil {
			s.detach(i)
		}
	}
	return errnoOf(err)
}
