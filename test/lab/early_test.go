//go:build lab

package lab

import (
	"regexp"
	"strconv"
	"syscall"
	"testing"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// boundPort binds an ID to a port of the CM's choice.
func (h *host) boundPort(t *testing.T, space, address string) (*trace, int) {
	tr := h.trace(t, "create 0 %s; bind 0 %s 0; port 0; names 0", space, address)
	tr.Await(t, "names 0")
	return tr, Must(strconv.Atoi(regexp.MustCompile(`port 0 (\d+)`).FindStringSubmatch(tr.Output())[1]))(t)
}

// qperf's server tells its client the port that it was given, and only then listens.
// The agent is stopped meanwhile, so that the client always wins that race.
func TestPortToldBeforeListening(t *testing.T) {
	pod, k := stock(t, "")
	agent := pod.pod.Node.PID()
	for _, c := range []struct{ space, address, success string }{
		{"tcp", "any4", "CONNECT_RESPONSE"}, {"tcp", "own4", "CONNECT_RESPONSE"}, {"udp", "any4", "ESTABLISHED"},
	} {
		t.Run(c.space+"-"+c.address, func(t *testing.T) {
			server, port := pod.boundPort(t, c.space, c.address)
			OK(t, syscall.Kill(agent, syscall.SIGSTOP))
			t.Cleanup(func() { OK(t, syscall.Kill(agent, syscall.SIGCONT)) })
			server.do("listen 0; next; accept 10 0")
			caller := k.trace(t, dialScript+"; next", c.space, pod.ip, port)
			caller.Await(t, "connect 0 5 = 0")
			OK(t, syscall.Kill(agent, syscall.SIGCONT))
			OK(t, caller.in.Close())
			Contains(t, caller.Wait(t), c.success)
		})
	}
	t.Run("a dial keeps its port", func(t *testing.T) {
		server := k.accepting(t, 900)
		caller, port := pod.boundPort(t, "tcp", "own4")
		caller.do("resolve 0 %s 900; next; route 0; next; connect 0 5; next; establish 0", k.ip)
		server.Await(t, "10: ESTABLISHED")
		server.do("peerport 10; names 10")
		server.Await(t, "names 10")
		Contains(t, server.Output(), "peerport 10 "+strconv.Itoa(port)+" ")
	})
	Eventually(t, "the kernel has no ID left", func() bool { return pod.kernelIDs(t) == "" })
}
