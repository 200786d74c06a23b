package doctor

import (
	"context"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// gate tells before any policy needs it.
func (r *report) gate(ctx context.Context, agent nodeapi.Client) {
	g, err := nodeapi.Get[nodeapi.NodeGate](ctx, agent, "gate", nil)
	switch {
	case err != nil:
		r.Add(nodeapi.Fail, "gate", askAgain, "it could not be examined: %v", err)
	case g.Problem != "":
		r.Add(nodeapi.Warn, "gate", `put that right before you use a policy or a RoCE partition, or give those networks "allowCMOnly"`,
			"it cannot load, so no pod that a policy restricts can start, and flows lacks the QPs without a CM: %s", g.Problem)
	default:
		r.Add(nodeapi.OK, "gate", "", "policy holds for every program, also for those that use no connection manager")
	}
}

func (r *report) scopeGate(name string, g nodeapi.Gate) {
	switch {
	case g.State == nodeapi.GateFailing:
		r.Add(nodeapi.Fail, name, `put that right on the node, or make the pod anew on a network with "allowCMOnly"`,
			"a QP that policy denies is not refused, and is stopped only after up to a second: %s", g.Problem)
	case g.State == nodeapi.GateCMOnly:
		r.Add(nodeapi.Warn, name, "put that right on the node",
			"its policy holds only for programs that use a connection manager: %s", g.Problem)
	case g.Problem != "":
		r.Add(nodeapi.Warn, name, "change the policy", "%s", g.Problem)
	}
}
