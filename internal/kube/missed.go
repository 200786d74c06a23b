package kube

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containerd/nri/pkg/api"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/claims"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// A runtime makes containers without an NRI plugin that is not registered, and nothing can add a library
// to a program that runs. So the agent stops such a container when it is back, and the kubelet makes it anew.

// oldestToStop spares a container that has long been at work without the library, as under an earlier setting.
const oldestToStop = 15 * time.Minute

type containerKey struct{ sandboxID, name string }

// missed is a container that lacks the library, in a pod that the agent serves.
type missed struct {
	containerKey
	id  string
	pod record.Pod
	// expectsLibrary means that our device plugin has put the library in its LD_PRELOAD.
	expectsLibrary bool
}

// missedContainers has those that the runtime had when the agent last registered, less those that are put right.
type missedContainers struct {
	mu  sync.Mutex
	all []missed
}

func (m *missedContainers) replace(all []missed) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.all = all
}

func (m *missedContainers) drop(key containerKey) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.all = slices.DeleteFunc(m.all, func(c missed) bool { return c.containerKey == key })
}

func (m *missedContainers) list() []missed {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.all)
}

func findMissed(containers []*api.Container, served []*record.Record) (all []missed) {
	for _, c := range containers {
		i := slices.IndexFunc(served, func(r *record.Record) bool { return r.ContainerID == c.GetPodSandboxId() })
		if i < 0 || hasLibraryMount(c) || c.GetState() == api.ContainerState_CONTAINER_STOPPED {
			continue
		}
		expects := slices.ContainsFunc(c.GetEnv(), func(variable string) bool { return strings.Contains(variable, PreloadPath) })
		all = append(all, missed{containerKey{c.GetPodSandboxId(), c.GetName()}, c.GetId(), served[i].Pod, expects})
	}
	return all
}

// remakeMissed goes on until ctx ends: a container may have yet to start, and the runtime may fail to stop it.
func (s *Services) remakeMissed(ctx context.Context) {
	const interval = time.Second
	spared := map[string]bool{}
	for tick := time.Tick(interval); ctx.Err() == nil; {
		for _, c := range s.missed.list() {
			if s.cfg.requireInjection && !spared[c.id] {
				spared[c.id] = s.remake(ctx, c)
			}
		}
		select {
		case <-ctx.Done():
		case <-tick:
		}
	}
}

// remake reports true for a container that is to be left as it is.
func (s *Services) remake(ctx context.Context, c missed) (spare bool) {
	const patience = 30 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	needs, err := s.needsNRI(ctx, c)
	if err == nil && needs {
		spare, err = s.stopIfNew(ctx, c)
	}
	if err != nil {
		s.log.Debug("cannot yet see to a container without the library", zap.String("container", c.id), zap.Error(err))
		return false
	}
	return spare || !needs
}

// needsNRI is false for a sidecar in a pod whose other containers get the library through CDI.
func (s *Services) needsNRI(ctx context.Context, c missed) (bool, error) {
	if c.expectsLibrary || len(s.pools) == 0 {
		return true, nil
	}
	sandbox := &claims.Sandbox{Pod: nodeapi.Identity{UID: c.pod.UID}}
	if s.claims.HasClaims(sandbox) {
		return false, nil
	}
	all, err := s.allocations(ctx)
	hasOurs := slices.ContainsFunc(all, func(a allocated) bool {
		return a.isFor(c.pod.Namespace, c.pod.Name) && s.isOurResource(a.Resource)
	})
	return !hasOurs, err
}

func (s *Services) stopIfNew(ctx context.Context, c missed) (isOld bool, err error) {
	const graceSeconds = 2
	info, err := s.findRuntime(ctx)
	if err != nil {
		return false, err
	}
	conn, err := dial(info.socket)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	runtime := cri.NewRuntimeServiceClient(conn)
	answer, err := runtime.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: c.id})
	container := answer.GetStatus()
	switch {
	case status.Code(err) == codes.NotFound, container.GetState() == cri.ContainerState_CONTAINER_EXITED:
		s.missed.drop(c.containerKey)
		return false, nil
	case err != nil:
		return false, err
	case time.Since(time.Unix(0, container.GetCreatedAt())) > oldestToStop:
		return true, nil
	case container.GetState() != cri.ContainerState_CONTAINER_RUNNING:
		return false, nil // a runtime ignores a stop before the start
	}
	s.log.Warn("stopping a container that was made without the preload library while the agent was away",
		zap.String("namespace", c.pod.Namespace), zap.String("pod", c.pod.Name), zap.String("container", c.name))
	_, err = runtime.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: c.id, Timeout: graceSeconds})
	return false, err
}
