//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// verbsFlags are the device and the GID index that env gives a shell in the pod.
func (h *host) verbsFlags(t *testing.T) (device, gidIndex string) {
	words := strings.Fields(Sh(t, h.ns, `eval "$(%s env)"; echo "$NCCL_IB_HCA $NCCL_IB_GID_INDEX"`, Binary()))
	return strings.TrimSuffix(strings.TrimPrefix(words[0], "="), ":1"), words[1]
}

// startVerbs runs a program that swaps QP numbers over TCP. Its format takes the device and the GID index.
func (h *host) startVerbs(t *testing.T, format string) *Process {
	device, gidIndex := h.verbsFlags(t)
	return h.start(t, format, device, gidIndex)
}

// serveVerbs also waits until the program listens.
func (h *host) serveVerbs(t *testing.T, format string) *Process {
	server := h.startVerbs(t, format)
	Eventually(t, "the server listens", func() bool { return server.Exited() || Sh(t, h.ns, "ss -Hltn sport = 18515") != "" })
	return server
}

func inspectPod[T any](t *testing.T, h *host, route string) []T {
	return Get[[]T](t, h.pod.Node, route, "pod="+h.pod.Name)
}

func (h *host) counts(t *testing.T) nodeapi.Counts {
	return inspectPod[nodeapi.Stats](t, h, "stats")[0].Traffic.Counts
}

func (h *host) failure(t *testing.T, cause nodeapi.Cause) (found nodeapi.Failure) {
	Eventually(t, "why has "+string(cause), func() bool {
		all := inspectPod[nodeapi.Failure](t, h, "why")
		i := slices.IndexFunc(all, func(f nodeapi.Failure) bool { return f.Cause == cause })
		if i >= 0 {
			found = all[i]
		}
		return i >= 0
	})
	return found
}

func TestTrafficWithoutACM(t *testing.T) {
	l := newLab(t)
	var a *host
	t.Run("while the pod runs", func(t *testing.T) {
		a = l.pod(t, 0, 0, softRoCE)
		b, bystander := l.pod(t, 1, 1, softRoCE), l.pod(t, 0, 2, softRoCE)
		linked(t, a, b)
		checkBytes(t, a, b, bystander)
		checkLiveTransfer(t, a, b, bystander)
		checkFailedQP(t, a, b)
	})
	Equal(t, "the pods", len(inspectPod[nodeapi.Pod](t, a, "pods")), 0)
	Contains(t, a.failure(t, nodeapi.CauseQPError).Reason, "lonelyqp")
	Equal(t, "stored counts", Sh(t, l.root, "ls %s/traffic", a.pod.Node.StateDir()), "")
}

func checkBytes(t *testing.T, a, b, bystander *host) {
	const messages, size, mtu = 100, 8192, 1024
	command := fmt.Sprintf("ib_write_bw -F -d %%s -x %%s -n %d -s %d -t 4 ", messages, size)
	server := b.serveVerbs(t, command)
	a.startVerbs(t, command+b.ip).Wait(t)
	server.Wait(t)
	// Soft-RoCE counts headers too, which add 4.5% here, and the guest can be slow enough to send a packet again.
	agrees := func(bytes uint64) bool { return bytes >= messages*size && bytes <= messages*size*12/10 }
	sentMetric := func(h *host) uint64 {
		return uint64(h.metric(t, "rdma_cm_traffic_bytes_total", `direction="sent"`, fmt.Sprintf("pod=%q", h.pod.Name)))
	}
	sent, received := a.counts(t), b.counts(t)
	t.Logf("%d bytes were written; the sender counts %v, and the receiver %v", messages*size, sent, received)
	Equal(t, "the bytes agree: sent, received, metric", [3]bool{agrees(sent[nodeapi.SentBytes]), agrees(received[nodeapi.ReceivedBytes]), agrees(sentMetric(a))}, [3]bool{true, true, true})
	Equal(t, "the packets agree", sent[nodeapi.SentPackets] >= messages*size/mtu, true)
	Equal(t, "the bystander's bytes", sentMetric(bystander), 0)
	Equal(t, "connections", len(a.conns(t, "")), 0)

	Contains(t, a.run(t, "stats", "--clear"), "bytes", fmt.Sprint(sent[nodeapi.SentBytes]))
	var own []nodeapi.Stats
	OK(t, json.Unmarshal([]byte(a.run(t, "stats", "-o", "json")), &own))
	Equal(t, "the tenant's view after it has cleared", own[0].Traffic.Counts[nodeapi.SentBytes], 0)
	a.pod.Node.Stop(syscall.SIGKILL)
	OK(t, a.pod.Node.Start())
	Equal(t, "the metric after that and a restart", sentMetric(a), sent[nodeapi.SentBytes])
}

