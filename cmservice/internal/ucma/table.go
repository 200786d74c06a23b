package ucma

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// usualBatch is the most room for one turn's IDs that is kept for the next.
const usualBatch = 1024

// idTable has a pod's IDs, and their endpoints in cep.
type idTable struct {
	cfg      Config
	cm       *cep.Manager
	host     Host
	sessions Sessions

	// Each ID is in unpacked or in packed. packable has those that pack is to look at.
	unpacked map[IDNumber]*id
	packed   packedIDs
	packable []IDNumber
	// unsaved has those that have changed in this turn.
	unsaved []*id
	// bySlot has the ID of each of cep's slots, or zero.
	bySlot []IDNumber
	// mostIDs is the size that the maps have grown to.
	mostIDs int
	nextID  IDNumber
	scratch []byte
}

// find is nil for a number that no ID has. The result is valid until EndTurn, or as long as the ID has an event or a look-up.
func (t *idTable) find(number IDNumber) *id {
	if i := t.unpacked[number]; i != nil {
		return i
	}
	if _, isPacked := t.packed.slots[number]; !isPacked {
		return nil
	}
	i, _ := t.packed.get(number)
	t.packed.remove(number)
	t.keepUnpacked(&i)
	return &i
}

func (t *idTable) keepUnpacked(i *id) {
	t.unpacked[i.number] = i
	t.mostIDs = max(t.mostIDs, len(t.unpacked))
	t.offerToPack(i)
}

func (t *idTable) offerToPack(i *id) {
	if i.state == connecting {
		t.packable = append(t.packable, i.number)
	}
}

func (t *idTable) exists(number IDNumber) bool {
	_, isPacked := t.packed.slots[number]
	return isPacked || t.unpacked[number] != nil
}

func (t *idTable) count() int { return len(t.unpacked) + len(t.packed.slots) }

// numbers lists those of all IDs, in no order.
func (t *idTable) numbers() []IDNumber {
	all := slices.AppendSeq(make([]IDNumber, 0, t.count()), maps.Keys(t.unpacked))
	return slices.AppendSeq(all, maps.Keys(t.packed.slots))
}

func (t *idTable) hasRoom() bool { return t.count() < t.cfg.MaxIDs && t.host.HasRoom() }

func (t *idTable) pack(isIdle func(*id) bool) {
	for _, number := range t.packable {
		if i := t.unpacked[number]; i != nil && isIdle(i) {
			t.packed.add(*i)
			delete(t.unpacked, number)
		}
	}
	t.packable = t.packable[:0]
	if cap(t.packable) > usualBatch {
		t.packable = nil
	}
}

// withHandle is nil for an endpoint that no ID has.
func (t *idTable) withHandle(h cm.Handle) *id {
	slot := int(cep.Slot(h))
	if slot >= len(t.bySlot) {
		return nil
	}
	if i := t.find(t.bySlot[slot]); i != nil && i.handle == h {
		return i
	}
	return nil
}

func (t *idTable) attach(i *id, h cm.Handle) {
	slot := int(cep.Slot(h))
	for len(t.bySlot) <= slot {
		t.bySlot = append(t.bySlot, 0)
	}
	i.handle, t.bySlot[slot] = h, i.number
}

func (t *idTable) detach(i *id) {
	if t.withHandle(i.handle) == i {
		t.bySlot[cep.Slot(i.handle)] = 0
	}
	_ = t.cm.Destroy(i.handle) // an ID without an endpoint has nothing to destroy
	i.handle = 0
}

// open gives an ID an endpoint, if the verb that starts it succeeds.
func (t *idTable) open(i *id, verb func(cm.Handle) error) unix.Errno {
	h, err := t.cm.Create(i.channel, linuxOptions)
	if err == nil {
		t.attach(i, h)
		err = verb(h)
		if err != nil {
			t.detach(i)
		}
	}
	return errnoOf(err)
}

// invalidate follows a change to an ID that no command made.
func (t *idTable) invalidate(i *id) {
	if i.hasAnswers {
		i.hasAnswers = false
		t.sessions.Invalidate(i.channel)
	}
}

// save has the ID stored at the end of the turn, once, however often it changes.
func (t *idTable) save(i *id) {
	if !i.isUnsaved {
		i.isUnsaved = true
		t.unsaved = append(t.unsaved, i)
	}
}

// storeUnsaved passes over the IDs that have been destroyed since.
func (t *idTable) storeUnsaved() {
	for _, i := range t.unsaved {
		i.isUnsaved = false
		if t.unpacked[i.number] == i {
			t.offerToPack(i)
			t.store(i)
		}
	}
	clear(t.unsaved)
	t.unsaved = t.unsaved[:0]
	if cap(t.unsaved) > usualBatch {
		t.unsaved = nil
	}
}

func (t *idTable) store(i *id) {
	c := codec.Writer(t.scratch[:0])
	i.walk(&c)
	t.scratch = c.Buf
	t.host.Store(journal.CMID, uint64(i.number), c.Buf)
}

// Linux answers a duplicate with an MRA of about a minute, and programs that
// allocate large buffers before they accept rely on it.
var linuxOptions = cm.Options{TimeWaitEvent: true, Turnaround: mad.Timeout(24).Duration()}
