package worker

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
)

// Clock is CLOCK_MONOTONIC, which the journal can carry across a restart.
type Clock struct {
	origin  cep.Time
	started time.Time
}

// NewClock reads the kernel's clock once. After that Go's own reading is cheaper.
func NewClock() (Clock, error) {
	var now unix.Timespec
	err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	return Clock{cep.Time(now.Nano()), time.Now()}, err
}

// Now is the present time.
func (c Clock) Now() cep.Time { return c.origin + cep.Time(time.Since(c.started)) }

// Wall is the wall clock's reading at a time.
func (c Clock) Wall(t cep.Time) time.Time { return c.started.Add(time.Duration(t - c.origin)) }
