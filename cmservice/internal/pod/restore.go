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
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// Restore loads the last agent's records into a core that has its scopes and nothing
// else. After an error the core is of no more use.
func (p *Pod) Restore(now cep.Time, saved *journal.Records) error {
	p.setTime(now)
	for _, s := range p.scopes.all {
		p.scopes.save(s)
	}
	for port := range saved[journal.Scope] {
		if p.scopes.find(cep.PortID(port)) == nil {
			p.turn.Store(journal.Scope, port, nil)
		}
	}
	if err := p.queued.Restore(saved); err != nil {
		return err
	}
	if err := p.sessions.restoreClients(saved); err != nil {
		return err
	}
	if err := p.restoreEndpoints(saved); err != nil {
		return err
	}
	p.native.Restore(saved)
	for key := range saved[journal.RetiredReply] {
		p.turn.Store(journal.RetiredReply, key, nil)
	}
	if err := p.carrier.Restore(saved); err != nil {
		return err
	}
	if err := p.queued.RestoreIDs(saved); err != nil {
		return err
	}
	p.sessions.deliverEvents()
	p.ids.Relisten()
	p.sessions.resumeClosing()
	p.carrier.FollowAll()
	p.admissions.startPass()
	p.sessions.deliverEvents()
	return nil
}

func (ss *sessions) restoreClients(saved *journal.Records) error {
	for _, key := range slices.Sorted(maps.Keys(saved[journal.Session])) {
		var record session.Record
		c, owner := codec.Reader(saved[journal.Session][key]), cep.Owner(key)
		record.Walk(&c)
		fits := record.Dialect != podproto.Queued || ss.queued.Check(&record) == nil
		if c.Err() != nil || !record.Dialect.IsKnown() || !fits || owner <= ss.lastOwner || ss.clients.byToken[record.Token] != nil {
			return fmt.Errorf("client %d is damaged", key)
		}
		ss.lastOwner = owner
		ss.markAbsent(ss.addClient(owner, record))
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
	p.cm.Ready.Ended = slices.DeleteFunc(p.cm.Ready.Ended, func(s cep.Snapshot) bool { return p.scopes.find(s.Port) == nil })
	if p.published.isOn() {
		p.published.catchUp()
	}
	return nil
}

// resumeClosing goes on with the clients that the last agent had closed, and not yet emptied.
func (ss *sessions) resumeClosing() {
	owners := slices.Concat(ss.ids.Channels(), ss.cm.Owners())
	slices.Sort(owners)
	for _, owner := range slices.Compact(owners) {
		ss.lastOwner = max(ss.lastOwner, owner)
		if ss.clients.byOwner[owner] == nil {
			ss.startClosing(&client{owner: owner})
		}
	}
}

// MissingQueues lists, after Restore, the queues whose memory is to be taken back, by
// their tokens. Answer with Recovered before the next Ready.
func (p *Pod) MissingQueues() map[podproto.Token]podqueue.Missing { return p.queued.Missing() }

// Recovered is what a process had shared with the last agent.
type Recovered struct {
	Queue  podproto.Token
	Shared *podqueue.Shared
}

func (in Recovered) apply(p *Pod) { p.queued.Recover(in.Queue, in.Shared) }
