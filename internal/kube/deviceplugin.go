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

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/ldpreload"
)

const pollInterval = 2 * time.Second

// devicePlugin offers one pool to the kubelet.
type devicePlugin struct {
	api.UnimplementedDevicePluginServer
	*Services
	index int
}

// serve returns when the kubelet restarts, which it shows by deleting our socket.
func (d *devicePlugin) serve(ctx context.Context) error {
	dir, resource := filepath.Join(d.cfg.kubeletDir, "device-plugins"), d.pools[d.index].Name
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
	_, err = api.NewRegistrationClient(kubelet).Register(limited, &api.RegisterRequest{Version: api.Version, Endpoint: endpoint, ResourceName: resource})
	cancel()
	_ = kubelet.Close()
	if err != nil {
		return fmt.Errorf("registering with the kubelet: %w", err)
	}
	d.log.Info("registered with the kubelet", zap.String("resource", resource))
	for tick := time.Tick(pollInterval); err == nil; _, err = os.Stat(path) {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
	}
	return errors.New("the kubelet has restarted")
}

func (*devicePlugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{}, nil
}

func (d *devicePlugin) ListAndWatch(_ *api.Empty, stream grpc.ServerStreamingServer[api.ListAndWatchResponse]) error {
	var last []device
	for tick, first := time.Tick(pollInterval), true; ; first = false {
		if devices := d.devicesOf(d.index); first || !slices.Equal(devices, last) {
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

func listing(devices []device) *api.ListAndWatchResponse {
	var r api.ListAndWatchResponse
	for _, dev := range devices {
		entry := &api.Device{ID: dev.id, Health: api.Unhealthy}
		if dev.healthy {
			entry.Health = api.Healthy
		}
		if dev.numa >= 0 {
			entry.Topology = &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: int64(dev.numa)}}}
		}
		r.Devices = append(r.Devices, entry)
	}
	return &r
}

// Allocate names CDI devices and no device files: ADD comes later, and may make the RDMA device anew.
func (d *devicePlugin) Allocate(_ context.Context, r *api.AllocateRequest) (*api.AllocateResponse, error) {
	var response api.AllocateResponse
	for _, container := range r.GetContainerRequests() {
		var one api.ContainerAllocateResponse
		for _, id := range container.GetDevicesIds() {
			// This also drops the last pod's device file, which may be another's by now.
			if err := d.writeSpec(id, ""); err != nil {
				return nil, err
			}
			one.CdiDevices = append(one.CdiDevices, &api.CDIDevice{Name: cdiKind + "=" + cdiName(id)})
		}
		// The SR-IOV device plugin sets this, and programs look for it.
		variable := "PCIDEVICE_" + strings.ToUpper(strings.NewReplacer(".", "_", "/", "_", "-", "_").Replace(d.pools[d.index].Name))
		one.Envs = map[string]string{variable: strings.Join(container.GetDevicesIds(), ",")}
		// musl knows no other way. Unlike a CDI spec's variable, this one gives way to the pod's own.
		one.Envs[ldpreload.Variable] = PreloadPath
		response.ContainerResponses = append(response.ContainerResponses, &one)
	}
	return &response, nil
}
