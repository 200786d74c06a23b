package netpolicy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// policy is a MultiNetworkPolicy, parsed.
type policy struct {
	// ObjectMeta has the namespace, the name, the UID and the resource version.
	metav1.ObjectMeta
	// policyFor has the entries of that annotation, as they are written.
	policyFor []string
	// networks are those that the entries name. They are set only in a copy that resolve has made.
	networks []nodeapi.NetworkName
	selects  labels.Selector
	// A direction's rules count only if it is restricted.
	restrictsIngress, restrictsEgress bool
	ingress, egress                   []rule
	// isAudited means that its verdicts are only shown.
	isAudited bool
	// size counts its entries and rules, and their peers, labels, exceptions and ports.
	size int
	// problem is why it allows nothing, or empty. It then has no rules.
	problem string
}

// rule is labelpolicy.Rule with selectors in place of its peers.
type rule struct {
	labelpolicy.Rule
	selectors []peerSelector
}

type peerSelector struct {
	// namespaces is nil for the policy's own.
	namespaces, pods labels.Selector
	// key is the same for selectors that select the same.
	key string
}

// readPolicy fails closed. The API server checks far less of a MultiNetworkPolicy than of
// a NetworkPolicy, and one that is not valid restricts as much as it could have meant to.
func readPolicy(object *unstructured.Unstructured) *policy {
	p := &policy{selects: labels.Everything(), restrictsIngress: true, restrictsEgress: true}
	p.Namespace, p.Name = object.GetNamespace(), object.GetName()
	p.UID, p.ResourceVersion = object.GetUID(), object.GetResourceVersion()
	p.policyFor = readPolicyFor(object.GetAnnotations()[PolicyForAnnotation])
	p.size = len(p.policyFor)
	auditErr := p.readAudit(object.GetAnnotations())
	specErr := p.readObject(object)
	if err := cmp.Or(auditErr, specErr); err != nil {
		p.ingress, p.egress, p.problem = nil, nil, fmt.Sprintf("not valid: %.300s", err)
	}
	return p
}

// AuditAnnotation puts a policy in audit mode.
const AuditAnnotation = "rdma-cm-plugin.io/audit"

func (p *policy) readAudit(annotations map[string]string) (err error) {
	value, isGiven := annotations[AuditAnnotation]
	if !isGiven {
		return nil
	}
	p.isAudited, err = strconv.ParseBool(strings.ToLower(strings.TrimSpace(value)))
	if err != nil {
		return fmt.Errorf(`its annotation %s is %.20q: write "true" or "false"`, AuditAnnotation, value)
	}
	return nil
}

func (p *policy) readObject(object *unstructured.Unstructured) error {
	// The two kinds have the same spec.
	var typed networkingv1.NetworkPolicy
	content := map[string]any{"spec": withoutNulls(object.Object["spec"])}
	err := runtime.DefaultUnstructuredConverter.FromUnstructuredWithValidation(content, &typed, true)
	if err != nil && !runtime.IsStrictDecodingError(err) {
		return err
	}
	// A misspelt "from" would allow everyone. The rest of the spec still says whom it selects.
	return cmp.Or(p.readSpec(&typed.Spec), err)
}

// withoutNulls copies a JSON value without its blank keys, which say nothing, whatever their name.
func withoutNulls(value any) any {
	switch value := value.(type) {
	case map[string]any:
		kept := map[string]any{}
		for key, entry := range value {
			if entry != nil {
				kept[key] = withoutNulls(entry)
			}
		}
		return kept
	case []any:
		kept := make([]any, len(value))
		for i, entry := range value {
			kept[i] = withoutNulls(entry)
		}
		return kept
	}
	return value
}

func (p *policy) readSpec(spec *networkingv1.NetworkPolicySpec) error {
	if err := p.readTypes(spec); err != nil {
		return err
	}
	selects, err := metav1.LabelSelectorAsSelector(&spec.PodSelector)
	if err != nil {
		return fmt.Errorf("podSelector: %w", err)
	}
	p.selects = selects
	for i, source := range spec.Ingress {
		r, err := p.readRule(source.From, source.Ports)
		if err != nil {
			return fmt.Errorf("ingress rule %d: %w", i+1, err)
		}
		p.ingress = append(p.ingress, r)
	}
	for i, source := range spec.Egress {
		r, err := p.readRule(source.To, source.Ports)
		if err != nil {
			return fmt.Errorf("egress rule %d: %w", i+1, err)
		}
		p.egress = append(p.egress, r)
	}
	return nil
}

// readTypes takes any letter case, as the packet filters for MultiNetworkPolicy do. Without policyTypes
// it restricts what NetworkPolicy would, and what those filters would: some take "egress: []" to deny all.
func (p *policy) readTypes(spec *networkingv1.NetworkPolicySpec) error {
	if len(spec.PolicyTypes) == 0 {
		p.restrictsIngress, p.restrictsEgress = true, spec.Egress != nil
		return nil
	}
	var ingress, egress bool
	for _, kind := range spec.PolicyTypes {
		switch strings.ToLower(string(kind)) {
		case "ingress":
			ingress = true
		case "egress":
			egress = true
		default:
			return fmt.Errorf("policyTypes has %.20q: write Ingress or Egress", kind)
		}
	}
	p.restrictsIngress, p.restrictsEgress = ingress, egress
	return nil
}

