package system

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const bridged = `"bridge": "br0"`

func cniCode(t *testing.T, out string, err error, code uint, parts ...string) {
	t.Helper()
	var e struct{ Code uint }
	Fails(t, err, parts...)
	OK(t, json.Unmarshal([]byte(out[strings.LastIndex(out, `{"cniVersion"`):]), &e))
	Equal(t, "the error code", e.Code, code)
}

func leftovers(t *testing.T, p *testnet.Pod) string {
	records, _ := os.ReadDir(filepath.Join(p.Node.StateDir(), "attachments"))
	count := func(ns *netns.NS) int {
		h := Must(ns.Netlink())(t)
		defer h.Close()
		return len(Must(h.LinkList())(t))
	}
	return fmt.Sprintf("%d records, %d node links, %d pod links", len(records), count(p.Node.NS), count(p.NS))
}

const nothing = "0 records, 3 node links, 1 pod links"

func TestDELTellsPeersAtOnce(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	near, far := p.connect(t)
	l := listen(t, p.ca, ":1")
	for range 2 {
		Must(p.a.CNI("DEL", "net1", bridged))(t)
		Equal(t, "after DEL", leftovers(t, p.a), nothing)
	}
	ended(t, far, client.ErrDisconnected)
	ended(t, near, client.ErrPortGone)
	Is(t, Err(l.Accept(Context(t))), client.ErrPortGone)
	Equal(t, "the pods", len(Get[[]nodeapi.Pod](t, p.a.Node, "pods", "")), 0)
	OK(t, p.ca.Close())
	Eventually(t, "the agent lets the namespace go", func() bool { return Must(p.a.Node.Status())(t).Pods == 0 })
}

func TestCNIWithoutAnAgent(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	n := p.a.Node
	Must(p.a.CNI("STATUS", "", bridged))(t)
	Must(p.a.CNI("CHECK", "net1", tenant+","+bridged))(t)
	Fails(t, Err(p.a.CNI("CHECK", "net1", bridged)), "partition")
	Fails(t, Err(p.a.CNI("ADD", "net1", bridged)), "already attached")
	Equal(t, "the exit status on SIGTERM", n.Stop(syscall.SIGTERM), 0)
	out, err := p.a.CNI("STATUS", "", bridged)
	cniCode(t, out, err, 50, "no agent")
	Must(p.a.CNI("DEL", "net1", bridged))(t)
	out, err = p.a.CNI("ADD", "net1", bridged)
	cniCode(t, out, err, 11, "try again later")
	Equal(t, "after the failed ADD", leftovers(t, p.a), nothing)
	OK(t, n.Start())
	Equal(t, "the pods", Must(n.Status())(t).Pods, 0)
}

func TestBadConfigsLeaveNothing(t *testing.T) {
	t.Parallel()
	p := Must(Node(t, Cluster(t), "node").NewPod("a"))(t)
	for keys, want := range map[string]string{
		bridged + `, "pkey": "8001"`: "pkey", `"bridge": "absent"`: "createBridge", `"bridge": "uplink"`: "not a bridge", bridged + `, "vlan": 3`: "vlan",
		`"pkey": 1`: "k8s.v1.cni.cncf.io/resourceName", `"deviceID": "ff:1f.7"`: "0000:ff:1f.7", `"master": "uplink"`: "master",
		bridged + `, "ipam": {"type": "absent"}`: "ipam.type",
	} {
		out, err := p.CNI("ADD", "net1", keys)
		cniCode(t, out, err, 7, want)
		Equal(t, "after "+keys, leftovers(t, p), nothing)
		Must(p.CNI("DEL", "net1", keys))(t)
	}
	config := "\ufeff" + strings.ReplaceAll(p.Node.Config(`"bridge": "new0", "createBridge": true, "p_key": "0x8002"`), ", ", ",\r\n")
	Contains(t, Must(testnet.Output(p.Node.NS, p.CNICommand("ADD", "net1", config)))(t), `did you mean \"pkey\"`, `"mtu": 1500`)
	Contains(t, Must(p.CNI("VERSION", "", bridged))(t), `"0.3.0"`, `"1.1.0"`)
}

func TestRecordsOfPodsThatAreGone(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	_, far := p.connect(t)
	// The path now leads to a plain file, and no DEL comes.
	c := Must(p.a.Node.NewPod("c"))(t)
	link := filepath.Join(TempDir(t), "netns")
	OK(t, os.Symlink(c.Path, link))
	c.Path = link
	OK(t, c.Attach("net1", tenant+","+bridged, "192.0.2.3/24"))
	p.ca = Client(t, c)
	near, other := p.connect(t)
	OK(t, errors.Join(os.Remove(link), os.WriteFile(link, nil, 0o600)))
	ended(t, near, client.ErrPortGone)
	ended(t, other, client.ErrDisconnected)
	Must(c.CNI("DEL", "net1", bridged))(t)
	OK(t, far.Err())

	// After a reboot the record's devices are not its own any more.
	store := record.Store(p.a.Node.StateDir())
	r := Must(store.Read(record.Key{ContainerID: "a", IfName: "net1"}))(t)
	r.BootID = "an earlier boot"
	OK(t, store.Write(r))
	Must(p.a.CNI("GC", "", bridged))(t)
	Equal(t, "after GC", leftovers(t, p.a), "0 records, 4 node links, 2 pod links")
}

