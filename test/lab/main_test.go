//go:build lab

// Package lab tests against real VFs, Soft-RoCE, InfiniBand and the kernel's own CM. The
// test binary boots a guest and runs itself there.
package lab

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/guest"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) {
	if os.Getenv("RDMA_CM_IN_GUEST") != "" {
		Patience = 90 * time.Second
		os.Exit(m.Run())
	}
	if err := boot(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// rdmaCore65 is a path in the newer rdma-core that rdma-core.sh fetches.
func rdmaCore65(path string) string { return filepath.Join(guest.Cache(), "rdma-core", path) }

func boot() error {
	dir, err := os.MkdirTemp("", "rdma-cm-lab-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := Build(dir); err != nil {
		return err
	}
	if err := LastRelease.Build(); err != nil {
		return err
	}
	self, _ := os.Executable()
	for _, cmd := range []*exec.Cmd{exec.Command("cp", self, filepath.Join(dir, "lab.test")),
		exec.Command("go", "test", "-c", "-tags", "hardware,verbs", "-o", filepath.Join(dir, "hardware.test"), "../hardware"),
		exec.Command("cc", "-Wall", "-Wextra", "-Werror", "-O1", "-o", filepath.Join(dir, "cmtrace"), "testdata/cmtrace.c", "-lrdmacm"),
		exec.Command("cc", "-Wall", "-Wextra", "-Werror", "-O1", "-o", filepath.Join(dir, "cmtrace65"), "testdata/cmtrace.c", "-DHAS_USER_EVENTS",
			"-I"+rdmaCore65("include"), "-L"+rdmaCore65("lib"), "-Wl,-rpath,"+rdmaCore65("lib"), "-lrdmacm"),
		exec.Command("cc", "-Wall", "-Wextra", "-Werror", "-O1", "-o", filepath.Join(dir, "lonelyqp"), "testdata/lonelyqp.c", "-libverbs", "-lpthread"),
		exec.Command("cc", "-Wall", "-Wextra", "-Werror", "-O1", "-o", filepath.Join(dir, "rogueqp"), "testdata/rogueqp.c", "-libverbs", "-lpthread"),
		exec.Command("mpicc", "-Wall", "-Wextra", "-Werror", "-o", filepath.Join(dir, "allreduce"), "testdata/allreduce.c"),
		exec.Command("cc", "-O1", "-o", filepath.Join(dir, "ucp_client_server"), "/usr/share/doc/libucx-dev/examples/ucp_client_server.c", "-lucp", "-lucs")} {
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", cmd, err, out)
		}
	}
	script := fmt.Sprintf("cp /mnt/* /run/bin/; cd %q; RDMA_CM_IN_GUEST=1 RDMA_CM_TEST_BIN=/run/bin CI=true /run/bin/lab.test", filepath.Join(Root(), "test", "lab"))
	for _, arg := range os.Args[1:] {
		if !strings.HasPrefix(arg, "-test.testlogfile") {
			script += " '" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		}
	}
	qemu, err := guest.Command(dir, script)
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	qemu.Stdout, qemu.Stderr = os.Stdout, os.Stderr
	if err := qemu.Run(); err != nil {
		return err
	}
	if status, _ := os.ReadFile(filepath.Join(dir, "status")); string(status) != "0\n" {
		return fmt.Errorf("the tests in the guest ended with status %q", status)
	}
	return nil
}

// lab is two nodes that share the guest's NIC.
type lab struct {
	root  *netns.NS
	nodes [2]*testnet.Node
	vfs   []sysfs.PCI
}

// newLab makes stock nodes: the kernel's CM is loaded before any agent, and so has every port.
func newLab(t *testing.T, flags ...string) *lab {
	useEthernet(t)
	OK(t, exec.Command("modprobe", "rdma_ucm").Run())
	return startLab(t, "pf0", flags)
}

// newStandardLab makes nodes without the kernel's CM. A device that an agent
// serves before the first call of kernel keeps the standard class.
func newStandardLab(t *testing.T, flags ...string) *lab {
	useEthernet(t)
	unloadKernelCM(t)
	return startLab(t, "pf0", flags)
}

