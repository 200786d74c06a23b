// Package cli is the command line: it parses, calls and prints. What it prints
// of a pod's or a peer's goes through text.Safe.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/demo"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// exitStatus ends the program without another message.
type exitStatus int

func (s exitStatus) Error() string { return "exit status " + strconv.Itoa(int(s)) }

// Main runs the command line, and returns the exit status.
func Main(version string) int {
	root := &cobra.Command{Use: "rdma-cm-plugin", Version: version, SilenceErrors: true, SilenceUsage: true,
		Short: "RDMA for Kubernetes pods: a CNI plugin, and an agent that is their connection manager"}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	for _, group := range []struct {
		title    string
		commands []*cobra.Command
	}{
		{"On a node:", []*cobra.Command{agentCommand(version), doctorCommand(), policyCommand(), installCommand(), hookCommand(), demoCommand()}},
		{"Inside a pod:", []*cobra.Command{listenCommand(), pingCommand(), benchCommand(), runCommand()}},
		{"Inspection, of all pods on a node and of itself inside a pod:", []*cobra.Command{podsCommand(), listenersCommand(), connsCommand(),
			describeCommand(), whyCommand(), statsCommand(), captureCommand(), disconnectCommand()}},
	} {
		root.AddGroup(&cobra.Group{ID: group.title, Title: group.title})
		for _, c := range group.commands {
			c.GroupID = group.title
			root.AddCommand(c)
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	err := root.ExecuteContext(ctx)
	if status, ok := errors.AsType[exitStatus](err); ok || err == nil {
		return int(status)
	}
	for line := range strings.Lines("rdma-cm-plugin: " + err.Error()) {
		fmt.Fprintln(os.Stderr, text.Safe(strings.TrimSuffix(line, "\n")))
	}
	return 1
}

func demoCommand() *cobra.Command {
	var capture string
	cmd := &cobra.Command{Use: "demo", Short: "Connect pods across two nodes made of namespaces; needs no RDMA hardware", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if inside, status, err := testnet.Sandbox(); !inside {
				return cmp.Or(err, error(exitStatus(status)))
			}
			signal.Ignore(syscall.SIGPIPE) // a closed pipe must not skip the clean-up
			return demo.Run(cmd.Context(), cmd.OutOrStdout(), capture)
		}}
	cmd.Flags().StringVarP(&capture, "write", "w", "", "save the messages as a pcapng `file`")
	return cmd
}

// table prints aligned columns. It aligns a screenful at a time, so that a long listing streams.
type table struct {
	w    *tabwriter.Writer
	rows int
}

func newTable(out io.Writer, header ...string) *table {
	t := &table{w: tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	if len(header) > 0 {
		t.row(header...)
	}
	return t
}

func (t *table) row(cells ...string) {
	for i, c := range cells {
		cells[i] = text.Safe(cmp.Or(c, "-"))
	}
	fmt.Fprintln(t.w, strings.Join(cells, "\t"))
	t.rows++
	if t.rows%1000 == 0 {
		_ = t.flush() // the last flush reports a broken output
	}
}

func (t *table) flush() error { return t.w.Flush() }