func TestEightRailsWithIPAM(t *testing.T) {
	t.Parallel()
	Need(t, "/usr/lib/cni/host-local")
	c, leases := Cluster(t), TempDir(t)
	var pods [2]*testnet.Pod
	keys := func(rail int) string {
		return fmt.Sprintf(`%s, "pkey": %d, "ipam": {"type": "host-local", "dataDir": "%s/%[2]d", "routes": [{"dst": "203.0.113.0/24"}],
			"ranges": [[{"subnet": "198.18.%[2]d.0/24"}], [{"subnet": "2001:db8:%[2]d::/64"}]]}`, bridged, rail, leases)
	}
	for i := range pods {
		pods[i] = Must(Node(t, c, fmt.Sprint("node-", i)).NewPod(fmt.Sprint("pod-", i)))(t)
		for rail := 1; rail <= 8; rail++ {
			Must(pods[i].CNI("ADD", fmt.Sprint("net", rail), keys(rail)))(t)
		}
	}
	Serve(t, Client(t, pods[1]), ":1")
	near := Client(t, pods[0])
	for rail := 1; rail <= 8; rail++ {
		for _, form := range []string{"198.18.%d.3:1", "[2001:db8:%d::3]:1"} {
			Equal(t, "the rail's partition", Must(dial(t, near, fmt.Sprintf(form, rail)))(t).Info().Primary.PKey, mad.PKey(0x8000+rail))
		}
	}
	Must(pods[0].CNI("DEL", "net3", keys(3)))(t)
	Equal(t, "the other rails' connections", len(EstablishedConns(t, pods[0].Node)), 14)
	Equal(t, "the leases left", len(Must(filepath.Glob(leases+"/3/rdma/198.*"))(t)), 1)
}

func TestLinkDownAndAddressLoss(t *testing.T) {
	t.Parallel()
	Need(t, "ip")
	p := newPair(t, quick...)
	near, far := p.connect(t)
	up := func() bool { return Get[nodeapi.Scope](t, p.a.Node, "attachments/a/net1", "").Up }
	Sh(t, p.a.NS, "ip link set net1 down")
	Eventually(t, "the agent sees the link down", func() bool { return !up() })
	out, _ := p.a.Run(Context(t), "doctor")
	Contains(t, out, "FAIL", "the link is down")
	Sh(t, p.a.NS, "ip link set net1 up")
	Eventually(t, "the agent sees the link up", up)
	OK(t, errors.Join(near.Err(), near.Disconnect(Context(t))))
	ended(t, far, client.ErrDisconnected)

	near, _ = p.connect(t)
	Sh(t, p.a.NS, "ip addr del %s/24 dev net1; ip link add eth0 up type veth peer name x; ip addr add 198.51.100.1/24 dev eth0; ip addr add 192.0.2.9/24 dev net1", ipA)
	ended(t, near, client.ErrPortGone)
	Eventually(t, "why names the interface", func() bool {
		return Err(dial(t, p.ca, "198.51.100.2:1")) != nil && strings.Contains(cli(t, p.a.Node, "why"), "leaves through eth0, which has no RDMA; the pod's RDMA addresses are 192.0.2.9 on net1")
	})
	Sh(t, p.a.NS, "ip link del net1")
	Eventually(t, "CHECK fails", func() bool { return strings.Contains(cli(t, p.a.Node, "pods"), "is gone") })
	Fails(t, Err(p.a.CNI("CHECK", "net1", tenant+","+bridged)), "net1")
}

// The runtime gets the plugin alone where that was built, and else the whole program.
func TestInstall(t *testing.T) {
	t.Parallel()
	n, alone := Node(t, Cluster(t), "node"), TempDir(t)
	Sh(t, n.NS, "cp %s %s %s", Binary(), Preload(), alone)
	for program, plugin := range map[string]string{Binary(): Bin("rdma-cm-plugin-cni"), alone + "/rdma-cm-plugin": Binary()} {
		dir := TempDir(t)
		Sh(t, n.NS, "%s install --cni-bin-dir %s/cni --lib-dir %[2]s/lib", program, dir)
		Sh(t, n.NS, "cd %s; cmp cni/rdma-cm-plugin %s; cmp lib/rdma-cm-plugin %s; cmp lib/librdma-cm-preload.so %s", dir, plugin, Binary(), Preload())
		pod := Must(n.NewPod(filepath.Base(dir)))(t)
		for _, step := range []struct {
			verb string
			pods int
		}{{"ADD", 1}, {"DEL", 0}} {
			cmd := pod.CNICommand(step.verb, "net1", n.Config(`"bridge": "br0"`))
			cmd.Path = dir + "/cni/rdma-cm-plugin"
			Must(testnet.Output(n.NS, cmd))(t)
			Equal(t, "the pods after "+step.verb, Must(n.Status())(t).Pods, step.pods)
		}
	}
}

func TestFailedRollbackIsToldApart(t *testing.T) {
	t.Parallel()
	Need(t, "/usr/lib/cni/host-local")
	pod := Must(Node(t, Cluster(t), "node").NewPod("pod"))(t)
	// Without a range, host-local refuses DEL as it does ADD.
	Fails(t, Err(pod.CNI("ADD", "net1", bridged+`, "ipam": {"type": "host-local"}`)), "no IP ranges specified; undoing the ADD failed too")
	Must(pod.CNI("DEL", "net1", bridged))(t)
}

// Without SELinux a kernel only stores the label, so this cannot show what it allows.
func TestInstallLabelsTheLibrary(t *testing.T) {
	t.Parallel()
	const attribute = "security.selinux"
	n, dir := Node(t, Cluster(t), "node"), TempDir(t)
	if err := syscall.Setxattr(dir, attribute, []byte("system_u:object_r:var_lib_t:s0"), 0); err != nil {
		Skip(t, "a folder cannot be given an SELinux label: %v", err)
	}
	Sh(t, n.NS, "%s install --cni-bin-dir %s --lib-dir %s", Binary(), TempDir(t), dir)
	label := make([]byte, 256)
	size := Must(syscall.Getxattr(dir, attribute, label))(t)
	Contains(t, string(label[:size]), ":container_ro_file_t:")
}