// useEthernet takes the NIC back from a subnet. That takes seconds, so it waits until a test needs it.
func useEthernet(t *testing.T) {
	if !sysfs.Host.Loaded("igb") {
		Must(exec.Command("sh", "-ec", guest.UseEthernet).Output())(t)
	}
}

func unloadKernelCM(t *testing.T) {
	for _, module := range []string{"rdma_ucm", "rdma_cm", "iw_cm", "ib_cm"} {
		Eventually(t, module+" unloads", func() bool { return !sysfs.Host.Loaded(module) || exec.Command("rmmod", module).Run() == nil })
	}
}

// startLab puts each node's name in the place of {node} in the flags.
func startLab(t *testing.T, pf string, flags []string) *lab {
	l := &lab{root: Must(netns.Current())(t), vfs: sysfs.Host.VFs(sysfs.Host.DeviceOf(pf))}
	t.Cleanup(l.root.Close)
	c := Cluster(t)
	for i, name := range []string{"node-1", "node-2"} {
		var own []string
		for _, flag := range flags {
			own = append(own, strings.ReplaceAll(flag, "{node}", name))
		}
		l.nodes[i] = Watch(t, c.Adopt(name, Must(netns.Current())(t), own...))
		OK(t, l.nodes[i].Start())
	}
	return l
}

// host is a namespace with an RDMA device: a pod, or the kernel CM's.
type host struct {
	ns       *netns.NS
	pod      *testnet.Pod
	ip, ipv6 string
	// ifName and rdmaDevice are set for the kernel's; a pod's interface is net1.
	ifName, rdmaDevice string
	// ownSysfs gives its programs the namespace's own /sys, as a container has.
	ownSysfs bool
	// library, if set, is preloaded in a pod in place of today's.
	library string
	// keys are those of a pod's network.
	keys string
}

func (l *lab) addresses(vf int) *host {
	return &host{ip: fmt.Sprintf("192.0.2.%d", vf+1), ipv6: fmt.Sprintf("2001:db8::%d", vf+1)}
}

// onUDP is for a VF that gets no Soft-RoCE device.
const onUDP = `"allowUDP": true, `

// pod gives a pod a VF through ADD; keys are more config keys.
func (l *lab) pod(t *testing.T, node, vf int, keys string) *host {
	h := l.addresses(vf)
	h.pod = Must(l.nodes[node].NewPod(fmt.Sprint("pod-", vf)))(t)
	h.ns = h.pod.NS
	keys = fmt.Sprintf(`"deviceID": %q, %s "ipam": {"type": "static", "addresses": [{"address": "%s/24"}, {"address": "%s/64"}]}`, l.vfs[vf], keys, h.ip, h.ipv6)
	h.keys = keys
	Must(h.pod.CNI("ADD", "net1", keys))(t)
	t.Cleanup(func() { Must(h.pod.CNI("DEL", "net1", keys))(t) })
	return h
}

const softRoCE = `"softRoCE": true,`

// kernel loads the kernel's CM, and gives it a namespace that no agent knows.
func (l *lab) kernel(t *testing.T, vf int) *host {
	h, name := l.addresses(vf), sysfs.Host.Netdev(l.vfs[vf])
	h.ns, h.ifName, h.rdmaDevice = Must(netns.New())(t), name, fmt.Sprint("kernel", vf)
	Sh(t, l.root, "modprobe rdma_ucm; ip link set %s netns %s", name, h.ns.Path())
	OK(t, testnet.AddAddresses(h.ns, name, h.ip+"/24", h.ipv6+"/64"))
	Sh(t, h.ns, "ip link set lo up; rdma link add kernel%d type rxe netdev %s", vf, name)
	t.Cleanup(func() {
		Sh(t, h.ns, "rdma link del kernel%d; ip link set %s netns 1", vf, name)
		h.ns.Close()
	})
	return h
}

// linked waits for the hosts' links, which take seconds to come up.
func linked(t *testing.T, hosts ...*host) {
	for _, h := range hosts {
		Eventually(t, "the link is up", func() bool {
			return strings.Contains(Sh(t, h.ns, "ip -br link | grep -v ^lo"), " UP ") &&
				(h.pod == nil || h.scope(t).Up)
		})
	}
}

