package pod

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// scopeTable has a pod's scopes.
type scopeTable struct {
	turn *turn
	cm   *cep.Manager

	// all is oldest first. A removal makes a new slice, so that a loop over it may remove.
	all []*scope
	// removed has those that have gone in this turn, whose endings the history has yet to be told of.
	removed []*scope
	// devices has those that take new connections, as ucma sees them.
	devices ucma.Devices
	// retired has the counts of those that are gone.
	retired cep.Counters
	// clearedTotal is what the pod had counted when the node's totals were last cleared.
	clearedTotal cep.Counters
}

func (st *scopeTable) find(id cep.PortID) *scope {
	for _, s := range st.all {
		if s.id == id {
			return s
		}
	}
	return nil
}

// linked is nil for a scope that is gone or down.
func (st *scopeTable) linked(id cep.PortID) *scope {
	if s := st.find(id); s != nil && s.link != nil {
		return s
	}
	return nil
}

// withDevice is nil too for a scope on the udp transport, which has no QPs.
func (st *scopeTable) withDevice(id cep.PortID) *scope {
	s := st.linked(id)
	if s == nil || s.link.Transport != gsi.Umad {
		return nil
	}
	return s
}

// findAddress gives the first of the pod's RDMA addresses that matches, with its scope.
func (st *scopeTable) findAddress(match func(*scope, gsi.Address) bool) (*scope, gsi.Address) {
	for _, s := range st.all {
		if !s.takesConnections() {
			continue
		}
		for _, a := range s.link.Addresses {
			if match(s, a) {
				return s, a
			}
		}
	}
	return nil, gsi.Address{}
}

func (st *scopeTable) save(s *scope) {
	stored := StoredScope{containerID: s.ContainerID, nonce: s.Nonce, limits: s.limits, standard: s.standard}
	if s.link != nil {
		link := *s.link
		link.Addresses = slices.Concat(s.link.Addresses, s.lost)
		stored.Link = &link
	}
	c := codec.Writer(nil)
	stored.walk(&c)
	st.turn.Store(journal.Scope, uint64(s.id), c.Buf)
}

// countersOf has all that a scope has counted.
func (st *scopeTable) countersOf(s *scope) cep.Counters {
	counters := s.retired
	counters.Add(st.cm.Counters(s.id))
	return counters
}

// allCounters has all that the pod has counted.
func (st *scopeTable) allCounters() cep.Counters {
	all := st.retired
	for _, s := range st.all {
		counters := st.countersOf(s)
		all.Add(&counters)
	}
	return all
}
