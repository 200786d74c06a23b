package cmservice

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
)

// errStopping ends work that the loop will no longer do.
var errStopping = errors.New("the agent is stopping")

// loop waits for descriptors and for functions that other goroutines post.
type loop struct {
	ctx    context.Context
	cancel context.CancelFunc
	// now is CLOCK_MONOTONIC, which the journal can carry across a restart.
	now     cep.Time
	origin  cep.Time
	started time.Time
	turns   uint64

	epoll, wake int
	handlers    map[int32]func()
	events      [128]unix.EpollEvent
	busyUntil   cep.Time
	background  sync.WaitGroup

	mu     sync.Mutex
	posted []func()
	closed bool
}

func newLoop() (l *loop, err error) {
	var clock unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &clock); err != nil {
		return nil, err
	}
	l = &loop{handlers: map[int32]func(){}, now: cep.Time(clock.Nano()), origin: cep.Time(clock.Nano()), started: time.Now()}
	if l.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, err
	}
	if l.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		_ = unix.Close(l.epoll)
		return nil, err
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	return l, l.watch(l.wake, l.runPosted)
}

func (l *loop) close() {
	l.background.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	_, _ = unix.Close(l.wake), unix.Close(l.epoll)
}

func (l *loop) wallClock(t cep.Time) time.Time { return l.started.Add(time.Duration(t - l.origin)) }

// watch calls ready whenever fd is readable. ready must bear a false alarm.
func (l *loop) watch(fd int, ready func()) error {
	err := unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)})
	if err == nil {
		l.handlers[int32(fd)] = ready
	}
	return err
}

// interest changes what a watched descriptor is watched for.
func (l *loop) interest(fd int, events uint32) {
	_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_MOD, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
}

func (l *loop) unwatch(fd int) {
	_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, fd, nil)
	delete(l.handlers, int32(fd))
}

// discard stops watching a descriptor, and closes it.
func (l *loop) discard(fd *int) {
	if *fd >= 0 {
		l.unwatch(*fd)
		_ = unix.Close(*fd)
		*fd = -1
	}
}

// post has the loop run f. Any goroutine may call it.
func (l *loop) post(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.posted = append(l.posted, f); len(l.posted) == 1 && !l.closed {
		_, _ = unix.Write(l.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0})
	}
}

func (l *loop) runPosted() {
	var count [8]byte
	l.mu.Lock()
	_, _ = unix.Read(l.wake, count[:])
	posted := l.posted
	l.posted = nil
	l.mu.Unlock()
	for _, f := range posted {
		f()
	}
}

// do is post, and waits for f.
func (l *loop) do(f func() error) error {
	done := make(chan error, 1)
	l.post(func() { done <- f() })
	select {
	case err := <-done:
		return err
	case <-l.ctx.Done():
		return errStopping
	}
}

func (l *loop) after(d time.Duration, f func()) { time.AfterFunc(d, func() { l.post(f) }) }

func (l *loop) every(d time.Duration, f func()) {
	l.after(d, func() {
		f()
		l.every(d, f)
	})
}

// offload runs work on another goroutine, and what it returns on the loop.
func (l *loop) offload(work func() (then func())) { l.background.Go(func() { l.post(work()) }) }

// turn waits until something is ready or the deadline comes, and handles it.
func (l *loop) turn(deadline cep.Time) error {
	timeout := -1
	if deadline != cep.Never {
		timeout = int(min(max(deadline-l.now+999_999, 0)/1e6, math.MaxInt32))
	}
	n, err := l.wait(timeout)
	if err != nil && !errors.Is(err, unix.EINTR) {
		return fmt.Errorf("epoll: %w", err)
	}
	if l.now = l.origin + cep.Time(time.Since(l.started)); n > 0 {
		l.busyUntil = l.now + linger*cep.Time(time.Millisecond)
	}
	l.turns++
	for _, ev := range l.events[:max(n, 0)] {
		if ready := l.handlers[ev.Fd]; ready != nil {
			ready()
		}
	}
	return nil
}

// linger is in milliseconds.
const linger = 50

// wait keeps its processor for a short while after work, since more usually
// follows. Handing it to Go's scheduler and back costs two thread wake-ups, and
// dozens more of the runtime's monitor. The collector's signal ends the wait.
func (l *loop) wait(timeout int) (int, error) {
	if l.now >= l.busyUntil || !severalProcessors() {
		return unix.EpollWait(l.epoll, l.events[:], timeout)
	}
	if timeout < 0 || timeout > linger {
		timeout = linger
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(l.epoll), uintptr(unsafe.Pointer(&l.events)), uintptr(len(l.events)), uintptr(timeout), 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

var severalProcessors = sync.OnceValue(func() bool { return runtime.GOMAXPROCS(0) > 1 })
