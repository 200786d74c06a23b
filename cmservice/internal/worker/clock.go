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

// Deadline is a time as Go's timers take it. They too go by the monotonic clock.
func (c Clock) Deadline(t cep.Time) time.Time { return c.started.Add(time.Duration(t - c.origin)) }

// Epoch is what the wall clock, as it is now set, would have read at time zero.
func (c Clock) Epoch() time.Time {
	now := time.Now()
	sinceZero := time.Duration(c.origin) + now.Sub(c.started)
	return now.Round(0).Add(-sinceZero)
}
