package system

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/nri/pkg/adaptation"
	"github.com/containerd/nri/pkg/api"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// claimNode is an agent with software VFs for claims. The test is its controller, and its runtime is the NRI code that containerd links.
type claimNode struct {
	*testnet.Node
	t       *testing.T
	dir     string
	runtime *adaptation.Adaptation
	vfs     []nodeapi.Offer
}

func newClaimNode(t *testing.T) *claimNode {
	Need(t, "/usr/lib/cni/host-local", "/usr/lib/cni/tuning")
	n, c := &claimNode{t: t, dir: TempDir(t)}, Cluster(t)
	// A loaded test machine can take longer than a runtime's two seconds over anything.
	adaptation.SetPluginRequestTimeout(time.Minute)
	synchronize := func(ctx context.Context, plugin adaptation.SyncCB) error { return Err(plugin(ctx, nil, nil)) }
	n.runtime = Must(adaptation.New("test", "1", synchronize, func(context.Context, []*api.ContainerUpdate) ([]*api.ContainerUpdate, error) { return nil, nil },
		adaptation.WithSocketPath(n.dir+"/nri.sock"), adaptation.WithPluginPath(n.dir+"/none"), adaptation.WithPluginConfigPath(n.dir+"/none")))(t)
	OK(t, n.runtime.Start())
	t.Cleanup(n.runtime.Stop)
	OK(t, errors.Join(os.Symlink(Bin("rdma-cm-plugin-cni"), n.dir+"/rdma-cm-plugin"), os.Symlink("/usr/lib/cni/host-local", n.dir+"/host-local"),
		os.Symlink("/usr/lib/cni/tuning", n.dir+"/tuning"), os.WriteFile(n.dir+"/pools", []byte("[{name: a/claims, software: 5, dra: true}, {name: a/plugin, software: 1}]"), 0o600)))
	// Or the agent would look for this machine's own kubelet.
	OK(t, atomicfile.Write(n.dir+"/device-plugins/kubelet.sock", nil, 0o600))
	n.Node = Node(t, c, "node", "--kubelet-dir", n.dir, "--device-pools", n.dir+"/pools", "--cdi-dir", n.dir+"/cdi", "--nri-socket", n.dir+"/nri.sock",
		"--claim-networks", n.dir+"/networks", "--cni-bin-dir", n.dir, "--host-mounts", fmt.Sprintf("/proc/%d/ns/mnt", os.Getpid()))
	ours := func(subnet string) string {
		return n.Config(fmt.Sprintf(`%s, %s, "ipam": {"type": "host-local", "dataDir": "%s/leases", "subnet": %q}`, bridged, tenant, n.dir, subnet))
	}
	OK(t, os.WriteFile(n.dir+"/networks", fmt.Appendf(nil, `[
		{"name": "default/rdma", "namespaces": ["default"], "pool": "a/claims", "config": {"cniVersion": "1.0.0", "name": "rdma", "plugins": [%s, {"type": "tuning", "dataDir": %q, "mtu": 1400}]}},
		{"name": "other/rdma", "namespaces": ["other"], "pool": "a/claims", "config": {"name": "rdma", "type": "rdma-cm-plugin", "ipam": {"type": "whereabouts"}}},
		{"name": "other/tiny", "namespaces": ["*"], "pool": "a/claims", "config": %[3]s}]`, ours("192.0.2.0/24"), n.dir+"/tuning.d", ours("198.51.100.0/30")), 0o600))
	n.vfs = Get[[]nodeapi.Offer](t, n.Node, "offers", "")
	Equal(t, "the VFs for claims, without the device plugin's", len(n.vfs), 5)
	n.awaitNRI()
	return n
}

// awaitNRI waits for both sides: the runtime starts to call a plugin a little after that has registered.
func (n *claimNode) awaitNRI() {
	Eventually(n.t, "the agent is registered", func() bool { return strings.Contains(doctor(n.Node), "the agent is registered with the runtime") })
	n.runtime.BlockPluginSync().Unblock()
}

