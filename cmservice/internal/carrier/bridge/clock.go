package bridge

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
)

// clock is the time that the inputs have brought, and when there next is work.
type clock struct{ now, due cep.Time }

func (c *clock) wakeAt(t cep.Time) { c.due = min(c.due, t) }

func (c *clock) after(d time.Duration) cep.Time { return c.now + cep.Time(d) }
