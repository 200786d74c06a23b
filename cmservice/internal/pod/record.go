package pod

import (
	"iter"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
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

func (p *Pod) saveScope(s *scope) {
	stored := StoredScope{containerID: s.ContainerID, nonce: s.Nonce, limits: s.limits, standard: s.standard}
	if s.link != nil {
		link := *s.link
		link.Addresses = slices.Concat(s.link.Addresses, s.lost)
		stored.Link = &link
	}
	c := codec.Writer(nil)
	stored.walk(&c)
	p.records.Store(journal.Scope, uint64(s.id), c.Buf)
}

func (p *Pod) saveEndpoint(slot cep.Slot) {
	record, ok := p.cm.Record(p.scratch[:0], slot)
	p.scratch = record
	if !ok {
		record = nil
	}
	p.records.Store(journal.Endpoint, uint64(slot), record)
}

// Snapshot gives every record again, in batches that are valid until the next. Take
// each between turns; together with those turns' records they are the pod's state.
func (p *Pod) Snapshot() iter.Seq[*journal.Batch] {
	return func(yield func(*journal.Batch) bool) {
		var batch journal.Batch
		turns := &p.ready.Records
		saved := 0
		pause := func() bool {
			saved++
			if saved%p.cfg.Slice != 0 {
				return true
			}
			p.records = turns
			goOn := yield(&batch)
			batch.Reset()
			p.records = &batch
			return goOn
		}
		p.records = &batch
		complete := p.saveAll(pause)
		p.records = turns
		if complete {
			yield(&batch)
		}
	}
}

// saveAll bears any change to the pod while pause runs, and stops if that returns false.
func (p *Pod) saveAll(pause func() bool) bool {
	for _, s := range p.scopes {
		p.saveScope(s)
	}
	p.queued.SaveAll()
	for _, c := range p.clients {
		c.session.SaveAll()
		if !pause() {
			return false
		}
	}
	for slot := cep.Slot(1); slot <= p.cm.Slots(); slot++ {
		p.saveEndpoint(slot)
		if !pause() {
			return false
		}
	}
	return p.ids.SaveAll(pause) && p.kernel.bridge.SaveAll(pause)
}