func (n *claimNode) prepare(uid string, network nodeapi.NetworkName, vfs []nodeapi.Offer, pods ...nodeapi.UID) error {
	claim := nodeapi.Claim{Namespace: "default", Name: uid, Pods: pods}
	for _, vf := range vfs {
		claim.Devices = append(claim.Devices, nodeapi.ClaimedDevice{ID: vf.ID, Network: network})
	}
	return Err(nodeapi.Put[nodeapi.Prepared](n.t.Context(), n.Agent, "claims/"+uid, claim))
}

func (n *claimNode) unprepare(uid string) {
	Must(nodeapi.Call[struct{}](n.t.Context(), n.Agent, http.MethodDelete, "claims/"+uid, nil, nil))(n.t)
}

func (n *claimNode) claims() []nodeapi.Claim {
	return Get[nodeapi.Listing[nodeapi.Claim]](n.t, n.Node, "claims", "").Items
}

// sandboxOf has the pod's name for its UID too.
func sandboxOf(p *testnet.Pod) *api.PodSandbox {
	return &api.PodSandbox{Id: p.Name, Name: p.Name, Namespace: p.Namespace, Uid: p.Name,
		Linux: &api.LinuxPodSandbox{Namespaces: []*api.LinuxNamespace{{Type: "network", Path: p.Path}}}}
}

// create tries again while the agent is at work, as the kubelet does.
func (n *claimNode) create(sandbox *api.PodSandbox) (adjustment *api.ContainerAdjustment, err error) {
	Eventually(n.t, "the agent has an answer", func() bool {
		var response *api.CreateContainerResponse
		response, err = n.runtime.CreateContainer(n.t.Context(), &api.CreateContainerRequest{Pod: sandbox, Container: &api.Container{Id: "c", PodSandboxId: sandbox.GetId()}})
		adjustment = response.GetAdjust()
		return err == nil || !strings.Contains(err.Error(), "still being attached") && !strings.Contains(err.Error(), "deadline")
	})
	return adjustment, err
}

func (n *claimNode) start(name string) (*testnet.Pod, error) {
	p := Must(n.NewPod(name))(n.t)
	OK(n.t, n.runtime.RunPodSandbox(n.t.Context(), &api.RunPodSandboxRequest{Pod: sandboxOf(p)}))
	return p, Err(n.create(sandboxOf(p)))
}

// hook runs the claim's CDI hook for a process of the pod.
func (n *claimNode) hook(uid string, p *testnet.Pod) error {
	process := exec.Command("sleep", "inf")
	defer Start(n.t, p.NS, process).Kill()
	cmd := exec.Command(Binary(), kube.ClaimHookCommand, filepath.Join(n.StateDir(), "claims", uid+".json"))
	cmd.Stdin = strings.NewReader(fmt.Sprintf(`{"pid": %d}`, process.Process.Pid))
	return Err(testnet.Output(n.NS, cmd))
}

func (n *claimNode) leases() int {
	return len(Must(filepath.Glob(n.dir + "/leases/rdma/19*"))(n.t))
}

