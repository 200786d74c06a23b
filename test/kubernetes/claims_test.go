//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// addClaimant adds the template and pod of examples/claim.yaml under a name, changed by the given replacements.
func (c *cluster) addClaimant(name string, replace ...string) {
	replace = append(replace, "two-rails", name, "name: storage", "name: "+name)
	c.applyExample("claim.yaml", 0, replace...)
	c.applyExample("claim.yaml", 1, replace...)
}

func (c *cluster) claimOf(pod string) (claim resourceapi.ResourceClaim) {
	name := c.run("kubectl get pod %s -o jsonpath={.status.resourceClaimStatuses[0].resourceClaimName}", pod)
	OK(c.t, json.Unmarshal([]byte(c.run("kubectl get resourceclaim %s -o json", name)), &claim))
	return claim
}

func (c *cluster) publishedDevices() map[string]resourceapi.Device {
	var list resourceapi.ResourceSliceList
	OK(c.t, json.Unmarshal([]byte(c.run("kubectl get resourceslices -o json")), &list))
	devices := map[string]resourceapi.Device{}
	for _, slice := range list.Items {
		for _, device := range slice.Spec.Devices {
			devices[device.Name] = device
		}
	}
	return devices
}

// setAgents starts or stops the agent and its controller.
func (c *cluster) setAgents(running bool) {
	if running {
		c.run(`kubectl -n kube-system patch ds rdma-cm-plugin -p {"spec":{"template":{"spec":{"nodeSelector":{"absent":null}}}}}`)
		c.run("kubectl -n kube-system rollout status ds/rdma-cm-plugin")
		return
	}
	c.run(`kubectl -n kube-system patch ds rdma-cm-plugin -p {"spec":{"template":{"spec":{"nodeSelector":{"absent":"yes"}}}}}`)
	Eventually(c.t, "the agent has gone", func() bool { return c.run("kubectl -n kube-system get pods -o name") == "" })
}

