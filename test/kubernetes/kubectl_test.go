//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func (c *cluster) installKubectlPlugin() {
	Sh(c.t, c.ns, "cd %s; CGO_ENABLED=0 go build -trimpath -o %s/bin/ ./cmd/kubectl-rdma", Root(), c.dir)
}

// inspectWithKubectl needs rping-client connected to rping-server, and the pod outsider refused by it.
func (c *cluster) inspectWithKubectl(client nodeapi.Conn) {
	t := c.t
	c.installKubectlPlugin()
	c.run("kubectl label pod rping-client role=client")
	selected := c.run("kubectl rdma pods -l role=client")
	Equal(t, "the selector's pods", [2]bool{strings.Contains(selected, "default/rping-client"), strings.Contains(selected, "rping-server")}, [2]bool{true, false})
	Contains(t, c.run("kubectl rdma pods -A"), "default/rping-server", "default/outsider")
	Contains(t, c.run("kubectl rdma conns rping-client --state established"), client.ID, "default/rping-server")
	Contains(t, c.run("kubectl rdma qps rping-client"), client.ID, "RTS", "rping (pid", "default/rping-server")
	Contains(t, c.run("kubectl rdma describe %s", client.ID), "ESTABLISHED", "Peer pod", "default/rping-server")
	Contains(t, c.run("kubectl rdma why outsider --since 1h"), "nothing listens on port 7174", "its other end: the request for port 7174 came with P_Key 0x8002")
	Contains(t, c.run("kubectl rdma doctor rping-client"), "default/rping-client net1", "0 fail")
	var top struct{ Items []nodeapi.Rate }
	Eventually(t, "top has the traffic", func() bool {
		out := Must(c.plugin("top", "-o", "json").Output())(t)
		OK(t, json.Unmarshal(out, &top))
		return top.Items[0].SentBytes > 0
	})
	Contains(t, top.Items[0].Pod, "rping-")
	c.captureWithKubectl()

	// A tenant may not exec into the agents, and so asks its own pods.
	c.run("kubectl create role tenant --verb get,list,create --resource pods,pods/exec")
	c.run("kubectl create rolebinding tenant --role tenant --user tenant")
	Contains(t, c.run("kubectl rdma qps rping-client --as tenant"), client.ID, "RTS")
	Fails(t, Err(c.try("kubectl", "", "rdma", "pods", "-A", "--as", "tenant")), "forbidden")
}

// plugin is for a test that needs the standard output alone, or the process.
func (c *cluster) plugin(args ...string) *exec.Cmd {
	return exec.Command("nsenter", append([]string{"--net=" + c.ns.Path(), c.dir + "/bin/kubectl-rdma", "--kubeconfig", c.dir + "/kubeconfig"}, args...)...)
}

func (c *cluster) captureWithKubectl() {
	t, file := c.t, c.dir+"/capture.pcapng"
	capture := Start(t, c.ns, c.plugin("capture", "outsider", "-w", file))
	capture.Await(t, "capturing")
	Fails(t, Err(c.try("kubectl", "", "exec", "outsider", "--", "/opt/rdma-cm-plugin/rdma-cm-plugin", "ping", "192.0.2.2:7174")), "nothing listens")
	Eventually(t, "the capture has the reject", func() bool { return strings.Contains(Sh(t, c.ns, "tshark -r %s || true", file), "ConnectReject") })
	OK(t, capture.Cmd.Process.Signal(os.Interrupt))
	Contains(t, capture.Wait(t), "messages saved, 0 missed")
	c.awaitOnNode("the capture has ended on the node", "grep -l 'until-[e]of' /proc/[0-9]*/cmdline", "")
}
