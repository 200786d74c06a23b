//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// addBlockNode has a folder of its own, for the controller's socket and host-local's leases.
func (c *policyCluster) addBlockNode(name string) *testnet.Node {
	n := Node(c.t, c.nodes, name)
	n.Stop(syscall.SIGTERM)
	n.Agent = nodeapi.Client(TempDir(c.t) + "/agent.sock")
	OK(c.t, n.Start())
	c.addNodeObject(name)
	return n
}

func (c *policyCluster) startBlocks(n *testnet.Node) *Process {
	return Start(c.t, c.ns, exec.Command(built("rdma-cm-plugin-controller"), "--node-blocks", "kube-system",
		"--node", n.Name, "--socket", string(n.Agent), "--kubeconfig", c.kubeconfig))
}

// addWithBlock gives the pod's address. The subnet has three blocks, beside one that is excluded.
func addWithBlock(n *testnet.Node, name string) (*testnet.Pod, netip.Addr, error) {
	pod, err := n.NewPod(name)
	if err != nil {
		return nil, netip.Addr{}, err
	}
	out, err := pod.CNI("ADD", "net1", blockKeys(n))
	var result struct {
		IPs []struct{ Address netip.Prefix }
	}
	if err := errors.Join(err, json.Unmarshal([]byte(out), &result)); err != nil {
		return pod, netip.Addr{}, err
	}
	return pod, result.IPs[0].Address.Addr(), nil
}

func blockKeys(n *testnet.Node) string {
	return fmt.Sprintf(`"bridge": "br0", "ipam": {"type": "node-blocks", "subnet": "192.0.2.0/28", "addressesPerNode": 4,
		"exclude": ["192.0.2.5/32"], "dataDir": %q}`, filepath.Dir(string(n.Agent)))
}

func TestNodeBlocks(t *testing.T) {
	Need(t, "/usr/lib/cni/host-local")
	c := newClusterWith(t, "-f examples/roce.yaml")
	var nodes []*testnet.Node
	for i := range 4 {
		nodes = append(nodes, c.addBlockNode(fmt.Sprint("node-", i)))
	}
	_, _, err := addWithBlock(nodes[0], "early")
	Fails(t, err, `"code":11`, "nodeBlocks.enabled")
	var controllers []*Process
	for _, n := range nodes {
		controllers = append(controllers, c.startBlocks(n))
		Eventually(t, "the controller listens", func() bool { return Err(os.Stat(string(n.Agent.BlockServer()))) == nil })
	}

	// Two pods start on each of three nodes, all at once.
	pods, addresses := make([]*testnet.Pod, 6), make([]netip.Addr, 6)
	var adds errgroup.Group
	for i := range pods {
		adds.Go(func() (err error) {
			pods[i], addresses[i], err = addWithBlock(nodes[i/2], fmt.Sprint("pod-", i))
			return err
		})
	}
	OK(t, adds.Wait())
	Equal(t, "the addresses", fmt.Sprint(slices.SortedFunc(slices.Values(addresses), netip.Addr.Compare)),
		"[192.0.2.2 192.0.2.3 192.0.2.8 192.0.2.9 192.0.2.12 192.0.2.13]")
	Serve(t, Client(t, pods[0]), ":1")
	Must((&client.Dialer{Client: Client(t, pods[5])}).Dial(Context(t), addresses[0].String()+":1"))(t)
	_, _, err = addWithBlock(nodes[3], "one-too-many")
	Fails(t, err, "192.0.2.0/28 has no block of 4 addresses left for node node-3")
	Equal(t, "the owners of the blocks", slices.Sorted(strings.FieldsSeq(
		c.run("kubectl -n kube-system get leases -l rdma-cm-plugin.io/block-of -o jsonpath={..ownerReferences[0].name}"))),
		[]string{"node-0", "node-1", "node-2"})

	// DEL needs no controller, and the next controller finds the node's block again.
	controllers[0].Kill()
	Must(pods[1].CNI("DEL", "net1", blockKeys(nodes[0])))(t)
	c.startBlocks(nodes[0])
	_, address, err := addWithBlock(nodes[0], "successor")
	OK(t, err)
	Equal(t, "whether it is in the node's block", netip.PrefixFrom(addresses[0], 30).Contains(address), true)
}
