package kubectl

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// maxParallel keeps one user from taking a good part of an API server's streams.
const maxParallel = 256

// options are the flags that every command has.
type options struct {
	loading   *clientcmd.ClientConfigLoadingRules
	overrides clientcmd.ConfigOverrides

	allNamespaces, namePeers             bool
	labels, node, agentNamespace, output string
	parallel                             int
	timeout                              time.Duration
}

func (o *options) addFlags(f *pflag.FlagSet) {
	f.SortFlags = false
	f.BoolVarP(&o.allNamespaces, "all-namespaces", "A", false, "the pods of every namespace")
	f.StringVarP(&o.labels, "selector", "l", "", "only pods with these labels, such as job-name=train")
	f.StringVar(&o.node, "node", "", "only the pods on this node")
	f.StringVarP(&o.output, "output", "o", "table", "table or json")
	f.BoolVar(&o.namePeers, "name-peers", true, "ask other nodes which pods the peers are, and for their side of a failure")
	f.IntVar(&o.parallel, "parallel", 32, fmt.Sprintf("how many nodes to ask at once, 1 to %d", maxParallel))
	f.DurationVar(&o.timeout, "timeout", 15*time.Second, "how long to wait for each node")
	f.StringVar(&o.agentNamespace, "agent-namespace", "", "where the chart is installed (default: look in every namespace)")
	f.StringVar(&o.loading.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "", "the kubeconfig file")
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	clientcmd.BindOverrideFlags(&o.overrides, f, names)
}

func (o *options) check(pods []string) error {
	switch {
	case o.parallel < 1 || o.parallel > maxParallel:
		return fmt.Errorf("--parallel is %d: the allowed range is 1 to %d", o.parallel, maxParallel)
	case o.timeout <= 0:
		return errors.New("--timeout must be more than 0")
	case len(pods) > 0 && (o.labels != "" || o.allNamespaces):
		return errors.New("name pods, or give --selector or --all-namespaces, but not both")
	}
	return view.CheckFormat(o.output)
}

// session is one run of a command.
type session struct {
	asker
	plan      plan
	selection selection
	namePeers bool
	format    string
	out       io.Writer
	// silent has the nodes that have failed to answer, and are not asked again.
	silent map[string]bool
}

// parsePods takes NAME, pod/NAME as kubectl does, and NAMESPACE/NAME as the tables have it.
func parsePods(arguments []string, namespace string) (names []string, _ string, err error) {
	namespaces := map[string]bool{}
	for _, argument := range arguments {
		prefix, name, found := strings.Cut(argument, "/")
		switch {
		case !found:
			prefix, name = namespace, argument
		case prefix == "pod" || prefix == "pods" || prefix == "po":
			prefix = namespace
		}
		if prefix == "" || name == "" || strings.Contains(name, "/") {
			return nil, "", fmt.Errorf("%q is not a pod: write NAME or NAMESPACE/NAME", argument)
		}
		namespaces[prefix] = true
		names = append(names, name)
	}
	if len(namespaces) > 1 {
		return nil, "", errors.New("the pods must be in one namespace; for several, use --all-namespaces and --selector")
	}
	for only := range namespaces {
		namespace = only
	}
	slices.Sort(names)
	return slices.Compact(names), namespace, nil
}

// start finds out whom to ask. withGone is as in selection.
func (o *options) start(cmd *cobra.Command, pods []string, withGone bool) (*session, error) {
	if err := o.check(pods); err != nil {
		return nil, err
	}
	kubeconfig := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(o.loading, &o.overrides)
	config, err := kubeconfig.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("no cluster is configured: set KUBECONFIG, or give --kubeconfig")
	} else if err != nil {
		return nil, err
	}
	namespace, _, err := kubeconfig.Namespace()
	if err != nil {
		return nil, err
	}
	s := &session{asker: asker{parallel: o.parallel, timeout: o.timeout, notes: cmd.ErrOrStderr()},
		selection: selection{labels: o.labels, node: o.node, withGone: withGone},
		namePeers: o.namePeers, format: o.output, out: cmd.OutOrStdout(), silent: map[string]bool{}}
	s.selection.names, s.selection.namespace, err = parsePods(pods, namespace)
	if err != nil {
		return nil, err
	}
	if o.allNamespaces {
		s.selection.namespace = ""
	}
	s.cluster, err = newCluster(config)
	if err != nil {
		return nil, err
	}
	s.plan, err = s.cluster.makePlan(cmd.Context(), &s.selection, o.agentNamespace)
	return s, err
}

func (s *session) note(format string, args ...any) {
	fmt.Fprintln(s.notes, text.Safe(fmt.Sprintf(format, args...)))
}

// command is one of the plugin's, whose arguments are pods.
type command struct {
	use, short string
	// withGone is as in selection.
	withGone bool
	// filters are the flags that are passed on to the agents, with their help.
	filters map[string]string
	run     func(ctx context.Context, s *session, filters []string) error
}

func (o *options) build(c command) *cobra.Command {
	cmd := &cobra.Command{Use: c.use, Short: c.short}
	for name, help := range c.filters {
		cmd.Flags().String(name, "", help)
	}
	cmd.RunE = func(cmd *cobra.Command, pods []string) error {
		var filters []string
		for _, name := range slices.Sorted(maps.Keys(c.filters)) {
			if flag := cmd.Flags().Lookup(name); flag.Changed {
				filters = append(filters, "--"+name+"="+flag.Value.String())
			}
		}
		s, err := o.start(cmd, pods, c.withGone)
		if err != nil {
			return err
		}
		return c.run(cmd.Context(), s, filters)
	}
	return cmd
}
