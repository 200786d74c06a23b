package netpolicy

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra/published"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// model is a cluster, and NetworkPolicy's documentation turned into loops. It shares no code with the product.
type model struct {
	namespaces map[string]map[string]string
	pods       []*modelPod
	policies   []*networkingv1.NetworkPolicy
}

type modelPod struct {
	namespace, name string
	labels          map[string]string
	local, claimed  bool
	ports           []corev1.ContainerPort
	interfaces      []modelInterface
}

type modelInterface struct{ name, network, ip string }

type attempt struct {
	pod      *modelPod
	on       modelInterface
	inbound  bool
	peer     string
	protocol corev1.Protocol
	// port is zero for a service that has none.
	port int32
}

func selects(selector *metav1.LabelSelector, labels map[string]string) bool {
	for key, want := range selector.MatchLabels {
		if labels[key] != want {
			return false
		}
	}
	for _, e := range selector.MatchExpressions {
		value, has := labels[e.Key]
		among := has && slices.Contains(e.Values, value)
		if !map[metav1.LabelSelectorOperator]bool{"In": among, "NotIn": !among, "Exists": has, "DoesNotExist": !has}[e.Operator] {
			return false
		}
	}
	return true
}

func isFor(p *networkingv1.NetworkPolicy, network string) bool {
	for name := range strings.SplitSeq(p.Annotations[PolicyForAnnotation], ", ") {
		if name == network || p.Namespace+"/"+name == network {
			return true
		}
	}
	return false
}

func restricts(p *networkingv1.NetworkPolicy, inbound bool) bool {
	switch {
	case len(p.Spec.PolicyTypes) == 0:
		return inbound || p.Spec.Egress != nil
	case inbound:
		return slices.Contains(p.Spec.PolicyTypes, "Ingress")
	}
	return slices.Contains(p.Spec.PolicyTypes, "Egress")
}

// holderOf goes by name, since the model's pods are all of one age.
func (m *model) holderOf(address modelInterface) (holder *modelPod) {
	for _, pod := range m.pods {
		has := slices.ContainsFunc(pod.interfaces, func(i modelInterface) bool { return i.ip == address.ip && i.network == address.network })
		if has && (holder == nil || pod.namespace+" "+pod.name < holder.namespace+" "+holder.name) {
			holder = pod
		}
	}
	return holder
}

func (m *model) hasDuplicate(a *attempt) bool {
	return slices.ContainsFunc(a.pod.interfaces, func(i modelInterface) bool { return i.network == a.on.network && m.holderOf(i) != a.pod })
}

// farEnds has the pods with the peer's address: on the same network, or failing that on one of the policy's.
func (m *model) farEnds(p *networkingv1.NetworkPolicy, a *attempt) (pods []*modelPod) {
	for _, isNear := range []bool{true, false} {
		for _, pod := range m.pods {
			for _, i := range pod.interfaces {
				isOnNetwork := (isNear && i.network == a.on.network) || (!isNear && isFor(p, i.network))
				if i.ip == a.peer && isOnNetwork && m.holderOf(i) == pod {
					pods = append(pods, pod)
				}
			}
		}
		if len(pods) > 0 {
			break
		}
	}
	return pods
}

func inCIDR(cidr, ip string) bool {
	_, block, _ := net.ParseCIDR(cidr)
	return block.Contains(net.ParseIP(ip))
}

func (m *model) isPeer(p *networkingv1.NetworkPolicy, peer networkingv1.NetworkPolicyPeer, a *attempt) bool {
	if block := peer.IPBlock; block != nil {
		return inCIDR(block.CIDR, a.peer) && !slices.ContainsFunc(block.Except, func(except string) bool { return inCIDR(except, a.peer) })
	}
	for _, pod := range m.farEnds(p, a) {
		inNamespace := pod.namespace == p.Namespace
		if peer.NamespaceSelector != nil {
			inNamespace = selects(peer.NamespaceSelector, m.namespaces[pod.namespace])
		}
		if inNamespace && (peer.PodSelector == nil || selects(peer.PodSelector, pod.labels)) {
			return true
		}
	}
	return false
}

