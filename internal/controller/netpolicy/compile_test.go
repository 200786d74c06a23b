package netpolicy

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const requests, statuses = "k8s.v1.cni.cncf.io/networks", "k8s.v1.cni.cncf.io/network-status"

func localPod(namespace string, annotations map[string]string) *pod {
	return readPod(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "pod", UID: "uid", Annotations: annotations}, Spec: corev1.PodSpec{NodeName: "here"}}, "here")
}

// policyOf is nil if the spec is not JSON.
func policyOf(namespace, name, spec string) *policy { return policyFor("rdma", namespace, name, spec) }

func policyFor(networks, namespace, name, spec string) *policy {
	var object unstructured.Unstructured
	if object.UnmarshalJSON(fmt.Appendf(nil, `{"apiVersion": "k8s.cni.cncf.io/v1beta1", "kind": "MultiNetworkPolicy", "spec": %s,
		"metadata": {"namespace": %q, "name": %q, "annotations": {%q: %q}}}`, spec, namespace, name, PolicyForAnnotation, networks)) != nil {
		return nil
	}
	return readPolicy(&object)
}

func attachedIn(namespace string) nodeapi.Attached {
	return nodeapi.Attached{Identity: nodeapi.Identity{Namespace: namespace, Pod: "pod", UID: "uid"}, Interface: "net1", Network: "rdma"}
}

// hear says how an attachment answers a request for port 4420.
func hear(t *testing.T, c *cluster, at nodeapi.Attached, others ...nodeapi.Attached) string {
	judge := judgeOf(t, c.compile(append(others, at)))
	r := &labelpolicy.Request{Pod: at.Identity, Interface: at.Interface, Inbound: true, Peer: netip.MustParseAddr("192.0.2.7"), ServiceID: mad.SpaceTCP.Service(4420)}
	if judge.Decide(r).Allowed {
		return "allowed"
	}
	return judge.Explain(r)
}

func TestInvalidPolicyAllowsNothing(t *testing.T) {
	for spec, want := range map[string]string{
		`{"ingress": [{}, {"from": [{"ipBlock": {"cidr": "192.0.2.7"}}]}]}`:                            `ingress rule 2: peer 1: "192.0.2.7" is not a CIDR`,
		`{"ingress": [{"from": [{"ipBlock": {"cidr": "192.0.2.0/24", "except": ["192.2.0.7/32"]}}]}]}`: "is outside 192.0.2.0/24",
		`{"ingress": [{"from": [{}]}]}`: "either an ipBlock or selectors",
		`{"ingress": [{"from": [{"podSelector": {}, "ipBlock": {"cidr": "0.0.0.0/0"}}]}]}`:         "either an ipBlock or selectors",
		`{"ingress": [{"ports": [{"port": 70000}]}]}`:                                              "within 1 to 65535",
		`{"ingress": [{"ports": [{"port": 5000, "endPort": 4000}]}]}`:                              "5000 to 4000",
		`{"ingress": [{"ports": [{"endPort": 5000}]}]}`:                                            "endPort needs",
		`{"ingress": [{"ports": [{"port": ""}]}]}`:                                                 "neither a number nor",
		`{"ingress": [{"ports": [{"protocol": "RDMA"}]}]}`:                                         "write TCP or UDP",
		`{"policyTypes": ["in"], "ingress": [{}]}`:                                                 "write Ingress or Egress",
		`{"podSelector": {"matchExpressions": [{"key": "a", "operator": "Is"}]}, "ingress": [{}]}`: "podSelector:",
		`{"ingress": [{"form": [{"podSelector": {}}]}]}`:                                           "ingress[0].form",
		`{"ingress": [{"from": [{"podSelector": {"app": "a"}}]}]}`:                                 "podSelector.app",
		`{"ingress": {}}`: "not valid",
	} {
		c := &cluster{pods: []*pod{localPod("a", nil)}, policies: []*policy{policyOf("a", "broken", spec)}}
		Contains(t, hear(t, c, attachedIn("a")), "denied by MultiNetworkPolicy a/broken (not valid: ", want)
	}
	quoted := &cluster{pods: []*pod{localPod("a", nil)}, policies: []*policy{policyOf("a", "quoted", `{"ingress": [{"ports": [{"port": "4420"}]}]}`)}}
	Equal(t, "a port in quotes", hear(t, quoted, attachedIn("a")), "allowed")
}

