package pools

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// node is a made-up sysfs. The lab's NIC has one port, one vendor and no NUMA node, and never loses its link.
type node struct {
	t   *testing.T
	sys sysfs.FS
}

func (n node) put(path, content string) {
	OK(n.t, atomicfile.Write(string(n.sys)+"/"+path, []byte(content), 0o600))
}

type nic struct {
	kind, carrier, driver string
	vfs                   int
	rdma                  bool
}

func vfAddress(bus, index int) string { return fmt.Sprintf("0000:0%d:00.%d", bus, index+1) }

// newNode has port pfN on bus N. Its VFs' interfaces are vfN.M, with the index 10 N + M + 1.
func newNode(t *testing.T, nics ...nic) node {
	n := node{t, sysfs.FS(t.TempDir())}
	for bus, c := range nics {
		pf, name := fmt.Sprintf("bus/pci/devices/0000:0%d:00.0", bus), fmt.Sprint("pf", bus)
		for path, content := range map[string]string{pf + "/sriov_numvfs": fmt.Sprint(c.vfs), pf + "/net/" + name + "/type": "",
			"class/net/" + name + "/type": c.kind, "class/net/" + name + "/carrier": c.carrier, "class/net/" + name + "/speed": "400000"} {
			n.put(path, content)
		}
		for index := range c.vfs {
			vf := "bus/pci/devices/" + vfAddress(bus, index)
			netdev, ifIndex := fmt.Sprintf("%s/net/vf%d.%d", vf, bus, index), fmt.Sprint(10*bus+index+1)
			for path, content := range map[string]string{vf + "/vendor": "0x15b3", vf + "/numa_node": "1", netdev + "/ifindex": ifIndex, netdev + "/iflink": ifIndex} {
				n.put(path, content)
			}
			if c.rdma {
				n.put(vf+"/infiniband/mlx5_9/node_type", "")
			}
			OK(t, errors.Join(os.Symlink(vf, fmt.Sprintf("%s/%s/virtfn%d", n.sys, pf, index)), os.Symlink(c.driver, string(n.sys)+"/"+vf+"/driver")))
		}
	}
	return n
}

func (n node) inventory(pools string) *Inventory {
	return NewInventory(n.sys, Must(Parse([]byte(pools)))(n.t))
}

// takeAway is what the host sees of a VF that has gone into a pod, in exclusive mode.
func (n node) takeAway(vf string) {
	OK(n.t, errors.Join(os.RemoveAll(string(n.sys)+"/bus/pci/devices/"+vf+"/net"), os.RemoveAll(string(n.sys)+"/bus/pci/devices/"+vf+"/infiniband")))
}

func summary(vfs []VF) (all []string) {
	for _, vf := range vfs {
		all = append(all, strings.TrimSpace(fmt.Sprintln(vf.Pool, vf.ID, vf.Withheld)))
	}
	return all
}

func TestSelection(t *testing.T) {
	n := newNode(t, nic{"32", "1", "mlx5_core", 1, true}, nic{"1", "0", "mlx5_core", 1, true}, nic{"1", "1", "iavf", 1, false},
		nic{"1", "1", "vfio-pci", 1, false}, nic{"1", "1", "mlx5_core", 5, true})
	vfs := n.inventory(`[{"name": "a/ib", "linkType": "infiniband", "vendors": ["0x15B3"]}, {"name": "a/port", "pfs": ["01:00.0"], "drivers": ["mlx5_core"]},
		{"name": "a/range", "pfs": ["pf4#0, 2-3"]}, {"name": "a/rdma", "requireRDMA": true}, {"name": "a/soft", "software": 1}]`).Scan(&Users{})
	Equal(t, "the pools", summary(vfs), []string{"a/soft soft-" + vfs[0].ID[5:13] + "-0", "a/ib 0000:00:00.1", "a/port 0000:01:00.1 pf1 has no link",
		"a/range 0000:04:00.1", "a/rdma 0000:04:00.2", "a/range 0000:04:00.3", "a/range 0000:04:00.4", "a/rdma 0000:04:00.5"})
	Equal(t, "a VF", vfs[5].Offer, nodeapi.Offer{ID: "0000:04:00.3", Pool: "a/range", PF: "pf4", PFAddress: "0000:04:00.0", VFIndex: 2, Vendor: "15b3",
		LinkType: "ethernet", SpeedMbps: 400000, NUMANode: 1, RDMA: true})
}

func TestBadPools(t *testing.T) {
	for bad, want := range map[string]string{`[{"name": "x"}]`: "pool 1", `[{"name": "a/b"}, {"name": "a/b"}]`: "two pools", `[{"name": "a/b", "pf": []}]`: `"pf"`,
		`[{"name": "a/b", "pfs": ["pf0#7-2"]}]`: "ens1f0#0,2-7", `[{"name": "a/b", "pfs": ["pf0#"]}]`: "pf0#", `[{"name": "a/b", "pfs": ["#1"]}]`: "#1",
		`[{"name": "a/b", "pfs": ["pf0#0", "2-7"]}]`: "with its quotes", `[{"name": "a/b", "software": 1, "requireRDMA": true}]`: "software VFs have no"} {
		Fails(t, Err(Parse([]byte(bad))), want)
	}
}

