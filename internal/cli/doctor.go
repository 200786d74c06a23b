package cli

import (
	"cmp"
	"context"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/doctor"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

func doctorCommand() *cobra.Command {
	var cniDir string
	cmd := inspect("doctor", "Check the node, or inside a pod its interfaces, and say how to fix what is wrong", cobra.NoArgs, nil,
		func(ctx context.Context, in *inspection, _ []string) error {
			findings := doctor.Examine(ctx, in.agent(), in.query(), cniDir)
			err := show(ctx, in, in.out, findings, nil, view.FindingRows)
			if err == nil && slices.ContainsFunc(findings, func(f nodeapi.Finding) bool { return f.Level == nodeapi.Fail }) {
				return exitStatus(1)
			}
			return err
		})
	cmd.Flags().StringVar(&cniDir, "cni-bin-dir", cmp.Or(os.Getenv("RDMA_CM_CNI_BIN_DIR"), "/opt/cni/bin"), "where the runtime looks for CNI plugins")
	return cmd
}
