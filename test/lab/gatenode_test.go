//go:build lab

package lab

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/generated"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const denyAll = `"policy": {"default": "deny"},`

func (h *host) identity() nodeapi.Identity {
	return nodeapi.Identity{Namespace: h.pod.Namespace, Pod: h.pod.Name}
}

// putTable stands in for the controller. test/kubernetes has the real one.
func putTable(t *testing.T, h *host, table *labelpolicy.Table) {
	Must(nodeapi.Put[struct{}](t.Context(), h.pod.Node.Agent, "label-policy", table))(t)
}

// putAttachment gives a running pod's network another policy, and returns when the gate has that.
func putAttachment(t *testing.T, h *host, p *policy.Policy) {
	rec := Must(record.Store(h.pod.Node.StateDir()).Read(record.Key{ContainerID: h.pod.Name, IfName: "net1"}))(t)
	rec.Policy = p
	OK(t, h.pod.Node.Agent.Attach(t.Context(), &rec.Attachment))
}

// The kernel's verdicts must be those that the policies' own evaluators give for UDP port 4791, in both directions.
func TestGateAgreesWithTheEvaluators(t *testing.T) {
	const policies, probes = 40, 120
	h := newLab(t, "--network-policy").pod(t, 0, 0, softRoCE)
	linked(t, h)
	r, verdicts := h.rogue(t), map[bool]int{}
	for seed := range uint64(policies) {
		random := rand.New(rand.NewPCG(seed, 0))
		byAddress, byLabel := generated.Policy(random), generated.Table(random, h.identity(), "net1")
		putTable(t, h, byLabel)
		putAttachment(t, h, byAddress)

		addresses, labels := policy.NewJudge(byAddress), labelpolicy.NewJudge(byLabel)
		var peers, want strings.Builder
		for range probes {
			peer := generated.Address(random)
			isAllowed := generated.AllowsBare(addresses, labels, h.identity(), "net1", peer)
			verdicts[isAllowed]++
			want.WriteString(map[bool]string{false: "0", true: "1"}[isAllowed])
			fmt.Fprintf(&peers, " 0 %s 1", netip.AddrFrom16(mad.GIDFromIP(peer)))
		}
		Equal(t, fmt.Sprintf("the verdicts with seed %d on%s", seed, &peers), r.ask(t, "probe %d%s", probes, &peers), want.String())
	}
	t.Logf("the verdicts: %v", verdicts)
	Equal(t, "whether both verdicts are common", min(verdicts[true], verdicts[false]) > policies*probes/10, true)
}

// tableOf lets a pod speak with some of the pods that have these addresses.
func tableOf(h *host, allowed []labelpolicy.PeerIndex, addresses ...netip.Addr) *labelpolicy.Table {
	const network = "default/rdma"
	restriction := &labelpolicy.Restriction{Rules: []labelpolicy.Rule{{PeerSets: []int{0}}}}
	table := &labelpolicy.Table{Version: labelpolicy.Version, PeerSets: []labelpolicy.PeerSet{labelpolicy.NewPeerSet(allowed)},
		Interfaces: []labelpolicy.Interface{{Pod: h.identity(), Name: "net1", Network: network, Policies: []int{0}}},
		Policies:   []labelpolicy.Policy{{Name: "default/job", Ingress: restriction, Egress: restriction}}}
	for i, address := range addresses {
		table.Peers = append(table.Peers, labelpolicy.Peer{Name: fmt.Sprint("default/peer-", i), Addresses: []labelpolicy.Address{{Network: network, IP: address}}})
	}
	return table
}

// apart has so many addresses, of which no two make one range.
func apart(count int) (all []netip.Addr) {
	for i := range count {
		all = append(all, netip.AddrFrom4([4]byte{10, byte(i >> 15), byte(i >> 7), byte(i << 1)}))
	}
	return all
}

func firstPeers(count int) (all []labelpolicy.PeerIndex) {
	for i := range count {
		all = append(all, labelpolicy.PeerIndex(i))
	}
	return all
}

func TestGateByLabel(t *testing.T) {
	files := newNodeFiles(t, disconnects)
	l := newLab(t, files.flags()...)
	l.nodes[0].Stop(syscall.SIGTERM)
	l.nodes[0].Flags = append(l.nodes[0].Flags, "--network-policy")
	OK(t, l.nodes[0].Start())
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	peer := netip.MustParseAddr(b.ip)
	writer, target := a.rogue(t), b.rogue(t)
	Equal(t, "whether a pod passes that the controller has not seen", writer.passes(t, target), false)

	putTable(t, a, tableOf(a, firstPeers(1), peer))
	writer.awaitGate(t, target, true)
	writer.writesTo(t, target)

	putTable(t, a, &labelpolicy.Table{Version: labelpolicy.Version})
	writer.awaitGate(t, target, false)
	target.receives(t) // the agent cannot be sure, so it ends nothing

	putTable(t, a, tableOf(a, nil, peer))
	a.awaitLiveQPs(t, 0)
	stop := a.why(t, "was stopped: denied by MultiNetworkPolicy default/job")
	Equal(t, "the peer", stop.PeerPod, "default/peer-0")

	t.Run("past the limit", func(t *testing.T) {
		const limit = 65536
		many := apart(limit + 1)
		putTable(t, a, tableOf(a, firstPeers(len(many)), many...))
		a.why(t, fmt.Sprintf("more than %d ranges of peers", limit))
		Eventually(t, "the gate is open to the first, and closed to the last", func() bool {
			return writer.ask(t, "probe 2 0 ::ffff:%v 1 0 ::ffff:%v 1", many[0], many[limit]) == "10"
		})
		Eventually(t, "doctor tells of it", func() bool { return strings.Contains(l.doctor(0), "ranges of peers") })
	})
}

