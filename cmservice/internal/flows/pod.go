package flows

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// A new flow is stored at the next Store.Save, and a flow's new count after saveCountsAfter.
const saveCountsAfter = time.Minute

// Pod has the flows of a pod that is being served. It is safe for concurrent use.
type Pod struct {
	store    *Store
	name     string
	identity nodeapi.Identity
	// size is that of table, for whoever must not wait.
	size atomic.Int64
	// loading reads what earlier agents have stored. It waits until that is needed, so that a restart does not.
	loading sync.Once

	// saving is held while the file is written. It comes before mu. isFailing means that the last attempt has failed.
	saving    sync.Mutex
	isFailing bool

	mu    sync.Mutex
	table table
	// due is when to store the table, and zero while the file has all of it.
	due time.Time
	// totals counts the QPs that this agent has been told of.
	totals map[nodeapi.Verdict]uint64
}

// Add takes the flows of new QPs. It does no I/O.
func (p *Pod) Add(flows []nodeapi.Flow) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range flows {
		p.add(&flows[i])
	}
}

// add takes mu held.
func (p *Pod) add(f *nodeapi.Flow) {
	p.totals[f.Verdict] += f.QPs
	if p.table.add(*f) {
		p.due = time.Now()
	} else if p.due.IsZero() {
		p.due = time.Now().Add(saveCountsAfter)
	}
	p.size.Store(int64(len(p.table.byKey)))
}

// AddExisting takes the flows of QPs that exist, and may have been counted. It returns the part of them that had not.
func (p *Pod) AddExisting(flows []nodeapi.Flow) (added []nodeapi.Flow) {
	existing := newTable()
	for _, f := range flows {
		existing.add(f)
	}
	p.load()
	p.mu.Lock()
	defer p.mu.Unlock()
	// Such a QP may have been counted under an earlier policy, or before its peer's pod was known.
	counted := map[nodeapi.FlowKey]uint64{}
	for _, f := range p.table.byKey {
		if f.HasPassed() {
			counted[keyWithoutPolicy(*f)] += f.QPs
		}
	}
	for _, f := range existing.list(anyFlow) {
		f.QPs -= min(f.QPs, counted[keyWithoutPolicy(f)])
		if f.QPs > 0 {
			p.add(&f)
			added = append(added, f)
		}
	}
	return added
}

func keyWithoutPolicy(f nodeapi.Flow) nodeapi.FlowKey {
	f.Verdict, f.PeerPod = "", ""
	return f.Key()
}

func anyFlow(*nodeapi.Flow) bool { return true }

// List copies those that match, in no order.
func (p *Pod) List(match func(*nodeapi.Flow) bool) []nodeapi.Flow {
	p.load()
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.table.list(match)
}

// Totals counts QPs by verdict, since the agent began to serve the pod.
func (p *Pod) Totals() map[nodeapi.Verdict]uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	totals := maps.Clone(p.totals)
	totals[nodeapi.Lost] += p.table.dropped
	return totals
}

// Footprint estimates the bytes that they take. It does not wait.
func (p *Pod) Footprint() int { return int(p.size.Load()) * flowBytes }

// Halve gives memory back, by dropping the older half.
func (p *Pod) Halve() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.table.dropOldest(len(p.table.byKey)/2, lostToMemory, func(f *nodeapi.Flow) bool { return f.Verdict != nodeapi.Lost })
	// A map keeps the room that it once needed.
	p.table.byKey = maps.Collect(maps.All(p.table.byKey))
	p.size.Store(int64(len(p.table.byKey)))
	p.due = time.Now()
}

func (p *Pod) load() {
	p.loading.Do(func() {
		if p.store.retention == 0 {
			return
		}
		stored, err := readFile(p.store.path(p.name), func(nodeapi.Identity) bool { return true })
		p.mu.Lock()
		defer p.mu.Unlock()
		latest := p.table.labels
		for _, f := range stored {
			p.table.add(f)
		}
		if latest != nil {
			p.table.labels = latest
		}
		p.size.Store(int64(len(p.table.byKey)))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			p.add(new(unreadable(p.identity, time.Now(), err)))
		}
	})
}

// save stores the table if that is due before a time.
func (p *Pod) save(before time.Time) {
	p.saving.Lock()
	defer p.saving.Unlock()
	p.mu.Lock()
	isDue := !p.due.IsZero() && !p.due.After(before)
	if isDue {
		p.due = time.Time{}
	}
	p.mu.Unlock()
	if !isDue || p.store.retention == 0 {
		return
	}

	err := writeFile(p.store.path(p.name), p.identity, p.List(anyFlow))
	if err != nil && !p.isFailing {
		p.store.log.Warn("cannot store the pod's flows; a restart would forget them", zap.Stringer("pod", p.identity), zap.Error(err))
	}
	p.isFailing = err != nil
	if p.isFailing {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.due = time.Now()
	}
}

// Close stores the flows, and starts their retention.
func (p *Pod) Close() {
	p.save(time.Now().Add(saveCountsAfter))
	_ = os.Chtimes(p.store.path(p.name), time.Time{}, time.Now()) // a pod without flows has no file
	p.store.mu.Lock()
	defer p.store.mu.Unlock()
	if p.store.open[p.name] == p {
		delete(p.store.open, p.name)
	}
}
