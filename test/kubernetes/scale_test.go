//go:build kubernetes

package kubernetes

import (
	"context"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var scale = flag.Bool("scale", false, "measure policy by label with 10,000 pods and 1,000 policies")

// The measured node has the most pods that a kubelet takes by default, and one in every namespace.
const namespaces, podsInAll, policiesInAll, podsOnNode = 100, 10_000, 1_000, 110

func namespaceOf(n int) string { return fmt.Sprint("team-", n%namespaces) }
func podName(n int) string     { return fmt.Sprint("worker-", n) }

func addressOfPod(n int) string {
	return netip.AddrFrom4([4]byte{10, 1, byte((n + 1) >> 8), byte(n + 1)}).String()
}

// bigPod has about the size of a training job's.
func bigPod(n int) *corev1.Pod {
	node := "near"
	if n >= podsOnNode {
		node = fmt.Sprint("node-", n%500)
	}
	p := podOn(node, namespaceOf(n), podName(n), addressOfPod(n), map[string]string{"app": fmt.Sprint("app-", n/namespaces%10), "role": "worker",
		"job": fmt.Sprint("job-", n/50), "index": fmt.Sprint(n), "app.kubernetes.io/managed-by": "training-operator", "controller-revision-hash": fmt.Sprintf("%010x", n*7919)})
	for i := range 40 {
		p.Spec.Containers[0].Env = append(p.Spec.Containers[0].Env, corev1.EnvVar{Name: fmt.Sprint("SETTING_", i), Value: strings.Repeat("x", 60)})
	}
	return p
}

// bigPolicy selects every pod of its namespace. One of its selectors is like no other policy's, and goes through a tenth of the cluster's pods.
func bigPolicy(n int) string {
	peers := fmt.Sprintf(`[{"podSelector": {"matchLabels": {"app": "app-%d"}}}, {"ipBlock": {"cidr": "198.51.100.0/24", "except": ["198.51.100.128/25"]}},
		{"namespaceSelector": {"matchLabels": {"group": "group-%d"}}, "podSelector": {"matchExpressions": [{"key": "role", "operator": "In", "values": ["worker", "role-%d"]}]}}]`, n/namespaces, n%10, n)
	ports := fmt.Sprintf(`[{"port": %d}, {"port": 5000, "endPort": 5099}]`, 4420+n/namespaces)
	return fmt.Sprintf(`{"apiVersion": "k8s.cni.cncf.io/v1beta1", "kind": "MultiNetworkPolicy",
		"metadata": {"name": "policy-%d", "annotations": {"k8s.v1.cni.cncf.io/policy-for": "default/rdma"}},
		"spec": {"podSelector": {}, "ingress": [{"from": %s, "ports": %s}], "egress": [{"to": %[2]s, "ports": %[3]s}]}}`, n, peers, ports)
}

func (c *policyCluster) inParallel(count int, one func(ctx context.Context, n int) error) {
	calls, ctx := errgroup.WithContext(c.t.Context())
	calls.SetLimit(8)
	for n := range count {
		calls.Go(func() error { return one(ctx, n) })
	}
	OK(c.t, calls.Wait())
}

func (c *policyCluster) populate() {
	core := c.api.CoreV1()
	c.inParallel(namespaces, func(ctx context.Context, n int) error {
		meta := metav1.ObjectMeta{Name: namespaceOf(n), Labels: map[string]string{"group": fmt.Sprint("group-", n%10)}}
		if err := Err(core.Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: meta}, metav1.CreateOptions{})); err != nil {
			return err
		}
		return Err(core.ServiceAccounts(meta.Name).Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}, metav1.CreateOptions{}))
	})
	c.inParallel(podsInAll, func(ctx context.Context, n int) error {
		return Err(core.Pods(namespaceOf(n)).Create(ctx, bigPod(n), metav1.CreateOptions{}))
	})
	c.inParallel(policiesInAll, func(ctx context.Context, n int) error {
		return core.RESTClient().Post().AbsPath("/apis/k8s.cni.cncf.io/v1beta1/namespaces", namespaceOf(n), "multi-networkpolicies").
			SetHeader("Content-Type", "application/json").SetHeader("Accept", "application/json").Body([]byte(bigPolicy(n))).Do(ctx).Error()
	})
}

