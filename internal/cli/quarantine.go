package cli

import (
	"context"
	"errors"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

func quarantineCommand() *cobra.Command {
	var release bool
	cmd := inspect("quarantine --pod NAME", view.QuarantineHelp, cobra.NoArgs, nil, func(ctx context.Context, in *inspection, _ []string) error {
		if in.agent() == podproto.APISocket {
			return errors.New("only the node's operator can begin or end a quarantine; run this on the node, or use kubectl rdma quarantine")
		}
		method := http.MethodPut
		if release {
			method = http.MethodDelete
		}
		done, err := nodeapi.Call[nodeapi.Quarantine](ctx, in.agent(), method, "quarantine", in.query(), nil)
		if err != nil {
			return err
		}
		if in.output == "json" {
			return view.PrintJSON(in.out, done)
		}
		return view.PrintQuarantine(in.out, &done)
	})
	cmd.Flags().BoolVar(&release, "release", false, view.ReleaseHelp)
	_ = cmd.MarkFlagRequired("pod") // inspect has made that flag
	return cmd
}
