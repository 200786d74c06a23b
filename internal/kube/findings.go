package kube

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/claims"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

func (s *Services) putControllerFindings(r *http.Request) (none struct{}, err error) {
	findings, err := nodeapi.ReadBody[[]nodeapi.Finding](r, "the findings")
	if err != nil {
		return none, err
	}
	s.health.mu.Lock()
	defer s.health.mu.Unlock()
	s.health.controller, s.health.reportedAt = findings, time.Now()
	return none, nil
}

func (s *Services) listFindings(r *http.Request) (nodeapi.Findings, error) {
	found := nodeapi.Findings{}
	s.examinePools(r.Context(), &found)
	s.examineCDI(r.Context(), &found)
	s.examineNRI(&found)
	s.examineClaimNetworks(&found)
	s.examineClaims(&found)
	s.examineController(&found)
	return found, nil
}

func (s *Services) examinePools(ctx context.Context, found *nodeapi.Findings) {
	if s.cfg.kubeletDir != "" {
		if _, err := s.allocations(ctx); err != nil {
			found.Add(nodeapi.Fail, "kubelet", "set the chart's paths.kubelet to the kubelet's --root-dir", "%v", err)
		}
	}
	for _, pool := range s.pools {
		vfs := s.vfsOf(ctx, pool.Name)
		withheld := slices.DeleteFunc(slices.Clone(vfs), func(vf pools.VF) bool { return vf.Withheld == "" })
		offered := len(vfs) - len(withheld)
		switch err := s.health.check(devicePluginPart(pool.Name)); {
		case pool.DRA:
			found.Add(nodeapi.OK, "DRA", "", "%s has %d VFs for claims", pool.Name, offered)
		case err != nil:
			found.Add(nodeapi.Fail, "kubelet", "check that the kubelet runs, and that the chart's paths.devicePlugins has its kubelet.sock", "%s is not registered: %v", pool.Name, err)
		default:
			found.Add(nodeapi.OK, "kubelet", "", "%s is registered, with %d VFs", pool.Name, offered)
		}
		if len(withheld) > 0 {
			found.Add(nodeapi.Warn, "VFs", "if that is meant, leave them out of the pool", "%s does not offer %s", pool.Name, explainWithheld(withheld))
		}
	}
}

func explainWithheld(vfs []pools.VF) string {
	byReason := map[string][]string{}
	for _, vf := range vfs {
		byReason[vf.Withheld] = append(byReason[vf.Withheld], vf.ID)
	}
	var parts []string
	for _, reason := range slices.Sorted(maps.Keys(byReason)) {
		parts = append(parts, fmt.Sprintf("%s (%s)", strings.Join(byReason[reason], ", "), reason))
	}
	return strings.Join(parts, "; ")
}

func (s *Services) examineCDI(ctx context.Context, found *nodeapi.Findings) {
	if len(s.pools) == 0 {
		return
	}
	runtime, err := s.findRuntime(ctx)
	if err != nil {
		found.Add(nodeapi.Warn, "CDI", "name the runtime's socket in the chart's paths.runtimeSockets", "it cannot be checked: %v", err)
		return
	}
	switch err := runtime.checkCDI(); {
	case err == nil:
		found.Add(nodeapi.OK, "CDI", "", "%v takes CDI devices", runtime)
	case s.health.check(nriPart) == nil:
		found.Add(nodeapi.Warn, "CDI", "do so; until then containers get their device and library only while the agent runs", "%v", err)
	default:
		found.Add(nodeapi.Fail, "CDI", "do so; until then no container gets its device or library", "%v", err)
	}
}

func (s *Services) examineNRI(found *nodeapi.Findings) {
	if s.cfg.nriSocket == "" {
		return
	}
	if err := s.health.check(nriPart); err != nil {
		found.Add(nodeapi.Fail, "NRI", nriCure, "the agent is not registered with the runtime: %v", err)
		return
	}
	found.Add(nodeapi.OK, "NRI", "", "the agent is registered with the runtime")
	served := s.served()
	for _, c := range s.missed.list() {
		if slices.ContainsFunc(served, func(r *record.Record) bool { return r.ContainerID == c.sandboxID }) {
			found.Add(nodeapi.Warn, "NRI", "delete the pod, if that container uses librdmacm",
				"container %s of pod %s/%s was made while the agent was not registered, and lacks the preload library",
				c.name, c.pod.Namespace, c.pod.Name)
		}
	}
}

func (s *Services) examineClaimNetworks(found *nodeapi.Findings) {
	if s.cfg.claims.Networks == "" {
		return
	}
	networks, err := claims.ReadNetworks(s.cfg.claims.Networks)
	if err != nil {
		found.Add(nodeapi.Fail, "DRA", "correct the chart's networks; until then no claim is prepared", "%v", err)
	}
	for _, n := range networks {
		if err := n.CheckIPAM(); err != nil {
			found.Add(nodeapi.Fail, "DRA", "do so; until then its claims are not prepared", "%v", err)
		}
	}
}

func (s *Services) examineClaims(found *nodeapi.Findings) {
	for _, err := range s.claims.Damaged() {
		found.Add(nodeapi.Fail, "DRA", "delete the claim's pod, and then free its address in the IPAM plugin", "%v", err)
	}
	for _, claim := range s.claims.List() {
		if claim.Problem != "" {
			found.Add(nodeapi.Fail, "DRA", "put that right, or delete the claim's pod", "claim %s/%s: %s", claim.Namespace, claim.Name, claim.Problem)
		}
	}
}

func (s *Services) examineController(found *nodeapi.Findings) {
	// It reports every two seconds.
	const longestSilence = 15 * time.Second
	s.health.mu.Lock()
	defer s.health.mu.Unlock()
	switch {
	case time.Since(s.health.reportedAt) < longestSilence:
		*found = append(*found, s.health.controller...)
	case s.cfg.hasController:
		found.Add(nodeapi.Fail, "controller", "read the log of this pod's container controller; the last policy stays in force", "it has not reported for %v or more", longestSilence)
	}
}