func TestGateCannotLoad(t *testing.T) {
	files := newNodeFiles(t, everybody)
	l := newLab(t, append(files.flags(), "--bpf-dir", "/run")...)
	const lack = "no BPF file system is mounted at /run"
	Contains(t, l.doctor(0), "it cannot load, so no pod that a policy restricts can start, and flows lacks the QPs without a CM: "+lack)

	refused := Must(l.nodes[0].NewPod("refused"))(t)
	Fails(t, Err(refused.CNI("ADD", "net1", fmt.Sprintf(`%s %s "deviceID": %q`, softRoCE, denyAll, l.vfs[3]))), lack, "allowCMOnly")
	Equal(t, "the pods", len(Get[[]nodeapi.Pod](t, l.nodes[0], "pods", "")), 0)

	free, accepting, peer := l.pod(t, 0, 0, softRoCE), l.pod(t, 0, 2, softRoCE+denyAll+`"allowCMOnly": true,`), l.pod(t, 1, 1, softRoCE)
	linked(t, free, accepting, peer)
	early, witness := free.rogue(t), peer.rogue(t)
	early.writesTo(t, witness)
	accepting.rogue(t).writesTo(t, peer.rogue(t))
	Fails(t, Err(accepting.pod.Run(Context(t), "ping", peer.ip+":1")), "denied by")
	Contains(t, l.doctor(0), "its policy holds only for programs that use a connection manager")
	Contains(t, HTTPGet(t, l.nodes[0], "/readyz"), "200 OK")

	// A pod that runs already cannot be refused. It keeps its QPs, and loses each new one.
	files.setPolicy(t, "default: deny")
	free.why(t, lack)
	Contains(t, HTTPGet(t, l.nodes[0], "/readyz"), "503", lack)
	Equal(t, "the metric", free.metric(t, "rdma_cm_gate_failing"), 1)
	Equal(t, "the connect", free.rogue(t).ask(t, "connect verbs %s", accepting.rogue(t).peer), "ok")
	free.why(t, "was stopped: denied by the default")
	free.awaitLiveQPs(t, 1)
	witness.receives(t)
	Equal(t, "the QPs of the pod whose network accepts it", accepting.liveQPs(t), 1)
}

func TestGateThroughAnUpgrade(t *testing.T) {
	release := LastRelease.Need(t)
	l := newLab(t)
	node := l.nodes[0]
	node.Stop(syscall.SIGTERM)
	Sh(t, l.root, "rm -r %s", node.StateDir())
	node.Cluster.Binary = release.Binary()
	OK(t, node.Start())
	old := l.pod(t, 0, 0, softRoCE+`"policy": {"default": "deny", "rules": [{"action": "allow", "ports": [7174]}]},`)
	node.Cluster.Binary = Binary()
	peer := l.pod(t, 1, 1, softRoCE)
	linked(t, old, peer)
	writer, target := old.rogue(t), peer.rogue(t)
	writer.writesTo(t, target)

	node.Stop(syscall.SIGTERM)
	OK(t, node.Start())
	prober := old.rogue(t)
	prober.awaitGate(t, target, false)
	runPrograms(t, "with a CM", peer, old, "rping")
	target.receives(t)

	node.Stop(syscall.SIGKILL)
	writer.Kill()
	prober.Kill()
	Must(old.pod.CNI("DEL", "net1", old.keys))(t)
	Equal(t, "whether the gate is pinned after a DEL without an agent", isPinned(node), false)

	OK(t, os.MkdirAll(pinsOf(node)+"/v2", 0o700))
	OK(t, node.Start())
	Contains(t, l.doctor(0), "has version 2, written by a newer release")
	OK(t, os.Remove(pinsOf(node)+"/v2"))
}