// start runs an unmodified program: in a pod with LD_PRELOAD as the only change.
func (h *host) start(t *testing.T, format string, args ...any) *Process {
	return Start(t, h.ns, h.command(format, args...))
}

func (h *host) command(format string, args ...any) *exec.Cmd {
	words := strings.Fields(fmt.Sprintf(format, args...))
	cmd := exec.Command("env", words...)
	if h.ownSysfs {
		cmd = exec.Command("unshare", append([]string{"--mount", "sh", "-c", `mount -t sysfs sysfs /sys && exec env "$@"`, "-"}, words...)...)
	}
	cmd.Env = append(os.Environ(), "LD_PRELOAD="+h.preload())
	return cmd
}

// preload is empty for the kernel's namespace.
func (h *host) preload() string {
	if h.pod == nil {
		return ""
	}
	return cmp.Or(h.library, Preload())
}

// listening waits until a server has a listener.
func (h *host) listening(t *testing.T, server *Process) {
	t.Helper()
	Eventually(t, "the server listens", func() bool {
		if server.Exited() {
			t.Fatalf("the server ended early:\n%s", server.Output())
		}
		if h.pod != nil {
			return slices.ContainsFunc(inspectPod[nodeapi.Listener](t, h, "listeners"), func(l nodeapi.Listener) bool {
				return int(l.Process.PID) == server.Cmd.Process.Pid
			})
		}
		// The list has the listeners of every namespace, each under the thread that made it.
		return strings.Contains(Sh(t, h.ns, "for thread in $(ls /proc/%d/task); do rdma resource show cm_id pid $thread; done", server.Cmd.Process.Pid), "LISTEN")
	})
}

// device is the host's own RDMA device, of all that shared mode shows it.
func (h *host) device(t *testing.T) string {
	if h.pod != nil {
		return h.scope(t).RDMADevice
	}
	return h.rdmaDevice
}

func (h *host) scope(t *testing.T) nodeapi.Scope {
	return Get[nodeapi.Scope](t, h.pod.Node, "attachments/"+h.pod.Name+"/net1", "")
}

// conns lists the pod's connections; query is as in a URL.
func (h *host) conns(t *testing.T, query string) []nodeapi.Conn {
	return Get[[]nodeapi.Conn](t, h.pod.Node, "conns", "pod="+h.pod.Name+"&"+query)
}

// run runs rdma-cm-plugin in the pod.
func (h *host) run(t *testing.T, args ...string) string {
	t.Helper()
	return Must(h.pod.Run(Context(t), args...))(t)
}

// env is the pod's variables for a job, each as NAME=VALUE.
func (h *host) env(t *testing.T) string {
	if h.pod == nil {
		return ""
	}
	var entries []string
	for _, v := range inspectPod[nodeapi.Env](t, h, "env")[0].Variables {
		entries = append(entries, v.Name+"="+v.Value)
	}
	return strings.Join(entries, " ")
}

// metric reads the one series of the pod's node that has every part, or gives zero.
func (h *host) metric(t *testing.T, parts ...string) int {
	for line := range strings.Lines(HTTPGet(t, h.pod.Node, "/metrics")) {
		if !strings.HasPrefix(line, "#") && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) }) {
			return int(Must(strconv.ParseFloat(strings.Fields(line)[1], 64))(t))
		}
	}
	return 0
}

// established counts the connections that a CM has made for the pod.
func (h *host) established(t *testing.T, by nodeapi.CM) int {
	return h.metric(t, "rdma_cm_connections_total", fmt.Sprintf("cm=%q", by), fmt.Sprintf("pod=%q", h.pod.Name))
}

// doctor is what a node's doctor prints. It fails here in any case, for want of an installed plugin.
func (l *lab) doctor(node int) string {
	out, _ := testnet.Output(l.root, exec.Command(Binary(), "doctor", "--socket", string(l.nodes[node].Agent)))
	return out
}

// kernelIDs lists the IDs that agents have in the kernel's CM, on the host's device. Another
// program's wildcard listener shows on every device.
func (h *host) kernelIDs(t *testing.T) string {
	return Sh(t, h.ns, `rdma resource show cm_id link %s | awk '!/ comm / || / comm rdma-cm-plugin/'`, h.device(t))
}