func (m *model) isPort(p *networkingv1.NetworkPolicy, port networkingv1.NetworkPolicyPort, a *attempt) bool {
	protocol := corev1.ProtocolTCP
	if port.Protocol != nil {
		protocol = *port.Protocol
	}
	switch {
	case a.port == 0 || protocol != a.protocol:
		return false
	case port.Port == nil:
		return true
	case port.EndPort != nil:
		return port.Port.IntVal <= a.port && a.port <= *port.EndPort
	case port.Port.Type == intstr.Int:
		return port.Port.IntVal == a.port
	}
	listeners := []*modelPod{a.pod}
	if !a.inbound {
		listeners = m.farEnds(p, a)
	}
	return slices.ContainsFunc(listeners, func(pod *modelPod) bool {
		return slices.Contains(pod.ports, corev1.ContainerPort{Name: port.Port.StrVal, Protocol: protocol, ContainerPort: a.port})
	})
}

func (m *model) ruleAllows(p *networkingv1.NetworkPolicy, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort, a *attempt) bool {
	return (len(peers) == 0 || slices.ContainsFunc(peers, func(peer networkingv1.NetworkPolicyPeer) bool { return m.isPeer(p, peer, a) })) &&
		(len(ports) == 0 || slices.ContainsFunc(ports, func(port networkingv1.NetworkPolicyPort) bool { return m.isPort(p, port, a) }))
}

// decide gives the policies that restrict an attempt, and those of them that allow it.
func (m *model) decide(a *attempt) (restricting, allowing []string) {
	for _, p := range m.policies {
		isForNone := p.Annotations[PolicyForAnnotation] == ""
		applies := isForNone || isFor(p, a.on.network)
		if p.Namespace != a.pod.namespace || !applies || !selects(&p.Spec.PodSelector, a.pod.labels) || !restricts(p, a.inbound) {
			continue
		}
		name := p.Namespace + "/" + p.Name
		restricting = append(restricting, name)
		if isForNone {
			continue
		}
		for _, r := range p.Spec.Ingress {
			if a.inbound && m.ruleAllows(p, r.From, r.Ports, a) {
				allowing = append(allowing, name)
			}
		}
		for _, r := range p.Spec.Egress {
			if !a.inbound && m.ruleAllows(p, r.To, r.Ports, a) {
				allowing = append(allowing, name)
			}
		}
	}
	return restricting, allowing
}

// generator draws from small sets, so that things often match and collide.
type generator struct{ *rand.Rand }

func pick[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

func upTo[T any](g generator, most int, one func() T) (all []T) {
	for range g.IntN(most + 1) {
		all = append(all, one())
	}
	return all
}

func (g generator) namespace() string { return pick(g, "red", "blue", "green") }
func (g generator) network() string   { return pick(g, "red/a", "red/a", "blue/a", "blue/b") }
func (g generator) key() string       { return pick(g, "app", "tier") }
func (g generator) value() string     { return pick(g, "x", "y") }
func (g generator) port() int32       { return pick[int32](g, 1, 2, 3, 4, 65535) }

func (g generator) ip() string {
	return fmt.Sprint(pick(g, "192.0.2.", "192.0.2.", "2001:db8::"), 1+g.IntN(9))
}

func (g generator) labels() map[string]string {
	labels := map[string]string{}
	for range g.IntN(3) {
		labels[g.key()] = g.value()
	}
	return labels
}

func (g generator) selector() *metav1.LabelSelector {
	s := &metav1.LabelSelector{MatchExpressions: upTo(g, 1, func() metav1.LabelSelectorRequirement {
		return pick(g, metav1.LabelSelectorRequirement{Key: g.key(), Operator: pick[metav1.LabelSelectorOperator](g, "Exists", "DoesNotExist")},
			metav1.LabelSelectorRequirement{Key: g.key(), Operator: pick[metav1.LabelSelectorOperator](g, "In", "NotIn"), Values: []string{g.value(), g.value()}})
	})}
	if g.IntN(3) == 0 {
		s.MatchLabels = g.labels()
	}
	return s
}

func (g generator) peer() networkingv1.NetworkPolicyPeer {
	v4 := &networkingv1.IPBlock{CIDR: pick(g, "0.0.0.0/0", "192.0.2.0/29", "192.0.2.5/29"), Except: upTo(g, 2, func() string { return pick(g, "192.0.2.2/31", "192.0.2.4/30", "192.0.2.1/32") })}
	v6 := &networkingv1.IPBlock{CIDR: pick(g, "::/0", "2001:db8::/125"), Except: upTo(g, 1, func() string { return "2001:db8::4/126" })}
	return pick(g, networkingv1.NetworkPolicyPeer{PodSelector: g.selector()}, networkingv1.NetworkPolicyPeer{NamespaceSelector: g.selector()},
		networkingv1.NetworkPolicyPeer{NamespaceSelector: g.selector(), PodSelector: g.selector()}, networkingv1.NetworkPolicyPeer{IPBlock: pick(g, v4, v6)})
}

func (g generator) policyPort() networkingv1.NetworkPolicyPort {
	first := g.port()
	port := pick(g, networkingv1.NetworkPolicyPort{}, networkingv1.NetworkPolicyPort{Port: new(intstr.FromInt32(first))},
		networkingv1.NetworkPolicyPort{Port: new(intstr.FromInt32(first)), EndPort: new(max(first, g.port()))},
		networkingv1.NetworkPolicyPort{Port: new(intstr.FromString(pick(g, "data", "control")))})
	port.Protocol = pick(g, nil, nil, new(corev1.ProtocolTCP), new(corev1.ProtocolUDP), new(corev1.ProtocolSCTP))
	return port
}

func (g generator) policy(name string) *networkingv1.NetworkPolicy {
	p := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: g.namespace(), Name: name,
		Annotations: map[string]string{PolicyForAnnotation: strings.Join(upTo(g, 3, func() string { return pick(g, g.network(), "a") }), ", ")}}}
	p.Spec = networkingv1.NetworkPolicySpec{PodSelector: *g.selector(),
		PolicyTypes: upTo(g, 2, func() networkingv1.PolicyType { return pick[networkingv1.PolicyType](g, "Ingress", "Egress") }),
		Ingress: upTo(g, 2, func() networkingv1.NetworkPolicyIngressRule {
			return networkingv1.NetworkPolicyIngressRule{From: upTo(g, 3, g.peer), Ports: upTo(g, 2, g.policyPort)}
		}),
		Egress: upTo(g, 2, func() networkingv1.NetworkPolicyEgressRule {
			return networkingv1.NetworkPolicyEgressRule{To: upTo(g, 3, g.peer), Ports: upTo(g, 2, g.policyPort)}
		})}
	return p
}

