package ucma

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func (s *Space) resolveIP(c *call) unix.Errno {
	src := parseSockaddr(c.in[:28])
	if src.family == 0 && le.Uint16(c.in[:]) != 0 {
		return unix.EINVAL
	}
	dst, class := parseSockaddr(c.in[28:56]), s.classOf(c.id)
	errno := s.resolve(c.id, src, dst, c.u32(60))
	if errno == 0 {
		c.allowSameResolve(ucmabi.ResolveIP, class, addressAt{0, &src}, addressAt{28, &dst}, span{})
	}
	return errno
}

func (s *Space) resolveAny(c *call) unix.Errno {
	src, dst := parseSockaddr(c.in[16:144]), parseSockaddr(c.in[144:272])
	srcSize, dstSize := int(le.Uint16(c.in[8:])), int(le.Uint16(c.in[10:]))
	if c.u32(12) != 0 || srcSize != 0 && srcSize != sizeOfFamily(src.family) || dstSize != sizeOfFamily(dst.family) {
		return unix.EINVAL
	}
	class := s.classOf(c.id)
	errno := s.resolve(c.id, src, dst, c.u32(4))
	if errno == 0 {
		c.allowSameResolve(ucmabi.ResolveAddr, class, addressAt{16, &src}, addressAt{144, &dst}, span{8, 8})
	}
	return errno
}

func (s *Space) resolve(i *id, src, dst sockaddr, timeoutMS uint32) unix.Errno {
	if dst.family == 0 {
		return unix.EINVAL
	}
	if i.state != addrBound {
		if src.family == 0 {
			src = anyAddress(dst.family)
			src.scope, src.pkey = dst.scope, dst.pkey
		}
		if errno := s.bind(i, src, &dst); errno != 0 {
			return errno
		}
	}
	if i.src.family != dst.family {
		return unix.EINVAL
	}
	// Linux looks for an IPv4-mapped address among the routes of IPv6.
	if dst.family == unix.AF_INET6 && dst.ip().Is4In6() {
		return unix.ENETUNREACH
	}
	s.stopExpecting(i)
	s.rebind(i, func() { i.dst = dst })
	i.timeout = time.Duration(timeoutMS) * time.Millisecond
	return s.lookUp(i)
}

func (i *id) destination() resolver.Destination {
	d := resolver.Destination{To: i.dst.ip(), IfIndex: int(i.dst.scope), GID: i.dst.family == unix.AF_IB, Service: i.service(&i.dst)}
	if !i.src.wildcard() {
		d.From = i.src.ip()
	}
	return d
}

func (s *Space) lookUp(i *id) unix.Errno {
	d := i.destination()
	if i.dst.wildcard() {
		d.To = cmp.Or(d.From, s.ownAddress(i.dst.family))
		if !d.To.IsValid() {
			return unix.ENODEV
		}
	}
	i.state = addrQuery
	err := s.host.Resolve(d, i.timeout, func(r resolver.Route, err error) {
		if s.ids[i.number] == i && i.state == addrQuery {
			s.resolved(i, d.To, &r, err)
			s.save(i)
		}
	})
	if err != nil {
		i.state = addrBound
	}
	return errnoOf(err)
}

// ownAddress stands in for loopback, which no RDMA device has.
func (s *Space) ownAddress(family uint16) netip.Addr {
	for _, d := range s.host.Devices() {
		for _, a := range d.Addresses {
			if family == unix.AF_IB {
				return netip.AddrFrom16(a.GID)
			} else if a.IP.IsValid() && a.IP.Is4() == (family == unix.AF_INET) {
				return a.IP
			}
		}
	}
	return netip.Addr{}
}

func (s *Space) resolved(i *id, to netip.Addr, r *resolver.Route, err error) {
	if err == nil && s.device(&id{port: r.Port}) == nil {
		err = unix.ENODEV
	}
	if err != nil {
		i.state = addrBound
		s.report(i, ucmabi.AddrError, -int32(errnoOf(err)), nil)
		return
	}
	i.state, i.port, i.path, i.pathErr = addrResolved, r.Port, r.Path, uint16(errnoOf(r.PathErr))
	s.rebind(i, func() { i.src.address, i.dst.address = pack(r.Source), pack(to) })
	if i.src.family == unix.AF_INET6 && r.Source.IsLinkLocalUnicast() {
		i.src.scope = uint32(s.device(i).IfIndex)
	}
	s.report(i, ucmabi.AddrResolved, 0, nil)
}

