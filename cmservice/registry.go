package cmservice

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/api"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// registry says which worker has which pod. Its lock is never held while anything waits.
type registry struct {
	mu sync.Mutex
	// workers is oldest first.
	workers     []*worker.Worker
	attachments map[record.Key]served
	// changes follows attachments.
	changes nodeapi.Changes
	// visitors are told of each new pod.
	visitors map[*func(api.Pod)]bool
	// retired has the counts of pods that are gone.
	retired cep.Counters
}

// served is an attachment and its worker.
type served struct {
	worker     *worker.Worker
	attachment *record.Attachment
	// leaving means that the sweep has begun to detach it.
	leaving bool
}

func (r *registry) all() []*worker.Worker {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.workers)
}

func (r *registry) count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.workers)
}

// workerIn is nil if the namespace has none.
func (r *registry) workerIn(id netns.ID) *worker.Worker {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(r.workers, func(w *worker.Worker) bool { return w.NS().ID() == id }); i >= 0 {
		return r.workers[i]
	}
	return nil
}

// add returns the visitors that are to be told.
func (r *registry) add(w *worker.Worker) []*func(api.Pod) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.workers = append(r.workers, w)
	return slices.Collect(maps.Keys(r.visitors))
}

func (r *registry) remove(w *worker.Worker, counters *cep.Counters) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.workers = slices.DeleteFunc(r.workers, func(other *worker.Worker) bool { return other == w })
	maps.DeleteFunc(r.attachments, func(_ record.Key, s served) bool { return s.worker == w })
	r.changes.Note()
	r.retired.Add(counters)
}

// addVisitor keeps visit until ctx ends, and returns the workers that it has missed.
func (r *registry) addVisitor(ctx context.Context, visit func(api.Pod)) []*worker.Worker {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.visitors == nil {
		r.visitors = map[*func(api.Pod)]bool{}
	}
	r.visitors[&visit] = true
	context.AfterFunc(ctx, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.visitors, &visit)
	})
	return slices.Clone(r.workers)
}

// workerOf is nil for an attachment that is not served.
func (r *registry) workerOf(k record.Key) *worker.Worker { return r.servedOf(k).worker }

// servedOf is zero for one that is not.
func (r *registry) servedOf(k record.Key) served {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.attachments[k]
}

func (r *registry) addAttachment(at *record.Attachment, w *worker.Worker) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.attachments == nil {
		r.attachments = map[record.Key]served{}
	}
	r.attachments[at.Key] = served{worker: w, attachment: at}
	r.changes.Note()
}

// markLeaving reports whether the caller is the first to do so.
func (r *registry) markLeaving(k record.Key, w *worker.Worker) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.attachments[k]
	if s.worker != w || s.leaving {
		return false
	}
	s.leaving = true
	r.attachments[k] = s
	return true
}

// removeAttachment leaves alone one that has gone to another worker meanwhile.
func (r *registry) removeAttachment(k record.Key, w *worker.Worker) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.attachments[k].worker == w {
		delete(r.attachments, k)
		r.changes.Note()
	}
}

func (r *registry) allAttachments() map[record.Key]served {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.attachments)
}

func (r *registry) retiredCounters(reset bool) cep.Counters {
	r.mu.Lock()
	defer r.mu.Unlock()
	counters := r.retired
	if reset {
		r.retired = cep.Counters{}
	}
	return counters
}
