package dra

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra/published"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// ourResults has the devices of a claim that are this driver's.
func ourResults(claim *resourceapi.ResourceClaim) []resourceapi.DeviceRequestAllocationResult {
	if claim.Status.Allocation == nil {
		return nil
	}
	results := slices.Clone(claim.Status.Allocation.Devices.Results)
	return slices.DeleteFunc(results, func(r resourceapi.DeviceRequestAllocationResult) bool { return r.Driver != published.DriverName })
}

func podsOf(claim *resourceapi.ResourceClaim) (pods []nodeapi.UID) {
	for _, consumer := range claim.Status.ReservedFor {
		if consumer.APIGroup == "" && consumer.Resource == "pods" {
			pods = append(pods, nodeapi.UID(consumer.UID))
		}
	}
	return pods
}

// readClaim gives an allocated claim as the agent takes it.
func readClaim(claim *resourceapi.ResourceClaim) (nodeapi.Claim, error) {
	wanted := nodeapi.Claim{UID: nodeapi.UID(claim.UID), Namespace: claim.Namespace, Name: claim.Name, Pods: podsOf(claim)}
	for _, result := range ourResults(claim) {
		if result.AdminAccess != nil && *result.AdminAccess {
			return wanted, fmt.Errorf("request %s: a VF is one pod's, so there is no adminAccess; use kubectl rdma to look at it", result.Request)
		}
		network, err := networkOf(claim.Status.Allocation.Devices.Config, result.Request)
		if err != nil {
			return wanted, fmt.Errorf("request %s: %w", result.Request, err)
		}
		wanted.Devices = append(wanted.Devices, nodeapi.ClaimedDevice{ID: deviceID(result.Device), Network: network})
	}
	return wanted, nil
}

// networkOf believes only a DeviceClass, which is the administrator's. The claim is the tenant's.
func networkOf(configs []resourceapi.DeviceAllocationConfiguration, request string) (nodeapi.NetworkName, error) {
	var parameters struct{ Network nodeapi.NetworkName }
	for _, config := range configs {
		applies := len(config.Requests) == 0 || slices.Contains(config.Requests, request) || slices.Contains(config.Requests, resourceclaim.BaseRequestRef(request))
		if !applies || config.Opaque == nil || config.Opaque.Driver != published.DriverName {
			continue
		}
		if config.Source != resourceapi.AllocationConfigSourceClass {
			return "", errors.New("a claim cannot configure its VFs: remove its config, and choose a network by its DeviceClass")
		}
		if err := json.Unmarshal(config.Opaque.Parameters.Raw, &parameters); err != nil {
			return "", fmt.Errorf("the parameters of its DeviceClass: %w", err)
		}
	}
	if parameters.Network == "" {
		return "", errors.New("its DeviceClass names no network: use one that the chart has made")
	}
	return parameters.Network, nil
}
