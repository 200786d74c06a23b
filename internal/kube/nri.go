package kube

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/jobenv"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// injector adjusts the containers of pods that have an attachment. It gives them the preload
// library where another device plugin hands out the VFs, and if asked, NCCL's and UCX's settings.
type injector struct{ *Services }

func (s *Services) serveNRI(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	plugin, err := stub.New(injector{s}, stub.WithPluginName("rdma-cm-plugin"), stub.WithPluginIdx("50"),
		stub.WithSocketPath(s.cfg.nriSocket), stub.WithOnClose(cancel))
	if err != nil {
		return err
	}
	if err := plugin.Start(ctx); err != nil {
		return err
	}
	s.log.Info("registered with the runtime over NRI")
	<-ctx.Done()
	plugin.Stop()
	return errors.New("the runtime has closed the connection")
}

func (i injector) CreateContainer(ctx context.Context, pod *api.PodSandbox, container *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	records, _ := i.store.All() // a damaged record of another pod must not stop this one
	records = slices.DeleteFunc(records, func(r *record.Record) bool { return r.ContainerID != pod.GetId() || !r.Served })
	if len(records) == 0 {
		return nil, nil, nil
	}
	var adjustment api.ContainerAdjustment
	if !slices.ContainsFunc(container.GetMounts(), func(m *api.Mount) bool { return m.GetDestination() == containerDir }) {
		i.addLibrary(&adjustment, container)
	}
	if i.cfg.injectEnv {
		env, err := i.envOf(ctx, records)
		// An error would stop a container that may well do without.
		if err != nil || len(env.Notes) > 0 {
			i.log.Warn("a container starts without some of NCCL's and UCX's settings", zap.String("pod", records[0].Owner()), zap.Strings("notes", env.Notes), zap.Error(err))
		}
		for _, v := range jobenv.Missing(env.Variables, container.GetEnv()) {
			adjustment.AddEnv(v.Name, v.Value)
		}
	}
	return &adjustment, nil, nil
}

func (i injector) addLibrary(adjustment *api.ContainerAdjustment, container *api.Container) {
	adjustment.AddMount(&api.Mount{Source: i.cfg.libDir, Destination: containerDir, Type: "bind", Options: mountOptions})
	hook := i.cfg.hookArgs()
	adjustment.AddHooks(&api.Hooks{CreateContainer: []*api.Hook{{Path: hook[0], Args: hook}}})
	preload := PreloadPath
	for _, variable := range container.GetEnv() {
		if own, ok := strings.CutPrefix(variable, "LD_PRELOAD="); ok && own != "" {
			preload = PreloadPath + ":" + own
		}
	}
	adjustment.AddEnv("LD_PRELOAD", preload)
}

func (i injector) envOf(ctx context.Context, records []*record.Record) (nodeapi.Env, error) {
	// The runtime drops a plugin that takes two seconds.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	var pod nodeapi.Pod
	for _, r := range records {
		scope, err := i.agent.Attachment(ctx, r.Key)
		if err != nil {
			return nodeapi.Env{}, err
		}
		pod.Scopes = append(pod.Scopes, scope)
	}
	return jobenv.For(&pod), nil
}
