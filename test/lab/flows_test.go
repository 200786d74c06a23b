//go:build lab

package lab

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/guest"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// flows has those of the pod whose line in the table has every part.
func (h *host) flows(t *testing.T, parts ...string) []nodeapi.Flow {
	return slices.DeleteFunc(inspectPod[nodeapi.Flow](t, h, "flows"), func(f nodeapi.Flow) bool {
		line := strings.Join(view.FlowRow(&f), " ")
		return slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) })
	})
}

// flow waits for one that has every part.
func (h *host) flow(t *testing.T, parts ...string) (found nodeapi.Flow) {
	t.Helper()
	defer func() {
		if found.Verdict == "" {
			t.Log(h.run(t, "flows"))
		}
	}()
	Eventually(t, fmt.Sprintf("flows has %q", parts), func() bool { return len(h.flows(t, parts...)) > 0 })
	return h.flows(t, parts...)[0]
}

func (r *rogue) process() string { return fmt.Sprintf("rogueqp (pid %d)", r.Cmd.Process.Pid) }

// testFlows follows testPrograms and testReports.
func (g *gated) testFlows(t *testing.T) {
	g.pod.flow(t, g.friend.ip, "datagram allowed", "rule 2 of the agent's policy")
	g.pod.flow(t, g.stranger.ip, "connected QP denied", "rule 1 of the agent's policy")
	r, friend := g.pod.rogue(t), g.friend.rogue(t)
	r.writesTo(t, friend)
	before := g.pod.flow(t, "both "+g.friend.ip+" connected QP allowed", "no "+r.process())
	Contains(t, g.audit(t), `"event":"flow"`, fmt.Sprintf(`"peer":%q,"kind":"connected","verdict":"allowed"`, g.friend.ip))
	Eventually(t, "qps has the peer", func() bool { return strings.Contains(g.pod.run(t, "qps", "--peer", g.friend.ip), r.process()) })

	// Nothing restricts the friend, so on InfiniBand its agent has not looked for its peers.
	name, group := g.pod.ip, "0 ff0e::ffff:239.1.2.9 0"
	if scope := g.pod.scope(t); scope.InfiniBand {
		name, group = nodeapi.LIDName(scope.LID), "49200 ff12:401b:ffff::9 0"
	}
	g.friend.flow(t, name, "connected QP allowed", friend.process())
	Equal(t, "the attach", friend.ask(t, "attach %s", group), "ok")
	g.friend.flow(t, "multicast allowed", friend.process())

	g.nodes[0].Stop(syscall.SIGTERM)
	Equal(t, "the QPs without an agent", g.newRogue(t).ask(t, "burst 50 1 %s", friend.peer), "ok")
	OK(t, g.nodes[0].Start())
	after := g.pod.flow(t, fmt.Sprint(g.friend.ip, " connected QP allowed ", before.QPs+50, " "))
	Equal(t, "whether it is the same flow", after.First.Equal(before.First), true)
	Equal(t, "what is lost", len(g.pod.flows(t, " lost ")), 0)
}

func (g *gated) testAuditMode(t *testing.T) {
	g.use(t, "audit: true\n"+onlyFriend, true, true)
	Sh(t, g.stranger.ns, "ip neighbour flush all; busybox ping -c 1 %s", g.pod.ip)
	r, other := g.pod.rogue(t), g.pod.rogue(t)
	r.writesTo(t, g.stranger.rogue(t))
	other.writesTo(t, g.friend.rogue(t))
	g.pod.flow(t, g.stranger.ip, "connected QP would-deny 1 ", r.process(), "denied by rule 1 of the agent's policy")
	g.pod.flow(t, g.friend.ip, "connected QP allowed", other.process(), "rule 2 of the agent's policy")
	Equal(t, "the metric", g.pod.metric(t, "rdma_cm_flow_qps_total", `"would-deny"`), 1)
	g.use(t, onlyFriend, true, false)
}

// checkCMFlows follows rping, udaddy and mckey. Their QPs must not show as QPs without a CM as well, whether or not a policy restricts the pod.
func (g *gated) checkCMFlows(t *testing.T) {
	for h, peer := range map[*host]string{g.pod: g.friend.ip, g.friend: g.pod.ip} {
		h.flow(t, "in "+peer+" port 7174 allowed 1 yes rping")
		h.flow(t, "out "+peer+" UDP port 7174 allowed", "yes udaddy")
		h.flow(t, "out 239.1.2.3 multicast", "yes mckey")
		// The gate's counts come in order, so this one shows that all before it are there.
		r := h.rogue(t)
		Equal(t, "a connect to itself", r.ask(t, "connect verbs %s", r.peer), "ok")
		h.flow(t, r.process(), "the pod's own address")
		for _, program := range []string{"rping", "udaddy", "mckey"} {
			Equal(t, "the flows without a CM of "+program, fmt.Sprint(h.flows(t, " no "+program)), "[]")
		}
	}
}

