package pod

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// publishedIDs keeps Ready.IDs in step with cep. Only a port that is shared on InfiniBand needs them.
type publishedIDs struct {
	turn *turn
	cm   *cep.Manager
	// bySlot has the communication IDs that Ready has told of. It is nil until the first catchUp.
	bySlot []mad.CommID
}

func (p *publishedIDs) isOn() bool { return p.bySlot != nil }

// catchUp starts to tell of IDs, or follows a restore.
func (p *publishedIDs) catchUp() {
	for slot := range p.cm.Slots() + 1 {
		p.publish(slot)
	}
}

// follow takes a slot that has changed.
func (p *publishedIDs) follow(slot cep.Slot) {
	if p.isOn() {
		p.publish(slot)
	}
}

func (p *publishedIDs) publish(slot cep.Slot) {
	for len(p.bySlot) <= int(slot) {
		p.bySlot = append(p.bySlot, 0)
	}
	before, now := p.bySlot[slot], p.cm.IDAt(slot)
	if before == now {
		return
	}
	ready := &p.turn.ready
	if before != 0 {
		ready.IDs = append(ready.IDs, IDChange{ID: before})
	}
	if now != 0 {
		ready.IDs = append(ready.IDs, IDChange{ID: now, Taken: true})
	}
	p.bySlot[slot] = now
}

// shrink follows cep's.
func (p *publishedIDs) shrink() {
	p.bySlot = slices.Clone(p.bySlot[:min(len(p.bySlot), int(p.cm.Slots())+1)])
}
