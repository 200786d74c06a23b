package system

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// runHook does what a runtime does for a container with that environment, after a command that can
// mount into its root. It returns the hook's output, and then the container's /etc/ld.so.preload.
func runHook(t *testing.T, prepare string, env ...string) string {
	Need(t, "unshare")
	bundle := TempDir(t)
	config := fmt.Sprintf(`{"root": {"path": "rootfs"}, "process": {"env": ["%s"]}}`, strings.Join(env, `", "`))
	OK(t, os.WriteFile(bundle+"/config.json", []byte(config), 0o600))
	cmd := exec.Command("unshare", "--mount", "sh", "-ec", "mkdir -p rootfs/etc; "+prepare+`; "$0" container-hook; cat rootfs/etc/ld.so.preload`, Binary())
	cmd.Dir, cmd.Stdin = bundle, strings.NewReader(fmt.Sprintf(`{"bundle": %q}`, bundle))
	return string(Must(cmd.CombinedOutput())(t))
}

func TestContainerHook(t *testing.T) {
	t.Parallel()
	const ours, variable = kube.PreloadPath + "\n", "LD_PRELOAD=" + kube.PreloadPath
	Equal(t, "a plain image", runHook(t, "true", variable), ours)
	Equal(t, "an image with a list", runHook(t, "printf /own.so >rootfs/etc/ld.so.preload", variable), "/own.so\n"+ours)
	Equal(t, "an image with the variable", runHook(t, "true", "LD_PRELOAD=/a.so:/b.so", variable), ours+"/a.so\n/b.so\n")
	Equal(t, "a pod with the variable", runHook(t, "true", "LD_PRELOAD=/a.so", variable, "LD_PRELOAD=/b.so"), ours)
	out := runHook(t, "mount -t tmpfs volume rootfs/etc; echo /own.so >rootfs/etc/ld.so.preload", variable)
	Equal(t, "a volume", out, "rdma-cm-plugin: /etc/ld.so.preload is on a volume; add "+kube.PreloadPath+" there\n/own.so\n")
}

func TestDoctorInAPod(t *testing.T) {
	t.Parallel()
	Need(t, "unshare", "setpriv")
	p := newPair(t)
	doctorAfter := func(prepare string) string {
		out, _ := testnet.Output(p.a.NS, exec.Command("unshare", "--mount", "sh", "-ec", prepare+` "$0" doctor`, Binary()))
		return out
	}
	Contains(t, doctorAfter("env -i"), "would not reach the agent")
	Contains(t, doctorAfter("env LD_PRELOAD=/gone/"+kube.PreloadName), "would not reach the agent")
	Contains(t, doctorAfter("env LD_PRELOAD="+Preload()), "not one under sshd")
	Contains(t, doctorAfter("mount -t tmpfs etc /etc; echo "+Preload()+" >/etc/ld.so.preload; env -i"), "gives it to every program")
	Contains(t, doctorAfter("ulimit -S -l 64; setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock"), "can register only 64 KiB")

	p.a.Node.Stop(syscall.SIGKILL)
	out := doctorAfter("env")
	Contains(t, out, "ask the node's operator", "preload library")
	for _, advice := range []string{"Helm", "modprobe", "install"} {
		if strings.Contains(out, advice) {
			t.Errorf("a tenant is told of %s:\n%s", advice, out)
		}
	}
}
