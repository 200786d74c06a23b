package system

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The library is a guest in every process of a container.

func preloaded(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = append(os.Environ(), "LD_PRELOAD="+Preload())
	return cmd
}

func TestPreloadIsInert(t *testing.T) {
	t.Parallel()
	Need(t, "readelf")
	cmd := preloaded("sh", "-c", "echo one | cat; ls /proc/self/task | wc -l")
	Equal(t, "the output", string(Must(cmd.CombinedOutput())(t)), "one\n1\n")
	// With no library, symbol or version that it must have, it loads under any libc, and under none.
	elf := string(Must(exec.Command("readelf", "-dW", "--dyn-syms", Preload()).Output())(t))
	if demand := regexp.MustCompile(`NEEDED|GLIBC_|INIT|GLOBAL +DEFAULT +UND.*`).FindString(elf); demand != "" {
		t.Errorf("%s in:\n%s", demand, elf)
	}
}

func TestProgramsWithoutRDMAAreLeftAsTheyWere(t *testing.T) {
	t.Parallel()
	plain, plugin := Compile(t, "plain", "cc"), Compile(t, "plain", "cc", "-DPLUGIN", "-shared", "-fPIC")
	for name, args := range map[string][]string{
		"dlerror":                {plain, "dlerror"},
		"a constructor's thread": {plain, "plugin", plugin},
		"descriptors and errno":  {plain, "open"},
		"AddressSanitizer":       {Compile(t, "plain", "cc", "-fsanitize=address"), "open"},
		"no libc, and bound now": {"env", "LD_BIND_NOW=1", Compile(t, "nolibc", "cc", "-nostdlib", "-pie", "-fPIE")},
	} {
		without := Must(exec.Command(args[0], args[1:]...).CombinedOutput())(t)
		with := Start(t, Cluster(t).Switch, preloaded(args[0], args[1:]...)).Wait(t)
		Equal(t, name, with, string(without))
	}
}

func TestChannelInASignalHandler(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	Equal(t, "the output", Start(t, p.a.NS, preloaded(Compile(t, "habits", "cc"), "clean-up", ipB)).Wait(t), "cleaned up\n")
	Emptied(t, p.a.Node)
}

// Each server sleeps in a call through a restart, and so can do nothing to be found again.
func TestServersHearAfterARestart(t *testing.T) {
	t.Parallel()
	p, program := newPair(t), Compile(t, "habits", "cc")
	habits := []string{"none", "closefrom", "raw-close-range", "close-each", "dup2-onto-each", "moves-its-channel",
		"main-thread-ends", "main-thread-ends-on-an-old-kernel", "file-size-limit", "descriptor-limit", "address-space-limit"}
	addresses := map[string]string{}
	for i, habit := range habits {
		addresses[habit] = fmt.Sprint("192.0.2.", 10+i)
		pod := Must(p.b.Node.AddPod(habit, tenant, addresses[habit]+"/24"))(t)
		Start(t, pod.NS, preloaded(program, "serve", habit)).Await(t, "listening")
	}
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		p.b.Node.Stop(signal)
		OK(t, p.b.Node.Start())
		for _, habit := range habits {
			if _, err := dial(t, p.ca, addresses[habit]+":1"); err != nil {
				t.Fatalf("the server with the habit %s: %v", habit, err)
			}
		}
	}
}

func TestSuccessorBindsAtOnce(t *testing.T) {
	t.Parallel()
	p, program := newPair(t), Compile(t, "habits", "cc")
	succeed := func(server *Process) *Process {
		server.Kill()
		successor := Start(t, p.b.NS, preloaded(program, "serve", "none"))
		successor.Await(t, "listening")
		return successor
	}
	// The agent is still ending these connections when the successor binds.
	churn := StartChurn(t, Preload(), p.a, p.b, ipB, 5000)
	server := succeed(churn.Server)
	// After a restart a sleeping program has no socket to the agent, whose end would tell of its exit.
	for range 3 {
		p.b.Node.Stop(syscall.SIGKILL)
		OK(t, p.b.Node.Start())
		// The agent looks for its programs once as it starts, and must have found this one.
		time.Sleep(300 * time.Millisecond)
		server = succeed(server)
	}
	Must(dial(t, p.ca, ipB+":1"))(t)
}

func TestSourcePortOfAGoDialIsTaken(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	near, _ := p.connect(t)
	source := near.Info().Local.String()
	for range 2 {
		Is(t, Err((&client.ListenConfig{Client: p.ca}).Listen(Context(t), source)), cm.ErrServiceInUse)
		p.a.Node.Stop(syscall.SIGKILL)
		OK(t, p.a.Node.Start())
	}
	OK(t, near.Close())
	Eventually(t, "the port is free", func() bool { return Err((&client.ListenConfig{Client: p.ca}).Listen(Context(t), source)) == nil })
}
