package netpolicy

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	nadv1 "github.com/k8snetworkplumbingwg/network-attachment-definition-client/pkg/apis/k8s.cni.cncf.io/v1"
	nadutils "github.com/k8snetworkplumbingwg/network-attachment-definition-client/pkg/utils"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// A pod's author can write its annotations, so what is kept of them is bounded.
const maxAddresses, maxNamedPorts, maxNetworkName = 256, 64, 63 + 1 + 253

// pod is what policy needs of one. Every node keeps one for each of the cluster's, so it is small.
type pod struct {
	// ObjectMeta has the namespace and name, and unless the pod is of no interest here,
	// the UID, labels and time of creation.
	metav1.ObjectMeta
	addresses []labelpolicy.Address
	ports     []labelpolicy.NamedPort
	// sandboxSince is when its kubelet had given it its networks, in Unix seconds, or zero if that is not known.
	sandboxSince int64
	// hasNoSandbox means that its addresses may be left from one that has gone.
	hasNoSandbox bool

	// The rest is set only for this node's pods. runtimeUID is the one that its CNI plugins are told.
	runtimeUID string
	// requested are the networks that it asks Multus for. networks has, by interface, those that Multus has given it.
	requested []nodeapi.NetworkName
	networks  map[string]nodeapi.NetworkName
	// hasOwnDefault means that it asks Multus for another network in place of the cluster's.
	hasOwnDefault bool
}

const defaultNetworkAnnotation = "v1.multus-cni.io/default-network"

// isOfInterest is false for another node's pod that has only the cluster's own network.
func (p *pod) isOfInterest() bool { return p.UID != "" }

func readPod(full *corev1.Pod, node string) *pod {
	p := &pod{ObjectMeta: metav1.ObjectMeta{Namespace: full.Namespace, Name: full.Name}}
	statuses, _ := nadutils.GetNetworkStatus(full) // one that cannot be read gives the pod no address
	_, hasOwnDefault := full.Annotations[defaultNetworkAnnotation]
	statuses = slices.DeleteFunc(statuses, func(s nadv1.NetworkStatus) bool {
		// A default network has a namespace in its name if it comes from a NetworkAttachmentDefinition.
		isClusters := s.Default && !hasOwnDefault && !strings.Contains(s.Name, "/")
		return isClusters || len(s.Name) > maxNetworkName
	})
	isLocal := full.Spec.NodeName == node
	// The scheduler makes a claim for an extended resource, and names it only in the status.
	hasClaims := len(full.Spec.ResourceClaims) > 0 || full.Status.ExtendedResourceClaimStatus != nil
	if !isLocal && len(statuses) == 0 && !hasClaims {
		return p
	}
	p.UID, p.Labels, p.CreationTimestamp = full.UID, full.Labels, full.CreationTimestamp
	p.ports, p.hasOwnDefault = namedPorts(full), hasOwnDefault
	p.readSandbox(full)
	for _, status := range statuses {
		for _, text := range status.IPs {
			if ip, err := netip.ParseAddr(text); err == nil && len(p.addresses) < maxAddresses {
				p.addresses = append(p.addresses, labelpolicy.Address{Network: networkName(full.Namespace, status.Name), IP: ip.Unmap().WithZone("")})
			}
		}
	}
	if isLocal {
		p.readLocal(full, statuses)
	}
	return p
}

func sandboxConditions(full *corev1.Pod) []corev1.PodCondition {
	return slices.DeleteFunc(slices.Clone(full.Status.Conditions), func(c corev1.PodCondition) bool {
		return c.Type != corev1.PodReadyToStartContainers
	})
}

func (p *pod) readSandbox(full *corev1.Pod) {
	for _, condition := range sandboxConditions(full) {
		if condition.Status == corev1.ConditionTrue {
			p.sandboxSince = condition.LastTransitionTime.Unix()
		} else {
			p.hasNoSandbox = true
		}
	}
}

