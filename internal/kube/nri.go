package kube

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// injector gives the preload library to the containers of pods that have an
// attachment, where another device plugin hands out the VFs.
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

func (i injector) CreateContainer(_ context.Context, pod *api.PodSandbox, container *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	records, _ := i.store.All() // a damaged record of another pod must not stop this one
	if !slices.ContainsFunc(records, func(r *record.Record) bool { return r.ContainerID == pod.GetId() && r.Served }) ||
		slices.ContainsFunc(container.GetMounts(), func(m *api.Mount) bool { return m.GetDestination() == containerDir }) {
		return nil, nil, nil
	}
	var adjustment api.ContainerAdjustment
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
	return &adjustment, nil, nil
}
