package kube

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// These checks stop a pod that would start without its device or its library. Neither the
// kubelet nor the runtime would say a word. What cannot be found out stops nothing.

const (
	nriCure   = "turn NRI on in the runtime, and check the chart's paths.nri"
	optOutTip = "(settings.require-injection=false lets such pods start)"
)

func (s *Services) isOurResource(name string) bool {
	return slices.ContainsFunc(s.pools, func(p pools.Pool) bool { return p.Name == name })
}

// CheckPod says, during its ADD, why a pod's containers would get no library.
func (s *Services) CheckPod(ctx context.Context, namespace, pod, deviceID string) error {
	if !s.cfg.requireInjection || pod == "" || s.health.check(nriPart) == nil {
		return nil
	}
	all, _ := s.allocations(ctx)
	own := slices.DeleteFunc(all, func(a allocated) bool { return !a.isFor(namespace, pod) })
	foreign := slices.IndexFunc(own, func(a allocated) bool { return a.id == deviceID && !s.isOurResource(a.Resource) })
	switch {
	case foreign < 0 && slices.ContainsFunc(own, func(a allocated) bool { return s.isOurResource(a.Resource) }):
		return nil // it comes through CDI, which checkContainer sees to
	case s.cfg.nriSocket != "":
		return s.awaitNRI(ctx, "the pod would get no preload library")
	case foreign >= 0:
		return nodeapi.Errorf(http.StatusConflict, "the pod would get no preload library, since its VF is from %s, another device plugin's: set the chart's nri.enabled %s", own[foreign].Resource, optOutTip)
	}
	return nil
}

// awaitNRI gives an agent that has just started the time to register. otherwise is what follows if it does not.
func (s *Services) awaitNRI(ctx context.Context, otherwise string) error {
	pace := retry.Pace{First: 10 * time.Millisecond, Longest: 50 * time.Millisecond, Limit: 2 * time.Second}
	err := pace.While(ctx, retry.Any, func() error { return s.health.check(nriPart) })
	if err != nil {
		return nodeapi.Errorf(http.StatusServiceUnavailable, "%s, since the agent is not registered with the runtime (%v): %s",
			otherwise, err, nriCure)
	}
	return nil
}

// checkContainer says why a container would lack a VF of the device plugin's, or what goes with it. Its pod's ADDs are over.
func (s *Services) checkContainer(ctx context.Context, deviceIDs []string, served []*record.Record) error {
	for _, id := range deviceIDs {
		isAttached := slices.ContainsFunc(served, func(r *record.Record) bool { return r.DeviceID == id })
		if !isAttached && !s.isSpareSoftwareVF(ctx, id, served) {
			return fmt.Errorf("no network has given the pod VF %s: it needs a network for each VF, in the annotation k8s.v1.cni.cncf.io/networks, "+
				"whose resourceName is this resource; and it cannot have hostNetwork %s", id, optOutTip)
		}
	}
	if s.health.check(nriPart) == nil {
		return nil // NRI adds what CDI leaves out
	}
	runtime, unknown := s.findRuntime(ctx)
	if unknown != nil {
		return nil //nolint:nilerr // doctor says that it cannot be asked
	}
	if err := runtime.checkCDI(); err != nil {
		return fmt.Errorf("the container would get neither its verbs device nor the preload library, since %w", err)
	}
	return nil
}

// isSpareSoftwareVF reports one that only brings the library to a pod, which has an attachment without it.
func (s *Services) isSpareSoftwareVF(ctx context.Context, id string, served []*record.Record) bool {
	if _, notPCI := sysfs.ParsePCI(id); notPCI == nil {
		return false
	}
	all, unknown := s.allocations(ctx)
	return unknown != nil || slices.ContainsFunc(all, func(a allocated) bool {
		return a.id == id && slices.ContainsFunc(served, func(r *record.Record) bool { return a.isFor(r.Pod.Namespace, r.Pod.Name) })
	})
}
