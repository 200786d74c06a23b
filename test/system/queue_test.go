package system

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/load"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// An agent that cannot see the pod's processes could not take a queue back, so their commands wait for it.
func TestAgentWithoutHostPID(t *testing.T) {
	Need(t, "unshare")
	c, blind := Cluster(t), TempDir(t)+"/agent"
	a := Must(Node(t, c, "node-1", "--log-level", "debug").AddPod("a", tenant, ipA+"/24"))(t)
	b := Must(Node(t, c, "node-2").AddPod("b", tenant, ipB+"/24"))(t)
	OK(t, os.WriteFile(blind, fmt.Appendf(nil, "#!/bin/sh\nexec unshare --pid --fork --kill-child %s \"$@\"\n", Binary()), 0o700))
	c.Binary = blind
	restart := func(n *testnet.Node) {
		n.Stop(syscall.SIGKILL)
		// The agent itself dies a moment after unshare.
		Eventually(t, "the agent has gone", func() bool { return Err(n.Status()) != nil })
		Eventually(t, "the next one starts", func() bool { return n.Start() == nil })
	}
	restart(a.Node)
	restart(b.Node)
	churn := StartChurn(t, Preload(), a, b, ipB, 50)
	churn.During(t, func() {
		for _, n := range []*testnet.Node{a.Node, b.Node} {
			restart(n)
			AwaitTraffic(t, n)
		}
	})
	churn.Finish(t)
	log := a.Node.Log()
	Equal(t, "whether commands waited, and whether any was queued", [2]bool{strings.Contains(log, `"queued":false`), strings.Contains(log, `"queued":true`)}, [2]bool{true, false})
}

// sharedMemory maps what a program shares with its agent.
func sharedMemory(t *testing.T, p *Process) []byte {
	for _, path := range Must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.Cmd.Process.Pid)))(t) {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "/memfd:rdma-cm/") {
			file := Must(os.OpenFile(path, os.O_RDWR, 0))(t)
			defer file.Close()
			Is(t, file.Truncate(0), unix.EPERM)
			memory := Must(unix.Mmap(int(file.Fd()), 0, podqueue.Size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
			t.Cleanup(func() { _ = unix.Munmap(memory) })
			return memory
		}
	}
	t.Fatal("the program shares no memory")
	return nil
}

// scribble changes one byte of the counters, the ring or the first channel, or queues what the ring has from before.
func scribble(dice *rand.Rand, memory []byte) {
	const counters = 136
	m := podqueue.At(memory)
	switch dice.IntN(8) {
	case 0:
		memory[dice.IntN(counters)] = byte(dice.Uint32())
	case 1:
		memory[int(unsafe.Offsetof(m.Channels))+dice.IntN(int(unsafe.Sizeof(m.Channels[0])))] = byte(dice.Uint32())
	case 2:
		m.Tail.Store(m.Head.Load() + dice.Uint32N(podqueue.RingSize))
	default:
		m.Ring[(m.Head.Load()+dice.Uint32N(1024))%podqueue.RingSize] = byte(dice.Uint32())
	}
}

// While the agent reads a busy program's memory, that is rewritten at random. Its neighbours in the pod notice nothing.
func TestMemoryRewrittenAtRandom(t *testing.T) {
	t.Parallel()
	p := newPair(t, "--response-timeout", "18", "--req-retries", "2")
	near, _ := p.connect(t)
	Serve(t, p.cb, ":9")
	dice := rand.New(rand.NewPCG(1, 1))
	for round := range 6 {
		churn := StartChurn(t, Preload(), p.a, p.b, ipB, 300)
		victim := []*Process{churn.Dialler, churn.Server}[round%2]
		memory := sharedMemory(t, victim)
		churn.Toggle()
		dialled := make(chan error, 1)
		go func() {
			job := load.Job{Client: p.ca, Addresses: []string{ipB + ":9"}, Count: 300, Parallel: 1}
			dialled <- Err(job.Run(Context(t)))
		}()
		for len(dialled) == 0 {
			scribble(dice, memory)
			runtime.Gosched()
		}
		OK(t, <-dialled)
		churn.Dialler.Kill()
		churn.Server.Kill()
		for _, n := range []*testnet.Node{p.a.Node, p.b.Node} {
			Eventually(t, "the programs have left nothing behind", func() bool {
				return len(EstablishedConns(t, n)) == 1 && !strings.Contains(cli(t, n, "listeners"), "churn")
			})
		}
	}
	OK(t, near.Disconnect(Context(t)))
}
