package history

import (
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// SetupBounds are the upper bounds of a Histogram's buckets.
var SetupBounds = [...]time.Duration{100 * time.Microsecond, 300 * time.Microsecond, time.Millisecond, 3 * time.Millisecond,
	10 * time.Millisecond, 30 * time.Millisecond, 100 * time.Millisecond, 300 * time.Millisecond, time.Second, 10 * time.Second}

// Histogram counts set-up times.
type Histogram struct {
	// The last bucket has what is over every bound.
	Buckets [len(SetupBounds) + 1]uint64
	Sum     time.Duration
}

func (h *Histogram) observe(d time.Duration) {
	i, _ := slices.BinarySearch(SetupBounds[:], d)
	h.Buckets[i]++
	h.Sum += d
}

// Counts are of all that there has been, and not only of what is remembered.
type Counts struct {
	Setups Histogram
	// KernelSetups counts those of the set-ups that the kernel's CM carried.
	KernelSetups uint64
	Failures     map[nodeapi.Cause]uint64
}

func (c *Counts) addFailures(cause nodeapi.Cause, n uint64) {
	if c.Failures == nil {
		c.Failures = map[nodeapi.Cause]uint64{}
	}
	c.Failures[cause] += n
}

// Add adds other to c.
func (c *Counts) Add(other *Counts) {
	for i, n := range other.Setups.Buckets {
		c.Setups.Buckets[i] += n
	}
	c.Setups.Sum += other.Setups.Sum
	c.KernelSetups += other.KernelSetups
	for cause, n := range other.Failures {
		c.addFailures(cause, n)
	}
}
