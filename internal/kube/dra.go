package kube

import (
	"context"
	"net/http"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/claims"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// These are the routes of the controller's DRA driver.

// offers lists the VFs that claims may get.
func (s *Services) offers(ctx context.Context) []nodeapi.Offer {
	offers := []nodeapi.Offer{}
	for _, vf := range s.vfs(ctx) {
		if vf.Withheld == "" && slices.ContainsFunc(s.pools, func(p pools.Pool) bool { return p.Name == vf.Pool && p.DRA }) {
			offers = append(offers, vf.Offer)
		}
	}
	return offers
}

// putClaim prepares a claim. For one that is prepared, it only takes the new list of pods.
func (s *Services) putClaim(r *http.Request) (nodeapi.Prepared, error) {
	claim, err := nodeapi.ReadBody[nodeapi.Claim](r, "the claim")
	if err != nil {
		return nil, err
	}
	claim.UID = nodeapi.UID(r.PathValue("uid"))
	if err := claims.CheckUID(claim.UID); err != nil {
		return nil, err
	}
	s.preparing.Lock()
	defer s.preparing.Unlock()
	known, err := s.claims.Reserve(claim.UID, claim.Pods)
	if err == nil && !known {
		err = s.prepare(r.Context(), claim)
	}
	if err != nil {
		return nil, err
	}
	// The kubelet asks again after a reboot, which has emptied the CDI folder.
	prepared, served := nodeapi.Prepared{}, s.served()
	for _, device := range claim.Devices {
		if err := s.refreshSpec(r.Context(), device.ID, served); err != nil {
			return nil, err
		}
		prepared[device.ID] = []string{cdiDevice(vfKind, device.ID), cdiDevice(claimKind, string(claim.UID))}
	}
	return prepared, s.writeClaimSpec(claim.UID)
}

func (s *Services) prepare(ctx context.Context, claim nodeapi.Claim) error {
	if s.cfg.claims.Networks == "" {
		return nodeapi.Errorf(http.StatusNotImplemented, "the agent has no networks for claims; start it with --claim-networks")
	}
	if err := s.awaitNRI(ctx, "the claim's VFs would not reach the pod"); err != nil {
		return err
	}
	poolOf := map[string]string{}
	for _, offer := range s.offers(ctx) {
		poolOf[offer.ID] = offer.Pool
	}
	return s.claims.Prepare(ctx, claim, poolOf)
}

// putClaimPods is for a claim that passes to another pod, which the kubelet does not prepare again.
func (s *Services) putClaimPods(r *http.Request) (none struct{}, err error) {
	pods, err := nodeapi.ReadBody[[]nodeapi.UID](r, "the pods")
	if err != nil {
		return none, err
	}
	known, err := s.claims.Reserve(nodeapi.UID(r.PathValue("uid")), pods)
	if !known {
		return none, nodeapi.Errorf(http.StatusNotFound, "the claim is not prepared")
	}
	return none, err
}

func (s *Services) deleteClaim(r *http.Request) (none struct{}, err error) {
	uid := nodeapi.UID(r.PathValue("uid"))
	if err := claims.CheckUID(uid); err != nil {
		return none, err
	}
	// A DEL that the kubelet has stopped waiting for is better finished than killed.
	if err := s.claims.Release(context.WithoutCancel(r.Context()), uid); err != nil {
		return none, err
	}
	return none, s.removeClaimSpec(uid)
}

// NetworkOf names the network of an interface that a claim has made, and is empty for any other.
func (s *Services) NetworkOf(containerID, ifName string) string {
	return string(s.claims.NetworkOf(containerID, ifName))
}
