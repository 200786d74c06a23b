// Package harness has what the system, lab, Kubernetes and benchmark tests share.
package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/gatedir"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
)

const binEnv = "RDMA_CM_TEST_BIN"

// BuildTags are the Makefile's.
const BuildTags = "nri_no_wasm,grpcnotrace"

var unavailable error

// Root is the checkout.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..")
}

// Bin is a file that Build made.
func Bin(name string) string { return filepath.Join(os.Getenv(binEnv), name) }

// Binary is the program under test.
func Binary() string { return Bin("rdma-cm-plugin") }

// Preload is the library under test.
func Preload() string { return Bin("librdma-cm-preload.so") }

// Build makes the programs and the library in dir, the programs with the race
// detector if the test has it.
func Build(dir string) error {
	// The flags are the Makefile's or the test's own, so that the build cache is shared.
	flag, env := "-trimpath", append(os.Environ(), "CGO_ENABLED=0")
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		flag, env = "-race", nil
	}
	goBuild := exec.Command("go", "build", flag, "-tags", BuildTags, "-o", dir, "./cmd/rdma-cm-plugin", "./cmd/rdma-cm-plugin-cni")
	goBuild.Env = env
	library := exec.Command("./preload/build.sh", filepath.Join(dir, "librdma-cm-preload.so"))
	relay := exec.Command("cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", filepath.Join(dir, "relay"), "test/testdata/relay.c")
	for _, cmd := range []*exec.Cmd{goBuild, library, relay} {
		cmd.Dir = Root()
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", cmd, err, out)
		}
	}
	// A process with the race detector otherwise sleeps a second before it exits.
	return cmp.Or(os.Setenv(binEnv, dir), os.Setenv("GORACE", "atexit_sleep_ms=0 halt_on_error=1"))
}

// Main builds the program if asked to, and runs the tests in a network namespace of their own.
func Main(m *testing.M, build bool) int {
	if !build {
		return sandboxed(m.Run, nil)
	}
	return sandboxed(m.Run, Build)
}

// InPod is Main for examples: they run in a pod with the address 192.0.2.1.
func InPod(m *testing.M) int {
	const inPod = "RDMA_CM_IN_POD"
	if os.Getenv(inPod) != "" || slices.ContainsFunc(os.Args, func(arg string) bool { return strings.HasPrefix(arg, "-test.list") }) {
		return m.Run()
	}
	return sandboxed(func() int {
		if unavailable != nil {
			// An example cannot skip, so the package's test of being in a pod says why none has run.
			os.Args = append(os.Args, "-test.skip=^Example")
			return m.Run()
		}
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Env = append(os.Environ(), inPod+"=1")
		out, err := runInPod(cmd)
		if fmt.Print(out); err != nil {
			fmt.Println(err)
			return 1
		}
		return 0
	}, Build)
}

// CheckInPod is the one test of a package whose TestMain is InPod.
func CheckInPod(t *testing.T) {
	Need(t)
	Contains(t, fmt.Sprint(Must(net.InterfaceAddrs())(t)), "192.0.2.1/24")
}

func runInPod(cmd *exec.Cmd) (string, error) {
	c, err := testnet.New(Binary(), Bin(""))
	if err != nil {
		return "", err
	}
	defer c.Close()
	n, err := c.AddNode("node")
	if err != nil {
		return "", err
	}
	p, err := n.AddPod("pod", "", "192.0.2.1/24")
	if err != nil {
		return "", err
	}
	return testnet.Output(p.NS, cmd)
}

func sandboxed(run func() int, build func(dir string) error) int {
	if build != nil && os.Getenv(binEnv) == "" {
		dir, err := os.MkdirTemp("", "rdma-cm-bin-")
		if err == nil {
			defer os.RemoveAll(dir)
			err = build(dir)
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
	}
	inside, status, err := testnet.Sandbox()
	if inside {
		err = hideBPF()
	}
	unavailable = err
	if inside || err != nil {
		return run()
	}
	return status
}

// hideBPF keeps a test's agents from loading the gate into this machine's kernel, as doctor would have them try.
func hideBPF() error {
	err := syscall.Mount("tmpfs", gatedir.DefaultRoot, "tmpfs", syscall.MS_RDONLY, "")
	if err == nil || errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return fmt.Errorf("cannot hide %s from the tests: %w", gatedir.DefaultRoot, err)
}

// Skip skips a test on a laptop, and fails it in CI.
func Skip(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

// Need skips the test unless namespaces and the given programs are there.
func Need(t testing.TB, programs ...string) {
	t.Helper()
	if unavailable != nil {
		Skip(t, "%v", unavailable)
	}
	for _, p := range programs {
		if _, err := exec.LookPath(p); err != nil {
			Skip(t, "%s is not installed; test/lab/install.sh installs it", p)
		}
	}
}

// OK fails the test on an error.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must is OK for a call with a result: Must(f())(t).
func Must[T any](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		OK(t, err)
		return v
	}
}

// Equal fails the test unless the two are deeply equal.
func Equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

// Contains fails the test unless the text has every part.
func Contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("no %q in:\n%s", part, text)
		}
	}
}

// Fails requires an error whose text has every part.
func Fails(t testing.TB, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error; want one with %q", parts)
	}
	Contains(t, err.Error(), parts...)
}

// Is requires an error of a kind.
func Is(t testing.TB, err, kind error) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got the error %v, want %v", err, kind)
	}
}

// Err is a call's error without its result.
func Err[T any](_ T, err error) error { return err }

// Patience bounds every wait. It only ends a test that has already failed.
var Patience = time.Minute

// Context ends with the test, or after Patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	if !eventually(holds) {
		t.Fatalf("gave up waiting until %s", what)
	}
}

func eventually(holds func() bool) bool {
	for deadline, pause := time.Now().Add(Patience), time.Millisecond; !holds(); pause = min(2*pause, Patience/200) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}
