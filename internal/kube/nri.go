package kube

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/claims"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// The runtime drops a plugin that takes two seconds over an event. These two fit in that together.
const claimWait, agentWait = time.Second, 500 * time.Millisecond

// nriPlugin gives pods the VFs of their claims, and adjusts the containers of pods that have an attachment.
type nriPlugin struct{ *Services }

func (s *Services) serveNRI(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	plugin, err := stub.New(nriPlugin{s}, stub.WithPluginName("rdma-cm-plugin"), stub.WithPluginIdx("50"),
		stub.WithSocketPath(s.cfg.nriSocket), stub.WithOnClose(cancel))
	if err != nil {
		return err
	}
	if err := plugin.Start(ctx); err != nil {
		return err
	}
	s.log.Info("registered with the runtime over NRI")
	s.health.set(nriPart, nil)
	s.remakeMissed(ctx)
	plugin.Stop()
	return errors.New("the runtime has closed the connection")
}

// Synchronize finds the containers that were made while the agent was away.
func (n nriPlugin) Synchronize(_ context.Context, _ []*api.PodSandbox, containers []*api.Container) ([]*api.ContainerUpdate, error) {
	n.missed.replace(findMissed(containers, n.served()))
	return nil, nil
}

func sandboxOf(pod *api.PodSandbox) *claims.Sandbox {
	sandbox := &claims.Sandbox{ID: pod.GetId(), Pod: nodeapi.Identity{Pod: pod.GetName(), Namespace: pod.GetNamespace(), UID: pod.GetUid()}}
	for _, ns := range pod.GetLinux().GetNamespaces() {
		if ns.GetType() == "network" {
			sandbox.Netns = ns.GetPath()
		}
	}
	return sandbox
}

func (n nriPlugin) attachClaims(ctx context.Context, sandbox *claims.Sandbox) error {
	ctx, cancel := context.WithTimeout(ctx, claimWait)
	defer cancel()
	return n.claims.Attach(ctx, sandbox)
}

// RunPodSandbox starts on the pod's claims. An adapter can take longer than the runtime waits.
func (n nriPlugin) RunPodSandbox(ctx context.Context, pod *api.PodSandbox) error {
	_ = n.attachClaims(ctx, sandboxOf(pod)) // CreateContainer tries again, and says why not
	return nil
}

// StopPodSandbox comes while the pod still has its network, so that its peers can be told.
func (n nriPlugin) StopPodSandbox(ctx context.Context, pod *api.PodSandbox) error {
	ctx, cancel := context.WithTimeout(ctx, claimWait)
	defer cancel()
	n.claims.Detach(ctx, pod.GetId())
	return nil
}

// CreateContainer fails until the pod has the VFs of its claims. The kubelet then tries again, whatever the restart policy.
func (n nriPlugin) CreateContainer(ctx context.Context, pod *api.PodSandbox, container *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	sandbox := sandboxOf(pod)
	if err := n.attachClaims(ctx, sandbox); err != nil {
		return nil, nil, err
	}
	own := slices.DeleteFunc(n.served(), func(r *record.Record) bool { return r.ContainerID != sandbox.ID })
	if len(own) == 0 {
		return nil, nil, nil
	}
	n.missed.drop(containerKey{sandbox.ID, container.GetName()})
	ctx, cancel := context.WithTimeout(ctx, agentWait)
	defer cancel()
	adjuster := adjuster{Services: n.Services, container: container, log: n.log.With(zap.Stringer("pod", sandbox.Pod))}
	if err := adjuster.adjust(ctx, own, n.claims.HasClaims(sandbox)); err != nil {
		return nil, nil, err
	}
	return &adjuster.adjustment, nil, nil
}
