package kubectl

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

func (o *options) quarantineCommand() *cobra.Command {
	var release bool
	cmd := &cobra.Command{Use: "quarantine POD", Short: view.QuarantineHelp, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			s, err := o.start(cmd, args, false)
			if err != nil {
				return err
			}
			return s.quarantine(cmd.Context(), release)
		}}
	cmd.Flags().BoolVar(&release, "release", false, view.ReleaseHelp)
	return cmd
}

// quarantine takes a session for one pod, and so with one target.
func (s *session) quarantine(ctx context.Context, release bool) error {
	target := s.plan.targets[0]
	if target.inPod {
		return fmt.Errorf("only the pod's agent can begin or end a quarantine, and %w", errNoAccess)
	}
	args := []string{"quarantine"}
	if release {
		args = append(args, "--release")
	}
	s.timeout += nodeapi.QuarantineWait
	r := askOne[nodeapi.Quarantine](ctx, &s.asker, target, args)
	if r.err != nil {
		return errors.Join(ctx.Err(), fmt.Errorf("node %s: %w", target.node, r.err))
	}
	if s.format == "json" {
		return view.PrintJSON(s.out, r.answer)
	}
	return view.PrintQuarantine(s.out, &r.answer)
}
