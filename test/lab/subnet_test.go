//go:build lab

package lab

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/guest"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The adapters that softib makes without a PCI function. Those from dualAdapter on have two ports.
const (
	managerAdapter = "softib0"
	dualAdapter    = 3
	pfAdapter      = "softib5"
)

// portGUID is that of the adapter at a port of the switch. Adapter n is at port n+1, up to dualAdapter.
func portGUID(switchPort int) mad.GUID { return 0x0200000000001000 + mad.GUID(switchPort) }

// vfGUID is the one that tests give a VF.
func vfGUID(vf int) mad.GUID { return 0x0200000000002000 + mad.GUID(vf) }

// forOpenSM writes a GUID as OpenSM's files have it.
func forOpenSM(guid mad.GUID) string { return fmt.Sprintf("0x%016x", uint64(guid)) }

// members lists full members for OpenSM.
func members(guids ...mad.GUID) string {
	var list []string
	for _, guid := range guids {
		list = append(list, forOpenSM(guid)+"=full")
	}
	return strings.Join(list, ",")
}

// What OpenSM may be told of the default partition.
const (
	openDefault   = "Default=0x7fff,ipoib:ALL=full;"
	closedDefault = "Default=0x7fff:ALL=limited,SELF=full;"
)

// sharedLID is for VFs as a ConnectX has them.
const sharedLID = "shared_lid=1"

// site says how a subnet is built. Its zero value has VFs with LIDs of their own, in shared mode.
type site struct {
	// parameters are softib's.
	parameters string
	exclusive  bool
	// partitions is OpenSM's file. By default everyone is a full member of the default partition.
	partitions   string
	managerFlags []string
	agentFlags   []string
}

// subnet is a lab whose NIC is an InfiniBand adapter, with OpenSM.
type subnet struct {
	*lab
	site
	// pf is the physical function's IPoIB interface.
	pf string
	// dir has OpenSM's files.
	dir     string
	manager *Process
	// endManagers come after the pods' DELs: leaving a multicast group takes long without a manager.
	endManagers []func()
}

func newSubnet(t *testing.T, site site) *subnet {
	s := &subnet{site: site, dir: TempDir(t)}
	root := Must(netns.Current())(t)
	t.Cleanup(root.Close)
	if site.exclusive {
		exclusiveMode(t)
	}
	// TestDifferential has the kernel's CM complain, of a timeout that is out of range.
	Sh(t, root, "dmesg --clear")
	Sh(t, root, "%s", guest.UseInfiniBand(site.parameters))
	t.Cleanup(func() {
		Sh(t, root, "rmmod ib_ipoib || true")
		for _, end := range s.endManagers {
			end()
		}
		if t.Failed() {
			t.Logf("the end of the kernel's log:\n%s", Sh(t, root, "dmesg | tail -n 30"))
		}
		Equal(t, "the kernel's complaints", Sh(t, root, "dmesg --read-clear | grep -A 30 -E 'WARNING|BUG|Oops|UBSAN' || true"), "")
		Sh(t, root, "rmmod softib")
	})
	s.pf, s.lab = sysfs.Host.Netdev(sysfs.Host.FunctionOf(pfAdapter)), &lab{root: root}
	s.setPartitions(t, cmp.Or(site.partitions, openDefault))
	s.startManager(t)
	s.lab = startLab(t, s.pf, site.agentFlags)
	return s
}

// setPartitions has a running manager read them.
func (s *subnet) setPartitions(t *testing.T, partitions string) {
	OK(t, os.WriteFile(filepath.Join(s.dir, "partitions.conf"), []byte(strings.ReplaceAll(partitions, ";", ";\n")), 0o600))
	if s.manager != nil {
		OK(t, s.manager.Cmd.Process.Signal(syscall.SIGHUP))
	}
}

// openSM starts a manager on a port. All share their files, as a site's managers are kept alike.
func (s *subnet) openSM(t *testing.T, port mad.GUID, flags ...string) *Process {
	cmd := exec.Command("opensm", "--guid", forOpenSM(port), "--sweep", "2", "--timeout", "2000", "--Pconfig", filepath.Join(s.dir, "partitions.conf"),
		"--log_file", "stdout", "-d2", "--dump_files_dir", s.dir)
	cmd.Args = append(append(cmd.Args, s.managerFlags...), flags...)
	cmd.Env = append(os.Environ(), "OSM_TMP_DIR="+s.dir, "OSM_CACHE_DIR="+s.dir)
	return Start(untilTheEnd{t, s}, s.root, cmd)
}

