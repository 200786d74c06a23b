//go:build lab

package lab

import (
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const gateRounds = 15

func allowing(t *testing.T, rule string) *policy.Policy {
	return Must(policy.Parse(fmt.Appendf(nil, `{"default": "deny", "rules": [{"action": "allow", %s}]}`, rule)))(t)
}

// takeGateOut leaves the guest's kernel as it is without us, but for the pod's device.
func takeGateOut(t *testing.T, h *host) {
	h.pod.Node.Stop(syscall.SIGTERM)
	Sh(t, h.ns, "rm -r %s", pinsOf(h.pod.Node))
	Eventually(t, "the programs are detached", func() bool {
		return !strings.Contains(Sh(t, h.ns, "mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing; "+
			"cat /sys/kernel/tracing/enabled_functions"), "security_file_ioctl")
	})
}

func TestCompareGateCalls(t *testing.T) {
	needCompare(t)
	l := newLab(t)
	h, k := l.pod(t, 0, 0, softRoCE), l.kernel(t, 1)
	linked(t, h, k)
	inPod, outside := h.rogue(t), k.rogueOn(t, k.rdmaDevice, 1)
	restricting := allowing(t, fmt.Sprintf(`"peers": [%q]`, k.ip))
	hasGate := true
	side := func(name string, wantsGate bool, p *policy.Policy, measure func() float64) Side {
		return Side{Name: name, Run: func() float64 {
			if hasGate && !wantsGate {
				takeGateOut(t, h)
			}
			if !hasGate && wantsGate {
				OK(t, h.pod.Node.Start())
				putAttachment(t, h, restricting) // this waits for the gate
			}
			hasGate = wantsGate
			if wantsGate {
				putAttachment(t, h, p)
			}
			measure() // the emulator translates the code first
			return measure()
		}}
	}
	putAttachment(t, h, restricting)
	modify := func() float64 { return inPod.number(t, "time-modify 300 %s", outside.peer) / 1000 }
	Compare(t, "ibv_modify_qp", "µs", gateRounds, side("no gate", false, nil, modify),
		side("no policy", true, nil, modify), side("restricted", true, restricting, modify))
	ioctl := func() float64 { return outside.number(t, "time-ioctl 100000") }
	Compare(t, "another process's ioctl", "ns", gateRounds, side("no gate", false, nil, ioctl), side("gate", true, restricting, ioctl))
}

func TestCompareGateCmtime(t *testing.T) {
	needCompare(t)
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	c, d := l.pod(t, 0, 2, softRoCE), l.pod(t, 1, 3, softRoCE)
	linked(t, a, b, c, d)
	for _, h := range []*host{c, d} {
		putAttachment(t, h, allowing(t, `"ports": ["7000-7999"]`))
	}
	port := 7000
	side := func(name string, server, client *host) Side {
		return Side{Name: name, Run: func() float64 {
			port++
			return timeCmtime(t, server, client, port, connections)
		}}
	}
	Compare(t, "1,000 connections", "s", 9, side("no policy", a, b), side("by port", c, d))
}

func TestCompareGateLabels(t *testing.T) {
	needCompare(t)
	const pods = 10_000
	h := newLab(t, "--network-policy").pod(t, 0, 0, softRoCE)
	linked(t, h)
	addresses, r := apart(pods), h.rogue(t)
	last := fmt.Sprintf("probe 1 0 %v 1", netip.AddrFrom16(addresses[pods-1].As16()))
	selecting := func(count int, verdict string) func() float64 {
		return func() float64 {
			table := tableOf(h, firstPeers(count), addresses...)
			runtime.GC()
			began := time.Now()
			putTable(t, h, table)
			for r.ask(t, "%s", last) != verdict {
				time.Sleep(20 * time.Millisecond)
			}
			took := time.Since(began).Seconds()
			putAttachment(t, h, nil) // the rest of the change has gone in by now
			return took
		}
	}
	Compare(t, "from a table of 10,000 pods to the gate", "s", 7, Side{Name: "all come", Run: selecting(pods, "1")},
		Side{Name: "one goes", Run: selecting(pods-1, "0")}, Side{Name: "one comes", Run: selecting(pods, "1")}, Side{Name: "all go", Run: selecting(0, "0")})
}

// The answer is the refusal of a dial, which comes from the pod's own worker.
func TestCompareGateRestart(t *testing.T) {
	needCompare(t)
	l := newLab(t)
	h := l.pod(t, 0, 0, softRoCE+denyAll)
	node, flags := h.pod.Node, h.pod.Node.Flags
	side := func(name, before string, more ...string) Side {
		return Side{Name: name, Run: func() float64 {
			node.Stop(syscall.SIGKILL)
			Sh(t, l.root, "cd %s/v1; %s", pinsOf(node), before)
			node.Flags = slices.Concat(flags, more)
			began := time.Now()
			OK(t, node.StartUntil(func(nodeapi.Status) bool { return true }))
			Fails(t, Err((&client.Dialer{Client: Client(t, h.pod)}).Dial(Context(t), h.ip+":1")), "denied by")
			took := time.Since(began).Seconds()
			Eventually(t, "the gate has settled", func() bool { return inspectPod[nodeapi.Pod](t, h, "pods")[0].Scopes[0].Gate.State != "" })
			return took
		}}
	}
	Compare(t, "from a start to the first answer", "s", 9, side("cannot load", "true", "--bpf-dir", "/run"),
		side("pinned", "true"), side("new programs", "mv links-* links-earlier"))
}
