//go:build kubernetes

package kubernetes

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// policyCluster has a real API server, and nodes made of namespaces. The test is their kubelet and Multus.
type policyCluster struct {
	*cluster
	api   kubernetes.Interface
	nodes *testnet.Cluster
	// kubeconfig has the chart's service account, and so its RBAC.
	kubeconfig string
}

func newPolicyCluster(t *testing.T) *policyCluster {
	return newClusterWith(t, "--set networkPolicy.enabled=true")
}

func newClusterWith(t *testing.T, helmOptions string) *policyCluster {
	bePatient(t)
	c := &policyCluster{cluster: newCluster(t)}
	c.api = kubernetes.NewForConfigOrDie(c.restConfig())
	c.nodes = Must(testnet.New(built("rdma-cm-plugin"), c.dir))(t)
	t.Cleanup(c.nodes.Close)
	c.run("helm install rdma-cm-plugin deploy/helm -n kube-system %s", helmOptions)
	c.kubeconfig = c.writeKubeconfig("controller", strings.TrimSpace(c.run("kubectl -n kube-system create token rdma-cm-plugin")))
	c.run("kubectl create serviceaccount default")
	return c
}

func (c *policyCluster) startController(n *testnet.Node, env ...string) (*Process, *exec.Cmd) {
	cmd := exec.Command(built("rdma-cm-plugin-controller"), "--network-policy", "--node", n.Name, "--socket", string(n.Agent), "--kubeconfig", c.kubeconfig)
	cmd.Env = env
	p := Start(c.t, c.ns, cmd)
	c.t.Cleanup(func() {
		if c.t.Failed() {
			c.t.Logf("the controller of %s:\n%s", n.Name, p.Output())
		}
	})
	return p, cmd
}

// podOn is a pod as it is once Multus has given it an address on default/rdma.
func podOn(node, namespace, name, ip string, labels map[string]string) *corev1.Pod {
	status := fmt.Sprintf(`[{"name": "cluster", "interface": "eth0", "ips": ["198.18.1.2"], "default": true}, {"name": "default/rdma", "interface": "net1", "ips": [%q]}]`, ip)
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: labels,
		Annotations: map[string]string{"k8s.v1.cni.cncf.io/networks": "default/rdma", "k8s.v1.cni.cncf.io/network-status": status}},
		Spec: corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "main", Image: "none"}}}}
}

// attach gives a pod of the API its namespace and software VF.
func (c *policyCluster) attach(n *testnet.Node, namespace, name, cidr string) *testnet.Pod {
	p := Must(n.NewPod(name))(c.t)
	p.Namespace = namespace
	OK(c.t, p.Attach("net1", `"bridge": "`+testnet.Bridge+`"`, cidr))
	return p
}

func (c *policyCluster) startPod(n *testnet.Node, name, ip string, labels map[string]string) (*testnet.Pod, *client.Client) {
	Must(c.api.CoreV1().Pods("default").Create(c.t.Context(), podOn(n.Name, "default", name, ip, labels), metav1.CreateOptions{}))(c.t)
	p := c.attach(n, "default", name, ip+"/24")
	return p, Client(c.t, p)
}

func (c *policyCluster) label(namespace, pod, key, value string) error {
	patch := fmt.Appendf(nil, `{"metadata": {"labels": {%q: %q}}}`, key, value)
	return Err(c.api.CoreV1().Pods(namespace).Patch(c.t.Context(), pod, types.MergePatchType, patch, metav1.PatchOptions{}))
}

// reaches fails the test at anything but a connection or a denial.
func reaches(t *testing.T, from *client.Client, address string) bool {
	t.Helper()
	conn, err := (&client.Dialer{Client: from}).Dial(Context(t), address)
	if err == nil {
		OK(t, conn.Close())
	} else if !errors.Is(err, cm.ErrDenied) {
		Fails(t, err, "denied by policy")
	}
	return err == nil
}

func awaitFinding(t *testing.T, n *testnet.Node, text string) {
	t.Helper()
	Eventually(t, "doctor would say: "+text, func() bool { return strings.Contains(fmt.Sprint(Get[nodeapi.Findings](t, n, "findings", "")), text) })
}

