package bridge

import (
	"fmt"
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// SaveAll stores every record again. The bridge may change while pause runs;
// if pause returns false, so does SaveAll.
func (b *Bridge) SaveAll(pause func() bool) bool {
	for keeper := range b.links.files {
		b.links.saveFile(keeper)
	}
	for _, l := range b.links.all {
		b.links.save(l)
		if !pause() {
			return false
		}
	}
	return true
}

// Restore loads a pod's records into an empty bridge, after cep has its own, and
// asks the driver to take the IDs back. holder gives a keeper's process, or false
// if the keeper has no client any more.
func (b *Bridge) Restore(records *journal.Records, holder func(kernelcm.Keeper) (pid int32, ok bool)) error {
	kept := map[kernelcm.Keeper][]kernelcm.KeptID{}
	var orphans []*link
	for _, key := range slices.Sorted(maps.Keys(records[journal.KernelID])) {
		l, c := &link{key: kernelcm.Key(key), created: true}, codec.Reader(records[journal.KernelID][key])
		l.walk(&c)
		if c.Err() != nil || l.role < kernelcm.Connection || l.role > kernelcm.Member {
			return fmt.Errorf("kernel ID %x is damaged", key)
		}
		id, wanted := b.restoreLink(l)
		kept[l.keeper] = append(kept[l.keeper], id)
		if !wanted {
			orphans = append(orphans, l)
		}
	}
	for keeper := range records[journal.KernelFile] {
		b.links.files[kernelcm.Keeper(keeper)] = true
	}
	for keeper := range kept {
		b.links.noteFile(keeper)
	}
	adopt := kernelcm.Op{Kind: kernelcm.OpAdopt}
	var gone []kernelcm.Keeper
	for _, keeper := range slices.Sorted(maps.Keys(b.links.files)) {
		pid, alive := holder(keeper)
		adopt.Kept = append(adopt.Kept, kernelcm.KeptFile{Keeper: keeper, PID: pid, IDs: kept[keeper]})
		if !alive {
			gone = append(gone, keeper)
		}
	}
	if len(adopt.Kept) > 0 {
		b.links.submit(adopt)
	}
	for _, l := range orphans {
		b.links.release(l)
	}
	b.restoreEndpoints()
	for _, keeper := range gone {
		b.KeeperGone(keeper)
	}
	return nil
}

// restoreLink reports whether the ID's endpoint has come back too.
func (b *Bridge) restoreLink(l *link) (id kernelcm.KeptID, wanted bool) {
	id = kernelcm.KeptID{Key: l.key, ID: l.id, Role: l.role}
	b.links.all[l.key] = l
	switch l.role {
	case kernelcm.Listener:
		id.Service = mad.ServiceID(l.subject)
		space, _, _ := id.Service.Port()
		id.Datagram = isDatagramSpace(space)
		s := b.Listeners.service(id.Service)
		l.isAdopting = true
		s.links = append(s.links, l)
	case kernelcm.Member:
		b.members[GroupID(l.subject)] = l
	case kernelcm.Connection:
		snap, _ := b.cm.Lookup(l.commID())
		if snap.Version != cep.Delegated || snap.Info.State == cm.TimeWait {
			return id, false
		}
		id.Service, id.Datagram = snap.Info.ServiceID, snap.Info.Transport == mad.UD
		l.established = snap.Info.State == cm.Established
		b.links.admit(l, &snap)
	}
	return id, true
}

// restoreEndpoints makes again the dials whose ID was never stored.
func (b *Bridge) restoreEndpoints() {
	for slot := cep.Slot(1); slot <= b.cm.Slots(); slot++ {
		snap, _ := b.cm.Inspect(slot)
		if snap.Version == cep.Delegated && b.links.bySlot[slot] == nil {
			b.resumeUnlinked(&snap)
		}
	}
	// By then the caller has had Follow show us cep's listeners.
	for _, s := range b.Listeners.services {
		b.Listeners.reviewLater(s, b.clock.now)
	}
}

func (b *Bridge) resumeUnlinked(snap *cep.Snapshot) {
	if state := snap.Info.State; state == cm.REQSent || state == cm.SIDRReqSent {
		b.cm.Resend(snap.Info.LocalID)
	}
}

// KeeperGone says that the last client of a keeper has closed.
func (b *Bridge) KeeperGone(keeper kernelcm.Keeper) {
	if b.links.files[keeper] {
		delete(b.links.files, keeper)
		b.host.Store(journal.KernelFile, uint64(keeper), nil)
		b.links.submit(kernelcm.Op{Kind: kernelcm.OpCloseFile, Keeper: keeper})
	}
}
