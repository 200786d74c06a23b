package pod

import (
	"iter"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
)

// Snapshot gives every record again, in batches that are valid until the next. Take
// each between turns; together with those turns' records they are the pod's state.
func (p *Pod) Snapshot() iter.Seq[*journal.Batch] {
	return func(yield func(*journal.Batch) bool) {
		var batch journal.Batch
		turns := &p.turn.ready.Records
		saved := 0
		pause := func() bool {
			saved++
			if saved%p.cfg.Slice != 0 {
				return true
			}
			p.turn.records = turns
			goOn := yield(&batch)
			batch.Reset()
			p.turn.records = &batch
			return goOn
		}
		p.turn.records = &batch
		complete := p.saveAll(pause)
		p.turn.records = turns
		if complete {
			yield(&batch)
		}
	}
}

// saveAll bears any change to the pod while pause runs, and stops if that returns false.
func (p *Pod) saveAll(pause func() bool) bool {
	for _, s := range p.scopes.all {
		p.scopes.save(s)
	}
	p.queued.SaveAll()
	for _, c := range p.clients.byOwner {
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
	return p.ids.SaveAll(pause) && p.carrier.SaveAll(pause)
}
