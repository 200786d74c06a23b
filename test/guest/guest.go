// Package guest boots the lab: a QEMU guest with an emulated SR-IOV NIC, on the
// kernel that test/lab/install.sh fetched and with this machine's root, read-only.
package guest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// Cache is where install.sh puts things.
func Cache() string {
	home, _ := os.UserCacheDir()
	return cmp.Or(os.Getenv("RDMA_CM_LAB_CACHE"), filepath.Join(home, "rdma-cm-plugin", "lab"))
}

// The kernel loads modules through this, but never rdma_ucm by itself: a test
// decides when the kernel's CM is there. It is at first, as on a stock node.
const prologue = `
export PATH=/run/bin:/usr/sbin:/usr/bin:/sbin:/bin RDMA_CM_LAB_CACHE='%s' HOME=/run TMPDIR=/run/tmp
mkdir -p /run/bin /run/tmp /dev/shm /dev/pts
cat > /run/bin/modprobe <<END
#!/bin/sh
case "\$*" in *rdma-client*) exit 1 ;; esac
exec /sbin/modprobe -d '%[1]s/kernel' "\$@"
END
chmod +x /run/bin/modprobe
echo /run/bin/modprobe > /proc/sys/kernel/modprobe
ln -s /proc/self/fd /dev/fd
mount -t tmpfs shm /dev/shm
mount -t bpf bpf /sys/fs/bpf
ulimit -l unlimited
ulimit -n 65536
modprobe -a rdma_rxe ib_umad ib_uverbs rdma_ucm
ip link set lo up
` + UseEthernet + `
(
%[2]s
)
echo $? > /mnt/status
sync
echo o > /proc/sysrq-trigger
read -r _
`

// UseEthernet is a script that makes the NIC an Ethernet one, as it is at first. It must have no driver.
const UseEthernet = `
modprobe -a igb igbvf
ip link set "$(ls /sys/bus/pci/drivers/igb/*/net)" name pf0 up
# Else pf0 answers ARP for the VFs beside it, and their RoCE packets go astray.
echo 1 > /proc/sys/net/ipv4/conf/pf0/arp_ignore
echo 7 > /sys/class/net/pf0/device/sriov_numvfs
`

// UseInfiniBand is a script that gives the NIC to softib. It becomes softib5, with seven VFs that have
// no GUIDs yet. Of the adapters before it, which have no PCI function, the last two have two ports.
func UseInfiniBand(parameters string) string {
	return fmt.Sprintf(`
if [ -e /sys/module/igb ]; then
	echo 0 > /sys/class/net/pf0/device/sriov_numvfs
	rmmod igbvf igb
fi
modprobe -a ib_ipoib rdma_ucm
modprobe softib dual=2 dyndbg=+p %s
echo 7 > /sys/class/infiniband/softib5/device/sriov_numvfs
ip link set "$(ls /sys/class/infiniband/softib5/device/net)" up
`, parameters)
}

// Command runs a shell script in a guest whose /mnt is dir. The physical
// function is pf0, with seven VFs. The script's exit status is left in dir/status.
func Command(dir, script string, qemuArgs ...string) (*exec.Cmd, error) {
	if _, err := os.Stat(filepath.Join(Cache(), "initrd")); err != nil {
		return nil, errors.New("the lab is not installed: run test/lab/install.sh")
	}
	if err := os.WriteFile(filepath.Join(dir, "boot.sh"), fmt.Appendf(nil, prologue, Cache(), script), 0o600); err != nil {
		return nil, err
	}
	// With more memory the VFs' registers land above 4 GiB, where QEMU does not map them.
	cmd := exec.Command("qemu-system-x86_64", append([]string{"-M", "q35", "-cpu", "max", "-smp", "2", "-m", "2048",
		"-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", filepath.Join(Cache(), "vmlinuz"), "-initrd", filepath.Join(Cache(), "initrd"),
		"-append", "console=ttyS0 loglevel=2 mitigations=off panic=-1 net.ifnames=0 tsc=reliable " + os.Getenv("RDMA_CM_LAB_KERNEL_ARGS"),
		"-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap",
		"-virtfs", "local,path=" + dir + ",mount_tag=work,security_model=none",
		"-device", "pcie-root-port,id=rp,slot=1", "-netdev", "hubport,id=n0,hubid=0", "-device", "igb,bus=rp,netdev=n0"}, qemuArgs...)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd, nil
}
