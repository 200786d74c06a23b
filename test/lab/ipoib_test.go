//go:build lab

package lab

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestInfiniBandVFs(t *testing.T) {
	s := newSubnet(t, site{partitions: openDefault + "tenant=0x0001,ipoib:ALL=full;"})
	k := s.kernel(t, 1, 0x8001)
	Sh(t, s.root, "echo connected > /sys/class/net/%s/mode", sysfs.Host.Netdev(s.vfs[0]))
	start := s.state(t)
	for name, c := range map[string]struct {
		vf         int
		keys, want string
	}{
		"a VF in connected mode gets a GUID": {0, "", "mtu 65520 .* mode connected"},
		"a large MTU":                        {1, `"mtu": 65520,`, "mtu 65520 .* mode connected"},
		"a large MTU in a partition":         {0, inTenant + `"mtu": 65520,`, "mtu 65520 .* pkey 0x8001 mode connected"},
		"a small MTU":                        {1, inTenant + `"mtu": 1500,`, "mtu 1500 .* pkey 0x8001 mode datagram"},
	} {
		t.Run(name, func(t *testing.T) {
			pod := s.pod(t, 0, c.vf, c.keys)
			Sh(t, pod.ns, "ip -d -o link show net1 | tr -s ' ' | tee /dev/stderr | grep -q '%s'", c.want)
			if strings.Contains(c.keys, inTenant) {
				rpingBetween(t, k, pod, k.ip, pod.ip)
			}
		})
		Equal(t, "the host after DEL", s.state(t), start)
	}
	var given []mad.GID
	for range 2 {
		t.Run("a VF without a GUID", func(t *testing.T) { given = append(given, s.lab.pod(t, 0, 2, "").scope(t).Addresses[0].GID) })
	}
	Equal(t, "the GID of the second time", given[1], given[0])
}

// child gives a pod an IPoIB child of the physical function, as ipoib-cni does.
func (s *subnet) child(t *testing.T, pod *testnet.Pod, ifName string, pkey mad.PKey, ip string) *host {
	Sh(t, s.root, "ip link add link %s name child type ipoib pkey %v; ip link set child netns %s name %s", s.pf, pkey, pod.Path, ifName)
	h := Must(chain(t, pod, ifName, ip, ""))(t)
	hasCarrier(t, h, ifName)
	return h
}

func TestInfiniBandPodsOnOnePort(t *testing.T) {
	s := newSubnet(t, site{partitions: openDefault + "tenant=0x0001,ipoib:ALL=full;"})
	newPod := func(name string) *testnet.Pod { return Must(s.nodes[0].NewPod(name))(t) }
	c, d := s.child(t, newPod("c"), "net1", 0xffff, "192.0.2.11"), s.child(t, newPod("d"), "net1", 0xffff, "192.0.2.12")
	far, k := s.pod(t, 1, 0, ""), s.kernel(t, 1, 0)
	onHost := &host{ns: s.root, ip: "192.0.2.13"}
	OK(t, testnet.AddAddresses(s.root, s.pf, onHost.ip+"/24"))
	Equal(t, "the device", c.device(t)+" "+d.device(t), pfAdapter+" "+pfAdapter)
	Equal(t, "whose device is shared", [2]int{c.metric(t, "rdma_cm_traffic_shared"), far.metric(t, "rdma_cm_traffic_shared")}, [2]int{1, 0})

	// The answer to either pod's probe must reach that pod.
	for _, pair := range [][2]*host{{far, d}, {far, c}, {c, d}, {d, c}, {d, far}} {
		rpingBetween(t, pair[0], pair[1], pair[0].ip, pair[1].ip)
	}
	Equal(t, "connections that the kernel carried", c.established(t, nodeapi.Kernel)+d.established(t, nodeapi.Kernel), 0)
	// The port has an agent, and the host's address on it is the kernel's all the same.
	recovers(t, "the start", [2]*host{far, onHost}, [2]*host{d, k}, [2]*host{k, d})
	runPrograms(t, "pod-to-host", onHost, far, "udaddy")

	t.Run("a second partition", func(t *testing.T) {
		other := s.child(t, c.pod, "net2", 0x8001, "198.51.100.1")
		peer := s.child(t, newPod("e"), "net1", 0x8001, "198.51.100.2")
		rpingBetween(t, peer, other, peer.ip, other.ip)
		rpingBetween(t, other, peer, other.ip, peer.ip)
	})
	t.Run("a child and a bond that the pod makes", func(t *testing.T) {
		Sh(t, far.ns, `ip link add link net1 name member type ipoib pkey 0xffff; ip link add lag type bond mode active-backup
			ip link set member master lag; ip addr add 203.0.113.1/24 dev lag; ip link set lag up`)
		Sh(t, k.ns, "ip addr add 203.0.113.2/24 dev net1")
		Eventually(t, "the bond's address is served", func() bool { return dials(t, far, "203.0.113.2") })
		rpingBetween(t, k, far, "203.0.113.2", "203.0.113.1")
		Sh(t, far.ns, "ip link del lag; ip link del member")
	})
}