// serveNFS exports one file from the guest's own namespace, on the physical function.
func (l *lab) serveNFS(t *testing.T, address string) {
	tools := guest.Cache() + "/nfs"
	Sh(t, l.root, `modprobe -a nfsd nfsv4 rpcrdma; ip addr add %s/24 dev pf0; rdma link add nfs0 type rxe netdev pf0
		mkdir -p /run/export /run/mounted; mount -t tmpfs export /run/export; touch /run/export/file; mount -t nfsd nfsd /proc/fs/nfsd`, address)
	daemon := Start(t, l.root, exec.Command("unshare", "--mount", "sh", "-ec", `export LD_LIBRARY_PATH=$(echo $0/usr/lib/*-gnu)
		mount -t tmpfs state /var/lib; mkdir -p /var/lib/nfs/v4recovery; touch /var/lib/nfs/etab /var/lib/nfs/rmtab
		$0/usr/sbin/exportfs -i -o ro,fsid=0,insecure 192.0.2.0/24:/run/export
		echo -3 +4 >/proc/fs/nfsd/versions; echo rdma 20049 >/proc/fs/nfsd/portlist; echo 2 >/proc/fs/nfsd/threads
		echo serving; exec $0/usr/sbin/rpc.mountd -F -N 2 -N 3`, tools))
	t.Cleanup(func() {
		daemon.Kill()
		Sh(t, l.root, `echo 0 >/proc/fs/nfsd/threads; umount /proc/fs/nfsd; umount -l /run/export; rdma link del nfs0; ip addr del %s/24 dev pf0`, address)
		Eventually(t, "the modules let go of the kernel's CM", func() bool { return exec.Command("rmmod", "rpcrdma").Run() == nil })
	})
	daemon.Await(t, "serving")
}

func TestFlowsOfKernelClients(t *testing.T) {
	const server = "192.0.2.100"
	l := newLab(t)
	pod, neighbour := l.pod(t, 0, 0, softRoCE+`"policy": {"default": "deny"},`), l.pod(t, 0, 1, softRoCE)
	linked(t, pod)
	l.serveNFS(t, server)
	Sh(t, pod.ns, "mount -i -t nfs4 -o vers=4.2,proto=rdma,port=20049,addr=%s,clientaddr=%s,soft %[1]s:/ /run/mounted", server, pod.ip)
	t.Cleanup(func() { Sh(t, l.root, "umount /run/mounted") })
	Equal(t, "the export", strings.TrimSpace(Sh(t, l.root, "ls /run/mounted")), "file")

	before := pod.flow(t, "out "+server+" port 20049 would-deny", "yes rpcrdma (kernel)", "no policy holds for a client in the kernel")
	Contains(t, pod.run(t, "qps"), "RTS", server+":20049", "rpcrdma (kernel)")
	Equal(t, "the neighbour's flows and QPs", len(neighbour.flows(t))+len(inspectPod[nodeapi.QP](t, neighbour, "qps")), 0)

	l.nodes[0].Stop(syscall.SIGKILL)
	OK(t, os.RemoveAll(l.nodes[0].StateDir()+"/flows"))
	OK(t, l.nodes[0].Start())
	Equal(t, "what an agent finds that has not seen it made", pod.flow(t, "rpcrdma").ServiceID, before.ServiceID)
}

// routeToManyPeers lets a pod name the addresses from 10.0.0.1 on, which nobody has.
func (h *host) routeToManyPeers(t *testing.T) (firstPeer string) {
	Sh(t, h.ns, "ip neighbour add 192.0.2.99 dev net1 lladdr 02:00:00:00:00:99; ip route add 10.0.0.0/16 via 192.0.2.99")
	return "0 ::ffff:10.0.0.1 17"
}

func (h *host) awaitQPsInFlows(t *testing.T, want uint64) (byVerdict map[nodeapi.Verdict]uint64) {
	Eventually(t, "flows has every QP", func() bool {
		byVerdict = map[nodeapi.Verdict]uint64{}
		for _, f := range h.flows(t) {
			byVerdict[f.Verdict] += f.QPs
		}
		return byVerdict[nodeapi.Allowed]+byVerdict[nodeapi.Lost] >= want
	})
	return byVerdict
}

func TestCompareFlowsOfABurst(t *testing.T) {
	needCompare(t)
	const qps, peers = 100_000, 1000
	l := newLab(t)
	h := l.pod(t, 0, 0, softRoCE)
	linked(t, h)
	putAttachment(t, h, allowing(t, `"peers": ["10.0.0.0/16"]`)) // this waits for the gate
	r, first, n := h.rogue(t), h.routeToManyPeers(t), h.pod.Node
	Sh(t, h.ns, "echo 5 >/proc/%d/clear_refs", n.PID())
	before, began := KiBOf(t, n, "VmRSS"), time.Now()
	for range qps / peers {
		Equal(t, "the burst", r.ask(t, "burst %d %d %s", peers, peers, first), "ok")
	}
	took := time.Since(began)
	counted := h.awaitQPsInFlows(t, qps)
	fmt.Printf("RESULT %d QPs to %d peers in %.0f s: %d flows with %d QPs, %d lost; the agent's resident memory rose by %.1f MiB at most\n",
		qps, peers, took.Seconds(), len(h.flows(t, "allowed")), counted[nodeapi.Allowed], counted[nodeapi.Lost], (KiBOf(t, n, "VmHWM")-before)/1024)

	// With more peers than the kernel has room for, the rest are counted as lost.
	const tooMany = 17_000
	n.Stop(syscall.SIGTERM)
	Equal(t, "the burst without an agent", r.ask(t, "burst %d %[1]d %s", tooMany, first), "ok")
	OK(t, n.Start())
	counted = h.awaitQPsInFlows(t, qps+tooMany)
	Equal(t, "the QPs in flows and lost", counted[nodeapi.Allowed]+counted[nodeapi.Lost], qps+tooMany)
	h.flow(t, " lost 616 ", "while no agent ran")
}