func TestPolicyByLabel(t *testing.T) {
	const storage = "192.0.2.1:7174"
	c := newPolicyCluster(t)
	near, far := Node(t, c.nodes, "near", "--network-policy", "--expect-controller"), Node(t, c.nodes, "far", "--network-policy")
	awaitFinding(t, near, "it has not reported")
	Contains(t, HTTPGet(t, near, "/readyz"), "503", "the controller has sent no policy by label")
	controller, _ := c.startController(near)
	c.startController(far)
	awaitFinding(t, near, "the cluster does not serve")
	Eventually(t, "a node without pods is ready", func() bool { return strings.Contains(HTTPGet(t, near, "/readyz"), "200 OK") })
	_, trainer := c.startPod(far, "trainer", "192.0.2.2", map[string]string{"role": "trainer"})
	strangerPod, stranger := c.startPod(far, "stranger", "192.0.2.3", nil)

	// The watch of policies is still waiting to try again, so the pod is heard of before its policy.
	c.addPolicyCRD()
	c.apply(c.example("label-policy.yaml"))
	storagePod, server := c.startPod(near, "storage", "192.0.2.1", map[string]string{"app": "storage"})
	Serve(t, server, ":7174")
	Serve(t, server, ":7175")
	Eventually(t, "the trainer is let in", func() bool {
		Equal(t, "the stranger gets in while the agent catches up", reaches(t, stranger, storage), false)
		return reaches(t, trainer, storage)
	})
	Equal(t, "another port", reaches(t, trainer, "192.0.2.1:7175"), false)
	Contains(t, Must(storagePod.Run(Context(t), "why"))(t), "default/trainer (192.0.2.2", "denied by MultiNetworkPolicy default/storage")
	Contains(t, Must(strangerPod.Run(Context(t), "why"))(t), "default/storage (192.0.2.1", "the peer's policy denies it")
	Eventually(t, "both ends have an Event", func() bool {
		events := c.run("kubectl get events --field-selector reason=RDMADenied")
		return strings.Contains(events, "pod/storage") && strings.Contains(events, "pod/stranger")
	})

	OK(t, errors.Join(c.label("default", "stranger", "role", "trainer"), c.label("default", "trainer", "role", "retired")))
	Eventually(t, "the labels count", func() bool { return reaches(t, stranger, storage) && !reaches(t, trainer, storage) })

	// Without the API server the last policy holds, through a new sandbox, a new agent and a new controller.
	c.apiServer.Kill()
	holds := func(when string) {
		Equal(t, when, fmt.Sprint(reaches(t, stranger, storage), reaches(t, trainer, storage)), "true false")
	}
	awaitFinding(t, near, "the last known policy is in force")
	holds("without the API server")
	Must(storagePod.CNI("DEL", "net1", `"bridge": "br0"`))(t)
	Serve(t, Client(t, c.attach(near, "default", "storage", "192.0.2.1/24")), ":7174")
	Sh(t, strangerPod.NS, "ip neigh flush all")
	Eventually(t, "the new sandbox is reached", func() bool { return Err((&client.Dialer{Client: stranger}).Dial(Context(t), storage)) == nil })
	controller.Kill()
	near.Stop(syscall.SIGKILL)
	OK(t, near.Start())
	c.startController(near)
	awaitFinding(t, near, "still reading the cluster")
	Equal(t, "the stranger, after the restarts", reaches(t, stranger, storage), true)

	c.startAPIServer()
	c.run("kubectl delete multi-networkpolicies storage")
	Eventually(t, "the pod is open again", func() bool { return Err((&client.Dialer{Client: trainer}).Dial(Context(t), storage)) == nil })
}

func TestMistakesFailClosed(t *testing.T) {
	const storage = "192.0.2.1:7174"
	c := newPolicyCluster(t)
	c.addPolicyCRD()
	near, far := Node(t, c.nodes, "near", "--network-policy"), Node(t, c.nodes, "far", "--network-policy")
	c.startController(near)
	c.startController(far)
	_, server := c.startPod(near, "storage", "192.0.2.1", map[string]string{"app": "storage"})
	_, trainer := c.startPod(far, "trainer", "192.0.2.2", map[string]string{"role": "trainer"})
	Serve(t, server, ":7174")
	Eventually(t, "the trainer gets in", func() bool { return reaches(t, trainer, storage) })
	awaitEvent := func(object, text string) {
		Eventually(t, object+" has an Event with: "+text, func() bool {
			return strings.Contains(c.run("kubectl events --for %s", object), text)
		})
	}

	c.apply(strings.Replace(c.example("label-policy.yaml"), "policy-for: rdma", "policy-for: rmda", 1))
	awaitEvent("multi-networkpolicies/storage", `for the network "rmda", which does not exist`)
	Eventually(t, "the pod that it selects is closed", func() bool { return !reaches(t, trainer, storage) })
	c.apply(`{"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition", "metadata": {"name": "rmda"}}`)
	Eventually(t, "a policy for another network is none of ours", func() bool { return reaches(t, trainer, storage) })

	// The newcomer is on a node whose link the probe of ADD did not reach.
	c.apply(c.example("label-policy.yaml"))
	island := Node(t, c.nodes, "island", "--network-policy")
	Sh(t, island.NS, "ip link set uplink down")
	c.startController(island)
	// The API's times are in whole seconds, and names would break a tie.
	time.Sleep(time.Second)
	_, newcomer := c.startPod(island, "a-newcomer", "192.0.2.2", nil)
	awaitEvent("pod/a-newcomer", "another pod had its address 192.0.2.2")
	_, neighbour := c.startPod(island, "neighbour", "192.0.2.3", nil)
	Serve(t, neighbour, ":1")
	Fails(t, Err((&client.Dialer{Client: newcomer}).Dial(Context(t), "192.0.2.3:1")), "another pod had its address")
	Equal(t, "the holder gets in", reaches(t, trainer, storage), true)
}
