package gsi

import (
	"errors"
	"fmt"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

const (
	// A destination that took a write this recently has a neighbour entry.
	warmFor = 5 * time.Second
	// Limits of the slow path: destinations at once, and datagrams for each.
	maxLanes, maxLaneDepth = 64, 1024
)

type umadPort struct {
	fd                int
	standard, private uint32
	hasStandard       bool
	ethernet          bool
	pool              *Pool
	packet            umadPacket

	// mu guards what the lanes' goroutines share with the caller.
	mu      sync.Mutex
	warm    map[lane]time.Time
	lanes   map[lane][]*Datagram
	failed  int
	closed  bool
	running sync.WaitGroup
}

type lane struct {
	from uint8
	to   mad.GID
}

// OpenUmad registers for the CM class on a link's port: always under the
// private version, and under the standard one if wanted and if the kernel's
// ib_cm has not claimed it.
func OpenUmad(ns *netns.NS, link *Link, wantStandard bool, pool *Pool) (Port, error) {
	fd, err := openNode(ns, link.UmadNode)
	if err != nil {
		return nil, err
	}
	p := &umadPort{fd: fd, ethernet: link.Ethernet, pool: pool, warm: map[lane]time.Time{}, lanes: map[lane][]*Datagram{}}
	methods := []mad.Method{mad.MethodGet, mad.MethodSet, mad.MethodSend}
	if p.private, err = register(fd, mad.ClassCM, mad.VersionPrivate, methods...); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("registering for CM MADs on %s (does another agent serve it?): %w", link.Device, err)
	}
	if wantStandard {
		p.standard, err = register(fd, mad.ClassCM, mad.VersionStandard, methods...)
		p.hasStandard = err == nil
	}
	return p, nil
}

func (p *umadPort) Fd() int        { return p.fd }
func (p *umadPort) Standard() bool { return p.hasStandard }

// Close waits for a write in progress, which takes a second at most.
func (p *umadPort) Close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.running.Wait()
	_ = unix.Close(p.fd)
}

func (p *umadPort) Receive(batch []Datagram) (int, error) {
	for i := range batch {
		b := p.packet.bytes()
		n, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(p.fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)))
		switch errno {
		case 0:
			p.packet.unpack(&batch[i], int(n))
		case unix.EAGAIN, unix.EINTR:
			return i, nil
		default:
			return i, fmt.Errorf("reading MADs: %w", errno)
		}
	}
	return len(batch), nil
}

func (p *umadPort) pack(packet *umadPacket, d *Datagram) []byte {
	agent := p.private
	if d.MAD.Version() == mad.VersionStandard && p.hasStandard {
		agent = p.standard
	}
	packet.pack(agent, d)
	return packet.bytes()
}

// writeNow is for a write that will not block, and skips the scheduler's bookkeeping.
func (p *umadPort) writeNow(d *Datagram) error {
	b := p.pack(&p.packet, d)
	if _, _, errno := unix.RawSyscall(unix.SYS_WRITE, uintptr(p.fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b))); errno != 0 {
		return errno
	}
	return nil
}

// Send writes at once where that cannot block. On RoCE the kernel resolves the
// destination's MAC inside write, for up to a second, so a destination that is
// not known to answer gets a goroutine of its own. So does a MAD that the
// kernel refuses because an earlier one with its transaction ID is in flight.
func (p *umadPort) Send(batch []*Datagram) (failed int) {
	now := time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, d := range batch {
		to := lane{d.GIDIndex, d.RemoteGID}
		queue, busy := p.lanes[to]
		if !busy && (!p.ethernet || now.Sub(p.warm[to]) < warmFor) {
			err := p.writeNow(d)
			if p.note(to, err, now); !errors.Is(err, unix.EINVAL) {
				p.finish(d, err)
				continue
			}
		}
		if len(queue) >= maxLaneDepth || !busy && len(p.lanes) >= maxLanes {
			p.finish(d, unix.ENOBUFS)
			continue
		}
		if p.lanes[to] = append(queue, d); !busy {
			p.running.Go(func() { p.drain(to) })
		}
	}
	failed, p.failed = p.failed, 0
	return failed
}

func (p *umadPort) finish(d *Datagram, err error) {
	if p.pool.Put(d); err != nil {
		p.failed++
	}
}

func (p *umadPort) note(to lane, err error, now time.Time) {
	const maxWarm = 1 << 14
	if len(p.warm) >= maxWarm {
		clear(p.warm)
	}
	if err == nil && p.ethernet {
		p.warm[to] = now
	} else if !errors.Is(err, unix.EINVAL) {
		delete(p.warm, to)
	}
}

func (p *umadPort) drain(to lane) {
	var packet umadPacket
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.lanes[to]) > 0 && !p.closed {
		d := p.lanes[to][0]
		p.mu.Unlock()
		began := time.Now()
		b := p.pack(&packet, d)
		_, err := unix.Write(p.fd, b)
		// A write that failed slowly was a neighbour that did not answer.
		unreachable := err != nil && time.Since(began) > time.Second/2
		for pause := 100 * time.Microsecond; !unreachable && errors.Is(err, unix.EINVAL) && pause < time.Second/8; pause *= 2 {
			time.Sleep(pause)
			_, err = unix.Write(p.fd, b)
		}
		p.mu.Lock()
		p.lanes[to] = p.lanes[to][1:]
		p.note(to, err, time.Now())
		if p.finish(d, err); unreachable {
			break
		}
	}
	for _, d := range p.lanes[to] {
		p.finish(d, unix.EHOSTUNREACH)
	}
	delete(p.lanes, to)
}
