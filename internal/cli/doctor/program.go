package doctor

import (
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/jobenv"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/ldpreload"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// hasLibrary reports a list with the preload library, at a path where it is.
func hasLibrary(list []string) bool {
	return slices.ContainsFunc(list, func(path string) bool {
		return filepath.Base(path) == kube.PreloadName && unix.Access(path, unix.R_OK) == nil
	})
}

// library says whether a librdmacm program that is started like this one would reach the agent.
func (r *report) library() {
	const check = "preload library"
	content, _ := os.ReadFile(ldpreload.File) // the loader, too, passes over a file that it cannot read
	glibc, _ := filepath.Glob("/lib*/ld-linux*")
	byFile := len(glibc) > 0 && hasLibrary(ldpreload.Parse(string(content)))
	switch {
	case byFile:
		r.Add(nodeapi.OK, check, "", "%s gives it to every program that uses glibc", ldpreload.File)
	case hasLibrary(ldpreload.Split(os.Getenv(ldpreload.Variable))):
		r.Add(nodeapi.Warn, check, "with glibc, add "+kube.PreloadPath+" to "+ldpreload.File+"; with musl, pass LD_PRELOAD on",
			"a program started like this one has it, but not one under sshd, sudo or mpirun, which clear LD_PRELOAD")
	default:
		r.Add(nodeapi.Warn, check, "add "+kube.PreloadPath+" to LD_PRELOAD, or start the program with rdma-cm-plugin run",
			"a librdmacm program started like this one would not reach the agent")
	}
}

// lockedMemory checks the limit that registered buffers and queues count against.
func (r *report) lockedMemory() {
	const check = "locked memory"
	var limit unix.Rlimit
	var capabilities [2]unix.CapUserData
	// Neither call fails for the caller's own process.
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	switch {
	case limit.Cur == unix.RLIM_INFINITY:
		r.Add(nodeapi.OK, check, "", "no limit")
	case capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0:
		r.Add(nodeapi.OK, check, "", "IPC_LOCK lifts the limit")
	default:
		r.Add(nodeapi.Warn, check, "run as root with the capability IPC_LOCK, or ask the node's operator to raise the runtime's memlock limit",
			"a program can register only %d KiB, and then fails with ENOMEM", limit.Cur>>10)
	}
}

// variables finds those that were set from env, as the container started, and no longer hold.
func (r *report) variables(pod *nodeapi.Pod) {
	for _, problem := range jobenv.Stale(pod, os.Environ()) {
		r.Add(nodeapi.Warn, "variables", `run eval "$(rdma-cm-plugin env)" before the job, or restart the container`, "%s", problem)
	}
}
