package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/url"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podmark"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// inspection has the flags that the inspection commands share.
type inspection struct {
	socket, output string
	filters        map[string]*string
	// notes takes what is said beside the answer.
	out, notes io.Writer
}

// findAgent prefers the pod's own socket, which exists only inside a pod.
func findAgent(socket string) nodeapi.Client {
	socket = cmp.Or(socket, os.Getenv("RDMA_CM_SOCKET"))
	if socket != "" {
		return nodeapi.Client(socket)
	}
	if podmark.IsSet() {
		return podproto.APISocket
	}
	// Before Linux 5.5 no pod has the mark.
	if c, err := net.Dial("unix", podproto.APISocket); err == nil {
		_ = c.Close()
		return podproto.APISocket
	}
	return nodeapi.DefaultSocket
}

func (in *inspection) agent() nodeapi.Client { return findAgent(in.socket) }

func (in *inspection) query() url.Values {
	q := url.Values{}
	for name, value := range in.filters {
		if *value != "" {
			q.Set(name, *value)
		}
	}
	return q
}

func inspect(use, short string, args cobra.PositionalArgs, filters []string, run func(context.Context, *inspection, []string) error) *cobra.Command {
	in := &inspection{filters: map[string]*string{}}
	cmd := &cobra.Command{Use: use, Short: short, Args: args, RunE: func(cmd *cobra.Command, args []string) error {
		if err := view.CheckFormat(in.output); err != nil {
			return err
		}
		in.out, in.notes = cmd.OutOrStdout(), cmd.ErrOrStderr()
		return run(cmd.Context(), in, args)
	}}
	f := cmd.Flags()
	f.StringVar(&in.socket, "socket", "", "the node socket's `path` (default: the pod's own socket, or "+nodeapi.DefaultSocket+")")
	f.StringVarP(&in.output, "output", "o", "table", "table or json")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"table", "json"}, cobra.ShellCompDirectiveNoFileComp))
	help := map[string]string{"pod": "only this pod", "namespace": "only this Kubernetes namespace", "pkey": view.PKeyHelp,
		"state": view.ConnStateHelp, "peer": view.PeerHelp,
		"since": view.SinceHelp}
	for _, name := range append([]string{"pod", "namespace"}, filters...) {
		in.filters[name] = f.StringP(name, map[string]string{"namespace": "n"}[name], "", help[name])
	}
	return cmd
}

// podQuery has the filters that select pods.
func (in *inspection) podQuery() url.Values {
	query := in.query()
	maps.DeleteFunc(query, func(name string, _ []string) bool { return name != "pod" && name != "namespace" && name != "pkey" })
	return query
}

// noteDEVX keeps a listing that cannot be whole from passing for one that is.
func (in *inspection) noteDEVX(ctx context.Context) {
	pods, _ := nodeapi.Get[[]nodeapi.Pod](ctx, in.agent(), "pods", in.podQuery()) // the listing reports a failure
	for _, p := range pods {
		if slices.ContainsFunc(p.Scopes, func(s nodeapi.Scope) bool { return s.DEVX }) {
			fmt.Fprintln(in.notes, view.DEVXNote)
			return
		}
	}
}

// noteIfNoPod keeps an empty table from passing for good news. It reports whether it has said anything.
func (in *inspection) noteIfNoPod(ctx context.Context) bool {
	query := in.podQuery()
	if len(query) == 0 {
		return false
	}
	pods, err := nodeapi.Get[[]nodeapi.Pod](ctx, in.agent(), "pods", query)
	if err != nil || len(pods) > 0 {
		return false
	}
	fmt.Fprintln(in.notes, text.Safe(view.NoPodMatches(query)))
	return true
}

func oneRow[T any](row func(*T) view.Row) func(*T) []view.Row {
	return func(v *T) []view.Row { return []view.Row{row(v)} }
}

// show prints an answer, as JSON or through rows.
func show[T any](ctx context.Context, in *inspection, out io.Writer, all []T, header view.Row, rows func(*T) []view.Row) error {
	if in.output == "json" {
		return view.PrintJSON(out, all)
	}
	if len(all) == 0 {
		in.noteIfNoPod(ctx)
	}
	return view.PrintTable(out, header, all, rows)
}

// list shows a route's whole answer.
func list[T any](ctx context.Context, in *inspection, method, route string, header view.Row, rows func(*T) []view.Row) error {
	all, err := nodeapi.Call[[]T](ctx, in.agent(), method, route, in.query(), nil)
	if err != nil {
		return err
	}
	return show(ctx, in, in.out, all, header, rows)
}

// watchRoute prints a route's elements as they come, until Ctrl-C.
func watchRoute[T any](ctx context.Context, in *inspection, route string, header view.Row, widths []int, row func(*T) view.Row) error {
	query := in.query()
	query.Set("watch", "true")
	var begin func()
	each := func(v *T) error { return view.PrintJSONLine(in.out, v) }
	if in.output == "table" {
		begin = func() {
			in.noteIfNoPod(ctx)
			_ = view.PrintFixed(in.out, widths, header) // the first row reports a broken output
		}
		each = func(v *T) error { return view.PrintFixed(in.out, widths, row(v)) }
	}
	err := nodeapi.Each(ctx, in.agent(), route, query, begin, each)
	switch {
	case ctx.Err() != nil:
		return nil //nolint:nilerr // Ctrl-C is how a watch ends
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("the watch ended: the agent stopped, or changes came faster than they were read")
	}
	return err
}
