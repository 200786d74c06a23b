package kube

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"testing"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// A real kubelet and containerd check the rest, in make e2e.

// kubelet has the pod resources API of Kubernetes 1.34, with its rate limit. Pod N has device N of a/ours, but pod 0 one of b/theirs.
type kubelet struct {
	podresources.UnimplementedPodResourcesListerServer
	limiter *rate.Limiter
}

const podsOnNode = 60

func (k *kubelet) List(context.Context, *podresources.ListPodResourcesRequest) (*podresources.ListPodResourcesResponse, error) {
	if !k.limiter.Allow() {
		return nil, status.Error(codes.ResourceExhausted, "rejected by rate limit")
	}
	var list podresources.ListPodResourcesResponse
	for n := range podsOnNode {
		devices := &podresources.ContainerDevices{ResourceName: "a/ours", DeviceIds: []string{fmt.Sprint("soft-", n)}}
		if n == 0 {
			devices.ResourceName = "b/theirs"
		}
		list.PodResources = append(list.PodResources, &podresources.PodResources{Namespace: "default", Name: fmt.Sprint("pod-", n),
			Containers: []*podresources.ContainerResources{{Devices: []*podresources.ContainerDevices{devices}}}})
	}
	return &list, nil
}

func newServices(t *testing.T, cfg Config) *Services {
	dir := TempDir(t)
	cfg.kubeletDir, cfg.cdiDir, cfg.pools, cfg.requireInjection = dir, dir+"/cdi", dir+"/pools", true
	cfg.libDir = DefaultLibDir
	OK(t, errors.Join(os.Mkdir(dir+"/pod-resources", 0o700), os.WriteFile(cfg.pools, []byte("[{name: a/ours, software: 1}]"), 0o600)))
	server, l := grpc.NewServer(), Must(net.Listen("unix", dir+"/pod-resources/kubelet.sock"))(t)
	podresources.RegisterPodResourcesListerServer(server, &kubelet{limiter: rate.NewLimiter(100, 10)})
	go func() { _ = server.Serve(l) }()
	t.Cleanup(server.Stop)
	return Must(New(&cfg, record.Store(dir), nodeapi.Client(dir+"/agent.sock"), zap.NewNop()))(t)
}

func TestBurstOfPods(t *testing.T) {
	s := newServices(t, Config{})
	var adds errgroup.Group
	for n := 1; n < podsOnNode; n++ {
		adds.Go(func() error {
			ids, err := s.Devices(t.Context(), "default", fmt.Sprint("pod-", n), "a/ours")
			if err == nil && fmt.Sprint(ids) != fmt.Sprintf("[soft-%d]", n) {
				return fmt.Errorf("pod %d has %v", n, ids)
			}
			return err
		})
	}
	OK(t, adds.Wait())
}

func TestPodThatWouldGetNoLibrary(t *testing.T) {
	ctx, s := t.Context(), newServices(t, Config{})
	OK(t, s.CheckPod(ctx, "default", "pod-1", "soft-1"))
	Fails(t, s.CheckPod(ctx, "default", "pod-0", "soft-0"), "b/theirs", "nri.enabled")

	s = newServices(t, Config{nriSocket: "/absent"})
	OK(t, s.CheckPod(ctx, "default", "pod-1", "soft-1"))
	Fails(t, s.CheckPod(ctx, "default", "pod-0", "soft-0"), "no preload library", "turn NRI on")
	s.health.set(nriPart, nil)
	OK(t, s.CheckPod(ctx, "default", "pod-0", "soft-0"))
}

// After a reboot the kubelet starts containers without an Allocate.
func TestPreStart(t *testing.T) {
	plugin := &devicePlugin{Services: newServices(t, Config{}), resource: "a/ours"}
	start := func(id string) error {
		return Err(plugin.PreStartContainer(t.Context(), &api.PreStartContainerRequest{DevicesIds: []string{id}}))
	}
	attach := func(pod, deviceID string) {
		OK(t, plugin.store.Write(&record.Record{BootID: record.BootID(), Served: true,
			Attachment: record.Attachment{Key: record.Key{ContainerID: pod}, Pod: record.Pod{Namespace: "default", Name: pod}, PKey: 1, DeviceID: deviceID}}))
	}
	Fails(t, start("0000:3b:00.4"), "no network has given the pod VF 0000:3b:00.4", "hostNetwork")
	Fails(t, start("soft-1"), "no network has given the pod VF soft-1")
	attach("pod-1", "")
	attach("pod-2", "0000:3b:00.4")
	OK(t, errors.Join(start("soft-1"), start("0000:3b:00.4")))
	device := Must(openSpecDir(plugin.cfg.cdiDir))(t).GetDevice("rdma-cm-plugin.io/vf=0000-3b-00-4")
	Equal(t, "where a runtime mounts the library", device.ContainerEdits.Mounts[0].ContainerPath, containerDir)
}

func TestListing(t *testing.T) {
	sick := listing([]pools.VF{{Offer: nodeapi.Offer{NUMANode: 1}, Withheld: "no link"}}).GetDevices()[0]
	Equal(t, "what the kubelet hears", fmt.Sprint(sick.GetHealth(), sick.GetTopology().GetNodes()[0].GetID()), "Unhealthy1")
}

func TestRuntimesThatDropCDI(t *testing.T) {
	for _, good := range []runtimeInfo{{"", "containerd", "v1.7.2", `{"enableCDI": true}`}, {"", "containerd", "v2.1.4-k3s1", `{"enableCDI": true}`},
		{"", "containerd", "2.3.0", `{}`}, {"", "cri-o", "1.29.1", ""}} {
		OK(t, good.checkCDI())
	}
	for want, bad := range map[string]runtimeInfo{"enable_cdi = true": {"", "containerd", "1.7.24~ds1", `{"enableCDI": false}`},
		"v1.7.1 takes no": {"", "containerd", "v1.7.1", `{"enableCDI": true}`}, "1.6.20~ds1 takes no": {"", "containerd", "1.6.20~ds1", `{}`}} {
		Fails(t, bad.checkCDI(), want)
	}
}
