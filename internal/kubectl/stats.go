package kubectl

import (
	"context"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

type stats struct {
	Node string `json:"node"`
	nodeapi.Stats
}

func (o *options) statsCommand() *cobra.Command {
	var clearing bool
	run := func(ctx context.Context, s *session, filters []string) error {
		if clearing {
			s.plan.targets = onePodEach(s.plan.targets)
			filters = append(filters, "--clear")
		}
		all, err := gather(ctx, s, append([]string{"stats"}, filters...), func(t *target, v *nodeapi.Stats) (stats, bool) {
			return stats{t.node, *v}, t.wants(v.Identity)
		})
		if err != nil {
			return err
		}
		return all.print(s, with(view.Row{"NODE"}, view.StatsHeader...), func(v *stats) (rows []view.Row) {
			for _, row := range view.StatsRows(&v.Stats) {
				rows = append(rows, with(view.Row{v.Node}, row...))
			}
			return rows
		})
	}
	cmd := o.build(command{use: "stats [POD...]", short: view.StatsHelp, filters: map[string]string{"pkey": view.PKeyHelp}, run: run})
	cmd.Flags().BoolVar(&clearing, "clear", false, view.ClearHelp)
	return cmd
}

// onePodEach is for a command that changes something. An agent that is asked about several pods answers for more than those.
func onePodEach(targets []*target) (narrow []*target) {
	for _, t := range targets {
		if t.inPod || len(t.only) <= 1 {
			narrow = append(narrow, t)
			continue
		}
		for _, name := range slices.Sorted(maps.Keys(t.only)) {
			narrow = append(narrow, narrowed(t, "", map[string]bool{name: true}))
		}
	}
	return narrow
}
