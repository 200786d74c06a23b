package kube

import (
	"context"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/containerd/nri/pkg/api"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// criRuntime has containers by ID. As containerd does, it takes a stop of one that has not started for done.
type criRuntime struct {
	cri.UnimplementedRuntimeServiceServer
	containers map[string]*cri.ContainerStatus
	stopped    chan string
}

func (*criRuntime) ListPodSandbox(context.Context, *cri.ListPodSandboxRequest) (*cri.ListPodSandboxResponse, error) {
	return &cri.ListPodSandboxResponse{Items: []*cri.PodSandbox{{}}}, nil
}

func (*criRuntime) Version(context.Context, *cri.VersionRequest) (*cri.VersionResponse, error) {
	return &cri.VersionResponse{}, nil
}

func (*criRuntime) Status(context.Context, *cri.StatusRequest) (*cri.StatusResponse, error) {
	return &cri.StatusResponse{}, nil
}

func (r *criRuntime) ContainerStatus(_ context.Context, q *cri.ContainerStatusRequest) (*cri.ContainerStatusResponse, error) {
	return &cri.ContainerStatusResponse{Status: r.containers[q.GetContainerId()]}, nil
}

func (r *criRuntime) StopContainer(_ context.Context, q *cri.StopContainerRequest) (*cri.StopContainerResponse, error) {
	r.stopped <- q.GetContainerId()
	return &cri.StopContainerResponse{}, nil
}

func TestWhichMissedContainersAreStopped(t *testing.T) {
	const running = cri.ContainerState_CONTAINER_RUNNING
	now, socket := time.Now().UnixNano(), TempDir(t)+"/cri.sock"
	runtime := &criRuntime{stopped: make(chan string, 10), containers: map[string]*cri.ContainerStatus{
		"new": {State: running, CreatedAt: now}, "sidecar": {State: running, CreatedAt: now}, "without CDI": {State: running, CreatedAt: now},
		"old": {State: running, CreatedAt: now - int64(time.Hour)}, "starting": {CreatedAt: now}}}
	server, l := grpc.NewServer(), Must(net.Listen("unix", socket))(t)
	cri.RegisterRuntimeServiceServer(server, runtime)
	go func() { _ = server.Serve(l) }()
	defer server.Stop()

	// Pod 0 has another plugin's VF, and pod 1 one of ours.
	var served []*record.Record
	for _, pod := range []string{"pod-0", "pod-1"} {
		served = append(served, &record.Record{Attachment: record.Attachment{Key: record.Key{ContainerID: pod}, Pod: record.Pod{Namespace: "default", Name: pod}}})
	}
	s := newServices(t, Config{runtimeSockets: []string{socket}})
	var spared, stopped []string
	for _, c := range findMissed([]*api.Container{
		{Id: "new", PodSandboxId: "pod-0"}, {Id: "old", PodSandboxId: "pod-0"}, {Id: "starting", PodSandboxId: "pod-0"},
		{Id: "whole", PodSandboxId: "pod-0", Mounts: []*api.Mount{{Destination: containerDir}}}, {Id: "a stranger's", PodSandboxId: "other"},
		{Id: "sidecar", PodSandboxId: "pod-1"}, {Id: "without CDI", PodSandboxId: "pod-1", Env: []string{"LD_PRELOAD=" + PreloadPath}},
	}, served) {
		if s.remake(t.Context(), c) {
			spared = append(spared, c.id)
		}
	}
	for len(runtime.stopped) > 0 {
		stopped = append(stopped, <-runtime.stopped)
	}
	Equal(t, "those stopped", slices.Sorted(slices.Values(stopped)), []string{"new", "without CDI"})
	Equal(t, "those left for good", spared, []string{"old", "sidecar"})
}