func TestClusterWithClaims(t *testing.T) {
	c, step := bootCluster(t, "/var/lib/kubelet")
	c.addPolicyCRD()
	// Five VFs take longer than the two seconds that a runtime gives NRI by default.
	c.restartContainerd(`plugin_request_timeout = "30s"`, "")
	free := c.onNode(listVFs)
	const leftovers = listVFs + "; ls /sys/class/infiniband; find /var/lib/rdma-cm-plugin/attachments /var/lib/rdma-cm-plugin/claims /var/lib/cni/networks/rdma -name '*.json' -o -name '192.*'"

	step("helm install")
	c.run("kubectl create namespace other")
	values := c.write("values.yaml", c.example("roce.yaml")+`
  - {name: multus, namespace: default, resourceName: rdma-cm-plugin.io/plugin, config: {pkey: "0x8001", vlan: 101, softRoCE: true, ipam: {type: host-local, subnet: 192.0.2.0/24, rangeStart: 192.0.2.100}}}
  - {name: rdma, namespace: other, resourceName: rdma-cm-plugin.io/roce, config: {pkey: "0x8002", vlan: 102}}
devicePlugin: {pools: [{name: rdma-cm-plugin.io/plugin, pfs: ["pf0#0-1"]}, {name: rdma-cm-plugin.io/roce}]}
dra: {enabled: true, pools: [rdma-cm-plugin.io/roce]}
networkPolicy: {enabled: true}
image: {repository: lab.invalid/rdma-cm-plugin}
`+apiServerEnv)
	c.run("helm install rdma-cm-plugin deploy/helm -n kube-system -f %s --wait --timeout 4m", values)
	c.offers("plugin", "2")
	Eventually(t, "the other VFs are published", func() bool { return len(c.publishedDevices()) == 5 })
	Equal(t, "the device plugin's share of those", c.run(`kubectl get node node -o jsonpath={.status.allocatable.rdma-cm-plugin\.io/roce}`), "")
	c.awaitDoctor("the driver rdma-cm-plugin.io is registered")
	c.awaitDoctor("the agent's is up to date")
	c.run("helm test rdma-cm-plugin -n kube-system")

	step("two VFs under one PCIe root, and rping")
	c.addClaimant("storage")
	c.awaitPod("storage")
	var statuses []string
	for _, device := range c.claimOf("storage").Status.Devices {
		attributes := c.publishedDevices()[device.Device].Attributes
		statuses = append(statuses, fmt.Sprint(device.NetworkData.InterfaceName, " ", device.NetworkData.IPs, " ",
			*attributes["resource.kubernetes.io/pcieRoot"].StringValue, " ", *attributes["pf"].StringValue, " ", *attributes["speedMbps"].IntValue))
	}
	Equal(t, "the claim's status", statuses, []string{"rdma0 [192.0.2.2/24] pci0000:00 pf0 1000", "rdma1 [192.0.2.3/24] pci0000:00 pf0 1000"})
	Equal(t, "its verbs devices", len(strings.Fields(c.run("kubectl exec storage -- busybox ls /dev/infiniband"))), 2)
	Contains(t, c.run("kubectl exec storage -- busybox env"), "LD_PRELOAD="+kube.PreloadPath+":"+imagesLibrary)
	waits := []string{"count: 2", "count: 1", "[rping, -s, -P, -V]", "[busybox, sleep, inf]"}
	c.addClaimant("trainer", append(waits, "{app: storage}", "{role: trainer}")...)
	c.awaitPod("trainer")
	Contains(t, c.rping("trainer", "192.0.2.2"), "ping data: rdma-ping-0")
	Contains(t, c.rping("trainer", "192.0.2.3"), "ping data: rdma-ping-0")
	Contains(t, c.run(agent+" pods --pod storage"), "0x8001", "umad")

	step("claims that get nothing")
	c.addClaimant("greedy", "count: 2", "count: 3", "{app: storage}", "{}")
	c.awaitEvent("greedy", "cannot allocate all claims")
	Equal(t, "an unsatisfiable claim's pod", c.run("kubectl get pod greedy -o jsonpath={.status.phase}{.spec.nodeName}"), "Pending")
	c.run("kubectl delete pod greedy")
	c.addClaimant("intruder", append(waits, "rdma.default.", "rdma.other.")...)
	c.awaitEvent("intruder", `network other/rdma is not offered to namespace "default"`)
	c.addClaimant("chooser", append(waits, "      constraints:", "      config: [{opaque: {driver: rdma-cm-plugin.io, parameters: {network: other/rdma}}}]\n      constraints:")...)
	c.awaitEvent("chooser", "a claim cannot configure its VFs")
	c.run("kubectl delete pod intruder chooser")

	step("policy by label")
	c.applyExample("label-policy.yaml", 0, "policy-for: rdma", `policy-for: "rdma,multus"`)
	c.pod(1, "stranger", append(sleeper, "networks: rdma", "networks: multus", "plugin.io/roce", "plugin.io/plugin")...)
	Contains(t, c.rping("trainer", "192.0.2.2"), "ping data: rdma-ping-0")
	Contains(t, c.rping("stranger", "192.0.2.2"), "RDMA_CM_EVENT_REJECTED")
	Contains(t, c.run(agent+" why --pod storage"), "default/stranger", "denied by MultiNetworkPolicy default/storage")
	c.awaitEvent("storage", "peer default/stranger (192.0.2.100): denied by MultiNetworkPolicy default/storage")
	for _, change := range []struct{ pod, label, outcome string }{{"stranger", "role=trainer", "ping data"}, {"trainer", "role-", "RDMA_CM_EVENT_REJECTED"}} {
		c.run("kubectl label pod %s %s", change.pod, change.label)
		Eventually(t, "the change takes effect", func() bool { return strings.Contains(c.rping(change.pod, "192.0.2.2"), change.outcome) })
	}

	step("deleting a pod frees its VFs")
	c.run("kubectl delete pod trainer stranger")
	c.awaitOnNode("all but two VFs are back", listVFs+" | wc -l", "5\n")

	step("also while the driver is down")
	c.setAgents(false)
	c.run("kubectl delete pod storage --wait=false")
	c.awaitOnNode("the pod's namespace is gone", "ip netns | wc -l", "0\n")
	c.setAgents(true)
	c.run("kubectl wait --for delete pod/storage --timeout 4m")
	c.awaitOnNode("nothing is left", leftovers, free)
	c.addClaimant("all", "count: 2", "count: 5")
	c.awaitPod("all")
	c.run("kubectl delete pod all")
	c.awaitOnNode("nothing is left", leftovers, free)
}