func checkLiveTransfer(t *testing.T, a, b, bystander *host) {
	const command = "ib_write_bw -F -d %s -x %s -s 4096 -t 2 -Q 1 --run_infinitely "
	server := b.serveVerbs(t, command)
	defer server.Kill()
	writer := a.startVerbs(t, command+b.ip)
	defer writer.Kill()
	var qps []nodeapi.QP
	Eventually(t, "the QP is ready", func() bool {
		qps = inspectPod[nodeapi.QP](t, a, "qps")
		return len(qps) == 1 && qps[0].State == "RTS" && qps[0].Remote != ""
	})
	Equal(t, "the QP", qps[0], nodeapi.QP{Identity: nodeapi.Identity{Pod: a.pod.Name, Namespace: "default"}, Interface: "net1", PKey: 0xffff,
		RDMADevice: a.device(t), QPN: qps[0].QPN, RemoteQPN: inspectPod[nodeapi.QP](t, b, "qps")[0].QPN, Type: "RC", State: "RTS", Remote: b.ip,
		Process: nodeapi.Process{PID: int32(writer.Cmd.Process.Pid), Command: "ib_write_bw"}})
	Contains(t, Sh(t, a.ns, "rdma resource show qp link %s type RC", a.device(t)), fmt.Sprintf("lqpn %d rqpn %d type RC state RTS", qps[0].QPN, qps[0].RemoteQPN))
	Contains(t, a.run(t, "qps", "--state", "rts"), "ib_write_bw")
	Equal(t, "the bystander's QPs", bystander.run(t, "qps", "-o", "json"), "[]\n")

	rates := Get[[]nodeapi.Rate](t, a.pod.Node, "top", "")
	Equal(t, "top", fmt.Sprint(rates[0].Pod, " ", rates[0].SentBytes > rates[0].ReceivedBytes, " ", rates[1].Pod, " ", rates[1].SentBytes), "pod-0 true pod-2 0")

	before := a.counts(t)[nodeapi.Retransmissions]
	Lose(t, b.ns, 100)
	defer Lose(t, b.ns, 0)
	Eventually(t, "packets are sent again", func() bool { return a.counts(t)[nodeapi.Retransmissions] > before })
	Contains(t, a.failure(t, nodeapi.CauseTransportErrors).Reason, "transport errors rose on net1", "retransmissions +", "likely causes")
	Equal(t, "the bystander's failures", len(inspectPod[nodeapi.Failure](t, bystander, "why")), 0)
}

func checkFailedQP(t *testing.T, a, b *host) {
	lonely := a.startVerbs(t, Bin("lonelyqp")+" %s %s "+b.ip)
	defer lonely.Kill()
	lonely.Await(t, "retry counter exceeded")
	qp, _, _ := strings.Cut(lonely.Output(), "\n")
	Contains(t, a.failure(t, nodeapi.CauseQPError).Reason, qp, fmt.Sprintf("lonelyqp (pid %d)", lonely.Cmd.Process.Pid), "likely causes")
	Equal(t, "its peer", a.failure(t, nodeapi.CauseQPError).Peer, b.ip)
	Equal(t, "it is told once", a.failure(t, nodeapi.CauseQPError).Count, 1)
	Eventually(t, "the device has counted it", func() bool { return a.counts(t)[nodeapi.RetriesExceeded] == 1 })
}

func TestQPsOfConnections(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	server := b.start(t, "rping -s -V")
	b.listening(t, server)
	pingsOn(t, a.start(t, "stdbuf -oL rping -c -a %s -V -v", b.ip))
	conn := a.conns(t, "state=established")[0]
	qps := Get[[]nodeapi.QP](t, a.pod.Node, "qps", "peer="+b.ip)
	Equal(t, "the QP's connection", fmt.Sprint(len(qps), qps[0].QPN, qps[0].Conn, qps[0].Remote), fmt.Sprint(1, conn.LocalQPN, conn.ID, conn.Remote))
	Equal(t, "QPs to another peer", len(Get[[]nodeapi.QP](t, a.pod.Node, "qps", "peer=192.0.2.99")), 0)
}

func TestSharedDeviceIsChargedToNoPod(t *testing.T) {
	r := newRuntime(t)
	add := shareDevice(t, r)
	pods := []*host{add("one", "192.0.2.3"), add("two", "192.0.2.4")}
	linked(t, pods...)
	r.start(t, "%s shared0", Bin("lonelyqp")).Await(t, "QP")
	for _, h := range pods {
		program := h.start(t, "%s shared0", Bin("lonelyqp"))
		program.Await(t, "QP")
		var qps []nodeapi.QP
		Eventually(t, "the pod sees its QP", func() bool {
			return json.Unmarshal([]byte(h.run(t, "qps", "-o", "json")), &qps) == nil && len(qps) > 0
		})
		Equal(t, "its QPs", fmt.Sprint(len(qps), qps[0].Process.PID), fmt.Sprint(1, program.Cmd.Process.Pid))
		Equal(t, "its counts", len(h.counts(t)), 0)
	}
	one := pods[0]
	Contains(t, one.run(t, "stats"), "shared0 is shared")
	if own := one.run(t, "stats", "-o", "json") + one.run(t, "top", "-o", "json", "--interval", "500ms"); strings.Contains(own, "sent_bytes") || strings.Contains(own, `"counted": true`) {
		t.Errorf("a pod sees the shared device's counts:\n%s", own)
	}
	shared := Totals(t, one.pod.Node).SharedDevices
	Equal(t, "the node's shared devices", fmt.Sprint(len(shared), " ", shared[0].RDMADevice, " ", len(shared[0].Counts)), "1 shared0 10")
	Contains(t, r.doctor(0), "shared0 is shared: other pods")
}

