package fabric

import (
	"slices"
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// IDSet has the communication IDs that one pod uses. Its zero value is empty, and it
// is safe for concurrent use.
type IDSet struct {
	mu sync.Mutex
	// An ID can pass from one endpoint to another, and be taken before it is let go.
	holders map[mad.CommID]int8
}

// Set says that an endpoint has taken an ID, or let go of it.
func (s *IDSet) Set(id mad.CommID, taken bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holders == nil {
		s.holders = map[mad.CommID]int8{}
	}
	if taken {
		s.holders[id]++
	} else {
		s.holders[id]--
	}
	if s.holders[id] == 0 {
		delete(s.holders, id)
	}
}

// Has reports whether the pod uses an ID.
func (s *IDSet) Has(id mad.CommID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.holders[id] > 0
}

// Member is one scope on a port.
type Member struct {
	Link *gsi.Link
	IDs  *IDSet
}

// Addressee is a member, by its position, and the address that a MAD came to.
type Addressee struct {
	Member  int
	Address gsi.Address
}

// Directory says who a MAD on an RDMA device's port is for. It does no I/O, and never changes.
type Directory struct {
	members []Member
	// On RoCE each pod has GIDs of its own. On InfiniBand pods can share a partition, and the GID.
	byGID       map[uint8]Addressee
	byPartition map[uint16][]Addressee
}

// NewDirectory takes the members with the most recently surveyed last: if two claim
// a GID index, the earlier has yet to notice that it has lost it.
func NewDirectory(members []Member) *Directory {
	d := &Directory{members: members, byGID: map[uint8]Addressee{}, byPartition: map[uint16][]Addressee{}}
	for i, m := range members {
		for _, address := range m.Link.Addresses {
			if m.Link.Ethernet {
				d.byGID[address.Index] = Addressee{i, address}
			} else {
				d.byPartition[m.Link.PKeyIndex] = append(d.byPartition[m.Link.PKeyIndex], Addressee{i, address})
			}
		}
	}
	return d
}

// Find reports false for a MAD that is nobody's.
func (d *Directory) Find(in *gsi.Datagram) (Addressee, bool) {
	candidates := d.byPartition[in.PKeyIndex]
	if len(candidates) == 0 {
		to, ok := d.byGID[in.GIDIndex]
		return to, ok
	}
	for _, to := range candidates[1:] {
		if d.recognises(to, &in.MAD) {
			return to, true
		}
	}
	// The first also drops or refuses what nobody recognises.
	return candidates[0], true
}

// AllConcerned lists, on InfiniBand, the members that a probe's answer may be for. It names none of them, and is true for all.
func (d *Directory) AllConcerned(in *gsi.Datagram) (all []Addressee) {
	sender, _ := in.MAD.IDs()
	answersProbe := in.MAD.Attr() == mad.AttrDREP && sender == 0
	if !answersProbe && !gsi.IsDenial(&in.MAD) {
		return nil
	}
	return slices.CompactFunc(slices.Clone(d.byPartition[in.PKeyIndex]), func(a, b Addressee) bool { return a.Member == b.Member })
}

// recognises goes by the ID that a message names, or by the IP address that a request is for.
func (d *Directory) recognises(to Addressee, msg *mad.MAD) bool {
	ids := d.members[to.Member].IDs
	sender, receiver := msg.IDs()
	if receiver != 0 {
		return ids.Has(receiver)
	}
	h, ok := mad.ParseIPHeader(msg.PrivateData())
	// Every pod has the loopback address, so such a request is for the pod that made it.
	if ok && h.Destination.IsLoopback() {
		return ids.Has(sender)
	}
	return ok && h.Destination == to.Address.IP
}
