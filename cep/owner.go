package cep

import (
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
)

// own gives an endpoint to an owner, or with zero to nobody.
func (m *Manager) own(e *endpoint, owner Owner) {
	if e.owner != 0 {
		m.unlinkOwned(e)
	}
	e.owner = owner
	if owner != 0 {
		e.lastOwner = owner
		m.linkOwned(e)
	}
}

func (m *Manager) linkOwned(e *endpoint) {
	if m.owned[e.owner] == 0 {
		m.owned[e.owner] = e.slot
		e.previousOwned, e.nextOwned = e.slot, e.slot
		return
	}
	first := m.slots.at(m.owned[e.owner])
	last := m.slots.at(first.previousOwned)
	e.previousOwned, e.nextOwned = last.slot, first.slot
	last.nextOwned, first.previousOwned = e.slot, e.slot
}

func (m *Manager) unlinkOwned(e *endpoint) {
	switch {
	case e.nextOwned == e.slot:
		delete(m.owned, e.owner)
	case m.owned[e.owner] == e.slot:
		m.owned[e.owner] = e.nextOwned
	}
	m.slots.at(e.previousOwned).nextOwned = e.nextOwned
	m.slots.at(e.nextOwned).previousOwned = e.previousOwned
	e.previousOwned, e.nextOwned = 0, 0
}

// DestroySome destroys up to limit of an owner's endpoints, oldest first, and
// reports whether the owner has none left.
func (m *Manager) DestroySome(owner Owner, limit int) (done bool) {
	for ; limit > 0 && m.owned[owner] != 0; limit-- {
		m.destroy(m.slots.at(m.owned[owner]))
	}
	return m.owned[owner] == 0
}

// Transfer gives an endpoint to another owner.
func (m *Manager) Transfer(h cm.Handle, to Owner) {
	if e, err := m.find(h); err == nil {
		m.own(e, to)
		m.markChanged(e)
	}
}

// Owners lists everyone who holds an endpoint.
func (m *Manager) Owners() []Owner { return slices.Sorted(maps.Keys(m.owned)) }
