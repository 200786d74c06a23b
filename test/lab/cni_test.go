//go:build lab

package lab

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var cycles = flag.Int("cycles", 200, "how many times TestCycles adds and deletes a VF")

// runtimeFor calls plugins as a container runtime does, through libcni.
type runtimeFor struct {
	*lab
	cni    *libcni.CNIConfig
	leases string
}

func newRuntime(t *testing.T) *runtimeFor {
	return &runtimeFor{newLab(t), libcni.NewCNIConfigWithCacheDir([]string{Bin(""), "/usr/lib/cni"}, TempDir(t), nil), TempDir(t)}
}

// network is a conflist: the given plugins, then ours with the given keys.
func (r *runtimeFor) network(t *testing.T, version, before, keys string) *libcni.NetworkConfigList {
	return Must(libcni.ConfListFromBytes(fmt.Appendf(nil, `{"cniVersion": %q, "name": "rdma", "plugins": [%s %s]}`, version, before, r.nodes[0].Config(keys))))(t)
}

func (r *runtimeFor) ipam() string {
	return fmt.Sprintf(`"ipam": {"type": "host-local", "dataDir": %q, "ranges": [[{"subnet": "192.0.2.0/24"}], [{"subnet": "2001:db8::/64"}]]}`, r.leases)
}

