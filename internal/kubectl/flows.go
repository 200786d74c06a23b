package kubectl

import (
	"context"
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

type flow struct {
	Node string `json:"node"`
	nodeapi.Flow
	// PeerIP is the address by which policy knows the peer. It is absent for a LID whose pod was not found.
	PeerIP netip.Addr `json:"peerIP,omitzero"`
	// PeerInferred means that PeerPod is the pod that has the peer's address now.
	PeerInferred bool `json:"peerInferred,omitempty"`
}

var flowFilters = map[string]string{"pkey": view.PKeyHelp, "peer": view.PeerHelp, "since": view.SinceHelp}

func flowRow(f *flow) view.Row { return with(view.Row{f.Node}, view.FlowRow(&f.Flow)...) }

func flowRows(f *flow) []view.Row { return []view.Row{flowRow(f)} }

var flowHeader = with(view.Row{"NODE"}, view.FlowHeader...)

func (o *options) flowsCommand() *cobra.Command {
	var denied, watch bool
	run := func(ctx context.Context, s *session, filters []string) error {
		if denied {
			filters = append(filters, "--denied")
		}
		if watch {
			return s.watchFlows(ctx, filters)
		}
		all, err := s.gatherFlows(ctx, filters)
		if err != nil {
			return err
		}
		if denied {
			all.whenEmpty = "no flow was denied"
		}
		return all.print(s, flowHeader, flowRows)
	}
	cmd := o.build(command{use: "flows [POD...]", short: view.FlowsHelp, withGone: true, filters: flowFilters, run: run})
	cmd.Flags().BoolVar(&denied, "denied", false, view.DeniedHelp)
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, view.WatchFlowsHelp)
	return cmd
}

func keepFlow(t *target, f *nodeapi.Flow) (flow, bool) {
	// What a node has lost may be any pod's.
	return flow{Node: t.node, Flow: *f}, f.Pod == "" || t.wants(f.Identity)
}

// gatherFlows has them in order, and their peers named.
func (s *session) gatherFlows(ctx context.Context, flags []string) (*report[flow], error) {
	all, err := gather(ctx, s, append([]string{"flows"}, flags...), keepFlow)
	if err != nil {
		return nil, err
	}
	s.nameFlowPeers(ctx, all.Items)
	slices.SortFunc(all.Items, func(a, b flow) int { return a.Compare(&b.Flow) })
	return all, ctx.Err()
}
