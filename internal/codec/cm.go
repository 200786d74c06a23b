package codec

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
)

// The order of fields in this file is part of the pod protocol and of the
// journal. A change needs a new version of both.

// Addr carries an IP address, or its absence. A zone is dropped.
func (c *Coder) Addr(a *netip.Addr) {
	size, raw := uint8(a.BitLen()/8), a.As16()
	Int(c, &size)
	size = min(size, 16)
	c.Array(raw[16-size:])
	if c.reading {
		*a, _ = netip.AddrFromSlice(raw[16-size:])
	}
}

// AddrPort carries an IP address and a port.
func (c *Coder) AddrPort(a *netip.AddrPort) {
	ip, port := a.Addr(), a.Port()
	c.Addr(&ip)
	Int(c, &port)
	if c.reading {
		*a = netip.AddrPortFrom(ip, port)
	}
}

// Path carries a path, or its absence.
func (c *Coder) Path(p *cm.Path) {
	if !c.Optional(*p != cm.Path{}) {
		return
	}
	c.Array(p.LocalGID[:])
	c.Array(p.RemoteGID[:])
	Int(c, &p.FlowLabel)
	Int(c, &p.LocalLID)
	Int(c, &p.RemoteLID)
	Int(c, &p.PKey)
	Int(c, &p.MTU)
	Int(c, &p.Rate)
	Int(c, &p.SL)
	Int(c, &p.TrafficClass)
	Int(c, &p.HopLimit)
	Int(c, &p.PacketLife)
}

// Route carries a route, or its absence.
func (c *Coder) Route(r *cm.Route) {
	if !c.Optional(!r.IsZero()) {
		return
	}
	c.Path(&r.Path)
	Int(c, &r.PKeyIndex)
	Int(c, &r.GIDIndex)
	Int(c, &r.PortNum)
	Int(c, &r.AckTimeout)
	c.Bool(&r.Global)
}

// Connection carries negotiated attributes.
func (c *Coder) Connection(n *cm.Connection) {
	Int(c, &n.ServiceID)
	Int(c, &n.LocalGUID)
	Int(c, &n.RemoteGUID)
	Int(c, &n.LocalID)
	Int(c, &n.RemoteID)
	Int(c, &n.LocalQPN)
	Int(c, &n.RemoteQPN)
	Int(c, &n.ReceivePSN)
	Int(c, &n.SendPSN)
	c.Route(&n.Primary)
	c.Route(&n.Alternate)
	Int(c, &n.Transport)
	Int(c, &n.ResponderResources)
	Int(c, &n.InitiatorDepth)
	Int(c, &n.RetryCount)
	Int(c, &n.RNRRetryCount)
	c.Bool(&n.Active)
}

// Info carries an endpoint's state and attributes.
func (c *Coder) Info(i *cm.Info) {
	Int(c, &i.State)
	c.Connection(&i.Connection)
	c.AddrPort(&i.Local)
	c.AddrPort(&i.Remote)
}

// Event carries an event.
func (c *Coder) Event(e *cm.Event) {
	Int(c, &e.Kind)
	Int(c, &e.Endpoint)
	Int(c, &e.Listener)
	c.Info(&e.Info)
	c.Padded(e.MAD[:])
}

// Options carries an endpoint's options.
func (c *Coder) Options(o *cm.Options) {
	c.Bool(&o.TimeWaitEvent)
	c.Bool(&o.NoFailover)
	Int(c, &o.Turnaround)
}

// Listening carries a listener's parameters.
func (c *Coder) Listening(l *cm.Listening) {
	Int(c, &l.ServiceID)
	c.Array(l.LocalGID[:])
	c.Array(l.RemoteGID[:])
	Int(c, &l.LocalLID)
	Int(c, &l.RemoteLID)
	Int(c, &l.Adapter)
	c.Addr(&l.LocalIP)
	c.Bytes(&l.Discriminator)
	Int(c, &l.Offset)
	Int(c, &l.Backlog)
	c.Bool(&l.DropWhenFull)
	c.Bool(&l.Datagram)
	c.Bool(&l.Notify)
	Int(c, &l.QPN)
	Int(c, &l.QKey)
}

// Offer carries one side's terms.
func (c *Coder) Offer(o *cm.Offer) {
	Int(c, &o.QPN)
	Int(c, &o.StartingPSN)
	Int(c, &o.ResponderResources)
	Int(c, &o.InitiatorDepth)
	Int(c, &o.RNRRetryCount)
	c.Bool(&o.FlowControl)
	c.Bool(&o.SRQ)
	Int(c, &o.ECE.VendorID)
	Int(c, &o.ECE.Options)
	c.Bytes(&o.PrivateData)
}

// Request carries the active side's terms.
func (c *Coder) Request(r *cm.Request) {
	c.Offer(&r.Offer)
	Int(c, &r.ServiceID)
	Int(c, &r.Transport)
	c.Path(&r.Path)
	c.Path(&r.Alternate)
	Int(c, &r.RetryCount)
	c.Bool(&r.Peer)
}
