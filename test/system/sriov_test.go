package system

import (
	"fmt"
	"os"
	"testing"

	"github.com/containernetworking/cni/libcni"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// These are configs that sriov-cni takes, with our type and a software VF. libcni runs them.
func TestConfigsOfSRIOVCNI(t *testing.T) {
	t.Parallel()
	Need(t, "/usr/lib/cni/static", "/usr/lib/cni/macvlan")
	n, dir := Node(t, Cluster(t), "node"), TempDir(t)
	OK(t, os.Symlink(Bin("rdma-cm-plugin-cni"), dir+"/rdma-cm-plugin"))
	runtime := libcni.NewCNIConfigWithCacheDir([]string{dir, "/usr/lib/cni"}, dir, nil)
	ours := fmt.Sprintf(`"type": "rdma-cm-plugin", "agentSocket": %q, "stateDir": %q`, n.Agent, n.StateDir())
	const static = `"ipam": {"type": "static", "addresses": [{"address": "198.51.100.9/24", "gateway": "198.51.100.1"}], "routes": [{"dst": "0.0.0.0/0"}]}`
	for name, c := range map[string]struct {
		head, plugins string
		addresses     int
	}{
		"unknown-level":      {`"cniVersion": "0.3.1",`, `{` + ours + `, "bridge": "br0", "logLevel": "verbose", "ipam": {}}`, 0},
		"no-version":         {``, `{` + ours + `, "bridge": "br0", ` + static + `}`, 1},
		"no-version-no-ipam": {``, `{` + ours + `, "bridge": "br0"}`, 0},
		"no-version-chained": {``, `{"type": "macvlan", "master": "br0", ` + static + `}, {` + ours + `}`, 1},
		"second-version":     {`"cniVersion": "0.2.0",`, `{` + ours + `, "bridge": "br0", ` + static + `}`, 1},
	} {
		pod := Must(n.NewPod(name))(t)
		list := Must(libcni.NetworkConfFromBytes(fmt.Appendf(nil, `{%s "name": %q, "plugins": [%s]}`, c.head, name, c.plugins)))(t)
		call := &libcni.RuntimeConf{ContainerID: name, NetNS: pod.Path, IfName: "net1"}
		var result *current.Result
		OK(t, n.NS.Do(func() error {
			raw, err := runtime.AddNetworkList(t.Context(), list, call)
			if err == nil {
				result, err = current.NewResultFromResult(raw)
			}
			return err
		}))
		Equal(t, "the addresses of "+name, len(result.IPs), c.addresses)
		Equal(t, "the network", Get[nodeapi.Scope](t, n, "attachments/"+name+"/net1", "").Network, name)
		OK(t, n.NS.Do(func() error { return runtime.DelNetworkList(t.Context(), list, call) }))
		Equal(t, "after the DEL of "+name, leftovers(t, pod), nothing)
	}
}
