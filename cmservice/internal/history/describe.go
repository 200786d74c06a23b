package history

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// DescribeLive is for an endpoint that still exists. It may have ended already, and be in time-wait.
// Then the ending has the story, and the endpoint the latest state and messages.
func (h *History) DescribeLive(snap *cep.Snapshot, side *Side) nodeapi.Description {
	e := h.endingOf(snap.Info.LocalID)
	if e == nil {
		return h.cfg.describe(snap, side)
	}
	d := h.cfg.describe(snap, &e.side)
	d.Outcome = h.cfg.explain(&e.snapshot, &e.side)
	return d
}

// DescribeEnded finds a connection that is gone, if that was lately.
func (h *History) DescribeEnded(id mad.CommID) (d nodeapi.Description, found bool) {
	e := h.endingOf(id)
	if e == nil {
		return d, false
	}
	return h.cfg.describeEnding(e), true
}

// endingOf is nil unless the connection has ended lately.
func (h *History) endingOf(id mad.CommID) *ending {
	for _, list := range [][]ending{h.failed.entries, h.closed.entries} {
		if i := slices.IndexFunc(list, func(e ending) bool { return e.snapshot.Info.LocalID == id }); i >= 0 {
			return &list[i]
		}
	}
	return nil
}

func (c *Config) describe(snap *cep.Snapshot, side *Side) nodeapi.Description {
	seen := c.sight(snap, side.IfName)
	d := nodeapi.Description{Conn: seen.Conn(), Attributes: seen.Info.Connection, RDMADevice: side.Device,
		WireMode: nodeapi.WireModeOf(snap.Version), Process: side.Process}
	for _, rung := range snap.Ladder() {
		d.Ladder = append(d.Ladder, nodeapi.Rung{Seconds: rung.After.Seconds(), Message: rung.Message.String(), Sent: rung.Sent, Count: rung.Count})
	}
	return d
}

func (c *Config) describeEnding(e *ending) nodeapi.Description {
	d := c.describe(&e.snapshot, &e.side)
	d.State, d.Outcome = cm.Idle, c.explain(&e.snapshot, &e.side)
	return d
}
