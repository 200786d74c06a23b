//go:build lab

package lab

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestRdmaCoreSuite(t *testing.T) {
	pod := newLab(t).pod(t, 0, 0, softRoCE)
	linked(t, pod)
	runRdmaCoreSuite(t, pod)
}

func runRdmaCoreSuite(t *testing.T, pod *host) {
	dir, before := TempDir(t), pod.established(t, nodeapi.CEP)
	// Debian ships the suite as documentation, partly compressed.
	Sh(t, pod.ns, `mkdir %[1]s/tests; cd /usr/share/doc/rdma-core/tests
		for f in args_parser base base_rdmacm efa_base mlx5_base rdmacm_utils test_rdmacm utils; do zcat -f $f.py* > %[1]s/tests/$f.py; done`, dir)
	out := pod.start(t, "PYTHONPATH=%[1]s:%[1]s/tests /usr/bin/python3 testdata/rdmacm_suite.py %s %s", dir, pod.device(t), pod.ip).Wait(t)
	Contains(t, out, "Ran 10 tests", "\nOK\n")
	if pod.established(t, nodeapi.CEP) == before {
		t.Error("the suite did not use the agent")
	}
}

func TestOpenMPI(t *testing.T) {
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	linked(t, a, b)
	runMPIOverLibfabric(t, a, b)
}

func runMPI(t *testing.T, a, b *host, options string) {
	Contains(t, startMPI(t, a, b, options).Wait(t), "rank 0 has the sum 3", "rank 1 has the sum 3")
}

// startMPI starts the other pod's rank with an empty environment, as under sshd, so only /etc/ld.so.preload gives it the library.
func startMPI(t *testing.T, a, b *host, options string) *Process {
	dir := TempDir(t)
	Sh(t, a.ns, "hostname guest; modprobe overlay; mkdir %[1]s/etc; echo %s > %[1]s/etc/ld.so.preload", dir, b.preload())
	login := filepath.Join(dir, "login")
	OK(t, os.WriteFile(login, fmt.Appendf(nil, `#!/bin/sh
shift
exec nsenter --net=%s unshare --mount --uts env -i PATH=/usr/bin:/bin HOME=/run TMPDIR=/run/tmp FI_VERBS_DEVICE_NAME=%s %s sh -c "
	hostname other; mount -t overlay -o lowerdir=%s/etc:/etc etc /etc; exec sh -c \"\$0\"" "$*"
`, b.ns.Path(), b.device(t), b.env(t), dir), 0o700))
	return a.start(t, "FI_VERBS_DEVICE_NAME=%s %s mpirun --allow-run-as-root --bind-to none --mca plm_rsh_agent %s --mca btl self --mca osc ^ucx %s --host %s,%s %s",
		a.device(t), a.env(t), login, options, a.ip, b.ip, Bin("allreduce"))
}

// By default libfabric asks for a larger completion queue than Soft-RoCE has.
const mpiOverLibfabric = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs;ofi_rxm " +
	"-x FI_UNIVERSE_SIZE=2 -x FI_OFI_RXM_MSG_RX_SIZE=16 -x FI_OFI_RXM_MSG_TX_SIZE=16 -x FI_OFI_RXM_USE_SRX=0"

func runMPIOverLibfabric(t *testing.T, a, b *host) {
	beforeA, beforeB := a.established(t, nodeapi.CEP), b.established(t, nodeapi.CEP)
	runMPI(t, a, b, mpiOverLibfabric)
	if a.established(t, nodeapi.CEP) == beforeA || b.established(t, nodeapi.CEP) == beforeB {
		t.Error("a rank did not use its agent")
	}
}

// mpiOverUCX asks no CM, so only the variables of env lead UCX to the pod's device and partition.
const mpiOverUCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=rc_verbs,ud_verbs,self"

func runMPIOverUCX(t *testing.T, a, b *host) { runMPI(t, a, b, mpiOverUCX) }

var ucxRuns = flag.Int("ucx-runs", 0, "how many times TestCountUCXAborts runs UCX's client on each CM")

func TestCountUCXAborts(t *testing.T) {
	if *ucxRuns == 0 {
		t.Skip("a count; -ucx-runs asks for it")
	}
	l := newLab(t)
	a, b := l.pod(t, 0, 0, softRoCE), l.pod(t, 1, 1, softRoCE)
	k1, k2 := l.kernel(t, 2), l.kernel(t, 3)
	linked(t, a, b, k1, k2)
	pairs := map[string][2]*host{"ours": {a, b}, "the kernel's": {k1, k2}}
	command := func(h *host) string { return strings.Replace(ucx, "DEV:", h.device(t)+":", 1) }
	servers, endings := map[string]*Process{}, map[string]int{}
	for range *ucxRuns {
		for name, pair := range pairs {
			if servers[name] == nil {
				servers[name] = pair[0].start(t, "%s -l %s", command(pair[0]), pair[0].ip)
				pair[0].listening(t, servers[name])
			}
			client, ending := pair[1].start(t, "%s -a %s", command(pair[1]), pair[0].ip), "clean"
			if client.Status(t) != 0 || servers[name].Exited() {
				servers[name].Kill()
				out := client.Output() + servers[name].Output()[max(len(servers[name].Output())-2000, 0):]
				t.Logf("%s:\n%s", name, out)
				servers[name], ending = nil, "another failure"
				if strings.Contains(out, ucxAbort) {
					ending = "the abort"
				}
			}
			endings[name+", "+ending]++
		}
	}
	fmt.Printf("RESULT %v\n", endings)
}
