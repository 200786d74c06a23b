package ucma

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// reserving has three IDs, and ports that are reserved like the first's.
func reserving() (*loopback, *Reservation) {
	l := newLoopback()
	for range 3 {
		l.errnoOf(harness.CreateID())
	}
	l.errnoOf(harness.BindID(1, netip.AddrPortFrom(own, 0)))
	return l, l.Reserve(1, nil)
}

func (l *loopback) errnoOf(written []byte) unix.Errno {
	var r Result
	l.Execute(1, 0, written, &r)
	return r.Errno
}

func (l *loopback) queueBind(id uint32, port uint16) {
	l.ExecuteQueued(&Queued{Channel: 1, Written: harness.BindID(id, netip.AddrPortFrom(own, 0)), Port: port}, &Result{})
}

func listenOn(id uint32) []byte { return harness.Command(uint32(ucmabi.Listen), 8, 0, map[int]uint32{0: id}) }

// A request can overtake the queued bind, and then the listen.
func TestReservedPortIsExpectedUntilItsListener(t *testing.T) {
	l, r := reserving()
	used, unused := mad.SpaceTCP.Service(r.ports[0]), mad.SpaceTCP.Service(r.ports[1])
	harness.Equal(t, "expected before the bind", l.ExpectsListener(used), true)
	harness.Equal(t, "another's bind", l.errnoOf(harness.BindID(3, netip.AddrPortFrom(own, r.ports[1]))), unix.EADDRINUSE)
	l.queueBind(2, r.ports[0])
	l.Unreserve(r)
	harness.Equal(t, "expected after it", [2]bool{l.ExpectsListener(used), l.ExpectsListener(unused)}, [2]bool{true, false})
	harness.Equal(t, "the listen", l.errnoOf(listenOn(2)), 0)
	harness.Equal(t, "whether it listens there", l.cm.HasListener(used), true)
	harness.Equal(t, "the ports in use", l.binder.ports.Count(), 2)
}

// After a restart the ring can have a bind whose reservation is forgotten.
func TestQueuedBindKeepsItsPortWithoutAReservation(t *testing.T) {
	l, r := reserving()
	l.Unreserve(r)
	l.queueBind(2, r.ports[0])
	harness.Equal(t, "its port", l.ids.find(2).src.port, r.ports[0])
}

func TestQueuedBindToALostAddressCannotListen(t *testing.T) {
	l, r := reserving()
	l.devices = nil
	l.queueBind(2, r.ports[0])
	harness.Equal(t, "the events", l.Queued(1), 1)
	harness.Equal(t, "the listen", l.errnoOf(listenOn(2)), unix.ENXIO)
}

func TestReservationsGrowWithUseAndLeaveRoom(t *testing.T) {
	l, r := reserving()
	for _, want := range []int{32, 64, mostReserved, mostReserved} {
		r.used = len(r.ports)
		r = l.Reserve(1, r)
		harness.Equal(t, "the ports reserved", len(r.ports), want)
	}
	for len(l.Reserve(1, nil).ports) > 0 {
	}
	harness.Equal(t, "the ports in use when none is reserved any more", l.binder.ports.Count(), crowded)
}
