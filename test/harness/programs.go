package harness

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
)

// Compile builds one of the programs in test/testdata, and returns its path.
func Compile(t testing.TB, name, compiler string, flags ...string) string {
	program, source := filepath.Join(TempDir(t), name), filepath.Join(Root(), "test", "testdata", name+".c")
	flags = append([]string{"-Wall", "-Wextra", "-Werror", "-g", "-D_GNU_SOURCE", "-pthread", "-o", program, source}, flags...)
	out, err := exec.Command(compiler, flags...).CombinedOutput()
	if err != nil && bytes.Contains(out, []byte("cannot find")) {
		Skip(t, "%s lacks a library: %s", compiler, out)
	}
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return program
}

// Churn is the two ends of test/testdata/churn.c, which fail at any event out of turn.
type Churn struct {
	Server, Dialler *Process
	input           io.Writer
}

// StartChurn returns once from holds so many connections to an address of to, both through library.
func StartChurn(t testing.TB, library string, from, to *testnet.Pod, address string, held int) *Churn {
	// Each port has room for as many connections as there are ephemeral ports.
	ports := fmt.Sprint(1 + held/20_000)
	program, env := Compile(t, "churn", "cc", "-O2"), append(os.Environ(), "LD_PRELOAD="+library)
	server, dialler := exec.Command(program, "serve", ports), exec.Command(program, "dial", ports, address, fmt.Sprint(held))
	server.Env, dialler.Env = env, env
	c := &Churn{Server: Start(t, to.NS, server), input: Must(dialler.StdinPipe())(t)}
	c.Server.Await(t, "listening")
	c.Dialler = Start(t, from.NS, dialler)
	c.Dialler.Await(t, "holding")
	return c
}

// Toggle has the dialler start to make and end other connections, or stop that.
func (c *Churn) Toggle() { fmt.Fprintln(c.input) }

// During makes and ends other connections while f runs, and returns how many.
func (c *Churn) During(t testing.TB, f func()) (count int) {
	c.Toggle()
	f()
	c.Toggle()
	if c.Server.Exited() {
		t.Fatalf("the server has failed:\n%s\nthe dialler's output:\n%s", c.Server.Output(), c.Dialler.Output())
	}
	c.Dialler.Await(t, "churned")
	Must(fmt.Sscanf(c.Dialler.Output(), "holding\nchurned %d", &count))(t)
	return count
}

// Finish follows During. It ends the held connections in order, and then both programs.
func (c *Churn) Finish(t testing.TB) {
	fmt.Fprintln(c.input)
	c.Dialler.Wait(t)
	Equal(t, "the server's output", c.Server.Output(), "listening\n")
	c.Server.Kill()
}
