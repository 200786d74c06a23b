package ucma

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// binder gives IDs their source addresses and ports.
type binder struct {
	cfg  Config
	host Host
	rand cep.Rand
	// ports is the pod's, and has the Go clients' claims too.
	ports *ports.Table

	// closedListeners has the services whose listener was destroyed, and its channel.
	closedListeners map[mad.ServiceID]cep.Owner
	// chosenPorts has the services that BIND chose for an ID, until the ID uses the port.
	chosenPorts map[mad.ServiceID]IDNumber
	// reserved has the services that a library may yet choose for one.
	reserved map[mad.ServiceID]*Reservation
}

func (b *binder) bindIP(c *call) unix.Errno {
	return b.bindOnly(c, parseSockaddr(argsOf[ucmabi.BindIPArgs](c).Address[:]))
}

func (b *binder) bindAny(c *call) unix.Errno {
	args := argsOf[ucmabi.BindArgs](c)
	a := parseSockaddr(args.Address[:])
	if int(args.AddressSize) != sizeOfFamily(a.family) || args.Reserved != 0 {
		return unix.EINVAL
	}
	return b.bindOnly(c, a)
}

// bindOnly is a bind that is not part of a listen or a resolve, so either may follow.
func (b *binder) bindOnly(c *call, a sockaddr) unix.Errno {
	if c.port != 0 {
		return b.bindReserved(c.id, a, c.port)
	}
	errno := b.bind(c.id, a, nil)
	if errno == 0 && a.port == 0 {
		isBurst := b.expectOnChosenPort(c.id)
		c.result.MayReserve = isBurst && mayReserveLike(c.id)
	}
	return errno
}

// deviceFor checks that an ID can be bound to an address. A wildcard has no device.
func (b *binder) deviceFor(i *id, a *sockaddr) (cep.PortID, unix.Errno) {
	lacksInterface := a.family == unix.AF_INET6 && a.ip().IsLinkLocalUnicast() && a.scope == 0
	if a.family == 0 || i.state != idle || lacksInterface {
		return 0, unix.EINVAL
	}
	if a.wildcard() {
		return 0, 0
	}
	switch d := b.host.Devices().with(a); {
	case d != nil:
		return d.Port, 0
	case a.family == unix.AF_IB, b.host.IsLocal(a.ip()) && !a.ip().Is4In6():
		return 0, unix.ENODEV
	default:
		return 0, unix.EADDRNOTAVAIL
	}
}

func (b *binder) setFamilyOnly(i *id, a *sockaddr) {
	if !i.afOnlySet && a.family != unix.AF_IB {
		i.afOnly = a.family == unix.AF_INET || b.cfg.V6Only
	}
}

// bind gives an ID its source address and port. peer is where it will connect, if known.
func (b *binder) bind(i *id, a sockaddr, peer *sockaddr) unix.Errno {
	device, errno := b.deviceFor(i, &a)
	if errno != 0 {
		return errno
	}
	b.setFamilyOnly(i, &a)
	space := i.space
	if a.family == unix.AF_IB {
		space = ibSpace(i.space, &a)
		if space == 0 {
			return unix.EPROTONOSUPPORT
		}
	}
	claim := i.claimFor(space, &a, peer)
	if a.port == 0 {
		a.port = b.ports.Ephemeral(claim, b.rand.Uint64())
		if a.port == 0 {
			return unix.EADDRNOTAVAIL
		}
	} else if errno := b.conflict(claim); errno != 0 {
		return errno
	}
	if a.family == unix.AF_IB {
		a.sid, a.sidMask = space.Service(a.port), math.MaxUint64
	}
	b.settle(i, a, device)
	return 0
}

// settle ends a bind that has succeeded.
func (b *binder) settle(i *id, a sockaddr, device cep.PortID) {
	i.src, i.port, i.state, i.bound = a, device, addrBound, true
	if i.dst.family == 0 {
		i.dst = anyAddress(a.family)
	}
	b.ports.Add(i.claim())
}

// rebind must surround every change to what claim reads.
func (b *binder) rebind(i *id, change func()) {
	if !i.bound {
		change()
		return
	}
	b.ports.Remove(i.claim())
	change()
	b.ports.Add(i.claim())
}

func (b *binder) unbind(i *id) {
	if i.bound {
		b.stopExpecting(i)
		i.bound = false
		b.ports.Remove(i.claim())
	}
}

// conflict counts only the programs that are still running.
func (b *binder) conflict(c ports.Claim) unix.Errno {
	if b.ports.Conflict(c) == 0 {
		return 0
	}
	b.host.FreePort(c.Space.Service(c.Port))
	return b.ports.Conflict(c)
}

// conflictWithoutReuse judges a bound ID as if it had not set REUSEADDR.
func (b *binder) conflictWithoutReuse(i *id) unix.Errno {
	if !i.reuseAddr {
		return 0
	}
	held := i.claim()
	b.ports.Remove(held)
	defer b.ports.Add(held)
	alone := held
	alone.Reuse = false
	return b.conflict(alone)
}