// usage is a process's greatest resident memory in MiB, and its processor time in seconds.
func usage(t *testing.T, pid int) (peak, seconds float64) {
	process := Must(procfs.NewProc(pid))(t)
	return float64(Must(process.NewStatus())(t).VmHWM) / (1 << 20), Must(process.Stat())(t).CPUTime()
}

// The far pod is in the first pod's group of namespaces, and so is let in exactly while its role is worker.
const farPod = podsOnNode + 10

// timeChanges gives the times from asking for a change of the far pod's label to the first dial that shows it.
func (c *policyCluster) timeChanges(from *client.Client) string {
	const changes = 30
	var times []time.Duration
	for i := range changes {
		time.Sleep(time.Second)
		allowed, began := i%2 == 1, time.Now()
		OK(c.t, c.label(namespaceOf(farPod), podName(farPod), "role", map[bool]string{true: "worker", false: "idle"}[allowed]))
		for reaches(c.t, from, addressOfPod(0)+":4420") != allowed {
			time.Sleep(5 * time.Millisecond)
		}
		times = append(times, time.Since(began).Round(time.Millisecond))
	}
	slices.Sort(times)
	return fmt.Sprintf("median %v, longest %v of %d", times[changes/2], times[changes-1], changes)
}

// churn changes the labels of 20 other pods a second, until ctx ends.
func (c *policyCluster) churn(ctx context.Context) {
	for i, tick := 0, time.Tick(50*time.Millisecond); ctx.Err() == nil; i++ {
		<-tick
		n := farPod + 1 + i%1000
		if err := c.label(namespaceOf(n), podName(n), "role", fmt.Sprint("role-", i%policiesInAll)); err != nil && ctx.Err() == nil {
			c.t.Error(err)
		}
	}
}

func TestScale(t *testing.T) {
	if !*scale {
		t.Skip("it is a benchmark: give -scale")
	}
	c := newPolicyCluster(t)
	c.addPolicyCRD()
	c.populate()
	near := Node(t, c.nodes, "near", "--network-policy", "--expect-controller")
	from := Client(t, c.attach(Node(t, c.nodes, "far"), namespaceOf(farPod), podName(farPod), addressOfPod(farPod)+"/16"))
	for _, mode := range []struct {
		name string
		env  []string
	}{{"streamed", nil}, {"in pages", []string{"KUBE_FEATURE_WatchListClient=false"}}} {
		awaitFinding(t, near, "it has not reported")
		began := time.Now()
		controller, cmd := c.startController(near, mode.env...)
		awaitFinding(t, near, "up to date")
		fmt.Printf("first list %s: doctor says that it is ready after %v\n", mode.name, time.Since(began).Round(time.Second))
		if mode.env == nil {
			c.fill(near)
		}
		fmt.Println("  change to effect, in a quiet cluster:", c.timeChanges(from))
		ctx, stop := context.WithCancel(t.Context())
		go c.churn(ctx)
		_, agentBefore := usage(t, near.PID())
		_, controllerBefore := usage(t, cmd.Process.Pid)
		began = time.Now()
		fmt.Println("  with 20 other changes a second:", c.timeChanges(from))
		stop()
		agentPeak, agentTime := usage(t, near.PID())
		controllerPeak, controllerTime := usage(t, cmd.Process.Pid)
		fmt.Printf("  processors meanwhile: controller %.2f, agent %.2f\n", (controllerTime-controllerBefore)/time.Since(began).Seconds(), (agentTime-agentBefore)/time.Since(began).Seconds())
		fmt.Printf("  peak resident memory: controller %.0f MiB, whole agent %.0f MiB, together %.0f MiB; the target is 150\n", controllerPeak, agentPeak, controllerPeak+agentPeak)
		controller.Kill()
	}
	fmt.Printf("the table has %d KiB\n", Must(os.Stat(near.StateDir()+"/label-policy.json"))(t).Size()>>10)
}

// fill gives the node its pods, of which the first listens.
func (c *policyCluster) fill(n *testnet.Node) {
	Serve(c.t, Client(c.t, c.attach(n, namespaceOf(0), podName(0), addressOfPod(0)+"/16")), ":4420")
	began := time.Now()
	for i := 1; i < podsOnNode; i++ {
		c.attach(n, namespaceOf(i), podName(i), addressOfPod(i)+"/16")
	}
	fmt.Println("  adding a pod, with the wait for its policy, on average:", (time.Since(began) / (podsOnNode - 1)).Round(time.Millisecond))
}
