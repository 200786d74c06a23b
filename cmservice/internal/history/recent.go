package history

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// recentEndings is how many a pod remembers, of those in order and again of failures.
const recentEndings = 64

// ending is a connection that is over, or a failure that had none.
type ending struct {
	snapshot cep.Snapshot
	side     Side
	// failure has only its Time, Count and PeerPod, if there was a connection.
	failure nodeapi.Failure
}

// recent keeps the last endings.
type recent struct {
	entries []ending
	// next is the oldest, once entries is full.
	next int
}

func (r *recent) add() *ending {
	if len(r.entries) < recentEndings {
		r.entries = append(r.entries, ending{})
	}
	e := &r.entries[r.next]
	*e = ending{}
	r.next = (r.next + 1) % recentEndings
	return e
}

func (r *recent) last() *ending {
	if len(r.entries) == 0 {
		return &ending{}
	}
	return &r.entries[(r.next+len(r.entries)-1)%len(r.entries)]
}