func (r *runtimeFor) newPod(t *testing.T, name string) (*testnet.Pod, *libcni.RuntimeConf) {
	p := Must(r.nodes[0].NewPod(name))(t)
	return p, &libcni.RuntimeConf{ContainerID: name, NetNS: p.Path, IfName: "net1", Args: [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAME", name}}}
}

// state is all that ADD may touch on the host. Interface numbers and link state change by themselves.
func (r *runtimeFor) state(t *testing.T) string {
	lines := strings.Split(Sh(t, r.root, `ip -o link | sed -E 's/^[0-9]+: //; s/NO-CARRIER,|,LOWER_UP|(qdisc|state) [A-Za-z_]+ //g' | sort; ls /sys/class/infiniband
		find %s/attachments %s -type f ! -name 'last_reserved*' ! -name lock 2>/dev/null || true`, r.nodes[0].StateDir(), r.leases), "\n")
	return fmt.Sprint(strings.Join(lines, "\n"), Get[[]nodeapi.Pod](t, r.nodes[0], "pods", ""))
}

const everySetting = `"softRoCE": true, "mac": "02:00:00:00:00:42", "vlan": 7, "vlanQoS": 3, "spoofchk": "off", "trust": "on", "mtu": 1400, `

func TestVerbs(t *testing.T) {
	r, ctx := newRuntime(t), t.Context()
	name := sysfs.Host.Netdev(r.vfs[0])
	Sh(t, r.root, "ip link property add dev %s altname spare; ip link add net1 type bridge", name)
	defer Sh(t, r.root, "ip link property del dev %s altname spare; ip link del net1", name)
	start := r.state(t)
	for _, version := range []string{"0.3.0", "0.4.0", "1.1.0"} {
		network := r.network(t, version, "", everySetting+`"capabilities": {"deviceID": true, "CNIDeviceInfoFile": true}, `+r.ipam())
		pod, conf := r.newPod(t, "pod-"+version)
		info := filepath.Join(TempDir(t), "device.json")
		conf.CapabilityArgs = map[string]any{"deviceID": strings.ToUpper(string(r.vfs[0])[5:]), "CNIDeviceInfoFile": info}
		result := Must(current.NewResultFromResult(Must(r.cni.AddNetworkList(ctx, network, conf))(t)))(t)
		Equal(t, "addresses", len(result.IPs), 2)
		Contains(t, string(Must(os.ReadFile(info))(t)), string(r.vfs[0]), `"rdma-device":"rxe`)
		Contains(t, Sh(t, pod.NS, "ip addr show net1"), "mtu 1400", "02:00:00:00:00:42", result.IPs[0].Address.String(), result.IPs[1].Address.String())
		Contains(t, Sh(t, r.root, "ip link show pf0"), "02:00:00:00:00:42 brd ff:ff:ff:ff:ff:ff, vlan 7, qos 3, spoof checking off, link-state auto, trust on")
		if version == "1.1.0" {
			Equal(t, "the interface", *result.Interfaces[0], current.Interface{Name: "net1", Mac: "02:00:00:00:00:42", Mtu: 1400, Sandbox: pod.Path, PciID: string(r.vfs[0])})
			OK(t, r.cni.GetStatusNetworkList(ctx, network))
			OK(t, r.cni.CheckNetworkList(ctx, network, conf))
			// The pod renames its VF, and keeps the host's name for it as an alternative one.
			Sh(t, pod.NS, "ip link set net1 down; ip link set net1 name mine; ip link property add dev mine altname %s", name)
			Fails(t, r.cni.CheckNetworkList(ctx, network, conf), "net1")
		}
		for range 2 {
			OK(t, r.cni.DelNetworkList(ctx, network, conf))
			Equal(t, "the host after DEL", r.state(t), start)
		}
	}

	_, conf := r.newPod(t, "refused")
	for keys, want := range map[string]string{onUDP + `"link_state": "disable"`: "link_state: the driver of pf0 refused it", `"rdmaIsolation": true, "softRoCE": true`: "rdma system set netns exclusive",
		onUDP + `"ipam": {"type": "missing"}`: "missing", onUDP + `"mtu": 65000`: "mtu 65000",
		`"requireRDMA": false`: "allowUDP",
		`"requireRDMA": true`:  "requireRDMA: VF", `"rdmaIsolation": true`: "has no RDMA device"} {
		network := r.network(t, "1.1.0", "", fmt.Sprintf(`"deviceID": %q, "vlan": 9, %s`, r.vfs[0], keys))
		Fails(t, Err(r.cni.AddNetworkList(ctx, network, conf)), want)
		Equal(t, "the host after a failed ADD", r.state(t), start)
		OK(t, r.cni.DelNetworkList(ctx, network, conf))
	}
}

func TestSevenAtOnce(t *testing.T) {
	r, ctx := newRuntime(t), t.Context()
	start, network := r.state(t), r.network(t, "1.1.0", "", `"master": "pf0", "softRoCE": true, `+r.ipam())
	var wg sync.WaitGroup
	got := make([]string, 7)
	for i := range got {
		_, conf := r.newPod(t, fmt.Sprint("pod-", i))
		wg.Go(func() {
			if result, err := r.cni.AddNetworkList(ctx, network, conf); err != nil {
				t.Error(err)
			} else {
				got[i] = result.(*current.Result).Interfaces[0].PciID
			}
		})
	}
	wg.Wait()
	slices.Sort(got)
	Equal(t, "the VFs", fmt.Sprint(got), fmt.Sprint(r.vfs))
	_, conf := r.newPod(t, "eighth")
	Fails(t, Err(r.cni.AddNetworkList(ctx, network, conf)), "no free VF", "is held by pod-0", "is held by pod-6")

	// A runtime that has lost its cache sends only GC.
	forgetful := libcni.NewCNIConfigWithCacheDir(r.cni.Path, TempDir(t), nil)
	OK(t, forgetful.GCNetworkList(ctx, network, &libcni.GCArgs{ValidAttachments: []types.GCAttachment{{ContainerID: "pod-3", IfName: "net1"}}}))
	Equal(t, "the pods left", len(Get[[]nodeapi.Pod](t, r.nodes[0], "pods", "")), 1)
	OK(t, forgetful.GCNetworkList(ctx, network, &libcni.GCArgs{}))
	Equal(t, "the host after GC", r.state(t), start)
}

func TestCycles(t *testing.T) {
	r := newRuntime(t)
	_, conf := r.newPod(t, "pod")
	start := r.state(t)
	plain := r.network(t, "1.1.0", "", onUDP+fmt.Sprintf(`"deviceID": %q, "vlan": 7, "mtu": 1400`, r.vfs[0]))
	full := r.network(t, "1.1.0", "", fmt.Sprintf(`"deviceID": %q, %s`, r.vfs[0], everySetting+r.ipam()))
	for i := range *cycles {
		network := map[bool]*libcni.NetworkConfigList{true: full, false: plain}[i%20 == 0]
		Must(r.cni.AddNetworkList(t.Context(), network, conf))(t)
		OK(t, r.cni.DelNetworkList(t.Context(), network, conf))
	}
	Equal(t, "the host after all cycles", r.state(t), start)
}

// The kernel runs modprobe for some look-ups that fail, which takes about as long as the rest of an ADD.
func TestAddAndDelAskForNoModule(t *testing.T) {
	r := newRuntime(t)
	_, conf := r.newPod(t, "pod")
	network := r.network(t, "1.1.0", "", onUDP+fmt.Sprintf(`"deviceID": %q`, r.vfs[0]))
	addAndDel := func() {
		Must(r.cni.AddNetworkList(t.Context(), network, conf))(t)
		OK(t, r.cni.DelNetworkList(t.Context(), network, conf))
	}
	addAndDel() // the first may load what it needs

	Equal(t, "the modules asked for", modulesAskedFor(t, addAndDel), "")
}

// modulesAskedFor lists what the kernel runs modprobe for during a call. None is loaded.
func modulesAskedFor(t *testing.T, call func()) string {
	const setting = "/proc/sys/kernel/modprobe"
	dir := TempDir(t)
	recorder, requests := filepath.Join(dir, "modprobe"), filepath.Join(dir, "requests")
	OK(t, os.WriteFile(requests, nil, 0o600))
	OK(t, os.WriteFile(recorder, []byte("#!/bin/sh\necho \"$3\" >>"+requests+"\n"), 0o700))
	usual := Must(os.ReadFile(setting))(t)
	OK(t, os.WriteFile(setting, []byte(recorder), 0))
	defer func() { OK(t, os.WriteFile(setting, usual, 0)) }()
	call()
	_, _ = unix.Socket(unix.AF_X25, unix.SOCK_SEQPACKET, 0)
	asked, works := strings.CutSuffix(string(Must(os.ReadFile(requests))(t)), "net-pf-9\n")
	Equal(t, "the recorder works", works, true)
	return asked
}

// librdmacm asks the kernel for its CM's device, which would load that CM, and take the standard class from later pods.
func TestOpeningAChannelAsksForNoModule(t *testing.T) {
	pod := newStandardLab(t).pod(t, 0, 0, softRoCE)
	linked(t, pod)
	for _, program := range []string{"cmtrace", "cmtrace65"} {
		open := func(h *host) string {
			return modulesAskedFor(t, func() { h.start(t, "%s %s %s 0", Bin(program), pod.ip, pod.ipv6).Status(t) })
		}
		Equal(t, "what is asked for without the library", open(&host{ns: pod.ns}), "rdma-client-rdma_cm\n")
		Equal(t, "what is asked for with it", open(pod), "")
	}
}

// stepCounter kills the plugin when it logs its nth step, or a little into that step.
type stepCounter struct {
	left  int
	delay time.Duration
	cmd   *exec.Cmd
}

func (s *stepCounter) Write(b []byte) (int, error) {
	before := s.left
	if s.left -= bytes.Count(b, []byte(`"msg":"step"`)); before > 0 && s.left <= 0 {
		time.Sleep(s.delay)
		_ = s.cmd.Process.Kill()
	}
	return len(b), nil
}

func TestKilledAtEachStep(t *testing.T) {
	r := newRuntime(t)
	pod, _ := r.newPod(t, "pod")
	start, keys := r.state(t), fmt.Sprintf(`"deviceID": %q, "logLevel": "debug", %s`, r.vfs[0], everySetting+r.ipam())
	const steps = 6
	for step := 1; step <= steps+1; step++ {
		for verb, delay := range map[string]time.Duration{"DEL": 0, "GC": 30 * time.Millisecond} {
			cmd := pod.CNICommand("ADD", "net1", r.nodes[0].Config(keys))
			counter := &stepCounter{step, delay, cmd}
			cmd.Stderr = counter
			if _, err := testnet.Output(r.root, cmd); (counter.left > 0) != (step > steps) {
				t.Fatalf("ADD does not have %d steps: %v", steps, err)
			}
			Must(pod.CNI(verb, "net1", keys))(t)
			Equal(t, fmt.Sprintf("the host after a kill at step %d and %s", step, verb), r.state(t), start)
		}
	}
}

func TestNamespaceGoneFirst(t *testing.T) {
	r := newRuntime(t)
	start, keys := r.state(t), fmt.Sprintf(`"deviceID": %q, %s`, r.vfs[0], everySetting+r.ipam())
	doomed, _ := r.newPod(t, "doomed")
	Must(doomed.CNI("ADD", "net1", keys))(t)
	doomed.NS.Close()
	Must(doomed.CNI("DEL", "net1", keys))(t)
	Equal(t, "the host after DEL", r.state(t), start)

	// Without any DEL, the next ADD reclaims the VF; the late DEL then leaves it alone.
	first, _ := r.newPod(t, "first")
	second, _ := r.newPod(t, "second")
	Must(first.CNI("ADD", "net1", keys))(t)
	Fails(t, Err(second.CNI("ADD", "net1", keys)), "is held by default/first")
	first.NS.Close()
	Must(second.CNI("ADD", "net1", keys))(t)
	Must(first.CNI("DEL", "net1", keys))(t)
	Contains(t, Sh(t, second.NS, "ip link show net1"), "02:00:00:00:00:42")
	Must(second.CNI("DEL", "net1", keys))(t)
	Equal(t, "the host after both", r.state(t), start)
}

func TestChained(t *testing.T) {
	r, ctx := newRuntime(t), t.Context()
	add := func(name, before, keys, address string) (*testnet.Pod, nodeapi.Scope) {
		pod, conf := r.newPod(t, name)
		network := r.network(t, "1.0.0", fmt.Sprintf(`{%s, "ipam": {"type": "static", "addresses": [{"address": "%s/24"}]}},`, before, address), keys)
		Equal(t, "the interfaces", len(Must(r.cni.AddNetworkList(ctx, network, conf))(t).(*current.Result).Interfaces), 1)
		t.Cleanup(func() { OK(t, r.cni.DelNetworkList(context.Background(), network, conf)) })
		return pod, Get[nodeapi.Scope](t, r.nodes[0], "attachments/"+name+"/net1", "")
	}
	_, scope := add("own", fmt.Sprintf(`"type": "host-device", "pciBusID": %q`, r.vfs[0]), `"softRoCE": true`, "192.0.2.1")
	Equal(t, "after host-device", [2]string{scope.Transport, scope.DeviceID}, [2]string{"umad", string(r.vfs[0])})
	_, scope = add("shared", `"type": "macvlan", "master": "pf0"`, `"pkey": 1`, "192.0.2.2")
	Equal(t, "after macvlan on a plain NIC", fmt.Sprint(scope.Transport, scope.PKey), "udp0x8001")
	_, scope = add("ipvlan", fmt.Sprintf(`"type": "ipvlan", "master": %q`, sysfs.Host.Netdev(r.vfs[1])), `"pkey": 2`, "192.0.2.5")
	Equal(t, "after ipvlan", fmt.Sprint(scope.Transport, scope.PKey), "udp0x8002")

	// Two pods on one RDMA device share its registration, and each is served only its own GIDs.
	Sh(t, r.root, "rdma link add shared0 type rxe netdev pf0")
	t.Cleanup(func() { Sh(t, r.root, "rdma link del shared0") })
	_, one := add("one", `"type": "macvlan", "master": "pf0"`, `"pkey": 1`, "192.0.2.3")
	_, two := add("two", `"type": "macvlan", "master": "pf0"`, `"pkey": 1`, "192.0.2.4")
	for scope, own := range map[*nodeapi.Scope]string{&one: "192.0.2.3", &two: "192.0.2.4"} {
		routable := slices.DeleteFunc(scope.Addresses, func(a nodeapi.Address) bool { return a.IP.IsLinkLocalUnicast() })
		Equal(t, "the shared device", fmt.Sprint(scope.RDMADevice, " ", scope.WireMode, " ", len(routable)), "shared0 private 1")
		Equal(t, "the GID at the pod's index", sysfs.Host.RDMAPorts("shared0")[0].GID(routable[0].GIDIndex).String(), own)
	}
}

func TestDeviceFaults(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	Serve(t, Client(t, b.pod), ":1")
	dialer := &client.Dialer{Client: Client(t, a.pod)}
	conn := Must(dialer.Dial(Context(t), b.ip+":1"))(t)
	cmd := exec.Command(Bin("cmtrace"), a.ip, a.ipv6, "0")
	cmd.Env, cmd.Stdin = []string{"LD_PRELOAD=" + Preload()}, strings.NewReader("create 0 tcp\nbind 0 own6 2\nnext\nnext\nlisten 0\ndestroy 0\n")
	bound := Start(t, a.ns, cmd)
	bound.Await(t, "own6 2 = 0")

	// A new address gets its GID, and a removed one is reported.
	Sh(t, a.ns, "ip addr del %s/64 dev net1; ip addr add 192.0.2.77/24 dev net1", a.ipv6)
	bound.Await(t, "ADDR_CHANGE")
	dialer.Source = netip.MustParseAddr("192.0.2.77")
	Eventually(t, "the new address works", func() bool { return Err(dialer.Dial(t.Context(), b.ip+":1")) == nil })

	// A reset takes the RDMA device away, and brings one back.
	device := a.device(t)
	Sh(t, a.ns, "rdma link del %s", device)
	<-conn.Done()
	Is(t, conn.Err(), client.ErrPortGone)
	Contains(t, bound.Wait(t), "DEVICE_REMOVAL", "listen 0 = ENXIO", "destroy 0 = 0")
	Sh(t, a.ns, "rdma link add %s type rxe netdev net1", device)
	Eventually(t, "the device serves again", func() bool { return Err(dialer.Dial(t.Context(), b.ip+":1")) == nil })
}

// The suite for real adapters must at least pass on emulated ones.
func TestHardwareSuite(t *testing.T) {
	l := newLab(t)
	Contains(t, Sh(t, l.root, `%s -test.v -pf pf0 -keys '"softRoCE": true,'`, Bin("hardware.test")), "--- PASS: TestAdapter ")
}

// The agent holds the last reference to a namespace, so the kernel empties it when the agent lets go.
func TestNamespaceDiesDuringTheUndo(t *testing.T) {
	r := newRuntime(t)
	// Fetching the VF back can take a rebind, which makes its interface anew.
	Sh(t, r.root, "ip link set %s alias rail-0", sysfs.Host.Netdev(r.vfs[0]))
	start, keys := r.state(t), fmt.Sprintf(`"deviceID": %q, %s`, r.vfs[0], everySetting+r.ipam())
	for delay := time.Duration(0); delay < 100*time.Millisecond; delay += 30 * time.Millisecond {
		first, _ := r.newPod(t, fmt.Sprint("first-", delay.Milliseconds()))
		second, _ := r.newPod(t, fmt.Sprint("second-", delay.Milliseconds()))
		Must(first.CNI("ADD", "net1", keys))(t)
		first.NS.Close()
		released := make(chan error)
		time.AfterFunc(delay, func() {
			released <- r.nodes[0].Agent.Detach(t.Context(), record.Key{ContainerID: first.Name, IfName: "net1"})
		})
		Must(second.CNI("ADD", "net1", keys))(t)
		OK(t, errors.Join(<-released, Err(first.CNI("DEL", "net1", keys)), Err(second.CNI("DEL", "net1", keys))))
		Equal(t, "the host after both", r.state(t), start)
	}
}
