// Package subnet finds the InfiniBand ports that an interface's policy allows. Policy speaks of IP
// addresses, and a QP of LIDs and GIDs. The gate cannot ask while a program waits, so they are found beforehand:
// the GID by ARP, and the LID from the subnet administrator.
package subnet

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Config connects a Directory to its interface.
type Config struct {
	NS  *netns.NS
	Log *zap.Logger
	// Administrator gives the interface's, or nil while it has none.
	Administrator func(context.Context) *gsi.SA
	// Changed is called when Entries has, and must not wait.
	Changed func()
	// Known are those of the last agent.
	Known []Entry
}

// Directory follows one interface's peers, on goroutines of its own. It is safe for concurrent use.
type Directory struct {
	cfg     Config
	peers   peerTable
	cancel  context.CancelFunc
	running sync.WaitGroup
	// wake has a value while there is work.
	wake chan struct{}

	mu sync.Mutex
	// task is nil once the goroutine has taken it.
	task *task
	// isDoubted means that a program has named a peer that is not known.
	isDoubted bool
	status    Status
}

// task is what Follow asks for.
type task struct {
	link *gsi.Link
	open []netip.Prefix
	// done are closed after the first search.
	done []chan struct{}
}

// Status is what the last search says of itself.
type Status struct {
	// IsComplete means that a peer which was not found is not there, or not allowed. Else we could not ask.
	IsComplete bool
	// IsCut means that policy allows more addresses than are asked for.
	IsCut bool
}

// New starts to work at the first Follow.
func New(cfg Config) *Directory {
	d := &Directory{cfg: cfg, wake: make(chan struct{}, 1)}
	d.peers.init(cfg.Known, time.Now())
	var ctx context.Context
	ctx, d.cancel = context.WithCancel(context.Background())
	s := &searcher{Directory: d}
	d.running.Go(func() { s.run(ctx) })
	return d
}

// Follow takes new rules and their open ranges. It drops at once the peers that those deny.
// The channel is closed when those that they newly allow have been searched for.
func (d *Directory) Follow(rules *access.Rules, open []netip.Prefix) <-chan struct{} {
	d.peers.setRule(rules.AllowsPeer)
	done := make(chan struct{})
	d.mu.Lock()
	defer d.mu.Unlock()
	next := &task{link: rules.Link, open: open, done: []chan struct{}{done}}
	if d.task != nil {
		next.done = append(next.done, d.task.done...)
	}
	d.task = next
	d.signal()
	return done
}

func (d *Directory) signal() {
	select {
	case d.wake <- struct{}{}:
	default:
	}
}

// Doubt says that a program has named a peer which is not known. That may be new, or have a new LID.
func (d *Directory) Doubt() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.isDoubted = true
	d.signal()
}

// Stranger finds the denied peer at a destination, if that has been heard from. For a LID alone it asks the administrator.
func (d *Directory) Stranger(ctx context.Context, link *gsi.Link, to access.Destination) (peer access.Peer, found bool) {
	if !to.GID.IsZero() {
		return d.peers.stranger(to.GID)
	}
	sa := d.cfg.Administrator(ctx)
	if sa == nil || len(link.Addresses) == 0 || to.LID == 0 || ctx.Err() != nil {
		return peer, false
	}
	record, err := sa.PathFor(ctx, mad.PathRequest{SGID: link.Addresses[0].GID, DLID: to.LID, PKey: link.Granted})
	if err != nil {
		return peer, false
	}
	return d.peers.stranger(record.DGID)
}

// Entries has the allowed peers that have been found.
func (d *Directory) Entries() []Entry { return d.peers.entries() }

// Status is that of the last search.
func (d *Directory) Status() Status {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.status
}

// Close waits for the goroutines.
func (d *Directory) Close() {
	d.cancel()
	d.running.Wait()
}