func (p *pod) readLocal(full *corev1.Pod, statuses []nadv1.NetworkStatus) {
	// A static pod runs under another UID than that of its mirror in the API.
	p.runtimeUID = cmp.Or(full.Annotations[corev1.MirrorPodAnnotationKey], string(full.UID))
	p.networks = map[string]nodeapi.NetworkName{}
	for _, status := range statuses {
		p.networks[status.Interface] = networkName(full.Namespace, status.Name)
	}
	for _, request := range parseRequests(full) {
		p.requested = append(p.requested, networkName(request.Namespace, request.Name))
	}
	slices.Sort(p.requested)
	p.requested = slices.Compact(p.requested)
}

// parseRequests gives none for an annotation that cannot be read, with which Multus starts no pod.
func parseRequests(full *corev1.Pod) []*nadv1.NetworkSelectionElement {
	defer func() { _ = recover() }() // the library panics at a null in the list
	requests, _ := nadutils.ParsePodNetworkAnnotation(full)
	return requests
}

func namedPorts(full *corev1.Pod) (all []labelpolicy.NamedPort) {
	for _, container := range slices.Concat(full.Spec.InitContainers, full.Spec.Containers) {
		for _, port := range container.Ports {
			if port.Name != "" && len(all) < maxNamedPorts {
				protocol := labelpolicy.Protocol(cmp.Or(port.Protocol, corev1.ProtocolTCP))
				all = append(all, labelpolicy.NamedPort{Name: port.Name, Protocol: protocol, Number: uint16(port.ContainerPort)})
			}
		}
	}
	return all
}

// trimPod drops all that readPod does not read.
func trimPod(full *corev1.Pod) corev1.Pod {
	trimmed := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: full.Namespace, Name: full.Name, UID: full.UID, Labels: full.Labels, Annotations: map[string]string{}},
		Spec: corev1.PodSpec{NodeName: full.Spec.NodeName, ResourceClaims: full.Spec.ResourceClaims}}
	trimmed.CreationTimestamp = full.CreationTimestamp
	trimmed.Status.Conditions = sandboxConditions(full)
	trimmed.Status.ExtendedResourceClaimStatus = full.Status.ExtendedResourceClaimStatus
	kept := []string{nadv1.NetworkAttachmentAnnot, nadv1.NetworkStatusAnnot, defaultNetworkAnnotation, corev1.MirrorPodAnnotationKey}
	for _, key := range kept {
		if value, found := full.Annotations[key]; found {
			trimmed.Annotations[key] = value
		}
	}
	for _, container := range slices.Concat(full.Spec.InitContainers, full.Spec.Containers) {
		if len(container.Ports) > 0 {
			trimmed.Spec.Containers = append(trimmed.Spec.Containers, corev1.Container{Ports: container.Ports})
		}
	}
	return trimmed
}

// networkOf gives the network that one of a local pod's interfaces is on, or nothing while that is not known.
// The policies for any of mayBeOn apply to it.
func (p *pod) networkOf(at *nodeapi.Attached, d *directory) (network nodeapi.NetworkName, mayBeOn []nodeapi.NetworkName) {
	known := cmp.Or(at.ClaimNetwork, p.networks[at.Interface])
	// Multus reports when it has attached them all.
	awaitsMultus := len(p.networks) == 0
	// This is its name if the plugin is chained in the cluster's own network.
	chained := networkName(p.Namespace, at.Network)
	switch {
	case known != "":
		return known, []nodeapi.NetworkName{known}
	case !awaitsMultus:
		return chained, []nodeapi.NetworkName{chained}
	case p.hasOwnDefault:
		// Its namespace is one of Multus's settings, and its config may have any name.
		all := slices.Concat(d.declared.matching("*/*"), d.usedIn[p.Namespace].matching("*/*"))
		return "", slices.Concat(all, p.requested, []nodeapi.NetworkName{chained})
	case len(p.requested) == 1:
		return p.requested[0], p.requested
	case len(p.requested) > 1:
		return "", p.requested
	}
	// Or Multus gives every pod a definition of this name as its default network.
	return chained, append(d.declared.matching("*/"+at.Network), chained)
}
