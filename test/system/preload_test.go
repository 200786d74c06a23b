package system

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The same library serves glibc and musl; its sources also run under the sanitizers.
func TestPreloadChannel(t *testing.T) {
	t.Parallel()
	for name, build := range map[string]func(*testing.T) []string{
		"glibc": func(t *testing.T) []string { return []string{Binary(), "run", "--", Compile(t, "channel", "cc")} },
		"musl": func(t *testing.T) []string {
			Need(t, "musl-gcc")
			kernel := strings.TrimSpace(string(Must(exec.Command("cc", "-print-multiarch").Output())(t)))
			return []string{Binary(), "run", "--", Compile(t, "channel", "musl-gcc", "-idirafter", "/usr/include", "-idirafter", "/usr/include/"+kernel)}
		},
		"sanitizers": func(t *testing.T) []string {
			sources := Must(filepath.Glob(filepath.Join(Root(), "preload", "*.c")))(t)
			return []string{Compile(t, "channel", "cc", append(sources, "-fsanitize=address,undefined", "-fno-sanitize-recover=all")...)}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p, args := newPair(t), build(t)
			l, accepted := listen(t, p.cb, ":1"), make(chan *client.Conn, 2)
			go func() {
				for conn, err := l.Accept(t.Context()); err == nil; conn, err = l.Accept(t.Context()) {
					accepted <- conn
				}
			}()
			AwaitAddresses(t, p.a.NS)
			cmd := exec.Command(args[0], append(args[1:], ipA, ipB)...)
			in := Must(cmd.StdinPipe())(t)
			program := Start(t, p.a.NS, cmd)
			program.Await(t, "holding events")
			p.a.Node.Stop(syscall.SIGKILL)
			fmt.Fprintln(in)
			program.Await(t, "took them")
			OK(t, p.a.Node.Start())
			fmt.Fprintln(in)
			for _, step := range []string{"first", "second"} {
				program.Await(t, step+" is up")
				conn := <-accepted
				if step == "second" {
					program.Kill()
					ended(t, conn, client.ErrDisconnected)
					break
				}
				// The program is asleep in epoll and makes no call, yet hears of the disconnect.
				p.a.Node.Stop(syscall.SIGKILL)
				OK(t, p.a.Node.Start())
				fmt.Fprintln(in)
				OK(t, conn.Disconnect(Context(t)))
				program.Await(t, "ready for the gap")
				p.a.Node.Stop(syscall.SIGKILL)
				fmt.Fprintln(in)
				OK(t, p.a.Node.Start())
			}
			Emptied(t, p.a.Node)

			// A new program waits for an agent that is restarting, and only for such a one.
			p.a.Node.Stop(syscall.SIGTERM)
			late := exec.Command(args[0], append(args[1:], ipA, ipB)...)
			Must(late.StdinPipe())(t)
			program = Start(t, p.a.NS, late)
			Eventually(t, "it has begun to open a channel", func() bool { return strings.Count(Sh(t, p.a.NS, "cat /proc/net/unix"), "@rdma-cm/") > 1 })
			OK(t, p.a.Node.Start())
			program.Await(t, "holding events")
			out, _ := testnet.Output(Must(p.a.Node.NewPod("unserved"))(t).NS, exec.Command(args[0], append(args[1:], ipA, ipB)...))
			Equal(t, "lines about the missing agent", strings.Count(out, "rdma-cm-plugin: no agent serves this pod"), 1)
		})
	}
}

func TestDestroyLeavesNoWokenReaderWithoutAnEvent(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	program := exec.Command(Binary(), "run", "--", Compile(t, "woken", "cc"), ipB)
	Start(t, p.a.NS, program).Wait(t)
}
