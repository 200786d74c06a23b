package kube

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/ldpreload"
)

const pollInterval = 2 * time.Second

// devicePlugin offers one pool to the kubelet.
type devicePlugin struct {
	api.UnimplementedDevicePluginServer
	*Services
	resource string
}

// socketDir is under the kubelet's root, if that is a mount of the usual one. A kubelet with
// another root keeps its device plugins in the usual place all the same.
func (d *devicePlugin) socketDir() string {
	underRoot := filepath.Join(d.cfg.kubeletDir, "device-plugins")
	if _, err := os.Stat(filepath.Join(underRoot, "kubelet.sock")); err == nil {
		return underRoot
	}
	if _, err := os.Stat(api.KubeletSocket); err == nil {
		return api.DevicePluginPath
	}
	return underRoot
}

// serve returns when the kubelet restarts, which it shows by deleting our socket.
func (d *devicePlugin) serve(ctx context.Context) error {
	dir, resource := d.socketDir(), d.resource
	endpoint := fmt.Sprintf("rdma-cm-%08x.sock", crc32.ChecksumIEEE([]byte(resource)))
	path := filepath.Join(dir, endpoint)
	_ = os.Remove(path)
	l, err := net.Listen("unix", path)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	api.RegisterDevicePluginServer(server, d)
	go func() { _ = server.Serve(l) }()
	defer server.Stop()

	kubelet, err := dial(filepath.Join(dir, "kubelet.sock"))
	if err != nil {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, 30*time.Second)
	_, err = api.NewRegistrationClient(kubelet).Register(limited, &api.RegisterRequest{Version: api.Version, Endpoint: endpoint, ResourceName: resource, Options: pluginOptions()})
	cancel()
	_ = kubelet.Close()
	if err != nil {
		return fmt.Errorf("registering with the kubelet: %w", err)
	}
	d.log.Info("registered with the kubelet", zap.String("resource", resource))
	d.health.set(devicePluginPart(resource), nil)
	for tick := time.Tick(pollInterval); err == nil; _, err = os.Stat(path) {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
	}
	return errors.New("the kubelet has restarted")
}

func pluginOptions() *api.DevicePluginOptions {
	return &api.DevicePluginOptions{PreStartRequired: true, GetPreferredAllocationAvailable: true}
}

func (*devicePlugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return pluginOptions(), nil
}

func (d *devicePlugin) ListAndWatch(_ *api.Empty, stream grpc.ServerStreamingServer[api.ListAndWatchResponse]) error {
	var last []pools.VF
	for tick, first := time.Tick(pollInterval), true; ; first = false {
		if devices := d.vfsOf(stream.Context(), d.resource); first || !slices.Equal(devices, last) {
			last = devices
			if err := stream.Send(listing(devices)); err != nil {
				return err
			}
		}
		select {
		case <-stream.Context().Done():
			return nil
		case <-tick:
		}
	}
}

func listing(devices []pools.VF) *api.ListAndWatchResponse {
	var r api.ListAndWatchResponse
	for _, dev := range devices {
		entry := &api.Device{ID: dev.ID, Health: api.Unhealthy}
		if dev.Withheld == "" {
			entry.Health = api.Healthy
		}
		if dev.NUMANode >= 0 {
			entry.Topology = &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: int64(dev.NUMANode)}}}
		}
		r.Devices = append(r.Devices, entry)
	}
	return &r
}

func (d *devicePlugin) GetPreferredAllocation(_ context.Context, r *api.PreferredAllocationRequest) (*api.PreferredAllocationResponse, error) {
	var response api.PreferredAllocationResponse
	vfs := d.lastVFs()
	for _, container := range r.GetContainerRequests() {
		ids := pools.Spread(vfs, container.GetAvailableDeviceIDs(), container.GetMustIncludeDeviceIDs(), int(container.GetAllocationSize()))
		response.ContainerResponses = append(response.ContainerResponses, &api.ContainerPreferredAllocationResponse{DeviceIDs: ids})
	}
	return &response, nil
}

// PreStartContainer comes after the pod's ADDs, and before each container. After a reboot it comes
// without an Allocate, since the kubelet remembers those, and the CDI folder is empty.
func (d *devicePlugin) PreStartContainer(ctx context.Context, r *api.PreStartContainerRequest) (*api.PreStartContainerResponse, error) {
	served := d.served()
	if d.cfg.requireInjection {
		if err := d.checkContainer(ctx, r.GetDevicesIds(), served); err != nil {
			return nil, err
		}
	}
	for _, id := range r.GetDevicesIds() {
		if err := d.refreshSpec(ctx, id, served); err != nil {
			return nil, err
		}
	}
	return &api.PreStartContainerResponse{}, nil
}

// Allocate names CDI devices and no device files: ADD comes later, and may make the RDMA device anew.
func (d *devicePlugin) Allocate(_ context.Context, r *api.AllocateRequest) (*api.AllocateResponse, error) {
	var response api.AllocateResponse
	for _, container := range r.GetContainerRequests() {
		var one api.ContainerAllocateResponse
		for _, id := range container.GetDevicesIds() {
			// This also drops the last pod's device file, which may be another's by now.
			if err := d.writeVFSpec(id, ""); err != nil {
				return nil, err
			}
			one.CdiDevices = append(one.CdiDevices, &api.CDIDevice{Name: cdiDevice(vfKind, id)})
		}
		// The SR-IOV device plugin sets this, and programs look for it.
		variable := "PCIDEVICE_" + strings.ToUpper(strings.NewReplacer(".", "_", "/", "_", "-", "_").Replace(d.resource))
		one.Envs = map[string]string{variable: strings.Join(container.GetDevicesIds(), ",")}
		// musl knows no other way. Unlike a CDI spec's variable, this one gives way to the pod's own.
		one.Envs[ldpreload.Variable] = PreloadPath
		response.ContainerResponses = append(response.ContainerResponses, &one)
	}
	return &response, nil
}
