//go:build kubernetes

package kubernetes

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// reachOutside runs rping from each of a pod's two rails to a server on the
// kernel's CM. The server has a spare VF, in a namespace that no agent knows.
func (c *cluster) reachOutside(pod string) {
	t := c.t
	Contains(t, c.onNode(`set -e
		vf=$(basename "$(ls -d /sys/bus/pci/drivers/igbvf/*/net/* | head -n 1)")
		ip netns add outside
		ip link set "$vf" address 02:00:00:00:00:fa netns outside
		ip -n outside addr add `+outsideIP+`/24 dev "$vf"
		ip -n outside link set "$vf" up
		ip netns exec outside rdma link add outside type rxe netdev "$vf"
		echo ready`), "ready")
	var pods []nodeapi.Pod
	OK(t, json.Unmarshal([]byte(c.run(agent+" pods --pod %s -o json", pod)), &pods))
	Equal(t, "the rails", len(pods[0].Scopes), 2)
	for _, rail := range pods[0].Scopes {
		Equal(t, "the CM for other peers", rail.OtherPeers, nodeapi.Kernel)
		c.onNode("(ip netns exec outside rping -s -V -v -C 3; echo status $?) >/run/outside.log 2>&1 &")
		c.awaitOnNode("the server listens", "ip netns exec outside rdma resource show cm_id link outside | grep -c 'LISTEN.*rping'", "1\n")
		out, err := c.try("kubectl", "", "exec", pod, "--", "rping", "-c", "-I", rail.Addresses[0].IP.String(), "-a", outsideIP, "-V", "-v", "-C", "3")
		if err != nil && !strings.Contains(out, "rdma_get_cm_event: Bad file descriptor") {
			t.Fatalf("rping from %s: %v\n%s", rail.Interface, err, out)
		}
		Contains(t, out, "ping data: rdma-ping-2")
		c.awaitOnNode("the server has had its pings and ended", "grep -c -e 'ping data' -e ^status /run/outside.log", "4\n")
	}
}

