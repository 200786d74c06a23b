#!/bin/sh
# Makes the guest a node: node.sh CACHE ADDRESS KUBELET-ROOT NAME ROUTE. Then runs the commands that
# the test leaves in /mnt/command, one at a time.
set -eu
export PATH="$1/containerd/usr/bin:$1/containerd/usr/sbin:$1/kubernetes/bin:$PATH"
modprobe -a virtio_net overlay veth bridge
ip addr add "$2/24" dev "$(ls /sys/bus/virtio/drivers/virtio_net/*/net)"
ip link set "$(ls /sys/bus/virtio/drivers/virtio_net/*/net)" up
hostname "$4"
# The route leads to the other node's pods.
# shellcheck disable=SC2086 # it has several words
[ -z "$5" ] || ip route add $5
for dir in /var/lib /var/log /opt /tmp; do mount -t tmpfs tmpfs $dir; done
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devpts devpts /dev/pts
mount --make-rshared /
mkdir -p /opt/cni/bin /run/cni /run/cdi
cp /usr/lib/cni/loopback /usr/lib/cni/ptp /usr/lib/cni/host-local /usr/lib/cni/static /mnt/multus /opt/cni/bin/
# It stands in for sriov-cni: it moves the VF that Multus names, and runs IPAM.
cp /usr/lib/cni/host-device /opt/cni/bin/sriov
cp /mnt/cluster.conflist /run/cni/

cat >/run/containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.invalid/pause:1"
enable_cdi = true
disable_apparmor = true
cni = {bin_dir = "/opt/cni/bin", conf_dir = "/run/cni"}
[plugins."io.containerd.nri.v1.nri"]
disable = false
plugin_request_timeout = "30s"
plugin_registration_timeout = "30s"
END
cat >/run/kubelet.yaml <<END
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, cgroupDriver: cgroupfs, resolvConf: "",
 localStorageCapacityIsolation: false, makeIPTablesUtilChains: false, evictionHard: {memory.available: 1Mi},
 authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}, authorization: {mode: AlwaysAllow}}
END
while :; do
	containerd -c /run/containerd.toml >>/mnt/containerd.log 2>&1 &
	echo $! >/run/containerd.pid
	wait $! || true
done &
until ctr version >/dev/null 2>&1; do sleep 1; done
for image in /mnt/pause.tar /mnt/tools.tar; do ctr -n k8s.io images import "$image"; done
ctr -n k8s.io images import --base-name lab.invalid/rdma-cm-plugin /mnt/rdma-cm-plugin-image.tar
while :; do
	kubelet --config /run/kubelet.yaml --kubeconfig /mnt/kubeconfig --node-ip "$2" --root-dir "$3" --housekeeping-interval 50s >>/mnt/kubelet.log 2>&1 &
	echo $! >/run/kubelet.pid
	wait $! || true
done &

while sleep 0.5; do
	if mv /mnt/command /run/command 2>/dev/null; then
		sh /run/command >/mnt/output.new 2>&1 || true
		mv /mnt/output.new /mnt/output
	fi
done