// The path came with the address, so this usually only applies the ID's options.
func (s *Space) resolveRoute(c *call) unix.Errno {
	i := c.id
	if i.state != addrResolved || c.u32(4) == 0 {
		return unix.EINVAL
	}
	if i.pathErr != 0 {
		s.report(i, ucmabi.RouteError, -int32(i.pathErr), nil)
		return 0
	}
	if !s.device(i).Ethernet && i.tos != 0 && i.src.family == unix.AF_INET {
		s.lookUpPath(i)
		return 0
	}
	if s.device(i).Ethernet {
		// The label picks the UDP source port, and so spreads flows over ECMP.
		i.path.FlowLabel = (uint32(i.src.port)*31 + uint32(i.dst.port)) & 0xfffff
		if i.tosSet {
			i.path.TrafficClass, i.path.SL = i.tos, s.host.ServiceLevel(i.port, i.src.ip(), i.tos)
		}
		if i.ackTimeoutSet && i.ackTimeout > 0 {
			i.path.PacketLife = min(mad.Timeout(i.ackTimeout-1), cep.MaxPacketLife)
		}
	}
	i.state = routeResolved
	s.report(i, ucmabi.RouteResolved, 0, nil)
	return 0
}

// lookUpPath asks the subnet administrator again, with the type of service as the QoS class.
func (s *Space) lookUpPath(i *id) {
	done := func(r resolver.Route, err error) {
		if s.ids[i.number] != i || i.state != routeQuery {
			return
		}
		s.invalidate(i)
		err = cmp.Or(err, r.PathErr)
		if err != nil {
			i.state = addrResolved
			s.report(i, ucmabi.RouteError, -int32(errnoOf(err)), nil)
		} else {
			i.state, i.path = routeResolved, r.Path
			s.report(i, ucmabi.RouteResolved, 0, nil)
		}
		s.save(i)
	}
	d := i.destination()
	d.QoSClass, i.state = i.tos, routeQuery
	if err := s.host.Resolve(d, i.timeout, done); err != nil {
		done(resolver.Route{}, err)
	}
}

// setPath takes a path that the program found by itself, as ibacm's users do.
func (s *Space) setPath(i *id, value []byte) unix.Errno {
	d := s.device(i)
	if len(value)%pathDataSize != 0 || i.dst.ip().IsMulticast() || d == nil || i.state != addrResolved {
		return unix.EINVAL
	}
	for data := range slices.Chunk(value, pathDataSize) {
		if le.Uint32(data) != ucmabi.PrimaryPath {
			continue
		}
		r := mad.ParsePathRecord([mad.PathRecordSize]byte(data[8:]))
		path := cm.PathFromRecord(&r)
		path.PacketLife = min(path.PacketLife, cep.MaxPacketLife)
		if d.Ethernet {
			path.PKey, path.LocalLID, path.RemoteLID = i.path.PKey, 0, 0
		}
		i.path, i.state = path, routeResolved
		s.report(i, ucmabi.RouteResolved, 0, nil)
		return 0
	}
	return unix.EINVAL
}

// Review follows a change in the pod's devices. Call it before cep hears of it.
func (s *Space) Review() {
	numbers := s.numbers()
	slices.Sort(numbers)
	for _, number := range numbers {
		if i, isPacked := s.packed.get(number); isPacked && s.device(&i) != nil && i.addressLost == (s.deviceWith(&i.src) == nil) {
			continue
		}
		i := s.find(number)
		if i == nil || i.port == 0 || i.state == removed {
			continue
		}
		s.invalidate(i)
		if s.device(i) == nil {
			s.report(i, ucmabi.DeviceRemoval, 0, nil)
			i.state = removed
			s.unbind(i)
			for _, g := range s.groupsOf[i] {
				s.host.Leave(g.number)
				g.state = joinFailed
				s.saveGroup(g)
			}
			s.save(i)
		} else if lost := s.deviceWith(&i.src) == nil; lost != i.addressLost {
			i.addressLost = lost
			if lost {
				s.report(i, ucmabi.AddrChange, 0, nil)
			}
			s.save(i)
		}
	}
}

// Relisten restarts the listeners whose address has come back, after cep has its port.
func (s *Space) Relisten() {
	for _, number := range slices.Sorted(maps.Keys(s.listeners)) {
		i := s.ids[number]
		if i.state == listening && i.handle == 0 && s.startListening(i) == 0 {
			s.save(i)
		}
	}
}
