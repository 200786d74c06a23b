//go:build kubernetes

package kubernetes

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/guest"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The subnet manager runs on the node, on an adapter of its own.
const startOpenSM = `mkdir /run/opensm
printf 'Default=0x7fff: ALL=limited, SELF=full;\ntraining=0x0001, ipoib: SELF=full;\n' > /run/opensm/partitions.conf
OSM_TMP_DIR=/run/opensm OSM_CACHE_DIR=/run/opensm opensm --guid 0x0200000000001001 --timeout 2000 --Pconfig /run/opensm/partitions.conf --log_file /mnt/opensm.log &
echo $! > /run/opensm/pid`

// This follows "On InfiniBand" in docs/install.md.
func TestClusterOnInfiniBand(t *testing.T) {
	c, step := bootCluster(t, "/var/lib/kubelet", "rdma system set netns exclusive", guest.UseInfiniBand(""), startOpenSM)

	step("helm install")
	values := c.write("values.yaml", c.example("infiniband.yaml")+"image: {repository: lab.invalid/rdma-cm-plugin}\n"+apiServerEnv)
	c.run("helm install rdma-cm-plugin deploy/helm -n kube-system -f %s --wait --timeout 4m", values)
	c.offers("infiniband", "7")
	c.run("helm test rdma-cm-plugin -n kube-system")

	step("each pod starts once its GUID is in the partition")
	for index, name := range []string{"rping-server", "rping-client"} {
		changes := []string{"networks: rdma", "networks: training", "rdma-cm-plugin.io/roce", "rdma-cm-plugin.io/infiniband"}
		if index > 0 {
			changes = append(changes, "192.0.2.2", c.addressOf("rping-server"))
		}
		c.applyExample("rping.yaml", index, changes...)
		c.awaitEvent(name, "add GUID")
		guid := regexp.MustCompile(`add GUID (\S+)`).FindStringSubmatch(c.run("kubectl describe pod %s", name))[1]
		c.onNode(fmt.Sprintf("echo 'training=0x0001, ipoib: 0x%s=full;' >> /run/opensm/partitions.conf; kill -HUP $(cat /run/opensm/pid)", strings.ReplaceAll(guid, ":", "")))
		c.awaitPod(name)
	}

	step("rping between them")
	Eventually(t, "the client has its pings", func() bool { return strings.Contains(c.run("kubectl logs --tail 1 rping-client"), "ping data") })
	Contains(t, c.run(agent+" conns"), "ESTABLISHED", "0x8001", "cep")
	Contains(t, c.run("kubectl exec rping-client -- /opt/rdma-cm-plugin/rdma-cm-plugin env"), "NCCL_IB_PKEY='1'", "UCX_IB_PKEY='0x1'")
	Equal(t, "the devices that the pod sees", len(strings.Fields(c.run("kubectl exec rping-client -- busybox ls /sys/class/infiniband"))), 1)

	step("the VFs come back")
	c.run("kubectl delete pod rping-server rping-client --timeout 4m")
	c.awaitOnNode("the host has every VF", "ls -d /sys/class/infiniband/softib5/device/virtfn*/infiniband/* | wc -l", "7\n")
}
