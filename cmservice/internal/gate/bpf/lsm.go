package bpf

import (
	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"
)

// withOneFirstCheck gives a copy of spec whose program "refuse" suits this kernel.
// The BPF security module (LSM) is the better place: a pod that is busy with ioctls can make the kernel
// skip a tracing program for its neighbours, and the second check then kills what the first would have refused.
func withOneFirstCheck(spec *ebpf.CollectionSpec, kernelTypes *btf.Cache) *ebpf.CollectionSpec {
	chosen := spec.Copy()
	if !runsLSMPrograms(spec, kernelTypes) {
		chosen.Programs[GateProgRefuse] = chosen.Programs[GateProgRefuseTraced]
	}
	delete(chosen.Programs, GateProgRefuseTraced)
	delete(chosen.Programs, GateProgTryLsm)
	return chosen
}

// runsLSMPrograms has to try one. A kernel that was booted without the module attaches them too, and never calls them.
func runsLSMPrograms(spec *ebpf.CollectionSpec, kernelTypes *btf.Cache) bool {
	var trial struct {
		Program *ebpf.Program  `ebpf:"try_lsm"`
		HasRun  *ebpf.Variable `ebpf:"has_lsm_run"`
	}
	if err := spec.LoadAndAssign(&trial, &ebpf.CollectionOptions{Cache: kernelTypes}); err != nil {
		return false
	}
	defer trial.Program.Close()
	attached, err := attachProgram(trial.Program)
	if err != nil {
		return false
	}
	defer attached.Close()
	// Any ioctl will do, also one that fails.
	_, _ = unix.IoctlGetInt(trial.Program.FD(), unix.TIOCINQ)
	var hasRun bool
	err = trial.HasRun.Get(&hasRun)
	return err == nil && hasRun
}
