//go:build lab

package lab

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// pingsOn waits until rping has done more pings than it has by now.
func pingsOn(t *testing.T, rping *Process) {
	t.Helper()
	rping.Await(t, fmt.Sprintf("rdma-ping-%d:", strings.Count(rping.Output(), "\n")+20))
}

// pausePings stops an rping client, and waits until its server has nothing left to do.
// A server that uses the client's memory as the client ends gets a failed completion,
// and can exit before any CM tells it of the disconnect.
func pausePings(t *testing.T, client, server *Process) {
	t.Helper()
	OK(t, client.Cmd.Process.Signal(syscall.SIGSTOP))
	Eventually(t, "the server waits for the next ping", func() bool {
		before := cpuTimeOfThreads(t, server)
		time.Sleep(250 * time.Millisecond)
		return sleeps(t, server) && slices.Equal(before, cpuTimeOfThreads(t, server))
	})
}

// awaitDisconnect follows pausePings. It waits until rping is told of a disconnect, and ends it.
// It exits by itself only if it then sees a flushed completion, which is up to the device.
func awaitDisconnect(t *testing.T, rping *Process) {
	t.Helper()
	rping.Await(t, "DISCONNECT EVENT")
	rping.Kill()
}

func cpuTimeOfThreads(t *testing.T, p *Process) (times []time.Duration) {
	for _, thread := range Must(procfs.AllThreads(p.Cmd.Process.Pid))(t) {
		times = append(times, time.Duration(Must(thread.Schedstat())(t).RunningNanoseconds))
	}
	return times
}

// sleeps tells a process that waits for something from one that gets no turn on a busy machine.
func sleeps(t *testing.T, p *Process) bool {
	for _, thread := range Must(procfs.AllThreads(p.Cmd.Process.Pid))(t) {
		if Must(thread.Stat())(t).State != "S" {
			return false
		}
	}
	return true
}