func TestCluster(t *testing.T) {
	c, step := bootCluster(t, "/var/lib/kubelet")
	free := c.onNode(listVFs)
	Equal(t, "the node's VFs", strings.Count(free, "/net/eth"), 7)
	Contains(t, c.onNode("ls /sys/module"), "ib_cm", "rdma_ucm")

	step("helm install")
	values := c.write("values.yaml", c.example("roce.yaml")+`
  - {name: other, namespace: default, resourceName: rdma-cm-plugin.io/roce, config: {pkey: "0x8002", vlan: 101, allowUDP: true, ipam: {type: static, addresses: [{address: 192.0.2.100/24}]}}}
  - {name: software, namespace: default, config: {bridge: rdma0, createBridge: true}}
  - name: storage
    namespace: default
    resourceName: rdma-cm-plugin.io/roce
    config:
      pkey: "0x8003"
      softRoCE: true
      requireRDMA: true
      policy: {partitions: [{pkey: "0x8003", defaultPartitionPeers: [`+outsideIP+`]}]}
      ipam: {type: host-local, subnet: 198.51.100.0/24}
image: {repository: lab.invalid/rdma-cm-plugin}
`+apiServerEnv)
	c.run("helm install rdma-cm-plugin deploy/helm -n kube-system -f %s --wait --timeout 4m", values)
	c.offers("roce", "7")
	c.offers("software", "64")
	c.run("helm test rdma-cm-plugin -n kube-system")

	step("rping between two pods")
	c.pod(0, "rping-server")
	Eventually(t, "the server listens", func() bool { return strings.Contains(c.run(agent+" listeners"), "rping") })
	c.pod(1, "rping-client", "-V, -v]", "-V]")
	connected := func() (conns []nodeapi.Conn) {
		Eventually(t, "both ends are established", func() bool {
			return json.Unmarshal([]byte(c.run(agent+" conns --state established -o json")), &conns) == nil && len(conns) == 2
		})
		slices.SortFunc(conns, func(a, b nodeapi.Conn) int { return strings.Compare(a.Pod, b.Pod) })
		return conns
	}
	before := connected()
	Equal(t, "the client", before[0].Identity, nodeapi.Identity{Pod: "rping-client", Namespace: "default", UID: c.run("kubectl get pod rping-client -o jsonpath={.metadata.uid}")})
	if devices := c.run("kubectl exec rping-client -- busybox ls /dev/infiniband"); !regexp.MustCompile(`^uverbs\d+\n$`).MatchString(devices) {
		t.Fatalf("the container has %q, and should have one verbs device", devices)
	}

	step("programs without our LD_PRELOAD")
	Equal(t, "the list", c.run("kubectl exec rping-client -- busybox cat /etc/ld.so.preload"), kube.PreloadPath+"\n"+imagesLibrary+"\n")
	c.pod(1, "own-preload", append(sleeper, "securityContext: {", "env: [{name: LD_PRELOAD, value: libibverbs.so.1}]\n      securityContext: {readOnlyRootFilesystem: true, ")...)
	Contains(t, c.run("kubectl exec own-preload -- busybox env"), "LD_PRELOAD=libibverbs.so.1\n")
	pinged, _ := c.try("kubectl", "", "exec", "own-preload", "--", "busybox", "env", "-i", "/usr/bin/rping", "-c", "-a", "192.0.2.2", "-v", "-C", "1")
	Contains(t, pinged, "ping data: rdma-ping-0")
	Contains(t, c.run("kubectl exec own-preload -- /opt/rdma-cm-plugin/rdma-cm-plugin doctor"), "gives it to every program")

	step("a pod of another partition")
	c.pod(1, "outsider", append(sleeper, "networks: rdma", "networks: other")...)
	Eventually(t, "it is refused", func() bool {
		out, _ := c.try("kubectl", "", "exec", "outsider", "--", "/opt/rdma-cm-plugin/rdma-cm-plugin", "ping", "192.0.2.2", "--port", "7174")
		return strings.Contains(out, "nothing listens on port 7174 in partition 0x8002")
	})

	step("kubectl rdma")
	c.inspectWithKubectl(before[0])

	step("the metrics' token")
	Equal(t, "whether it names pods without one", strings.Contains(c.onNode("busybox wget -qO- http://127.0.0.1:9742/metrics"), "rping-"), false)
	token := Must(base64.StdEncoding.DecodeString(c.run("kubectl -n kube-system get secret rdma-cm-plugin-metrics -o jsonpath={.data.token}")))(t)
	Contains(t, c.onNode(fmt.Sprintf("busybox wget -qO- --header 'Authorization: Bearer %s' http://127.0.0.1:9742/metrics", token)), `pod="rping-client"`)

	step("helm uninstall, too early")
	Fails(t, Err(c.try("helm", "", "uninstall", "rdma-cm-plugin", "-n", "kube-system")), "check-that-no-pod-uses-it", "node node has 4", "--no-hooks")
	c.run("helm rollback rdma-cm-plugin 1 -n kube-system")
	c.run("kubectl -n kube-system delete pod rdma-cm-plugin-check-that-no-pod-uses-it")

	step("helm upgrade")
	old := c.run("kubectl -n kube-system get pods -o name")
	c.run("helm upgrade rdma-cm-plugin deploy/helm -n kube-system -f %s --set settings.window=32,injectEnv=true,settings.audit-log=- --wait --timeout 4m", values)
	c.run("kubectl -n kube-system rollout status ds/rdma-cm-plugin")
	Equal(t, "the agent is a new one", c.run("kubectl -n kube-system get pods -o name") != old, true)
	Equal(t, "the connection", connected()[0].ID, before[0].ID)
	const traffic = "cat /sys/class/infiniband/*/ports/1/hw_counters/rcvd_pkts"
	packets := c.onNode(traffic)
	Equal(t, "data still moves", c.onNode(traffic) != packets, true)
	Equal(t, "rping's restarts", c.run("kubectl get pod rping-client -o jsonpath={.status.containerStatuses[0].restartCount}"), "0")

	step("injected settings, and the audit log")
	c.pod(1, "trainer", append(sleeper, "securityContext: {", "env: [{name: NCCL_IB_TC, value: '8'}]\n      securityContext: {")...)
	environment := c.run("kubectl exec trainer -- busybox env")
	Contains(t, environment, "NCCL_IB_HCA==", "NCCL_IB_GID_INDEX=", "NCCL_IB_TC=8\n", "UCX_IB_TRAFFIC_CLASS=104\n")
	Equal(t, "the times that the library is named", strings.Count(environment, kube.PreloadPath), 1)
	c.run("kubectl delete pods --all")
	Eventually(t, "the connection's end is logged", func() bool {
		return strings.Contains(c.run("kubectl -n kube-system logs ds/rdma-cm-plugin"), `"event":"closed","pod":"rping-`)
	})
	Contains(t, c.run("kubectl rdma why outsider"), "nothing listens on port 7174 in partition 0x8002", "its other end")
	Contains(t, c.run("kubectl rdma describe %s rping-client", before[0].ID), "default/rping-client", "IDLE")

	step("NRI, without a resource request")
	c.pod(1, "injected", append(sleeper, "networks: rdma", "networks: software", "limits: {rdma-cm-plugin.io/roce: 1}", "")...)
	Contains(t, c.run("kubectl exec injected -- busybox env"), "LD_PRELOAD="+kube.PreloadPath+":"+imagesLibrary)
	Contains(t, c.run("kubectl exec injected -- busybox cat /etc/ld.so.preload"), kube.PreloadPath)
	c.run("kubectl delete pods --all")

	step("a kubelet restart, and chaining without Multus")
	c.write("cluster.conflist", conflist(c.example("chained.json")))
	c.onNode("cp /mnt/cluster.conflist /run/cni/; kill $(cat /run/kubelet.pid)")
	Eventually(t, "the device plugin registers again", func() bool {
		out, _ := c.try("kubectl", "", "-n", "kube-system", "logs", "ds/rdma-cm-plugin")
		return strings.Count(out, "registered with the kubelet") >= 6
	})
	c.offers("roce", "7")
	c.pod(1, "chained", sleeper...)
	Contains(t, c.run(agent+" pods"), "default/chained", "rdma0", "umad")
	c.run("kubectl delete pods --all")
	c.awaitOnNode("the VFs are free", listVFs+"; ls /sys/class/infiniband; find /var/lib/rdma-cm-plugin/attachments -type f -exec cat {} +", free)

	step("two rails, and a kernel server outside the cluster")
	c.write("cluster.conflist", conflist(multusEntry))
	c.onNode("cp /mnt/cluster.conflist /run/cni/")
	c.pod(1, "rails", append(sleeper, "networks: rdma", `networks: "storage,storage"`, "roce: 1", "roce: 2")...)
	c.reachOutside("rails")
	c.run("kubectl delete pods --all")

	step("helm uninstall")
	c.run("helm uninstall rdma-cm-plugin -n kube-system --wait")
	c.awaitOnNode("no process or socket is left",
		"grep -lx rdma-cm-plugin /proc/[0-9]*/comm; find /run/rdma-cm-plugin /var/lib/kubelet/device-plugins -type s ! -name kubelet.sock", "")
}
