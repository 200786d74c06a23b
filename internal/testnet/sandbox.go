package testnet

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

const sandboxed = "RDMA_CM_SANDBOX"

// Sandbox runs this program again in a network namespace of its own, and as an
// ordinary user in a user namespace too, where it is root. It returns inside
// that copy with inside true, and here with the copy's exit status.
func Sandbox() (inside bool, status int, err error) {
	if os.Getenv(sandboxed) != "" {
		return true, 0, nil
	}
	self, err := os.Executable()
	if err != nil {
		return false, 0, err
	}
	runtime.LockOSThread() // the copy is told when this thread ends
	defer runtime.UnlockOSThread()
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer signal.Stop(signals)

	var cmd *exec.Cmd
	// Root in a container may lack the right to make namespaces, yet get it in a user namespace.
	for _, user := range []bool{os.Geteuid() != 0, true} {
		cmd = exec.Command(self, os.Args[1:]...)
		cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = append(os.Environ(), sandboxed+"=1"), os.Stdin, os.Stdout, os.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET, Unshareflags: unix.CLONE_NEWNS, Pdeathsig: syscall.SIGTERM}
		if a := cmd.SysProcAttr; user {
			a.Cloneflags |= unix.CLONE_NEWUSER
			a.UidMappings, a.GidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}, []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
		}
		err = cmd.Start()
		if err == nil {
			break
		}
	}
	if err != nil {
		return false, 0, fmt.Errorf("cannot make network namespaces (%w): run as root, or allow user namespaces", err)
	}
	done := make(chan struct{})
	defer close(done)
	go func() {
		select {
		case s := <-signals:
			_ = cmd.Process.Signal(s)
		case <-done:
		}
	}()
	_ = cmd.Wait() // the status says it all
	return false, cmd.ProcessState.ExitCode() & 0xff, nil
}