func TestOneTenantsHugePolicy(t *testing.T) {
	manyRules := `{"ingress": [{}` + strings.Repeat(",{}", maxNamespaceSize) + "]}"
	manyValues := `{"ingress": [{}, {"from": [{"podSelector": {"matchExpressions": [{"key": "a", "operator": "In", "values": ["b"` + strings.Repeat(`,"b"`, maxNamespaceSize) + "]}]}}]}]}"
	for _, huge := range []string{manyRules, manyValues} {
		c := &cluster{pods: []*pod{localPod("a", nil), localPod("b", nil)}, policies: []*policy{policyOf("a", "huge", huge), policyOf("b", "small", `{"ingress": [{}]}`)}}
		Contains(t, hear(t, c, attachedIn("a"), attachedIn("b")), "a/huge (over the limit of 8192")
		Equal(t, "the other tenant", hear(t, c, attachedIn("b"), attachedIn("a")), "allowed")
	}
}

func TestWhichNetworkAnInterfaceIsOn(t *testing.T) {
	const byNetwork, undecided = "a/only-443: no ingress rule allows", "a/only-443, until Multus has said which network net1 is on"
	for _, c := range []struct {
		annotations map[string]string
		want        string
	}{
		{nil, byNetwork},
		{map[string]string{requests: "rdma,rdma"}, byNetwork},
		{map[string]string{requests: "b/rdma"}, "allowed"},
		{map[string]string{requests: "other,third"}, "allowed"},
		{map[string]string{requests: "other,rdma"}, undecided},
		{map[string]string{requests: `[{"name": "other"}, {"name": "rdma"}]`, statuses: `[{"name": "a/other", "interface": "net1"}]`}, "allowed"},
		{map[string]string{requests: "other,rdma", statuses: `[{"name": "rdma", "interface": "net1"}]`}, byNetwork},
		{map[string]string{requests: "[null]", statuses: "{"}, byNetwork},
		{map[string]string{defaultNetworkAnnotation: "rdma"}, undecided},
		{map[string]string{defaultNetworkAnnotation: "a/rdma", statuses: `[{"name": "a/rdma", "interface": "net1", "default": true}]`}, byNetwork},
		{map[string]string{requests: "other", statuses: `[{"name": "a/rdma", "interface": "net1", "default": true}]`}, byNetwork},
		{map[string]string{corev1.MirrorPodAnnotationKey: "another"}, "until the agent has learnt"},
	} {
		known := &cluster{pods: []*pod{localPod("a", c.annotations)}, policies: []*policy{policyOf("a", "only-443", `{"ingress": [{"ports": [{"port": 443}]}]}`)}}
		known.networks = networkSet{"a/rdma": true}
		Contains(t, hear(t, known, attachedIn("a")), c.want)
	}
}

func TestWhatPolicyForNames(t *testing.T) {
	const applies, untouched, closed = "a/only-443: no ingress rule allows", "allowed", "a/only-443 (for the network"
	on := func(network string) map[string]string {
		return map[string]string{statuses: fmt.Sprintf(`[{"name": %q, "interface": "net1", "ips": ["192.0.2.1"]}]`, network)}
	}
	for entries, want := range map[string]string{
		"system/rail1": applies, "rail1": applies, "system/rail*": applies, "rail?": applies, "*": applies, "Rail1 , typo": applies,
		"system/rail2": untouched, "rail2": untouched, "own": untouched,
		"typo": closed, "rail2,typo": closed, "a/rail1": closed, "rial*": closed, "[": closed, "b/forged": closed,
		"":                                      "(for no network",
		strings.Repeat("rail2,", 300) + "rail1": "over the limit of 256",
	} {
		c := &cluster{pods: []*pod{localPod("a", on("system/rail1")), localPod("b", on("b/forged"))},
			policies: []*policy{policyFor(entries, "a", "only-443", `{"ingress": [{"ports": [{"port": 443}]}]}`)},
			networks: networkSet{"system/rail1": true, "system/rail2": true, "a/own": true}}
		Contains(t, entries+": "+hear(t, c, attachedIn("a")), want)
		mistakes := c.compile([]nodeapi.Attached{attachedIn("a")}).mistakes
		Equal(t, entries+" gets an Event", len(mistakes) == 1, want != applies && want != untouched)
	}
}

