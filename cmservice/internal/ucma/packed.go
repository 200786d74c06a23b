package ucma

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Most of a large pod's IDs are connections that nothing happens to, and that differ in
// few fields. Those are kept packed, at a quarter of the size, until something needs them.

// packedID is what is an ID's own. It has no pointer, so the collector passes over it.
type packedID struct {
	uid              ucmabi.UserID
	handle           cm.Handle
	previous, next   IDNumber
	channel          cep.Owner
	psn              mad.PSN
	reported         uint32
	flowLabel        uint32
	srcPort, dstPort uint16
	common           commonIndex
}

// common is the rest of some IDs, with their own fields zero.
type common struct {
	id
	users int
}

type commonIndex uint32

// packedIDs files an ID under its endpoint's slot.
type packedIDs struct {
	slots map[IDNumber]cep.Slot
	// pages has a page for each run of slots that has had a packed ID.
	pages map[cep.Slot]*[pageSize]packedID
	// most is the size that slots has grown to.
	most int

	commons []common
	indexOf map[id]commonIndex
	// unused has the commons without users.
	unused []commonIndex
}

const pageSize, packedSize = 64, 48

func newPackedIDs() packedIDs {
	return packedIDs{slots: map[IDNumber]cep.Slot{}, pages: map[cep.Slot]*[pageSize]packedID{}, indexOf: map[id]commonIndex{}}
}

func (p *packedIDs) footprint() int {
	const eachPage, eachMapEntry, eachCommon = pageSize*packedSize + 40, 20, 700
	return len(p.pages)*eachPage + p.most*eachMapEntry + len(p.commons)*eachCommon
}

func (p *packedIDs) at(slot cep.Slot) *packedID { return &p.pages[slot/pageSize][slot%pageSize] }

func (p *packedIDs) add(i id) {
	slot := cep.Slot(i.handle)
	own := packedID{uid: i.uid, handle: i.handle, previous: i.previous, next: i.next, channel: i.channel, psn: i.psn,
		reported: i.reported, flowLabel: i.path.FlowLabel, srcPort: i.src.port, dstPort: i.dst.port}
	p.slots[i.number], p.most = slot, max(p.most, len(p.slots)+1)
	i.setOwn(0, &packedID{})
	own.common = p.share(&i)
	if p.pages[slot/pageSize] == nil {
		p.pages[slot/pageSize] = new([pageSize]packedID)
	}
	*p.at(slot) = own
}

func (i *id) setOwn(number IDNumber, own *packedID) {
	i.number, i.uid, i.handle, i.channel = number, own.uid, own.handle, own.channel
	i.previous, i.next = own.previous, own.next
	i.psn, i.reported, i.path.FlowLabel = own.psn, own.reported, own.flowLabel
	i.src.port, i.dst.port = own.srcPort, own.dstPort
}

func (p *packedIDs) share(rest *id) commonIndex {
	index, known := p.indexOf[*rest]
	switch {
	case known:
	case len(p.unused) > 0:
		index = p.unused[len(p.unused)-1]
		p.unused = p.unused[:len(p.unused)-1]
	default:
		index = commonIndex(len(p.commons))
		p.commons = append(p.commons, common{})
	}
	if !known {
		p.commons[index].id, p.indexOf[*rest] = *rest, index
	}
	p.commons[index].users++
	return index
}

// get gives a copy.
func (p *packedIDs) get(number IDNumber) (i id, ok bool) {
	slot, ok := p.slots[number]
	if !ok {
		return i, false
	}
	own := p.at(slot)
	i = p.commons[own.common].id
	i.setOwn(number, own)
	return i, true
}

func (p *packedIDs) remove(number IDNumber) {
	own := p.at(p.slots[number])
	delete(p.slots, number)
	c := &p.commons[own.common]
	c.users--
	if c.users == 0 {
		delete(p.indexOf, c.id)
		p.unused = append(p.unused, own.common)
	}
	*own = packedID{}
}

// shrink packs the IDs anew, if they have left most of the room.
func (p *packedIDs) shrink() {
	if len(p.slots) > p.most/2 && len(p.unused) <= len(p.commons)/2 {
		return
	}
	fresh := newPackedIDs()
	for number := range p.slots {
		i, _ := p.get(number)
		fresh.add(i)
	}
	*p = fresh
}