// untilTheEnd is a test whose processes end with the subnet, however late they were started.
type untilTheEnd struct {
	*testing.T
	subnet *subnet
}

func (u untilTheEnd) Cleanup(end func()) { u.subnet.endManagers = append(u.subnet.endManagers, end) }

// startManager returns once the subnet has settled.
func (s *subnet) startManager(t *testing.T) {
	s.manager = s.openSM(t, portGUID(1))
	s.manager.Await(t, "SUBNET UP")
}

func (s *subnet) stopManager() {
	s.manager.Kill()
	s.manager = nil
}

// pod gives a pod a VF with the GUID of vfGUID, and waits until it can be used.
func (s *subnet) pod(t *testing.T, node, vf int, keys string) *host {
	h := s.lab.pod(t, node, vf, guidKey(vf)+keys)
	h.ownSysfs = s.exclusive
	hasCarrier(t, h, "net1")
	return h
}

func guidKey(vf int) string { return fmt.Sprintf(`"guid": "%v", `, vfGUID(vf)) }

func hasCarrier(t *testing.T, h *host, ifName string) {
	t.Helper()
	Eventually(t, ifName+" has a carrier", func() bool { return strings.Contains(Sh(t, h.ns, "ip link show %s", ifName), "LOWER_UP") })
}

// ipoibOf is the interface of an adapter's port, while the host has it.
func ipoibOf(t *testing.T, ns *netns.NS, port mad.GUID) string {
	return strings.TrimSpace(Sh(t, ns, `ip -o link | awk -F': ' '/%v brd/ && !/@/ { print $2 }'`, port))
}

// chain calls the plugin for an interface that a pod has, after giving that an address, as an earlier plugin would.
func chain(t *testing.T, pod *testnet.Pod, ifName, ip, keys string) (*host, error) {
	OK(t, testnet.AddAddresses(pod.NS, ifName, ip+"/24"))
	keys += fmt.Sprintf(`"prevResult": {"cniVersion": "1.1.0", "interfaces": [{"name": %q, "sandbox": %q}]}`, ifName, pod.Path)
	t.Cleanup(func() { Must(pod.CNI("DEL", ifName, keys))(t) })
	_, err := pod.CNI("ADD", ifName, keys)
	return &host{pod: pod, ns: pod.NS, ip: ip, keys: keys}, err
}

func takeDevice(t *testing.T, into *netns.NS, device string) {
	OK(t, into.TakeRDMAByIndex(uint32(Must(rdmadev.ByName(device))(t).Index)))
}

// giveGUID does for a VF what an earlier plugin would.
func (s *subnet) giveGUID(t *testing.T, vf int) {
	Sh(t, s.root, "ip link set %s vf %d node_guid %v; ip link set %[1]s vf %[2]d port_guid %[3]v", s.pf, vf, vfGUID(vf))
	OK(t, sysfs.Host.Bind(s.vfs[vf], sysfs.Host.Driver(s.vfs[vf])))
}

// state is all that ADD may touch on the host, but for names, which a rebind gives out anew.
func (s *subnet) state(t *testing.T) string {
	return Sh(t, s.root, `ip link show %s | grep -o 'NODE_GUID.*link-state [a-z]*'; ls /sys/class/infiniband | wc -l
		for nic in /sys/class/net/%[1]s/device/virtfn*/net/*; do cat $nic/mode $nic/mtu; done`, s.pf)
}

// kernel gives adapter 1 or 2 to a namespace that no agent knows. Its interface is in a partition, unless that is zero.
func (s *subnet) kernel(t *testing.T, adapter int, pkey mad.PKey) *host {
	h := s.addresses(100 + adapter)
	h.ns, h.ifName, h.rdmaDevice, h.ownSysfs = Must(netns.New())(t), "net1", fmt.Sprint("softib", adapter), s.exclusive
	t.Cleanup(h.ns.Close)
	if s.exclusive {
		takeDevice(t, h.ns, h.rdmaDevice)
	} else {
		Sh(t, s.root, "ip link set %s netns %s", ipoibOf(t, s.root, portGUID(adapter+1)), h.ns.Path())
	}
	parent := ipoibOf(t, h.ns, portGUID(adapter+1))
	if pkey == 0 {
		Sh(t, h.ns, "ip link set %s name net1", parent)
	} else {
		Sh(t, h.ns, "ip link set %s up; ip link add link %[1]s name net1 type ipoib pkey %v", parent, pkey)
	}
	Sh(t, h.ns, "ip link set lo up")
	OK(t, testnet.AddAddresses(h.ns, "net1", h.ip+"/24", h.ipv6+"/64"))
	hasCarrier(t, h, "net1")
	return h
}
