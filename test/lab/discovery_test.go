//go:build lab

package lab

import (
	"fmt"
	"testing"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// checkFirstDials has a pod dial another pod, and some addresses of a kernel's, for the first time.
func checkFirstDials(t *testing.T, a, b *host, ofKernel ...string) {
	count := func(direction, kind string) int {
		return a.metric(t, "rdma_cm_messages_total", fmt.Sprintf("direction=%q", direction), fmt.Sprintf("type=%q", kind))
	}
	denials := func() int { return count("received", "class_port_info_response") }

	b.listening(t, b.start(t, "rping -s -C 1"))
	resume := Stall(t, b.pod.Node)
	client := a.start(t, "rping -c -a %s -C 1", b.ip)
	Eventually(t, "the pod goes on asking", func() bool { return count("sent", "class_port_info") >= 3 })
	resume()
	client.Wait(t)
	Equal(t, "denials from the port of a stalled agent", denials(), 0)

	for _, address := range ofKernel {
		before := denials()
		Fails(t, Err(a.pod.Run(Context(t), "ping", address, "--port", "1")), "rejected")
		Equal(t, "whether a denial came from "+address, denials() > before, true)
	}
}

func TestFirstDials(t *testing.T) {
	l := newLab(t)
	a, b, k := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE), l.kernel(t, 2)
	linked(t, a, b, k)
	checkFirstDials(t, a, b, k.ip, k.ipv6)
}

func TestInfiniBandFirstDials(t *testing.T) {
	s := newSubnet(t, site{})
	checkFirstDials(t, s.pod(t, 0, 0, ""), s.pod(t, 1, 1, ""), s.kernel(t, 1, 0).ip)
}
