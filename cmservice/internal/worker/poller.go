package worker

import (
	"math"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// poller waits for one pod's descriptors. Only the pod's goroutine may use it, but for Mute and Wake.
type poller struct {
	epoll int
	// wake is an eventfd in the set.
	wake int
	// parking is a second epoll set, which Go's runtime watches so that an idle pod needs
	// no thread. It holds the first only while the pod waits there; otherwise every event
	// would wake one of the runtime's threads for nothing.
	parking    *os.File
	parkingRaw syscall.RawConn
	parkingFd  int

	handlers map[int32]func(events uint32)
	events   [64]unix.EpollEvent
	lastBusy time.Time
}

func newPoller() (p *poller, err error) {
	p = &poller{epoll: -1, wake: -1, handlers: map[int32]func(uint32){}}
	if err := p.open(); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *poller) open() (err error) {
	p.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	p.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return err
	}
	p.parkingFd, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	_ = unix.SetNonblock(p.parkingFd, true) // it cannot fail on a new descriptor
	p.parking = os.NewFile(uintptr(p.parkingFd), "epoll")
	p.parkingRaw, _ = p.parking.SyscallConn() // it fails only for a nil file
	if err := unix.EpollCtl(p.parkingFd, unix.EPOLL_CTL_ADD, p.epoll, &unix.EpollEvent{Events: unix.EPOLLONESHOT}); err != nil {
		return err
	}
	return p.Watch(p.wake, func() {
		var count [8]byte
		rawRead(p.wake, count[:])
	})
}

func (p *poller) close() {
	_ = p.parking.Close()
	_ = unix.Close(p.wake)
	_ = unix.Close(p.epoll)
}

// Watch calls ready whenever fd is readable. ready must bear a false alarm.
func (p *poller) Watch(fd int, ready func()) error {
	return p.watchFor(fd, unix.EPOLLIN, func(uint32) { ready() })
}

func (p *poller) watchFor(fd int, events uint32, ready func(events uint32)) error {
	err := unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
	if err == nil {
		p.handlers[int32(fd)] = ready
	}
	return err
}

// change sets what a descriptor is watched for. With no events a hang-up is reported
// once more at most, where it would otherwise be reported for ever.
func (p *poller) change(fd int, events uint32) {
	if events == 0 {
		events = unix.EPOLLONESHOT
	}
	_ = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_MOD, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)}) // it is in the set
}

// Mute takes a descriptor out of the set, if it is in it.
func (p *poller) Mute(fd int) { _ = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_DEL, fd, nil) }

// Unwatch forgets a descriptor.
func (p *poller) Unwatch(fd int) {
	p.Mute(fd)
	delete(p.handlers, int32(fd))
}

// Wake ends the present wait, or the next.
func (p *poller) Wake() { _, _ = unix.Write(p.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

// forever is the timeout of a wait that has none.
const forever = time.Duration(math.MaxInt64)

// A pod that has just had work keeps its processor for holdFor, since more usually follows.
// Handing it to Go's scheduler and back costs two thread wake-ups, and dozens more of the
// runtime's monitor. Only a quarter of the processors are held so, which leaves the rest for other pods.
const holdFor = 50 * time.Millisecond

var heldProcessors atomic.Int32

// wait returns what is ready, which can be nothing before the timeout.
func (p *poller) wait(timeout time.Duration) []unix.EpollEvent {
	var ready []unix.EpollEvent
	held := heldProcessors.Add(1)
	if timeout <= 0 || time.Since(p.lastBusy) < holdFor && held <= processors()/4 {
		ready = p.poll(min(max(timeout, 0), holdFor))
		heldProcessors.Add(-1)
	} else {
		heldProcessors.Add(-1)
		ready = p.park(timeout)
	}
	if len(ready) > 0 {
		p.lastBusy = time.Now()
	}
	return ready
}

// gather sleeps through whatever becomes ready, if the pod may keep its processor.
func (p *poller) gather(d time.Duration) {
	if d <= 0 {
		return
	}
	held := heldProcessors.Add(1)
	defer heldProcessors.Add(-1)
	if held <= processors()/4 {
		// The collector's signal ends it, which only makes for a smaller batch.
		pause := unix.NsecToTimespec(int64(d))
		_, _, _ = unix.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&pause)), 0, 0)
	}
}

var processors = sync.OnceValue(func() int32 { return int32(runtime.GOMAXPROCS(0)) })

// poll does not tell the scheduler. The collector's signal ends it.
func (p *poller) poll(timeout time.Duration) []unix.EpollEvent {
	milliseconds := (timeout + time.Millisecond - 1) / time.Millisecond
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll), uintptr(unsafe.Pointer(&p.events)), uintptr(len(p.events)), uintptr(milliseconds), 0, 0)
	if errno != 0 {
		return nil
	}
	return p.events[:n]
}

func (p *poller) park(timeout time.Duration) []unix.EpollEvent {
	// Waiting would let other goroutines go first, and there may be many.
	ready := p.poll(0)
	if len(ready) > 0 {
		return ready
	}
	return p.sleep(timeout)
}

// sleep waits in Go's scheduler, without a thread.
func (p *poller) sleep(timeout time.Duration) []unix.EpollEvent {
	var deadline time.Time
	if timeout != forever {
		deadline = time.Now().Add(timeout)
	}
	_ = p.parking.SetReadDeadline(deadline) // the file is open, and pollable
	armed := false
	_ = p.parkingRaw.Read(func(uintptr) (done bool) { // the only error is the deadline
		if armed {
			return true
		}
		armed = true
		_ = unix.EpollCtl(p.parkingFd, unix.EPOLL_CTL_MOD, p.epoll, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT})
		// The kernel does not announce an event from before the arming, if the last
		// sleep has left our set on the parking set's ready list.
		return len(p.poll(0)) > 0
	})
	_ = unix.EpollCtl(p.parkingFd, unix.EPOLL_CTL_MOD, p.epoll, &unix.EpollEvent{Events: unix.EPOLLONESHOT})
	return p.poll(0)
}

func (p *poller) dispatch(ready []unix.EpollEvent) {
	for _, ev := range ready {
		if handler := p.handlers[ev.Fd]; handler != nil {
			handler(ev.Events)
		}
	}
}