func TestClaims(t *testing.T) {
	t.Parallel()
	n := newClaimNode(t)
	OK(t, errors.Join(n.prepare("first", "default/rdma", n.vfs[:2], "a"), n.prepare("second", "default/rdma", n.vfs[2:3], "a"), n.prepare("third", "default/rdma", n.vfs[3:4], "b")))
	a, b := Must(n.start("a"))(t), Must(n.start("b"))(t)
	var interfaces []string
	for _, claim := range n.claims() {
		for _, device := range claim.Devices {
			interfaces = append(interfaces, fmt.Sprintf("%s %s %v", claim.Holder, device.Interface.Name, device.Interface.Addresses))
		}
	}
	Equal(t, "the interfaces", interfaces, []string{"a rdma0 [192.0.2.2/24]", "a rdma1 [192.0.2.3/24]", "a rdma2 [192.0.2.4/24]", "b rdma0 [192.0.2.5/24]"})
	Equal(t, "the library", Must(n.create(sandboxOf(a)))(t).GetEnv()[0].GetValue(), kube.PreloadPath)
	Contains(t, Sh(t, a.NS, "ip link show rdma2"), "mtu 1400")
	Equal(t, "the network", Get[nodeapi.Listing[nodeapi.Attached]](t, n.Node, "attachments", "").Items[0].ClaimNetwork, "default/rdma")
	OK(t, n.hook("first", a))
	Fails(t, n.hook("first", b), "pod default/a has its VFs")

	Serve(t, Client(t, a), ":1")
	conn := Must(dial(t, Client(t, b), "192.0.2.2:1"))(t)
	Equal(t, "the partition", conn.Info().Primary.PKey, 0x8001)
	OK(t, n.runtime.StopPodSandbox(t.Context(), &api.StopPodSandboxRequest{Pod: sandboxOf(a)}))
	ended(t, conn, client.ErrDisconnected)
	Eventually(t, "the stopped pod's addresses are free", func() bool { return n.leases() == 1 })

	// The other pod gets a new sandbox while the agent is away, as after a reboot.
	n.Stop(syscall.SIGKILL)
	OK(t, n.runtime.StopPodSandbox(t.Context(), &api.StopPodSandboxRequest{Pod: sandboxOf(b)}))
	again := Must(n.NewPod("b"))(t)
	sandbox := sandboxOf(again)
	sandbox.Id = "b-again"
	OK(t, errors.Join(n.runtime.RunPodSandbox(t.Context(), &api.RunPodSandboxRequest{Pod: sandbox}), os.RemoveAll(n.dir+"/cdi"), n.Start()))
	Fails(t, n.hook("third", again), "the container lacks the VFs of claim default/third")
	n.awaitNRI()
	OK(t, n.prepare("third", "default/rdma", n.vfs[3:4], "b"))
	Must(os.Stat(n.dir + "/cdi/rdma-cm-plugin-third.json"))(t)
	Must(n.create(sandbox))(t)
	OK(t, n.hook("third", again))
	Equal(t, "the addresses in use", n.leases(), 1)

	// It goes without a word to the agent, and the kubelet releases the claims.
	for _, uid := range []string{"first", "second", "third", "third"} {
		n.unprepare(uid)
	}
	Equal(t, "what is left", fmt.Sprint(leftovers(t, again), n.leases(), len(n.claims()), Must(filepath.Glob(n.StateDir()+"/claims/*.json"))(t)), nothing+"0 0 []")
}

func TestClaimsThatCannotBeServed(t *testing.T) {
	t.Parallel()
	n := newClaimNode(t)
	Fails(t, n.prepare("c", "other/rdma", n.vfs[:1], "a"), `network other/rdma is not offered to namespace "default"`)
	Fails(t, n.prepare("c", "default/absent", n.vfs[:1], "a"), "no network")
	Fails(t, n.prepare("c", "default/rdma", []nodeapi.Offer{{ID: "0000:3b:00.4"}}, "a"), "is not on offer in a/claims")
	Fails(t, n.prepare("a.b", "default/rdma", n.vfs[:1], "a"), "not a claim's UID")

	// The network has one address, so the second VF fails, and the first is given back.
	OK(t, n.prepare("greedy", "other/tiny", n.vfs[:2], "a"))
	a, err := n.start("a")
	Fails(t, err, "default/greedy", "no IP addresses available")
	Eventually(t, "nothing is left", func() bool { return leftovers(t, a) == nothing && n.leases() == 0 })
	Fails(t, n.hook("greedy", a), "no IP addresses available")
	Contains(t, doctor(n.Node), "claim default/greedy: ", "network other/rdma uses whereabouts")

	// A claim that Kubernetes has forgotten gives way, unless its pod still runs.
	OK(t, n.prepare("shared", "default/rdma", n.vfs[:1], "b", "c", "host"))
	Equal(t, "the claims", len(n.claims()), 1)
	Fails(t, Err(n.create(&api.PodSandbox{Id: "host", Uid: "host"})), "hostNetwork")
	b := Must(n.start("b"))(t)
	Fails(t, n.prepare("next", "default/rdma", n.vfs[:1], "d"), "pod default/b still has one of the VFs")
	c, err := n.start("c")
	Fails(t, err, "pod default/b has its VFs", "ResourceClaimTemplate")
	OK(t, n.runtime.StopPodSandbox(t.Context(), &api.StopPodSandboxRequest{Pod: sandboxOf(b)}))
	Eventually(t, "the next pod gets them", func() bool { return Err(n.create(sandboxOf(c))) == nil })
	OK(t, n.hook("shared", c))
}
