package cli

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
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
	return cmd
}

func flowsCommand() *cobra.Command {
	var watch, denied, labels bool
	cmd := inspect("flows", view.FlowsHelp, cobra.NoArgs, []string{"pkey", "peer", "since"}, func(ctx context.Context, in *inspection, _ []string) error {
		in.filters["denied"], in.filters["labels"] = new(strconv.FormatBool(denied)), new(strconv.FormatBool(labels))
		if watch {
			in.noteDEVX(ctx)
			return watchRoute(ctx, in, "flows", view.FlowHeader, view.FlowWidths, view.FlowRow)
		}
		defer in.noteDEVX(ctx)
		all, err := nodeapi.Get[[]nodeapi.Flow](ctx, in.agent(), "flows", in.query())
		if err != nil {
			return err
		}
		slices.SortFunc(all, func(a, b nodeapi.Flow) int { return a.Compare(&b) })
		return show(ctx, in, in.out, all, view.FlowHeader, oneRow(view.FlowRow))
	})
	cmd.Flags().BoolVar(&denied, "denied", false, view.DeniedHelp)
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, view.WatchFlowsHelp)
	cmd.Flags().BoolVar(&labels, "show-labels", false, "in JSON, add each pod's labels")
	return cmd
}

func topCommand() *cobra.Command {
	var top view.Top
	cmd := inspect("top", "Show pods by throughput, errors and new connections, live", cobra.NoArgs, []string{"pkey"}, func(ctx context.Context, in *inspection, _ []string) error {
		query := in.query()
		query.Set("interval", top.Interval.String())
		return top.Run(ctx, in.out, in.output, func(ctx context.Context, out io.Writer) error {
			rates, err := nodeapi.Get[[]nodeapi.Rate](ctx, in.agent(), "top", query)
			if err != nil {
				return err
			}
			slices.SortFunc(rates, func(a, b nodeapi.Rate) int { return top.Compare(&a, &b) })
			if in.output == "json" || len(rates) == 0 {
				return show(ctx, in, out, rates, view.RateHeader, oneRow(view.RateRow))
			}
			return view.PrintRates(out, nil, rates, func(r *nodeapi.Rate) (view.Row, *nodeapi.Rate) { return nil, r })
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
