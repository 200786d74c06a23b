package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// runtimeInfo is what a container runtime says of itself.
type runtimeInfo struct {
	socket        string
	name, version string
	// config is containerd's CRI section, in JSON.
	config string
}

func (r *runtimeInfo) String() string { return r.name + " " + r.version }

// checkCDI says why the runtime would drop a container's CDI devices, which it does without an error.
// CRI-O has taken them since before the oldest Kubernetes that the chart allows.
func (r *runtimeInfo) checkCDI() error {
	if r.name != "containerd" {
		return nil
	}
	version := make([]int, 3)
	_, err := fmt.Sscanf(strings.TrimPrefix(r.version, "v"), "%d.%d.%d", &version[0], &version[1], &version[2])
	if err == nil && slices.Compare(version, []int{1, 7, 2}) < 0 {
		return fmt.Errorf("%v takes no CDI devices from the kubelet: upgrade it to 1.7.2 or later", r)
	}
	var config struct{ EnableCDI *bool }
	_ = json.Unmarshal([]byte(r.config), &config) // what it does not say is not held against it
	if config.EnableCDI != nil && !*config.EnableCDI {
		return fmt.Errorf("%v has CDI off: set enable_cdi = true in its CRI section, and restart it", r)
	}
	return nil
}

// findRuntime asks the runtime that has pods. A node can have an idle containerd beside it, such as Docker's.
func (s *Services) findRuntime(ctx context.Context) (*runtimeInfo, error) {
	const patience = 5 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, socket := range s.cfg.runtimeSockets {
		if info, err := askRuntime(ctx, socket); err == nil {
			return info, nil
		}
	}
	return nil, fmt.Errorf("no runtime with pods answers on any of %q", s.cfg.runtimeSockets)
}

func askRuntime(ctx context.Context, socket string) (*runtimeInfo, error) {
	conn, err := dial(socket)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	runtime := cri.NewRuntimeServiceClient(conn)
	running := &cri.PodSandboxFilter{State: &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY}}
	pods, err := runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: running})
	if len(pods.GetItems()) == 0 {
		return nil, errors.Join(err, errors.New("it has no pods"))
	}
	version, err := runtime.Version(ctx, &cri.VersionRequest{})
	if err != nil {
		return nil, err
	}
	status, err := runtime.Status(ctx, &cri.StatusRequest{Verbose: true})
	if err != nil {
		return nil, err
	}
	return &runtimeInfo{socket, version.GetRuntimeName(), version.GetRuntimeVersion(), status.GetInfo()["config"]}, nil
}
