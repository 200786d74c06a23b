// Package kubectl is the plugin kubectl rdma. It runs rdma-cm-plugin's inspection commands
// through the API server's exec, so the agents need no port and no credentials of their
// own, and RBAC and the cluster's audit log cover it. It builds on a laptop.
package kubectl

import (
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// NewCommand makes the plugin's command line.
func NewCommand(version string) *cobra.Command {
	root := &cobra.Command{Use: "kubectl-rdma", Version: version, SilenceErrors: true, SilenceUsage: true,
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl rdma"},
		Short:       "Inspect the RDMA of pods: those named, those of a selector, a namespace's, or with -A all",
		Example:     "  kubectl rdma top -A\n  kubectl rdma why -l job-name=train --since 10m\n  kubectl rdma flows --denied"}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	o := &options{loading: clientcmd.NewDefaultClientConfigLoadingRules()}
	o.addFlags(root.PersistentFlags())
	root.AddCommand(o.podsCommand(), o.listenersCommand(), o.connsCommand(), o.qpsCommand(), o.flowsCommand(), o.mapCommand(),
		o.whyCommand(), o.describeCommand(), o.doctorCommand(), o.statsCommand(), o.topCommand(), o.captureCommand(),
		o.disconnectCommand(), o.quarantineCommand(), o.policyCommand())
	root.AddCommand(&cobra.Command{Use: "version", Short: "Print this plugin's version; doctor has the agents'", Args: cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) { view.Version(cmd.OutOrStdout(), "kubectl-rdma", version) }})
	return root
}