// Soft-RoCE receives nothing on a macvlan in another namespace, so this compares only verdicts.
func TestGateOnASharedDevice(t *testing.T) {
	l := newLab(t)
	Sh(t, l.root, "rdma link add shared0 type rxe netdev pf0")
	t.Cleanup(func() { Sh(t, l.root, "rdma link del shared0") })
	attach := func(pod *testnet.Pod, ifName, ip, keys string) *host {
		Sh(t, l.root, "ip link add link pf0 name %s netns %s type macvlan", ifName, pod.NS.Path())
		return Must(chain(t, pod, ifName, ip, keys))(t)
	}
	indexOf := func(pod *testnet.Pod, ifName, ip string) (index int) {
		Eventually(t, ip+" has a GID", func() bool {
			for _, a := range Get[nodeapi.Scope](t, pod.Node, "attachments/"+pod.Name+"/"+ifName, "").Addresses {
				if a.IP.String() == ip {
					index = int(a.GIDIndex)
				}
			}
			return index != 0
		})
		return index
	}
	twoNetworks, free := Must(l.nodes[0].NewPod("two-networks"))(t), Must(l.nodes[0].NewPod("free"))(t)
	closed := attach(twoNetworks, "net1", "192.0.2.1", denyAll)
	attach(twoNetworks, "net2", "198.51.100.1", "")
	neighbour := attach(free, "net1", "192.0.2.2", "")
	foreign := &host{ns: Must(netns.New())(t)}
	t.Cleanup(foreign.ns.Close)

	closedIndex, openIndex := indexOf(twoNetworks, "net1", "192.0.2.1"), indexOf(twoNetworks, "net2", "198.51.100.1")
	freeIndex := indexOf(free, "net1", "192.0.2.2")
	passes := func(h *host, gidIndex int) bool {
		return h.rogueOn(t, "shared0", gidIndex).ask(t, "probe 1 0 ::ffff:192.0.2.9 1") == "1"
	}
	Eventually(t, "the pod passes on its open network", func() bool { return passes(closed, openIndex) })
	Equal(t, "on its closed network", passes(closed, closedIndex), false)
	Equal(t, "from its neighbour's address", passes(closed, freeIndex), false)
	Equal(t, "the neighbour", passes(neighbour, freeIndex), true)
	Equal(t, "another plugin's pod", passes(foreign, closedIndex), true)

	Must(l.onNode("quarantine", "--pod", free.Name))(t)
	Equal(t, "the neighbour in quarantine", passes(neighbour, freeIndex), false)
	Equal(t, "the pod beside it", passes(closed, openIndex), true)
	Must(free.CNI("DEL", "net1", neighbour.keys))(t)
	Must(free.CNI("ADD", "net1", neighbour.keys))(t)
	Equal(t, "the neighbour with a new sandbox", passes(neighbour, freeIndex), false)
}

func TestGateFollowsTheSubnet(t *testing.T) {
	files := newNodeFiles(t, "default: deny\nrules: [{action: allow, peers: [192.0.2.2, 192.0.2.102]}]")
	s := newSubnet(t, site{agentFlags: files.flags()})
	pod, k := s.pod(t, 0, 0, ""), s.kernel(t, 1, 0)
	r := pod.rogue(t)
	r.awaitGate(t, k.rogueOn(t, k.rdmaDevice, -1), true)

	t.Run("a peer starts later, and its VF then goes to a stranger", func(t *testing.T) {
		friend := s.pod(t, 1, 1, "")
		far := friend.rogue(t)
		r.awaitGate(t, far, true)
		far.Kill()
		Sh(t, friend.ns, "ip address flush dev net1; ip address add 192.0.2.9/24 dev net1; busybox ping -c 1 -W 1 %s", pod.ip)
		r.awaitGate(t, far, false)
	})
	t.Run("a LID changes", func(t *testing.T) {
		before := k.rogueOn(t, k.rdmaDevice, -1)
		s.moveLIDs(t, map[mad.GUID]mad.LID{portGUID(2): 0x42})
		r.awaitGate(t, k.rogueOn(t, k.rdmaDevice, -1), true)
		Equal(t, "whether its old LID passes", r.passes(t, before), false)
	})
}

// With a LID that VFs share, and a driver of that name, softib is as near to a ConnectX as the lab has.
func TestGateOnAConnectX(t *testing.T) {
	g, s := newGatedSubnet(t, sharedLID+" driver_name=mlx5_core")
	g.use(t, onlyFriend, true, false)
	r, friend := g.pod.rogue(t), g.friend.rogue(t)
	r.writesTo(t, friend)

	// softib itself has no DEVX, so these fail otherwise, or do nothing, where the gate lets them through.
	asksForDEVX := func(r *rogue) string { return r.ask(t, "devx context") + " " + r.ask(t, "devx object") }
	Equal(t, "in a restricted pod", asksForDEVX(r), "EACCES EACCES")
	g.pod.why(t, "may not use DEVX", "allowDEVX")
	Equal(t, "in one that nothing restricts", asksForDEVX(friend), "ok EPROTONOSUPPORT")
	allowed := s.pod(t, 0, 3, `"allowDEVX": true,`).rogue(t)
	Equal(t, "in a restricted one whose network allows it", asksForDEVX(allowed), "ok EPROTONOSUPPORT")
	Equal(t, "whether that one passes", allowed.passes(t, g.stranger.rogue(t)), false)
}
