package kube

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The kubelet and containerd check the rest, in make e2e. The lab's NIC has one
// vendor and no NUMA node, and never loses its link.
func TestPools(t *testing.T) {
	s := &Services{sys: sysfs.FS(t.TempDir()), pools: Must(ParsePools([]byte(`[{"name": "a/ib", "linkType": "infiniband", "vendors": ["0x15B3"]},
		{"name": "a/port", "pfs": ["01:00.0"], "drivers": ["mlx5_core"]}, {"name": "a/rest"}, {"name": "a/soft", "software": 2}]`)))(t)}
	put := func(path, content string) { OK(t, atomicfile.Write(string(s.sys)+"/"+path, []byte(content), 0o600)) }
	for bus, nic := range []struct{ kind, carrier, driver string }{{"32", "1", "mlx5_core"}, {"1", "0", "mlx5_core"}, {"1", "1", "iavf"}, {"1", "1", "vfio-pci"}} {
		pf, vf, name := fmt.Sprintf("bus/pci/devices/0000:0%d:00.0", bus), fmt.Sprintf("bus/pci/devices/0000:0%d:00.1", bus), fmt.Sprint("pf", bus)
		for path, content := range map[string]string{pf + "/sriov_numvfs": "1", pf + "/net/" + name + "/type": "", vf + "/vendor": "0x15b3", vf + "/numa_node": "1",
			"class/net/" + name + "/type": nic.kind, "class/net/" + name + "/carrier": nic.carrier} {
			put(path, content)
		}
		OK(t, errors.Join(os.Symlink(vf, string(s.sys)+"/"+pf+"/virtfn0"), os.Symlink(nic.driver, string(s.sys)+"/"+vf+"/driver")))
	}
	Equal(t, "the pools", fmt.Sprint(s.devicesOf(0), s.devicesOf(1), s.devicesOf(2), len(s.devicesOf(3))), "[{0000:00:00.1 true 1}] [{0000:01:00.1 false 1}] [{0000:02:00.1 true 1}] 2")
	sick := listing(s.devicesOf(1)).GetDevices()[0]
	Equal(t, "what the kubelet hears", fmt.Sprint(sick.GetHealth(), sick.GetTopology().GetNodes()[0].GetID()), "Unhealthy1")
	for bad, want := range map[string]string{`[{"name": "x"}]`: "pool 1", `[{"name": "a/b"}, {"name": "a/b"}]`: "two pools", `[{"name": "a/b", "pf": []}]`: `"pf"`} {
		Fails(t, Err(ParsePools([]byte(bad))), want)
	}
}