func (g generator) model() *model {
	m := &model{namespaces: map[string]map[string]string{"red": g.labels(), "blue": g.labels(), "green": g.labels()}}
	for n := range 4 + g.IntN(20) {
		pod := &modelPod{namespace: g.namespace(), name: fmt.Sprint("pod-", n), labels: g.labels(), local: n < 4, claimed: g.IntN(4) == 0}
		pod.ports = upTo(g, 2, func() corev1.ContainerPort {
			return corev1.ContainerPort{Name: pick(g, "data", "control"), Protocol: pick(g, corev1.ProtocolTCP, corev1.ProtocolUDP), ContainerPort: g.port()}
		})
		for i := range 1 + g.IntN(2) {
			pod.interfaces = append(pod.interfaces, modelInterface{fmt.Sprint("net", i+1), g.network(), g.ip()})
		}
		m.pods = append(m.pods, pod)
	}
	for n := range g.IntN(30) {
		m.policies = append(m.policies, g.policy(fmt.Sprint("policy-", n)))
	}
	return m
}

func (p *modelPod) identity() nodeapi.Identity {
	return nodeapi.Identity{Namespace: p.namespace, Pod: p.name, UID: "uid-" + p.name}
}

// objects gives a pod as the API has it, with its addresses as Multus or as the DRA driver reports them.
func (p *modelPod) objects() (*corev1.Pod, *resourceapi.ResourceClaim) {
	full := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: p.namespace, Name: p.name, UID: types.UID(p.identity().UID), Labels: p.labels},
		Spec: corev1.PodSpec{NodeName: map[bool]string{true: "here", false: "there"}[p.local], Containers: []corev1.Container{{Ports: p.ports}}}}
	claim := &resourceapi.ResourceClaim{ObjectMeta: full.ObjectMeta}
	statuses := []string{`{"name": "cluster", "interface": "eth0", "ips": ["192.0.2.1"], "default": true}`}
	for _, i := range p.interfaces {
		statuses = append(statuses, fmt.Sprintf(`{"name": %q, "interface": %q, "ips": [%q]}`, i.network, i.name, i.ip))
		claim.Status.Devices = append(claim.Status.Devices, resourceapi.AllocatedDeviceStatus{Driver: published.DriverName,
			Data:        &runtime.RawExtension{Raw: fmt.Appendf(nil, `{"network": %q, "podUID": %q}`, i.network, full.UID)},
			NetworkData: &resourceapi.NetworkDeviceData{IPs: []string{i.ip + "/24"}}})
	}
	if p.claimed {
		full.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "rdma"}}
		return full, claim
	}
	full.Annotations = map[string]string{"k8s.v1.cni.cncf.io/network-status": "[" + strings.Join(statuses, ",") + "]"}
	return full, &resourceapi.ResourceClaim{}
}

