package netpolicy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Trial gives the verdicts that some policies would give, on pods that need not exist any more.
// It makes the table that a controller would, so that there is no second evaluator.
type Trial struct {
	policies   []*policy
	namespaces []*namespace
	networks   networkSet
}

// NewTrial takes the cluster's policies, and proposed ones. Those replace any of their name, and count as enforced.
// It fails if one of them is not valid.
func NewTrial(existing, proposed []unstructured.Unstructured, namespaces []corev1.Namespace, networks []nodeapi.NetworkName) (*Trial, error) {
	t := &Trial{networks: networkSet{}}
	for _, network := range networks {
		t.networks[network] = true
	}
	for _, n := range namespaces {
		t.namespaces = append(t.namespaces, &namespace{n.ObjectMeta})
	}
	for i := range existing {
		t.policies = append(t.policies, readPolicy(&existing[i]))
	}
	for i := range proposed {
		p := readPolicy(&proposed[i])
		if closed := (&directory{declared: t.networks}).resolve(p).closed; closed != nil || p.problem != "" {
			return nil, fmt.Errorf("the policy %s/%s would allow nothing, since it is %s", p.Namespace, p.Name, cmp.Or(closed, p).problem)
		}
		p.isAudited = false
		t.policies = slices.DeleteFunc(t.policies, func(other *policy) bool { return byName(other, p) == 0 })
		t.policies = append(t.policies, p)
	}
	return t, nil
}

// Judge is for one interface of a pod, and one peer on its network. peer is nil for an address that is no pod's.
func (t *Trial) Judge(own *corev1.Pod, ifName string, network nodeapi.NetworkName, peer *corev1.Pod, address netip.Addr) (*labelpolicy.Judge, nodeapi.Identity) {
	podOf := func(full *corev1.Pod, uid types.UID) *pod {
		return &pod{ObjectMeta: metav1.ObjectMeta{Namespace: full.Namespace, Name: full.Name, UID: uid, Labels: full.Labels}, ports: namedPorts(full)}
	}
	local := podOf(own, "own")
	local.runtimeUID, local.networks = "own", map[string]nodeapi.NetworkName{ifName: network}
	c := &cluster{pods: []*pod{local}, namespaces: t.namespaces, policies: t.policies, networks: t.networks}
	if peer != nil {
		far := podOf(peer, "peer")
		far.addresses = []labelpolicy.Address{{Network: network, IP: address}}
		c.pods = append(c.pods, far)
	}
	id := nodeapi.Identity{Namespace: own.Namespace, Pod: own.Name}
	return labelpolicy.NewJudge(&c.compile([]nodeapi.Attached{{Identity: id, Interface: ifName}}).Table), id
}

// NetworkOf is the one that Multus has given a pod's interface, or empty.
func NetworkOf(full *corev1.Pod, ifName string) nodeapi.NetworkName {
	return readPod(full, full.Spec.NodeName).networks[ifName]
}
