package pod

import (
	"fmt"
	"maps"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Restore loads the last agent's records into a core that has its scopes and nothing
// else. After an error the core is of no more use.
func (p *Pod) Restore(now cep.Time, saved *journal.Records) error {
	p.setTime(now)
	for _, s := range p.scopes {
		p.saveScope(s)
	}
	for port := range saved[journal.Scope] {
		if p.scope(cep.PortID(port)) == nil {
			p.records.Store(journal.Scope, port, nil)
		}
	}
	if err := p.queued.Restore(saved); err != nil {
		return err
	}
	if err := p.restoreClients(saved); err != nil {
		return err
	}
	if err := p.restoreEndpoints(saved); err != nil {
		return err
	}
	p.native.Restore(saved)
	for key := range saved[journal.RetiredReply] {
		p.records.Store(journal.RetiredReply, key, nil)
	}
	if err := p.kernel.restore(saved); err != nil {
		return err
	}
	if err := p.queued.RestoreIDs(saved); err != nil {
		return err
	}
	p.deliverEvents()
	p.ids.Relisten()
	p.resumeClosing()
	if p.kernel.active {
		p.kernel.followAll()
	}
	p.startPolicyPass()
	p.deliverEvents()
	return nil
}

func (p *Pod) restoreClients(saved *journal.Records) error {
	for _, key := range slices.Sorted(maps.Keys(saved[journal.Session])) {
		var record session.Record
		c, owner := codec.Reader(saved[journal.Session][key]), cep.Owner(key)
		record.Walk(&c)
		fits := record.Dialect != podproto.Queued || p.queued.Check(&record) == nil
		if c.Err() != nil || !record.Dialect.IsKnown() || !fits || owner <= p.lastOwner || p.byToken[record.Token] != nil {
			return fmt.Errorf("client %d is damaged", key)
		}
		p.lastOwner = owner
		p.markAbsent(p.addClient(owner, record))
	}
	return nil
}

func (p *Pod) restoreEndpoints(saved *journal.Records) error {
	endpoints := make([]cep.Saved, 0, len(saved[journal.Endpoint]))
	for slot, record := range saved[journal.Endpoint] {
		endpoints = append(endpoints, cep.Saved{Slot: cep.Slot(slot), Record: record})
	}
	// In order, cep fills its memory from one end, and restores alike every time.
	slices.SortFunc(endpoints, func(a, b cep.Saved) int { return int(a.Slot) - int(b.Slot) })
	if err := p.cm.Restore(endpoints); err != nil {
		return err
	}
	// An earlier release's journal does not say whose it is. What was on none of this
	// pod's attachments may be a deleted pod's, and must not show.
	p.cm.Ready.Ended = slices.DeleteFunc(p.cm.Ready.Ended, func(s cep.Snapshot) bool { return p.scope(s.Port) == nil })
	if p.publishedIDs != nil {
		p.publishAllIDs()
	}
	return nil
}

// resumeClosing goes on with the clients that the last agent had closed, and not yet emptied.
func (p *Pod) resumeClosing() {
	owners := slices.Concat(p.ids.Channels(), p.cm.Owners())
	slices.Sort(owners)
	for _, owner := range slices.Compact(owners) {
		p.lastOwner = max(p.lastOwner, owner)
		if p.clients[owner] == nil {
			p.startClosing(&client{owner: owner})
		}
	}
}
