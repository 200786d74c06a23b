package kernelcm

import (
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

const (
	// eventsPerRound is how many events are read before waiting Ops get their turn.
	eventsPerRound = 64
	// maxDestroying bounds the threads that wait for the kernel to let go of IDs.
	maxDestroying = 16
)

// DriverConfig connects a Driver to its pod. Both functions may block.
type DriverConfig struct {
	// Report takes news. The driver does nothing until it returns, so a pod that
	// is slow to take requests leaves them in the kernel's backlog.
	Report func([]Report)
	// PeerGID finds the GID behind an IPoIB address.
	PeerGID func(local, remote netip.Addr) (mad.GID, error)
}

// Driver runs one pod's Ops, in order, and reads its events. It is safe for concurrent use.
type Driver struct {
	// wake is an eventfd that says that the queue has changed.
	wake int
	done chan struct{}

	mu    sync.Mutex
	queue []Op
	// closing is set by Close; wake is closed once done is.
	closing bool
}

// NewDriver opens the kernel's CM for a pod. The namespace must stay open until Close returns.
func NewDriver(ns *netns.NS, cfg DriverConfig) (*Driver, error) {
	d := &Driver{done: make(chan struct{})}
	w := &worker{DriverConfig: cfg, files: map[Keeper]*keptFile{}, byDescriptor: map[file]*keptFile{}, entries: map[Key]*entry{}}
	w.destroying.SetLimit(maxDestroying)
	started := make(chan error, 1)
	go func() {
		defer close(d.done)
		// An ID belongs to the namespace of the thread that makes it.
		started <- ns.Do(func() error {
			defer w.close()
			if err := w.open(d); err != nil {
				return err
			}
			started <- nil
			w.run(d)
			return nil
		})
	}()
	if err := <-started; err != nil {
		return nil, fmt.Errorf("starting on the kernel's CM: %w", err)
	}
	return d, nil
}

// Submit queues Ops, and does not wait.
func (d *Driver) Submit(ops []Op) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closing {
		return
	}
	if len(d.queue) == 0 {
		d.signal()
	}
	d.queue = append(d.queue, ops...)
}

// Queued counts the Ops that have not begun.
func (d *Driver) Queued() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.queue)
}

// Close runs what is queued, and closes the files. IDs that a keeper holds live on.
func (d *Driver) Close() {
	d.mu.Lock()
	d.closing = true
	d.signal()
	d.mu.Unlock()
	<-d.done
	_ = unix.Close(d.wake)
}

func (d *Driver) signal() { _, _ = unix.Write(d.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

// take leaves wake readable while Ops remain.
func (d *Driver) take() (ops []Op, last bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	count := min(len(d.queue), eventsPerRound)
	ops, d.queue = d.queue[:count], d.queue[count:]
	if len(d.queue) > 0 {
		return ops, false
	}
	d.queue = nil
	if count > 0 {
		var counter [8]byte
		_, _ = unix.Read(d.wake, counter[:])
	}
	return ops, d.closing
}

func (w *worker) open(d *Driver) (err error) {
	w.epoll, w.discarded = -1, -1
	w.discarded, err = openFile()
	if err != nil {
		return err
	}
	w.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	d.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return err
	}
	err = w.watch(unix.EPOLL_CTL_ADD, d.wake)
	if err != nil {
		_ = unix.Close(d.wake)
	}
	return err
}

func (w *worker) close() {
	for _, f := range w.files {
		f.close()
	}
	_ = w.destroying.Wait() // none of them fails
	w.discarded.close()
	_ = unix.Close(w.epoll)
}

func (w *worker) run(d *Driver) {
	for {
		ops, last := d.take()
		for i := range ops {
			w.execute(&ops[i])
		}
		w.flush()
		if last {
			return
		}
		w.readEvents(eventsPerRound, true)
		w.flush()
	}
}

func (w *worker) flush() {
	if len(w.reports) > 0 {
		w.Report(w.reports)
		w.reports = nil
	}
}