// start runs a program on the node itself.
func (l *lab) start(t *testing.T, format string, args ...any) *Process {
	return (&host{ns: l.root}).start(t, format, args...)
}

// exampleKeys are the network's of examples/roce.yaml, changed by the given ones. Nil removes a key.
func exampleKeys(t *testing.T, changes map[string]any) string {
	var values struct {
		Networks []struct{ Config map[string]any }
	}
	OK(t, yaml.Unmarshal(Must(os.ReadFile(Root()+"/examples/roce.yaml"))(t), &values))
	config := values.Networks[0].Config
	maps.Copy(config, changes)
	maps.DeleteFunc(config, func(key string, value any) bool { return value == nil || key == "ipam" })
	object := string(Must(json.Marshal(config))(t))
	return object[1:len(object)-1] + ","
}

// pingpong swaps QP numbers over a network of its own, as pods do over the cluster's. The
// two know each other's MAC addresses, so that only the fabric stands between them.
func pingpong(t *testing.T, server, client *host) *Process {
	Sh(t, client.ns, "ip link add cluster type veth peer name cluster netns %s; ip addr add 198.51.100.1/24 dev cluster; ip link set cluster up", server.ns.Path())
	Sh(t, server.ns, "ip addr add 198.51.100.2/24 dev cluster; ip link set cluster up")
	t.Cleanup(func() { Sh(t, client.ns, "ip link del cluster") })
	for h, other := range map[*host]*host{server: client, client: server} {
		Sh(t, h.ns, "ip neigh replace %s dev net1 lladdr %s", other.ip, strings.Fields(Sh(t, other.ns, "ip -br link show net1"))[2])
	}
	const command = "ibv_rc_pingpong -d %s -g %s -n 5 -e "
	server.serveVerbs(t, command)
	return client.startVerbs(t, command+"198.51.100.2")
}

func TestPartitionsOnRoCEWithoutACM(t *testing.T) {
	l := newLab(t)
	const warning = "and no VLAN"
	member := func(t *testing.T, node, vf int, pkey string, policy any) *host {
		return l.pod(t, node, vf, exampleKeys(t, map[string]any{"vlan": nil, "pkey": pkey, "policy": policy}))
	}
	t.Run("nothing says who is in it", func(t *testing.T) {
		a, b := member(t, 0, 0, "0x8001", nil), member(t, 1, 1, "0x8001", nil)
		linked(t, a, b)
		Equal(t, "whether it has failed", pingpong(t, a, b).Status(t) != 0, true)
		a.why(t, "ibv_rc_pingpong", "partition 0x8001 has neither a VLAN nor addresses")
		runPrograms(t, "with a CM", a, b, "rping")
		Contains(t, l.doctor(0), "P_Key 0x8001 "+warning, "can be opened by any pod that is privileged")
	})
	t.Run("its addresses do", func(t *testing.T) {
		policy := json.RawMessage(`{"partitions": [{"pkey": "0x8001", "addresses": ["192.0.2.1", "192.0.2.2"]}]}`)
		a, b, outsider := member(t, 0, 0, "0x8001", policy), member(t, 1, 1, "0x8001", policy), member(t, 1, 2, "0xffff", policy)
		linked(t, a, b, outsider)
		Contains(t, pingpong(t, a, b).Wait(t), "5 iters in")
		inside, outside := a.rogue(t), outsider.rogue(t)
		Equal(t, "what passes: out of the partition, and into it", []bool{inside.passes(t, outside), outside.passes(t, inside)}, []bool{false, false})
		a.why(t, "denied by the address ranges of partition 0x8001")
		outsider.why(t, "the peer is among the addresses of partition 0x8001")
	})
	t.Run("the example", func(t *testing.T) {
		a, b := l.pod(t, 0, 0, exampleKeys(t, nil)), l.pod(t, 1, 1, exampleKeys(t, nil))
		other := l.pod(t, 1, 2, exampleKeys(t, map[string]any{"vlan": 102, "pkey": "0x8002"}))
		linked(t, a, b, other)
		t.Run("keeps another tenant out", func(t *testing.T) {
			client := pingpong(t, a, other)
			Eventually(t, "the other tenant has tried again and again", func() bool { return client.Exited() || other.counts(t)[nodeapi.Retransmissions] >= 3 })
			Equal(t, "the client has ended", client.Exited(), false)
			Equal(t, "packets that arrived", a.counts(t)[nodeapi.ReceivedPackets], 0)
		})
		t.Run("and lets its own through", func(t *testing.T) { Contains(t, pingpong(t, a, b).Wait(t), "5 iters in") })
		Equal(t, "doctor warns", strings.Contains(l.doctor(0), warning), false)
	})
}
