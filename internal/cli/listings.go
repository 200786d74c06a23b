package cli

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

func podsCommand() *cobra.Command {
	return inspect("pods", "List pods and their RDMA interfaces", cobra.NoArgs, []string{"pkey"}, func(ctx context.Context, in *inspection, _ []string) error {
		return list(ctx, in, http.MethodGet, "pods", view.PodHeader, view.PodRows)
	})
}

func listenersCommand() *cobra.Command {
	return inspect("listeners", view.ListenersHelp, cobra.NoArgs, []string{"pkey", "state"}, func(ctx context.Context, in *inspection, _ []string) error {
		return list(ctx, in, http.MethodGet, "listeners", view.ListenerHeader, oneRow(view.ListenerRow))
	})
}

func whyCommand() *cobra.Command {
	var watch bool
	cmd := inspect("why", "Explain the last failures, of connections and of the data path", cobra.NoArgs, []string{"pkey", "peer", "since"},
		func(ctx context.Context, in *inspection, _ []string) error {
			if watch {
				in.noteDEVX(ctx)
				return watchRoute(ctx, in, "why", view.FailureHeader, []int{8, 24, 21, 8, 6, 0}, view.FailureRow)
			}
			defer in.noteDEVX(ctx)
			all, err := nodeapi.Get[[]nodeapi.Failure](ctx, in.agent(), "why", in.query())
			if err != nil {
				return err
			}
			if len(all) == 0 && in.output == "table" && !in.noteIfNoPod(ctx) {
				defer fmt.Fprintln(in.notes, view.NoFailures)
			}
			if in.output == "json" {
				return view.PrintJSON(in.out, all)
			}
			return view.PrintTable(in.out, view.FailureHeader, all, oneRow(view.FailureRow))
		})
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "go on, with a line for each new failure; in JSON, an object on each line")
	return cmd
}

func statsCommand() *cobra.Command {
	var clearing bool
	cmd := inspect("stats", view.StatsHelp, cobra.NoArgs, []string{"pkey"}, func(ctx context.Context, in *inspection, _ []string) error {
		method := http.MethodGet
		if clearing {
			method = http.MethodDelete
		}
		return list(ctx, in, method, "stats", view.StatsHeader, view.StatsRows)
	})
	cmd.Flags().BoolVar(&clearing, "clear", false, view.ClearHelp)
	return cmd
}

func connsCommand() *cobra.Command {
	var watch bool
	cmd := inspect("conns", "List connections", cobra.NoArgs, []string{"pkey", "state", "peer"}, func(ctx context.Context, in *inspection, _ []string) error {
		if watch {
			return watchRoute(ctx, in, "conns", view.ConnHeader, []int{8, 24, 13, 6, 21, 21, 8, 10, 9, 0}, view.ConnRow)
		}
		// There can be a million, so they are printed as they come.
		out, printAll := bufio.NewWriterSize(in.out, 64<<10), printConnsTable
		if in.output == "json" {
			printAll = printConnsJSON
		}
		if err := printAll(ctx, in, out); err != nil {
			return err
		}
		return out.Flush()
	})
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "go on, with a line for each change; in JSON, an object on each line")
	return cmd
}

func printConnsTable(ctx context.Context, in *inspection, out io.Writer) error {
	t, empty := view.NewTable(out, view.ConnHeader...), true
	err := nodeapi.Each(ctx, in.agent(), "conns", in.query(), nil, func(c *nodeapi.Conn) error {
		t.Add(view.ConnRow(c)...)
		empty = false
		return nil
	})
	if err != nil {
		return err
	}
	if empty {
		in.noteIfNoPod(ctx)
	}
	return t.Flush()
}

func printConnsJSON(ctx context.Context, in *inspection, out io.Writer) error {
	separator := "\n"
	fmt.Fprint(out, "[")
	err := nodeapi.Each(ctx, in.agent(), "conns", in.query(), nil, func(c *nodeapi.Conn) error {
		b, err := json.Marshal(c)
		fmt.Fprintf(out, "%s%s", separator, text.EscapeJSON(b))
		separator = ",\n"
		return err
	})
	fmt.Fprint(out, "\n]\n")
	return err
}

func describeCommand() *cobra.Command {
	return inspect("describe ID", "Show a connection's attributes and messages, also after it has ended", cobra.ExactArgs(1), nil,
		func(ctx context.Context, in *inspection, args []string) error {
			d, err := nodeapi.Get[nodeapi.Description](ctx, in.agent(), "conns/"+url.PathEscape(args[0]), in.query())
			if err != nil {
				return err
			} else if in.output == "json" {
				return view.PrintJSON(in.out, d)
			}
			return view.PrintDescription(in.out, &d)
		})
}

func disconnectCommand() *cobra.Command {
	return inspect("disconnect ID", view.DisconnectHelp, cobra.ExactArgs(1), nil, func(ctx context.Context, in *inspection, args []string) error {
		d, err := nodeapi.Call[nodeapi.Description](ctx, in.agent(), http.MethodDelete, "conns/"+url.PathEscape(args[0]), in.query(), nil)
		if err != nil {
			return err
		} else if in.output == "json" {
			return view.PrintJSON(in.out, d)
		}
		return view.PrintDisconnection(in.out, &d)
	})
}