// known is what the controller would hear of the model.
func (m *model) known(t *testing.T) (*cluster, []nodeapi.Attached) {
	c := &cluster{networks: networkSet{"red/a": true, "blue/a": true, "blue/b": true, "green/a": true}}
	var attachments []nodeapi.Attached
	for name, labels := range m.namespaces {
		c.namespaces = append(c.namespaces, &namespace{metav1.ObjectMeta{Name: name, Labels: labels}})
	}
	for _, p := range m.pods {
		full, fullClaim := p.objects()
		c.pods, c.claims = append(c.pods, readPod(new(trimPod(full)), "here")), append(c.claims, readClaim(fullClaim))
		for _, i := range p.interfaces {
			at := nodeapi.Attached{Identity: p.identity(), Interface: i.name, Network: "unrelated"}
			if p.claimed {
				at.ClaimNetwork = nodeapi.NetworkName(i.network)
			}
			if p.local {
				attachments = append(attachments, at)
			}
		}
	}
	for _, p := range m.policies {
		c.policies = append(c.policies, readPolicy(&unstructured.Unstructured{Object: Must(runtime.DefaultUnstructuredConverter.ToUnstructured(p))(t)}))
	}
	return c, attachments
}

// judgeOf takes a table the way that it gets to the agent.
func judgeOf(t testing.TB, table *compiled) *labelpolicy.Judge {
	return labelpolicy.NewJudge(Must(labelpolicy.Parse(Must(json.Marshal(table))(t)))(t))
}

func (g generator) attempt(m *model) (*attempt, *labelpolicy.Request) {
	pod := pick(g, m.pods[:4]...)
	a := &attempt{pod: pod, on: pick(g, pod.interfaces...), inbound: g.IntN(2) == 0, peer: g.ip(), protocol: corev1.ProtocolTCP, port: g.port()}
	space := pick(g, mad.SpaceTCP, mad.SpaceTCP, mad.SpaceIB, mad.SpaceUDP, mad.SpaceIPoIB)
	if space == mad.SpaceUDP || space == mad.SpaceIPoIB {
		a.protocol = corev1.ProtocolUDP
	}
	service := space.Service(uint16(a.port))
	if g.IntN(10) == 0 {
		service, a.port = 1<<40|service, 0
	}
	return a, &labelpolicy.Request{Pod: pod.identity(), Interface: a.on.name, Inbound: a.inbound, Peer: netip.MustParseAddr(a.peer), ServiceID: service}
}

func TestAgainstTheModel(t *testing.T) {
	const clusters, attempts = 400, 100
	outcomes := map[string]int{}
	for seed := range uint64(clusters) {
		g := generator{rand.New(rand.NewPCG(seed, 0))}
		m := g.model()
		known, attachments := m.known(t)
		table := known.compile(attachments)
		judge := judgeOf(t, table)
		for range attempts {
			a, request := g.attempt(m)
			restricting, allowing := m.decide(a)
			verdict, what := judge.Decide(request), fmt.Sprintf("with seed %d, the verdict on %+v", seed, request)
			switch {
			case m.hasDuplicate(a):
				outcomes["closed"]++
				Equal(t, what, verdict, labelpolicy.Verdict{})
			case len(restricting) == 0:
				outcomes["unrestricted"]++
				Equal(t, what, verdict, labelpolicy.Verdict{Allowed: true})
			case len(allowing) > 0:
				outcomes["allowed"]++
				Equal(t, what, verdict, labelpolicy.Verdict{Allowed: true, By: slices.Min(allowing)})
			default:
				outcomes["denied"]++
				Equal(t, what, verdict, labelpolicy.Verdict{})
				Contains(t, judge.Explain(request), slices.Min(restricting))
			}
		}
		// A table that differs is sent again, so the order of hearing must not matter.
		slices.Reverse(known.pods)
		slices.Reverse(known.policies)
		slices.Reverse(attachments)
		Equal(t, "the table in another order", string(Must(json.Marshal(known.compile(attachments)))(t)), string(Must(json.Marshal(table))(t)))
	}
	t.Log(outcomes)
	for _, outcome := range []string{"unrestricted", "allowed", "denied", "closed"} {
		Equal(t, "many attempts are "+outcome, outcomes[outcome] > clusters*attempts/20, true)
	}
}
