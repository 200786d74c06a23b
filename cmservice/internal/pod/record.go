package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// StoredScope is a scope as the journal has it. It says whose the journal is, and has
// what a link that is down no longer shows.
type StoredScope struct {
	containerID, nonce string
	// Link is nil for a scope that was down. Its addresses include the lost ones.
	Link     *gsi.Link
	limits   gsi.Limits
	standard bool
}

// IsStandard reports that the port had the standard CM class.
func (s *StoredScope) IsStandard() bool { return s.standard }

// walk is the stored format. A change to it needs a new journal version.
func (s *StoredScope) walk(c *codec.Coder) {
	c.String(&s.containerID)
	c.String(&s.nonce)
	if !c.Optional(s.Link != nil) {
		return
	}
	if c.Reading() {
		s.Link = &gsi.Link{}
	}
	codec.Int(c, &s.limits.ResponderResources)
	codec.Int(c, &s.limits.InitiatorDepth)
	codec.Int(c, &s.limits.AckDelay)
	c.Bool(&s.standard)
	walkLink(c, s.Link)
}

func walkLink(c *codec.Coder, l *gsi.Link) {
	ifIndex, addresses := uint32(l.IfIndex), uint16(len(l.Addresses))
	codec.Int(c, &ifIndex)
	l.IfIndex = int(ifIndex)
	for _, text := range [...]*string{&l.IfName, &l.Device, (*string)(&l.Transport), &l.UmadNode, &l.VerbsNode} {
		c.String(text)
	}
	c.Bool(&l.Ethernet)
	codec.Int(c, &l.DeviceIndex)
	codec.Int(c, &l.Adapter)
	codec.Int(c, &l.PortNum)
	codec.Int(c, &l.MTU)
	codec.Int(c, &l.PKey)
	codec.Int(c, &l.Granted)
	codec.Int(c, &l.InterfacePKey)
	codec.Int(c, &l.PKeyIndex)
	codec.Int(c, &l.SAPKeyIndex)
	codec.Int(c, &l.LID)
	codec.Int(c, &l.SMLID)
	codec.Int(c, &l.SMSL)
	codec.Int(c, &l.HopLimit4)
	codec.Int(c, &l.HopLimit6)
	codec.Int(c, &addresses)
	if c.Reading() {
		l.Addresses = make([]gsi.Address, addresses)
	}
	for i := range l.Addresses {
		c.Array(l.Addresses[i].GID[:])
		codec.Int(c, &l.Addresses[i].Index)
		c.Addr(&l.Addresses[i].IP)
	}
}

// FindScope is nil unless the records are of the pod that has this very attachment.
func FindScope(records *journal.Records, at *record.Attachment) *StoredScope {
	var s StoredScope
	c := codec.Reader(records[journal.Scope][uint64(PortOf(at.Key))])
	s.walk(&c)
	if c.Err() != nil || s.containerID != at.ContainerID || s.nonce != at.Nonce {
		return nil
	}
	// An InfiniBand link always has its port's GID.
	if s.Link != nil && !s.Link.Ethernet && len(s.Link.Addresses) == 0 {
		s.Link = nil
	}
	return &s
}
