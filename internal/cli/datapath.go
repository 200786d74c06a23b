package cli

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// These commands are about all of a pod's traffic, whether or not a CM has set it up.

func qpsCommand() *cobra.Command {
	cmd := inspect("qps", "List queue pairs, with or without a CM", cobra.NoArgs, []string{"pkey", "state", "peer"}, func(ctx context.Context, in *inspection, _ []string) error {
		defer in.noteDEVX(ctx)
		return list(ctx, in, http.MethodGet, "qps", view.QPHeader, oneRow(view.QPRow))
	})
	cmd.Flags().Lookup("state").Usage = view.QPStateHelp
	cmd.Flags().Lookup("peer").Usage += "; that is known only where a CM has connected the QP"
	return cmd
}

func topCommand() *cobra.Command {
	var top view.Top
	cmd := inspect("top", "Show pods by throughput, errors and new connections, live", cobra.NoArgs, []string{"pkey"}, func(ctx context.Context, in *inspection, _ []string) error {
		query := in.query()
		query.Set("interval", top.Interval.String())
		return top.Run(ctx, in.out, in.output, func(out io.Writer) error {
			rates, err := nodeapi.Get[[]nodeapi.Rate](ctx, in.agent(), "top", query)
			if err != nil {
				return err
			}
			slices.SortFunc(rates, func(a, b nodeapi.Rate) int { return top.Compare(&a, &b) })
			return show(ctx, in, out, rates, view.RateHeader, oneRow(view.RateRow))
		})
	})
	top.AddFlags(cmd.Flags())
	return cmd
}

func envCommand() *cobra.Command {
	cmd := inspect("env", "Print shell exports that point NCCL, UCX and NVSHMEM at a pod's devices", cobra.NoArgs, []string{"pkey"}, func(ctx context.Context, in *inspection, _ []string) error {
		all, err := nodeapi.Get[[]nodeapi.Env](ctx, in.agent(), "env", in.query())
		switch {
		case err != nil:
			return err
		case in.output == "json":
			return view.PrintJSON(in.out, all)
		case len(all) != 1:
			return fmt.Errorf("exports are for one pod, and %d match: run this in the pod, or name it with --pod", len(all))
		}
		for _, note := range all[0].Notes {
			fmt.Fprintln(in.notes, "#", text.Safe(note))
		}
		var exports strings.Builder
		for _, v := range all[0].Variables {
			fmt.Fprintf(&exports, "export %s=%s\n", v.Name, shellQuote(v.Value))
		}
		_, err = io.WriteString(in.out, exports.String())
		return err
	})
	cmd.Example = `  eval "$(rdma-cm-plugin env)"`
	return cmd
}

func shellQuote(s string) string { return "'" + strings.ReplaceAll(text.Safe(s), "'", `'\''`) + "'" }