// ib-sriov moves the interface, and with rdmaIsolation the RDMA device too.
func TestInfiniBandAfterAnotherPlugin(t *testing.T) {
	s := newSubnet(t, site{exclusive: true, partitions: openDefault + "tenant=0x0001,ipoib:ALL=full;"})
	k := s.kernel(t, 1, 0)
	take := func(vf int, withDevice bool) *testnet.Pod {
		s.giveGUID(t, vf)
		pod := Must(s.nodes[0].NewPod(fmt.Sprint("pod-", vf)))(t)
		if withDevice {
			takeDevice(t, pod.NS, sysfs.Host.RDMADevice(s.vfs[vf]))
		} else {
			Sh(t, s.root, "ip link set %s netns %s", sysfs.Host.Netdev(s.vfs[vf]), pod.Path)
		}
		Sh(t, pod.NS, "ip link set %s name net1", ipoibOf(t, pod.NS, vfGUID(vf)))
		return pod
	}
	a := Must(chain(t, take(0, true), "net1", "192.0.2.1", `"rdmaIsolation": true,`))(t)
	a.ownSysfs = true
	hasCarrier(t, a, "net1")
	rpingBetween(t, k, a, k.ip, a.ip)
	Must(a.pod.CNI("DEL", "net1", a.keys))(t)
	Contains(t, Sh(t, a.ns, "rdma link; ip addr show net1"), "ACTIVE", a.ip)

	Fails(t, Err(chain(t, take(1, false), "net1", "192.0.2.2", "")), "would destroy net1", "rdmaIsolation")

	// The network's own partition counts before the one in the pod's annotation.
	const annotated = `"ibKubernetesEnabled": true, "args": {"cni": {"pkey": "0x8001", "guid": "02:00:00:00:00:00:20:02", "mellanox.infiniband.app": "configured"}},`
	Equal(t, "ib-kubernetes' partition", Must(chain(t, take(2, true), "net1", "192.0.2.3", annotated))(t).scope(t).PKey, 0x8001)
	Equal(t, "the network's", Must(chain(t, take(3, true), "net1", "192.0.2.4", annotated+`"pkey": "0xffff",`))(t).scope(t).PKey, 0xffff)
}

func TestInfiniBandNode(t *testing.T) {
	s := newSubnet(t, site{partitions: oneTenant, parameters: "driver_name=mlx5_core"})
	withheld := func() (reasons []string) {
		pool := pools.Pool{Name: "example.com/ib", LinkType: "infiniband"}
		for _, vf := range pools.NewInventory(sysfs.Host, []pools.Pool{pool}).Scan(&pools.Users{}) {
			reasons = append(reasons, vf.Withheld)
		}
		return slices.Compact(reasons)
	}
	Equal(t, "the physical function has a carrier", sysfs.Host.Carrier(s.pf), false)
	Equal(t, "why VFs are withheld", withheld(), []string{""})

	t.Run("what an mlx5 hides", func(t *testing.T) {
		pod := s.pod(t, 0, 0, inTenant)
		Contains(t, pod.run(t, "qps"), "cannot be seen")
		Contains(t, pod.run(t, "why"), "cannot be seen")
		Contains(t, pod.run(t, "stats"), "DEVX may not be counted")
		row := strings.Split(pod.run(t, "top", "--interval", "500ms"), "\n")[1]
		Equal(t, "the errors in top", strings.Fields(row)[5], "-")
		Contains(t, row, "DEVX")
		Equal(t, "the metric", pod.metric(t, "rdma_cm_traffic_devx"), 1)
	})

	Sh(t, s.root, "rmmod ib_ipoib")
	pod := Must(s.nodes[0].NewPod("late"))(t)
	for _, keys := range []string{fmt.Sprintf(`"deviceID": %q`, s.vfs[0]), fmt.Sprintf(`"master": %q`, s.pf)} {
		Fails(t, Err(pod.CNI("ADD", "net1", keys)), "modprobe ib_ipoib")
	}
	Contains(t, s.doctor(0), "ib_ipoib is not loaded")
	Equal(t, "why VFs are withheld without the module", withheld(), []string{sysfs.ErrNoIPoIB.Error()})
}
