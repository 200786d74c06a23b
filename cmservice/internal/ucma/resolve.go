package ucma

import (
	"cmp"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// finder takes an ID from a peer's address to a path.
type finder struct {
	host     Host
	ids      *idTable
	channels *channelTable
	binder   *binder
	granter  *granter
}

func (f *finder) resolveIP(c *call) unix.Errno {
	args := argsOf[ucmabi.ResolveIPArgs](c)
	src, dst := parseSockaddr(args.From[:]), parseSockaddr(args.To[:])
	// The source may be left out, but not be of an unknown family.
	if src.family == 0 && familyOf(args.From[:]) != 0 {
		return unix.EINVAL
	}
	class := f.granter.classOf(c.id)
	errno := f.resolve(c.id, src, dst, args.TimeoutMS)
	if errno == 0 {
		from, to := addressAt{unsafe.Offsetof(args.From), &src}, addressAt{unsafe.Offsetof(args.To), &dst}
		c.allowSameResolve(ucmabi.ResolveIP, class, from, to, span{})
	}
	return errno
}

func (f *finder) resolveAny(c *call) unix.Errno {
	args := argsOf[ucmabi.ResolveAddrArgs](c)
	src, dst := parseSockaddr(args.From[:]), parseSockaddr(args.To[:])
	sourceFits := args.FromSize == 0 || int(args.FromSize) == sizeOfFamily(src.family)
	if args.Reserved != 0 || !sourceFits || int(args.ToSize) != sizeOfFamily(dst.family) {
		return unix.EINVAL
	}
	class := f.granter.classOf(c.id)
	errno := f.resolve(c.id, src, dst, args.TimeoutMS)
	if errno == 0 {
		from, to := addressAt{unsafe.Offsetof(args.From), &src}, addressAt{unsafe.Offsetof(args.To), &dst}
		sizes := span{unsafe.Offsetof(args.FromSize), unsafe.Offsetof(args.From) - unsafe.Offsetof(args.FromSize)}
		c.allowSameResolve(ucmabi.ResolveAddr, class, from, to, sizes)
	}
	return errno
}

func (f *finder) resolve(i *id, src, dst sockaddr, timeoutMS uint32) unix.Errno {
	if dst.family == 0 {
		return unix.EINVAL
	}
	if i.state != addrBound {
		if src.family == 0 {
			src = anyAddress(dst.family)
			src.scope, src.pkey = dst.scope, dst.pkey
		}
		if errno := f.binder.bind(i, src, &dst); errno != 0 {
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
	f.binder.stopExpecting(i)
	f.binder.rebind(i, func() { i.dst = dst })
	i.timeout = time.Duration(timeoutMS) * time.Millisecond
	return f.lookUp(i)
}

func (f *finder) lookUp(i *id) unix.Errno {
	d := i.destination()
	if i.dst.wildcard() {
		d.To = cmp.Or(d.From, f.host.Devices().anyOwnAddress(i.dst.family))
		if !d.To.IsValid() {
			return unix.ENODEV
		}
	}
	i.state = addrQuery
	err := f.host.Resolve(d, i.timeout, func(r resolver.Route, err error) {
		if f.ids.unpacked[i.number] == i && i.state == addrQuery {
			f.resolved(i, d.To, &r, err)
			f.ids.save(i)
		}
	})
	if err != nil {
		i.state = addrBound
	}
	return errnoOf(err)
}

func (f *finder) resolved(i *id, to netip.Addr, r *resolver.Route, err error) {
	if err == nil && f.host.Devices().at(r.Port) == nil {
		err = unix.ENODEV
	}
	if err != nil {
		i.state = addrBound
		f.channels.report(i, ucmabi.AddrError, -int32(errnoOf(err)), nil)
		return
	}
	i.state, i.port, i.path, i.pathErr = addrResolved, r.Port, r.Path, uint16(errnoOf(r.PathErr))
	f.binder.rebind(i, func() { i.src.address, i.dst.address = pack(r.Source), pack(to) })
	if i.src.family == unix.AF_INET6 && r.Source.IsLinkLocalUnicast() {
		i.src.scope = f.host.Devices().at(i.port).ifIndexOf(r.Source)
	}
	f.channels.report(i, ucmabi.AddrResolved, 0, nil)
}

// The path came with the address, so this usually only applies the ID's options.
func (f *finder) resolveRoute(c *call) unix.Errno {
	i := c.id
	if i.state != addrResolved || argsOf[ucmabi.Order](c).Argument == 0 {
		return unix.EINVAL
	}
	if i.pathErr != 0 {
		f.channels.report(i, ucmabi.RouteError, -int32(i.pathErr), nil)
		return 0
	}
	if !f.host.Devices().at(i.port).Ethernet && i.tos != 0 && i.src.family == unix.AF_INET {
		f.lookUpPath(i)
		return 0
	}
	if f.host.Devices().at(i.port).Ethernet {
		// The label picks the UDP source port, and so spreads flows over ECMP.
		i.path.FlowLabel = (uint32(i.src.port)*31 + uint32(i.dst.port)) & 0xfffff
		if i.tosSet {
			i.path.TrafficClass, i.path.SL = i.tos, f.host.ServiceLevel(i.port, i.src.ip(), i.tos)
		}
		if i.ackTimeoutSet && i.ackTimeout > 0 {
			i.path.PacketLife = min(mad.Timeout(i.ackTimeout-1), cep.MaxPacketLife)
		}
	}
	i.state = routeResolved
	f.channels.report(i, ucmabi.RouteResolved, 0, nil)
	return 0
}

// lookUpPath asks the subnet administrator again, with the type of service as the QoS class.
func (f *finder) lookUpPath(i *id) {
	done := func(r resolver.Route, err error) {
		if f.ids.unpacked[i.number] != i || i.state != routeQuery {
			return
		}
		f.ids.invalidate(i)
		err = cmp.Or(err, r.PathErr)
		if err != nil {
			i.state = addrResolved
			f.channels.report(i, ucmabi.RouteError, -int32(errnoOf(err)), nil)
		} else {
			i.state, i.path = routeResolved, r.Path
			f.channels.report(i, ucmabi.RouteResolved, 0, nil)
		}
		f.ids.save(i)
	}
	d := i.destination()
	d.QoSClass, i.state = i.tos, routeQuery
	if err := f.host.Resolve(d, i.timeout, done); err != nil {
		done(resolver.Route{}, err)
	}
}

// setPath takes a path that the program found by itself, as ibacm's users do.
func (f *finder) setPath(i *id, value []byte) unix.Errno {
	d := f.host.Devices().at(i.port)
	pathDataSize := ucmabi.Size[ucmabi.PathData]()
	if len(value)%pathDataSize != 0 || i.dst.ip().IsMulticast() || d == nil || i.state != addrResolved {
		return unix.EINVAL
	}
	for chunk := range slices.Chunk(value, pathDataSize) {
		data := ucmabi.View[ucmabi.PathData](chunk)
		if data.Flags != ucmabi.PrimaryPath {
			continue
		}
		r := mad.ParsePathRecord(data.Record)
		path := cm.PathFromRecord(&r)
		path.PacketLife = min(path.PacketLife, cep.MaxPacketLife)
		if d.Ethernet {
			path.PKey, path.LocalLID, path.RemoteLID = i.path.PKey, 0, 0
		}
		i.path, i.state = path, routeResolved
		f.channels.report(i, ucmabi.RouteResolved, 0, nil)
		return 0
	}
	return unix.EINVAL
}

// resumeLookUp starts again a look-up that died with the last agent.
func (f *finder) resumeLookUp(i *id) {
	switch i.state {
	case addrQuery:
		if errno := f.lookUp(i); errno != 0 {
			f.resolved(i, i.dst.ip(), nil, errno)
			f.ids.save(i)
		}
	case routeQuery:
		f.lookUpPath(i)
	default:
	}
}
