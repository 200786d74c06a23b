#!/usr/bin/env bash
# Builds the guest's Soft-RoCE module anew, without faults that an adapter does not have.
# There are two builds: the one that modprobe finds, and patched_rxe.ko, in which a device
# keeps QP 1 too. docs/testing.md has the faults. Run by install.sh; safe to run again.
set -euo pipefail

cache=${RDMA_CM_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rdma-cm-plugin/lab}
version=$(ls "$cache/kernel/lib/modules")
updates=$cache/kernel/lib/modules/$version/updates
if [ -f "$updates/rdma_rxe.ko" ] && [ -f "$cache/patched_rxe.ko" ]; then
	exit 0
fi
rm -f "$cache/patched_rxe.ko"
series=$(echo "$version" | grep -oE '^[0-9]+\.[0-9]+')

# shellcheck source=test/lab/suite.sh
. "$(dirname "$0")/suite.sh"
use_suite trixie-backports trixie

# The kernel's build tools need Debian 13's compiler and libc, so they get a root of their own.
root=$work/root
mkdir -p "$root"/{usr/{bin,lib,lib64},dev,proc,tmp,rxe} "$work/cache/archives/partial"
ln -s usr/bin usr/lib usr/lib64 "$root/"
touch "$work/status" "$root/dev/null"
apt-get "${private[@]}" -o "Dir::State::status=$work/status" install -y -qq --download-only --no-install-recommends \
	-t trixie-backports "linux-headers-$version" make binutils dash bash coreutils findutils grep sed mawk >/dev/null
for deb in "$work"/cache/archives/*.deb; do
	dpkg --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$root"
done
ln -s mawk "$root/usr/bin/awk"

(cd "$work/debs" && apt-get "${private[@]}" download -qq "linux-source-$series")
dpkg --fsys-tarfile "$work"/debs/linux-source-*.deb | tar -xO --wildcards '*/linux-source-*.tar.xz' |
	tar -xJ -C "$root/rxe" --strip-components 5 --wildcards '*/drivers/infiniband/sw/rxe/*'

build() {
	# shellcheck disable=SC2016 # the inner shell expands them
	unshare --map-root-user --mount sh -ec 'mount --bind /dev/null "$1/dev/null"; mount --rbind /proc "$1/proc"; exec chroot "$@"' - "$root" \
		/usr/bin/make -s -j "$(nproc)" -C "/usr/src/linux-headers-$version" M=/rxe CONFIG_DEBUG_INFO_BTF_MODULES= modules
	strip --strip-debug -o "$1" "$root/rxe/rdma_rxe.ko"
}

# The driver completes a receive before it acknowledges it, and sends no ACK if the program
# has disconnected in between. The sender then retries for ever.
sed -i 's/return pkt ? RESPST_CLEANUP : /return pkt ? RESPST_ACKNOWLEDGE : /' "$root/rxe/rxe_resp.c"
mkdir -p "$updates"
build "$updates/rdma_rxe.ko"
depmod -b "$cache/kernel" "$version" 2>/dev/null

# The driver never forgets its first QP 1, and so refuses to make another. The MAD layer
# makes one at a time by itself, so that check can go.
sed -i 's/ && port->qp_gsi_index) {/ \&\& false) {/' "$root/rxe/rxe_qp.c"
# Linux 7.3.8 fails every QP of a link that is set down, and nothing makes QP 1 anew.
sed -i '/case NETDEV_GOING_DOWN:/,/break;/{/rxe_flush_qps/d}' "$root/rxe/rxe_net.c"
build "$cache/patched_rxe.ko"
