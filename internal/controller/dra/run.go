package dra

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra/published"
)

// Run serves until ctx ends. The published devices stay, as the next driver is on its way.
func (d *Driver) Run(outer context.Context) error {
	ctx, stop := context.WithCancelCause(outer)
	defer stop(nil)
	d.stop = stop
	dataDir := filepath.Join(d.cfg.KubeletDir, "plugins", published.DriverName)
	if err := os.MkdirAll(dataDir, 0o750); err != nil {
		return err
	}
	helper, err := kubeletplugin.Start(ctx, d, kubeletplugin.DriverName(published.DriverName), kubeletplugin.NodeName(d.cfg.Node), kubeletplugin.KubeClient(d.cfg.Client),
		kubeletplugin.RegistrarDirectoryPath(filepath.Join(d.cfg.KubeletDir, "plugins_registry")), kubeletplugin.PluginDataDirectoryPath(dataDir),
		// One pod's slow DEL must not hold up the next pod.
		kubeletplugin.Serialize(false), kubeletplugin.HealthService(false))
	if err != nil {
		return fmt.Errorf("serving the kubelet: %w", err)
	}
	defer helper.Stop()
	d.helper.Store(helper)
	var running sync.WaitGroup
	running.Go(func() { d.publish(ctx, helper) })
	running.Go(func() { d.followClaims(ctx) })
	running.Wait()
	if outer.Err() != nil {
		return nil
	}
	return context.Cause(ctx)
}