func TestWhatThePacketFiltersTake(t *testing.T) {
	p := policyOf("a", "p", `{"policyTypes": ["ingress"], "podSelector": {"stray": null}, "ingress": [{"ports": [{"protocol": "tcp"}]}]}`)
	Equal(t, "another letter case", hear(t, &cluster{pods: []*pod{localPod("a", nil)}, policies: []*policy{p}}, attachedIn("a")), "allowed")
	Equal(t, "it restricts egress", p.restrictsEgress, false)
	Equal(t, "an empty egress does", policyOf("a", "p", `{"egress": []}`).restrictsEgress, true)
}

func TestClaimOfAnExtendedResource(t *testing.T) {
	full := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "uid"},
		Status: corev1.PodStatus{ExtendedResourceClaimStatus: &corev1.PodExtendedResourceClaimStatus{ResourceClaimName: "made"}}}
	Equal(t, "its pod can be a peer", readPod(new(trimPod(full)), "here").isOfInterest(), true)
}

func TestNewcomerIsClosed(t *testing.T) {
	withSandbox := func(namespace string, since int64, ready corev1.ConditionStatus) *pod {
		full := &corev1.Pod{Spec: corev1.PodSpec{NodeName: "here"}}
		full.Namespace, full.Name, full.UID = namespace, "pod", types.UID(namespace)
		full.Annotations = map[string]string{statuses: `[{"name": "x/rdma", "interface": "net1", "ips": ["192.0.2.7"]}]`,
			corev1.MirrorPodAnnotationKey: "uid"}
		full.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReadyToStartContainers, Status: ready, LastTransitionTime: metav1.Unix(since, 0)}}
		return readPod(new(trimPod(full)), "here")
	}
	c := &cluster{pods: []*pod{withSandbox("a", 20, "True"), withSandbox("b", 10, "True")}}
	const closed = "another pod had its address 192.0.2.7 on network x/rdma first"
	Contains(t, hear(t, c, attachedIn("a")), closed)
	Equal(t, "the holder", hear(t, c, attachedIn("b")), "allowed")
	peers := c.compile([]nodeapi.Attached{attachedIn("a")}).Peers
	Equal(t, "who has the address", fmt.Sprint(len(peers), peers[0].Name), "1b/pod")

	c.pods = append(c.pods, withSandbox("older", 1, "True"))
	Contains(t, hear(t, c, attachedIn("older")), closed)
	c.pods = []*pod{withSandbox("a", 20, "True"), withSandbox("b", 10, "False")}
	Equal(t, "once the holder's sandbox has gone", hear(t, c, attachedIn("a")), "allowed")
}

func TestEventsAreRepeatedBeforeTheyExpire(t *testing.T) {
	recorder, now := record.NewFakeRecorder(10), time.Now()
	a, m := announcer{recorder: recorder}, mistakeIn(policyOf("a", "p", `{"ingress": {}}`))
	for i, after := range []time.Duration{0, time.Minute, repeatAfter} {
		a.announce([]mistake{m, m}, now.Add(after))
		Equal(t, "the Events", len(recorder.Events), max(i, 1))
	}
}

func FuzzPolicy(f *testing.F) {
	f.Add(`{"podSelector": {"matchLabels": {}}, "ingress": [{"from": [{"namespaceSelector": {}}, {"ipBlock": {"cidr": "::/0", "except": ["::1/128"]}}], "ports": [{"port": 1, "endPort": 2}]}]}`)
	f.Fuzz(func(t *testing.T, spec string) {
		p := policyOf("a", "fuzzed", spec)
		if p == nil {
			return
		}
		c := &cluster{pods: []*pod{localPod("a", nil)}, policies: []*policy{p}}
		if verdict := hear(t, c, attachedIn("a")); p.problem != "" && p.restrictsIngress && p.selects.Empty() && verdict == "allowed" {
			t.Errorf("%s is not valid, and allows a connection", spec)
		}
	})
}

func FuzzAnnotations(f *testing.F) {
	f.Add(`[{"name": "rdma", "namespace": "a"}]`, `[{"name": "a/rdma", "interface": "net1", "ips": ["192.0.2.7", "fe80::1%x"]}]`)
	f.Fuzz(func(t *testing.T, requested, reported string) {
		p := localPod("a", map[string]string{requests: requested, statuses: reported})
		if len(p.addresses) > maxAddresses || hear(t, &cluster{pods: []*pod{p}}, attachedIn("a")) != "allowed" {
			t.Errorf("%+v", p)
		}
	})
}
