package pod

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// turn is what all parts of the core share: the time, their timers, and the work that they leave for the caller.
type turn struct {
	now   cep.Time
	ready Ready
	// records is where Store puts them: Ready's batch, or that of a Snapshot while it runs.
	records *journal.Batch
	// timers has cep.Never for each that is not set.
	timers [numTimers]cep.Time
}

func newTurn() *turn {
	t := &turn{}
	t.records = &t.ready.Records
	for i := range t.timers {
		t.timers[i] = cep.Never
	}
	return t
}

// Store puts a record in the journal, or with nil deletes it.
func (t *turn) Store(kind journal.Kind, n uint64, record []byte) { t.records.Store(kind, n, record) }

// Signal makes a client's event socket readable.
func (t *turn) Signal(token podproto.Token) { t.ready.Signals = append(t.ready.Signals, token) }

// Release says that the core will not touch what a process has shared again.
func (t *turn) Release(shared *podqueue.Shared) { t.ready.Released = append(t.ready.Released, shared) }

// timer is one of the core's own. cep and the carrier keep theirs.
type timer int

const (
	absentTimer timer = iota
	closingTimer
	policyTimer
	drainTimer
	peerTimer
	shrinkTimer
	queueTimer
	buffersTimer
	reservationTimer

	numTimers
)

// slicePause lies between the slices of a long job, so that it leaves the pod's clients,
// and the node's processors, time for other work.
const slicePause = time.Millisecond

// arm sets a timer, unless it is set to fire sooner.
func (t *turn) arm(which timer, after time.Duration) {
	t.timers[which] = min(t.timers[which], t.now+cep.Time(after))
}

// emptied keeps a buffer for the next turn, unless a burst has made it large.
func emptied[T any](s []T) []T {
	if cap(s) > 512 {
		return nil
	}
	clear(s)
	return s[:0]
}
