// Package controller runs beside a node's agent, and has the credentials that the agent must not.
// It turns Kubernetes objects into calls on the node socket, and back. It reads no byte from a pod
// or from the wire, changes no device, and is in no connection's path.
package controller

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"runtime/debug"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/blocks"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra/published"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/events"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/netpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/unused"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

type options struct {
	node, socket, kubeconfig, kubeletDir string
	dra, networkPolicy                   bool
	// blockNamespace has the Leases of the nodes' address blocks. If it is empty, none is given out.
	blockNamespace string
}

// NewCommand is the program.
func NewCommand(version string) *cobra.Command {
	var o options
	cmd := &cobra.Command{Use: "rdma-cm-plugin-controller", Version: version, Args: cobra.NoArgs, SilenceErrors: true, SilenceUsage: true,
		Short: "Serve DRA claims, MultiNetworkPolicy and address blocks for one node",
		RunE:  func(cmd *cobra.Command, _ []string) error { return o.run(cmd.Context()) }}
	f := cmd.Flags()
	f.StringVar(&o.node, "node", "", "this node's name in Kubernetes")
	f.StringVar(&o.socket, "socket", nodeapi.DefaultSocket, "the agent's node socket")
	cmd.PersistentFlags().StringVar(&o.kubeconfig, "kubeconfig", "", "a kubeconfig file; without one, the pod's service account")
	f.StringVar(&o.kubeletDir, "kubelet-dir", "/var/lib/kubelet", "the kubelet's root, at the path that it has on the host")
	f.BoolVar(&o.dra, "dra", false, "be the DRA driver "+published.DriverName)
	f.BoolVar(&o.networkPolicy, "network-policy", false, "send the agent its MultiNetworkPolicies, and make Events of its pods' failures")
	f.StringVar(&o.blockNamespace, "node-blocks", "",
		"give the CNI plugin this node's address blocks, kept as Leases in this `namespace`")
	cmd.AddCommand(o.checkUnusedCommand())
	return cmd
}

func (o *options) checkUnusedCommand() *cobra.Command {
	var release unused.Release
	cmd := &cobra.Command{Use: "check-unused", Args: cobra.NoArgs,
		Short: "Fail while any agent of a Helm release has pods; helm uninstall runs this"}
	cmd.Flags().StringVar(&release.Name, "release", "rdma-cm-plugin", "the release's name")
	cmd.Flags().StringVar(&release.Namespace, "namespace", "kube-system", "the release's namespace")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		config, err := o.restConfig()
		if err != nil {
			return err
		}
		client, err := kubernetes.NewForConfig(config)
		if err != nil {
			return err
		}
		return unused.Check(cmd.Context(), client, release)
	}
	return cmd
}

// part is one that runs until ctx ends, and tells doctor how it is.
type part interface {
	Run(context.Context) error
	Findings() nodeapi.Findings
}

func (o *options) run(ctx context.Context) error {
	switch {
	case o.node == "":
		return errors.New("--node is missing: give this node's name")
	case !o.dra && !o.networkPolicy && o.blockNamespace == "":
		return errors.New("there is nothing to do: give --dra, --network-policy or --node-blocks")
	}
	log := slog.New(slog.NewJSONHandler(text.JSONWriter{To: os.Stderr}, nil))
	slog.SetDefault(log)
	klog.SetSlogLogger(log)
	// It runs on every node, where memory is dearer than the little processor time that this costs.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(25)
	}
	parts, err := o.newParts(ctx)
	if err != nil {
		return err
	}
	running, ctx := errgroup.WithContext(ctx)
	for _, p := range parts {
		running.Go(func() error { return p.Run(ctx) })
	}
	report(ctx, nodeapi.Client(o.socket), parts)
	return running.Wait()
}

func (o *options) restConfig() (*rest.Config, error) {
	if o.kubeconfig == "" {
		return rest.InClusterConfig()
	}
	return clientcmd.BuildConfigFromFlags("", o.kubeconfig)
}

func (o *options) newParts(ctx context.Context) (parts []part, err error) {
	config, err := o.restConfig()
	if err != nil {
		return nil, err
	}
	// A node's worth of pods may start at once, each with a few calls.
	config.QPS, config.Burst = 50, 100
	binary := rest.CopyConfig(config)
	binary.ContentType = runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(binary)
	if err != nil {
		return nil, err
	}
	agent := nodeapi.Client(o.socket)
	if o.dra {
		parts = append(parts, dra.New(dra.Config{Node: o.node, KubeletDir: o.kubeletDir, Client: client, Agent: agent}))
	}
	if o.networkPolicy {
		recorder := events.NewRecorder(ctx, o.node, client.CoreV1())
		policies, err := netpolicy.New(netpolicy.Config{Node: o.node, WithClaims: o.dra,
			REST: config, Client: client, Agent: agent, Events: recorder})
		if err != nil {
			return nil, err
		}
		parts = append(parts, policies, events.New(recorder, agent))
	}
	if o.blockNamespace != "" {
		parts = append(parts, blocks.New(blocks.Config{Node: o.node, Namespace: o.blockNamespace,
			Socket: string(agent.BlockServer()), Client: client}))
	}
	return parts, nil
}

// report keeps the agent's doctor informed, until ctx ends.
func report(ctx context.Context, agent nodeapi.Client, parts []part) {
	const interval = 2 * time.Second
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		var found nodeapi.Findings
		for _, p := range parts {
			found = append(found, p.Findings()...)
		}
		_, _ = nodeapi.Put[struct{}](ctx, agent, "findings/controller", found) // without an agent there is nobody to tell
	}, interval)
}