// liveRecord is an attachment of a pod whose namespace exists.
func liveRecord(t *testing.T, vf string) *record.Record {
	ns := Must(netns.Current())(t)
	t.Cleanup(ns.Close)
	return &record.Record{BootID: record.BootID(), Attachment: record.Attachment{Pod: record.Pod{Namespace: "n", Name: "p"}, Network: "by-master",
		Netns: ns.Path(), NetnsID: ns.ID(), RDMAFunction: sysfs.PCI(vf)}}
}

func TestVFsInUseAreWithheld(t *testing.T) {
	vf, pod := vfAddress(0, 0), nodeapi.Identity{Namespace: "n", Pod: "p"}
	allocatedAs := func(resource string) func(node, *Users) {
		return func(n node, u *Users) { n.takeAway(vf); u.Allocations[vf] = Allocation{resource, pod} }
	}
	for name, c := range map[string]struct {
		use                   func(node, *Users)
		devicePlugin, withDRA string
	}{
		"idle":              {func(node, *Users) {}, "", ""},
		"our device plugin": {allocatedAs("a/pool"), "", "pod n/p has it as a/pool"},
		"another's pod":     {allocatedAs("b/other"), "pod n/p has it as b/other", "pod n/p has it as b/other"},
		"a claim":           {func(n node, u *Users) { n.takeAway(vf); u.Claims = map[string]string{vf: "n/c"} }, "the claim n/c has it", ""},
		"another's pool": {func(_ node, u *Users) { u.Resources = map[string][]string{vf: {"a/pool", "b/other"}} },
			"another device plugin offers it, as b/other", "another device plugin offers it, as b/other"},
		"another plugin": {func(n node, _ *Users) { n.takeAway(vf) }, "its interface is in another namespace", "its interface is in another namespace"},
		"a network with master": {func(n node, u *Users) { n.takeAway(vf); u.Records[vf] = liveRecord(t, vf) },
			"pod n/p has it, from network by-master", "pod n/p has it, from network by-master"},
		"a pod that is gone": {func(n node, u *Users) { n.takeAway(vf); u.Records[vf] = &record.Record{} }, "", ""},
		"a kubelet that is away": {func(n node, u *Users) { n.takeAway(vf); u.Allocations, u.Records[vf] = nil, liveRecord(t, vf) },
			"", "pod n/p has it, from network by-master"},
		"an address": {func(_ node, u *Users) { u.Addressed = map[int]bool{1: true} }, "the host has an address on vf0.0", "the host has an address on vf0.0"},
		"a bond":     {func(n node, _ *Users) { n.put("class/net/vf0.0/upper_bond0", "") }, "the host's bond0 is on top of vf0.0", "the host's bond0 is on top of vf0.0"},
	} {
		n, users := newNode(t, nic{"1", "1", "mlx5_core", 1, true}), &Users{Allocations: map[string]Allocation{}, Records: map[string]*record.Record{}}
		c.use(n, users)
		Equal(t, name+", for the device plugin", n.inventory(`[{"name": "a/pool"}]`).Scan(users)[0].Withheld, c.devicePlugin)
		Equal(t, name+", for DRA", n.inventory(`[{"name": "a/pool", "dra": true}]`).Scan(users)[0].Withheld, c.withDRA)
	}
}

// The kubelet forgets an allocation before the pod's DEL has ended, and the scheduler may send the next pod at once.
func TestVFStaysOnOfferFromPodToPod(t *testing.T) {
	n, vf := newNode(t, nic{"1", "1", "mlx5_core", 1, true}), vfAddress(0, 0)
	inventory := n.inventory(`[{"name": "a/pool", "requireRDMA": true}]`)
	n.takeAway(vf)
	users := &Users{Allocations: map[string]Allocation{vf: {Resource: "a/pool"}}, Records: map[string]*record.Record{vf: liveRecord(t, vf)}}
	Equal(t, "in the pod", summary(inventory.Scan(users)), []string{"a/pool " + vf})
	clear(users.Allocations)
	Equal(t, "on its way back", summary(inventory.Scan(users)), []string{"a/pool " + vf})
}

func TestSpread(t *testing.T) {
	port := nic{"1", "1", "mlx5_core", 3, true}
	vfs := newNode(t, port, port, port).inventory(`[{"name": "a/pool"}]`).Scan(&Users{})
	available := []string{vfAddress(0, 0), vfAddress(0, 1), vfAddress(1, 0), vfAddress(1, 1), vfAddress(1, 2), vfAddress(2, 2)}
	Equal(t, "one, from the port that has most", Spread(vfs, available, nil, 1), []string{vfAddress(1, 0)})
	Equal(t, "one from each", Spread(vfs, available, nil, 3), []string{vfAddress(1, 0), vfAddress(0, 0), vfAddress(2, 2)})
	Equal(t, "beside one that is required", Spread(vfs, available, []string{vfAddress(1, 2)}, 2), []string{vfAddress(1, 2), vfAddress(0, 0)})
	Equal(t, "more than there are", len(Spread(vfs, available, nil, 9)), 6)
}

func FuzzPools(f *testing.F) {
	f.Add([]byte(`[{"name": "a/b", "pfs": ["pf0#0,2-7", "3b:00.0"], "requireRDMA": true}]`))
	f.Fuzz(func(t *testing.T, b []byte) {
		all, _ := Parse(b)
		for _, pool := range all {
			for _, selector := range pool.PFs {
				for _, r := range selector.ranges {
					if r.first < 0 || r.first > r.last || selector.pf == "" {
						t.Errorf("%q gave %+v", b, selector)
					}
				}
			}
		}
	})
}
