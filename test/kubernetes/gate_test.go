//go:build kubernetes

package kubernetes

import (
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// writeBW uses no CM. It is kept slow, since the node is emulated.
const writeBW = "ib_write_bw -F -s 64 -t 1 -Q 1 --run_infinitely"

const listPins = "ls /sys/fs/bpf"

// exec starts a command line without quoting in a pod.
func (c *cluster) exec(pod, command string) *Process {
	args := append([]string{"--kubeconfig", c.dir + "/kubeconfig", "exec", pod, "--"}, strings.Fields(command)...)
	return Start(c.t, c.ns, exec.Command(tool("kubectl"), args...))
}

// startWrites has one pod write into another's memory. The server is the target, and posts nothing.
func (c *cluster) startWrites(from, to string, port int) (client, server *Process) {
	server = c.exec(to, fmt.Sprintf("%s -p %d", writeBW, port))
	Eventually(c.t, "the server listens", func() bool {
		return strings.Contains(c.run("kubectl exec %s -- busybox netstat -ltn", to), fmt.Sprint(":", port))
	})
	return c.exec(from, fmt.Sprintf("%s -p %d %s", writeBW, port, c.addressOf(to))), server
}

// awaitWrites goes by the client's last report, which has the writes of five seconds.
// On Soft-RoCE a client whose peer has stopped may retry for ever, and so does not end.
func awaitWrites(t *testing.T, client *Process, areFlowing bool) {
	t.Helper()
	report := regexp.MustCompile(`(?m)^ 64 +(\d+) `)
	Eventually(t, fmt.Sprint("whether the writes flow is ", areFlowing), func() bool {
		reports := report.FindAllStringSubmatch(client.Output(), -1)
		hasWritten := len(reports) > 0 && reports[len(reports)-1][1] != "0"
		return areFlowing == (hasWritten && !client.Exited())
	})
}

func TestClusterStopsATransfer(t *testing.T) {
	c, step := bootCluster(t, "/var/lib/kubelet")
	c.installKubectlPlugin()
	c.addPolicyCRD()
	values := c.write("values.yaml", c.example("roce.yaml")+`
networkPolicy: {enabled: true}
policy: {default: allow, disconnect: true}
image: {repository: lab.invalid/rdma-cm-plugin}
`+apiServerEnv)
	c.run("helm install rdma-cm-plugin deploy/helm -n kube-system -f %s --wait --timeout 4m", values)
	c.offers("roce", "7")
	Equal(t, "the pins before any pod", c.onNode(listPins), "")

	step("a transfer that policy by label allows")
	c.apply(strings.Replace(c.example("label-policy.yaml"), "{port: 7174}", "{port: 4791, protocol: UDP}", 1))
	c.pod(1, "storage", sleeper...)
	c.pod(1, "trainer", sleeper...)
	c.run("kubectl label pod trainer role=trainer")
	c.run("kubectl label pod storage app=storage")
	Eventually(t, "the storage pod is restricted", func() bool {
		return strings.Contains(c.run("kubectl rdma pods storage -o json"), `"restricted"`)
	})
	Contains(t, c.onNode(listPins), "rdma-cm-plugin-")
	client, _ := c.startWrites("trainer", "storage", 18515)
	awaitWrites(t, client, true)

	step("the trainer's label changes")
	c.run("kubectl label --overwrite pod trainer role=retired")
	awaitWrites(t, client, false)
	Contains(t, c.run("kubectl rdma why storage"), "a QP of ib_write_bw (pid", "was stopped", "default/trainer", "MultiNetworkPolicy default/storage")
	c.awaitEvent("storage", "a QP of ib_write_bw (pid")
	c.run("kubectl exec trainer -- busybox killall ib_write_bw")

	step("a new transfer is refused")
	_, server := c.startWrites("trainer", "storage", 18516)
	Equal(t, "whether the server has failed", server.Status(t) != 0, true)
	Contains(t, server.Output(), "to RTR")

	step("a quarantine")
	c.run("kubectl label --overwrite pod trainer role=trainer")
	c.run("kubectl label pod storage app-")
	Eventually(t, "the storage pod is open", func() bool { return strings.Contains(c.run("kubectl rdma pods storage -o json"), `"open"`) })
	client, _ = c.startWrites("trainer", "storage", 18517)
	awaitWrites(t, client, true)
	Contains(t, c.run("kubectl rdma quarantine storage"), "default/storage is in quarantine, and its QPs have stopped")
	awaitWrites(t, client, false)
	Contains(t, strings.ToLower(c.run("kubectl rdma pods storage")), "quarantine")
	Contains(t, c.run("kubectl rdma quarantine storage --release"), "not in quarantine any more")

	step("helm uninstall")
	c.run("kubectl delete pods --all")
	c.run("helm uninstall rdma-cm-plugin -n kube-system --wait")
	c.awaitOnNode("nothing is pinned", listPins, "")
}
