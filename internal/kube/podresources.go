package kube

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// kubeletWait is how long a question is repeated to a kubelet that is over its rate.
const kubeletWait = 20 * time.Second

// askKubelet makes one call of the pod resources API. The kubelet takes a burst of ten from all
// its clients together, and 100 a second after that, so a node's worth of new pods must take turns.
func (s *Services) askKubelet(ctx context.Context, ask func(context.Context, podresources.PodResourcesListerClient) error) error {
	if s.cfg.kubeletDir == "" {
		return errors.New("the agent does not know the kubelet; start it with --kubelet-dir")
	}
	conn, err := dial(filepath.Join(s.cfg.kubeletDir, "pod-resources", "kubelet.sock"))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, kubeletWait)
	defer cancel()
	isOverRate := func(err error) bool { return status.Code(err) == codes.ResourceExhausted }
	pace := retry.Pace{First: 10 * time.Millisecond, Longest: time.Second / 2, Jitter: 1, Limit: retry.NoLimit}
	return pace.While(ctx, isOverRate, func() error { return ask(ctx, podresources.NewPodResourcesListerClient(conn)) })
}

// allocated is one device of one pod.
type allocated struct {
	id string
	pools.Allocation
}

func (a allocated) isFor(namespace, pod string) bool {
	return a.Pod.Namespace == namespace && a.Pod.Pod == pod
}

// allocations lists what the kubelet has given pods, from any device plugin.
func (s *Services) allocations(ctx context.Context) (all []allocated, err error) {
	var list *podresources.ListPodResourcesResponse
	err = s.askKubelet(ctx, func(ctx context.Context, kubelet podresources.PodResourcesListerClient) (err error) {
		list, err = kubelet.List(ctx, &podresources.ListPodResourcesRequest{})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("asking the kubelet for its pods' devices: %w", err)
	}
	for _, p := range list.GetPodResources() {
		pod := nodeapi.Identity{Pod: p.GetName(), Namespace: p.GetNamespace()}
		for _, container := range p.GetContainers() {
			for _, devices := range container.GetDevices() {
				for _, id := range devices.GetDeviceIds() {
					all = append(all, allocated{id, pools.Allocation{Resource: devices.GetResourceName(), Pod: pod}})
				}
			}
		}
	}
	return all, nil
}

// resources has, by device ID, the resources that the node's device plugins offer it as.
func (s *Services) resources(ctx context.Context) (map[string][]string, error) {
	all := map[string][]string{}
	return all, s.askKubelet(ctx, func(ctx context.Context, kubelet podresources.PodResourcesListerClient) error {
		list, err := kubelet.GetAllocatableResources(ctx, &podresources.AllocatableResourcesRequest{})
		for _, devices := range list.GetDevices() {
			for _, id := range devices.GetDeviceIds() {
				all[id] = append(all[id], devices.GetResourceName())
			}
		}
		return err
	})
}

// Devices lists what the kubelet has allocated to a pod from a resource.
func (s *Services) Devices(ctx context.Context, namespace, pod, resource string) ([]string, error) {
	all, err := s.allocations(ctx)
	if err != nil {
		return nil, err
	}
	ids := []string{}
	for _, a := range all {
		if a.isFor(namespace, pod) && a.Resource == resource {
			ids = append(ids, a.id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}
