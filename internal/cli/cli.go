// Package cli is the command line: it parses, calls and prints. What it prints
// of a pod's or a peer's goes through text.Safe.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/demo"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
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
		{"On a node:", []*cobra.Command{agentCommand(version), doctorCommand(), policyCommand(), quarantineCommand(), installCommand(), hookCommand(), claimHookCommand(), demoCommand()}},
		{"Inside a pod:", []*cobra.Command{listenCommand(), pingCommand(), envCommand(), benchCommand(), runCommand()}},
		{"Inspection, of all pods on a node and of itself inside a pod:", []*cobra.Command{podsCommand(), listenersCommand(), connsCommand(),
			qpsCommand(), flowsCommand(), describeCommand(), whyCommand(), statsCommand(), topCommand(), captureCommand(), disconnectCommand()}},
	} {
		root.AddGroup(&cobra.Group{ID: group.title, Title: group.title})
		for _, c := range group.commands {
			c.GroupID = group.title
			root.AddCommand(c)
		}
	}
	root.AddCommand(versionCommand(version))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	err := root.ExecuteContext(ctx)
	if status, ok := errors.AsType[exitStatus](err); ok || err == nil {
		return int(status)
	}
	view.PrintError(os.Stderr, "rdma-cm-plugin", err)
	return 1
}

func versionCommand(version string) *cobra.Command {
	return &cobra.Command{Use: "version", Short: "Print this program's version; doctor has the running agent's", Args: cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) { view.Version(cmd.OutOrStdout(), "rdma-cm-plugin", version) }}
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
