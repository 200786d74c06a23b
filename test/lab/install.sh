#!/usr/bin/env bash
# Installs what the lab needs on Debian 12 or 13: QEMU, the RDMA programs that
# serve as peers, and a guest kernel with an initramfs. Safe to run again.
set -euo pipefail

cache=${RDMA_CM_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rdma-cm-plugin/lab}
export DEBIAN_FRONTEND=noninteractive
sudo=()
[ "$(id -u)" = 0 ] || sudo=(sudo -E)

packages=(
	busybox-static cpio kmod xz-utils zstd iproute2 nftables tshark tcpdump ethtool
	rdmacm-utils ibverbs-utils ibverbs-providers libibverbs-dev librdmacm-dev
	perftest qperf libfabric-bin ucx-utils libucx-dev fio python3-pyverbs openmpi-bin libopenmpi-dev
	opensm infiniband-diags containernetworking-plugins
	musl-tools shellcheck gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	clang-19 llvm-19 libbpf-dev
)

apt_install() { "${sudo[@]}" apt-get install -y -qq --no-install-recommends "$@" >/dev/null; }

if ! command -v apt-get >/dev/null; then
	echo "the lab installs itself on Debian only; see docs/testing.md for what it needs" >&2
	exit 1
fi

missing=()
for p in "${packages[@]}"; do
	dpkg -s "$p" >/dev/null 2>&1 || missing+=("$p")
done

has_igb() { qemu-system-x86_64 -device help 2>/dev/null | grep '"igb"' >/dev/null; }

if [ ${#missing[@]} = 0 ] && has_igb && [ -f "$cache/initrd" ] && [ -d "$cache/prometheus" ] && [ -d "$cache/nfs" ]; then
	exec "$(dirname "$0")/modules.sh"
fi

# A third-party source that is out of reach must not stop the install.
"${sudo[@]}" apt-get update -qq 2>/dev/null || true
[ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"

# unpack FOLDER PACKAGE... is for those that would start as a service if they were installed.
unpack() {
	local folder=$cache/$1
	[ ! -d "$folder" ] || return 0
	rm -rf "$folder.new"
	mkdir -p "$folder.new"
	(cd "$folder.new" && apt-get download -qq -o APT::Sandbox::User=root "${@:2}")
	for deb in "$folder".new/*.deb; do
		dpkg -x "$deb" "$folder.new"
		rm "$deb"
	done
	mv "$folder.new" "$folder"
}

# From Debian 13 on, promtool has a package of its own.
mapfile -t names < <(apt-cache pkgnames prom | grep -x -e prometheus -e promtool)
unpack prometheus "${names[@]}"
unpack nfs nfs-kernel-server libwrap0 libtirpc3

# shellcheck source=test/lab/suite.sh
. "$(dirname "$0")/suite.sh"

# QEMU emulates an SR-IOV NIC (igb) from version 8 on.
if ! has_igb; then
	if grep -q bookworm /etc/os-release; then
		echo "deb [signed-by=$keyring] $mirror bookworm-backports main" |
			"${sudo[@]}" tee /etc/apt/sources.list.d/bookworm-backports.list >/dev/null
		"${sudo[@]}" apt-get update -qq 2>/dev/null || true
		apt_install -t bookworm-backports qemu-system-x86
	else
		apt_install qemu-system-x86
	fi
fi

if [ -f "$cache/initrd" ]; then
	exec "$(dirname "$0")/modules.sh"
fi

# Soft-RoCE works outside the initial network namespace only on recent kernels.
apt_install debian-archive-keyring
use_suite trixie-backports
mkdir -p "$work"/initrd/{bin,mod} "$cache"
version=$(apt-cache "${private[@]}" pkgnames linux-binary- |
	sed -n 's/^linux-binary-\([0-9][^-]*-amd64\)$/\1/p' | sort -V | tail -n 1)
(cd "$work/debs" && apt-get "${private[@]}" download -qq "linux-binary-$version" "linux-modules-$version")

rm -rf "$cache/kernel"
for deb in "$work"/debs/*.deb; do dpkg -x "$deb" "$cache/kernel"; done
ln -s usr/lib "$cache/kernel/lib"
# Unpacking modules once here saves the emulated guest seconds at every boot.
find "$cache/kernel" \( -path '*/infiniband/*' -o -path '*/intel/igb*' \) -name '*.ko.xz' -exec xz -d {} +
depmod -b "$cache/kernel" "$version" 2>/dev/null
cp "$(find "$cache/kernel" -name 'vmlinuz*' -type f | sed -n 1p)" "$cache/vmlinuz"

cp /bin/busybox "$work/initrd/bin/"
cp "$(dirname "$0")/init" "$work/initrd/init"
n=10
modprobe -d "$cache/kernel" -S "$version" -a --show-depends 9pnet_virtio 9p |
	awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
	n=$((n + 1))
	xz -dcf "$module" >"$work/initrd/mod/$n.ko"
done
(cd "$work/initrd" && find . | cpio -o -H newc --quiet) >"$cache/initrd.new"
mv "$cache/initrd.new" "$cache/initrd"
"$(dirname "$0")/modules.sh"