func (p *policy) readRule(peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) (r rule, err error) {
	p.size += 1 + len(peers) + len(ports)
	r.AnyPeer = len(peers) == 0
	for i := range peers {
		if err := p.readPeer(&r, &peers[i]); err != nil {
			return r, fmt.Errorf("peer %d: %w", i+1, err)
		}
	}
	for i := range ports {
		port, err := readPort(&ports[i])
		if err != nil {
			return r, fmt.Errorf("port %d: %w", i+1, err)
		}
		r.Ports = append(r.Ports, port)
	}
	return r, nil
}

func (p *policy) readPeer(r *rule, peer *networkingv1.NetworkPolicyPeer) error {
	hasSelector := peer.PodSelector != nil || peer.NamespaceSelector != nil
	if hasSelector == (peer.IPBlock != nil) {
		return errors.New("write either an ipBlock or selectors")
	}
	if hasSelector {
		p.size += sizeOf(peer.PodSelector) + sizeOf(peer.NamespaceSelector)
		selector, err := readSelector(peer, p.Namespace)
		r.selectors = append(r.selectors, selector)
		return err
	}
	p.size += len(peer.IPBlock.Except)
	block, err := readBlock(peer.IPBlock)
	r.Blocks = append(r.Blocks, block)
	return err
}

// sizeOf counts the labels that a selector names.
func sizeOf(selector *metav1.LabelSelector) int {
	if selector == nil {
		return 0
	}
	size := len(selector.MatchLabels)
	for _, expression := range selector.MatchExpressions {
		size += max(len(expression.Values), 1)
	}
	return size
}

func readSelector(peer *networkingv1.NetworkPolicyPeer, namespace string) (s peerSelector, err error) {
	s.pods = labels.Everything()
	if peer.PodSelector != nil {
		s.pods, err = metav1.LabelSelectorAsSelector(peer.PodSelector)
		if err != nil {
			return s, fmt.Errorf("podSelector: %w", err)
		}
	}
	if peer.NamespaceSelector == nil {
		s.key = fmt.Sprintf("pods %q in namespace %q", s.pods, namespace)
		return s, nil
	}
	s.namespaces, err = metav1.LabelSelectorAsSelector(peer.NamespaceSelector)
	if err != nil {
		return s, fmt.Errorf("namespaceSelector: %w", err)
	}
	s.key = fmt.Sprintf("pods %q in namespaces %q", s.pods, s.namespaces)
	return s, nil
}

func readBlock(source *networkingv1.IPBlock) (block labelpolicy.Block, err error) {
	block.CIDR, err = readCIDR(source.CIDR)
	if err != nil {
		return block, err
	}
	for _, text := range source.Except {
		except, err := readCIDR(text)
		if err != nil {
			return block, err
		}
		if !block.CIDR.Overlaps(except) {
			return block, fmt.Errorf("the exception %v is outside %v", except, block.CIDR)
		}
		block.Except = append(block.Except, except)
	}
	return block, nil
}

func readCIDR(text string) (netip.Prefix, error) {
	cidr, err := netip.ParsePrefix(text)
	if err != nil || cidr.Addr().Is4In6() {
		return cidr, fmt.Errorf("%.50q is not a CIDR such as 192.0.2.0/24", text)
	}
	return cidr.Masked(), nil
}

func readPort(source *networkingv1.NetworkPolicyPort) (labelpolicy.PortRange, error) {
	port := labelpolicy.PortRange{Protocol: labelpolicy.TCP}
	if source.Protocol != nil {
		port.Protocol = labelpolicy.Protocol(strings.ToUpper(string(*source.Protocol)))
	}
	if !slices.Contains([]corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP}, corev1.Protocol(port.Protocol)) {
		return port, fmt.Errorf("protocol is %.20q: write TCP or UDP", port.Protocol)
	}
	// No name is all digits, so "4420" is a number that its author has quoted.
	var given intstr.IntOrString
	if source.Port != nil {
		given = intstr.Parse(source.Port.String())
	}
	switch {
	case source.EndPort != nil && (source.Port == nil || given.Type == intstr.String):
		return port, errors.New("endPort needs a port that is a number")
	case source.Port == nil:
		port.Last = math.MaxUint16
		return port, nil
	case given.Type == intstr.String && len(validation.IsValidPortName(given.StrVal)) > 0:
		return port, fmt.Errorf("%.20q is neither a number nor a port's name", given.StrVal)
	case given.Type == intstr.String:
		port.Name = given.StrVal
		return port, nil
	}
	last := given.IntVal
	if source.EndPort != nil {
		last = *source.EndPort
	}
	if given.IntVal < 1 || last < given.IntVal || last > math.MaxUint16 {
		return port, fmt.Errorf("%d to %d is not a range within 1 to 65535", given.IntVal, last)
	}
	port.First, port.Last = uint16(given.IntVal), uint16(last)
	return port, nil
}
