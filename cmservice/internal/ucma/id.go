package ucma

import (
	"cmp"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// IDNumber is what the program calls an rdma_cm_id.
type IDNumber = ucmabi.ID

// state is the kernel's rdma_cm_state. The values are stored.
type state uint8

const (
	idle state = iota
	addrBound
	addrQuery
	addrResolved
	routeResolved
	connecting
	disconnected
	listening
	removed
	routeQuery
)

// id is one rdma_cm_id. It has no pointers, and its fields are ordered to leave no gaps.
type id struct {
	number  IDNumber
	channel cep.Owner
	uid     ucmabi.UserID
	space   mad.PortSpace
	qpType  ucmabi.QPType
	state   state

	// pathErr is the errno that the address's path came with.
	pathErr uint16
	bound   bool
	// addressLost means that the program has been told of its source address's loss.
	addressLost bool

	src, dst sockaddr
	port     cep.PortID
	// The neighbours in the ring of the channel's IDs.
	previous, next IDNumber
	// isUnsaved means that idTable.unsaved has it.
	isUnsaved bool
	path      cm.Path
	timeout   time.Duration
	handle    cm.Handle

	reuseAddr, afOnly, afOnlySet bool
	tos, ackTimeout              uint8
	tosSet, ackTimeoutSet        bool
	// hasAnswers means that the library may hold answers about this ID.
	hasAnswers        bool
	qkey              mad.QKey
	psn               mad.PSN
	reported, backlog uint32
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

func (i *id) destination() resolver.Destination {
	d := resolver.Destination{To: i.dst.ip(), IfIndex: int(i.dst.scope), GID: i.dst.family == unix.AF_IB, Service: i.service(&i.dst)}
	if !i.src.wildcard() {
		d.From = i.src.ip()
	}
	return d
}

func (i *id) hasPath() bool {
	return i.state >= routeResolved && i.state <= disconnected && (i.bound || i.qpType != ucmabi.QPUD)
}

func (i *id) gids(d *Device) (local, remote mad.GID) {
	if d != nil && i.path.IsZero() {
		for _, a := range d.Addresses {
			if a.IP == i.src.ip() {
				return a.GID, remote
			}
		}
	}
	return i.path.LocalGID, i.path.RemoteGID
}

func (i *id) effectiveQKey() mad.QKey { return cmp.Or(i.qkey, i.space.Service(0).QKey()) }

// walk is the stored format. A change to it needs a new journal version.
func (i *id) walk(c *codec.Coder) {
	codec.Int(c, &i.channel)
	codec.Int(c, &i.uid)
	codec.Int(c, &i.space)
	codec.Int(c, &i.qpType)
	codec.Int(c, &i.state)
	i.src.walk(c)
	i.dst.walk(c)
	codec.Int(c, &i.port)
	c.Path(&i.path)
	codec.Int(c, &i.pathErr)
	codec.Int(c, &i.timeout)
	codec.Int(c, &i.handle)
	for _, flag := range [...]*bool{&i.bound, &i.addressLost, &i.reuseAddr, &i.afOnly, &i.afOnlySet, &i.tosSet, &i.ackTimeoutSet} {
		c.Bool(flag)
	}
	codec.Int(c, &i.tos)
	codec.Int(c, &i.ackTimeout)
	codec.Int(c, &i.qkey)
	codec.Int(c, &i.psn)
	codec.Int(c, &i.reported)
	codec.Int(c, &i.backlog)
}

// transports has the types of QP that can connect.
var transports = map[ucmabi.QPType]mad.Transport{ucmabi.QPRC: mad.RC, ucmabi.QPUC: mad.UC, ucmabi.QPXRCInitiator: mad.XRC}
