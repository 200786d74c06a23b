#!/usr/bin/env bash
# Builds the guest's kernel modules: softib, the iWARP driver that Debian leaves out, and Soft-RoCE
# without faults that an adapter does not have. docs/testing.md describes them. They are for the guest
# alone: never load one on a real machine. Run by install.sh; safe to run again.
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
cache=${RDMA_CM_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rdma-cm-plugin/lab}
version=$(ls "$cache/kernel/lib/modules")
# modprobe prefers what is in this folder.
updates=$cache/kernel/lib/modules/$version/updates
# The kernel's build tools need Debian 13's compiler and libc, so they get a root of their own.
root=$cache/kernel/build-root

make_root() {
	# shellcheck source=test/lab/suite.sh
	. "$here/suite.sh"
	use_suite trixie-backports trixie
	local new=$root.new series
	rm -rf "$new"
	mkdir -p "$new"/{usr/{bin,lib,lib64},dev,proc,tmp,source} "$work/cache/archives/partial"
	ln -s usr/bin usr/lib usr/lib64 "$new/"
	touch "$work/status" "$new/dev/null"
	apt-get "${private[@]}" -o "Dir::State::status=$work/status" install -y -qq --download-only --no-install-recommends \
		-t trixie-backports "linux-headers-$version" make binutils dash bash coreutils findutils grep sed mawk >/dev/null
	for deb in "$work"/cache/archives/*.deb; do
		dpkg --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$new"
	done
	ln -s mawk "$new/usr/bin/awk"

	series=$(echo "$version" | grep -oE '^[0-9]+\.[0-9]+')
	(cd "$work/debs" && apt-get "${private[@]}" download -qq "linux-source-$series")
	dpkg --fsys-tarfile "$work"/debs/linux-source-*.deb | tar -xO --wildcards '*/linux-source-*.tar.xz' |
		tar -xJ -C "$new/source" --strip-components 4 --wildcards '*/drivers/infiniband/sw/*'
	mv "$new" "$root"
}

# build MODULE OUTPUT compiles the root's folder of that name.
build() {
	# shellcheck disable=SC2016 # the inner shell expands them
	unshare --map-root-user --mount sh -ec 'mount --bind /dev/null "$1/dev/null"; mount --rbind /proc "$1/proc"; unset TMPDIR; exec chroot "$@"' - "$root" \
		/usr/bin/make -s -j "$(nproc)" -C "/usr/src/linux-headers-$version" "M=/$1" CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
	strip --strip-debug -o "$2" "$root/$1/$1.ko"
}

# There are two builds: the one that modprobe finds, and one in which a device keeps its QP 1.
build_rxe() {
	local source=$root/rdma_rxe
	rm -rf "$source"
	cp -r "$root/source/rxe" "$source"
	# The driver completes a receive before it acknowledges it, and sends no ACK if the program
	# has disconnected in between. The sender then retries for ever.
	sed -i 's/return pkt ? RESPST_CLEANUP : /return pkt ? RESPST_ACKNOWLEDGE : /' "$source/rxe_resp.c"
	build rdma_rxe "$updates/rdma_rxe.ko"

	# The driver never forgets its first QP 1, and so refuses to make another. The MAD layer
	# makes one at a time by itself, so that check can go.
	sed -i 's/ && port->qp_gsi_index) {/ \&\& false) {/' "$source/rxe_qp.c"
	# Linux 7.3.8 fails every QP of a link that is set down, and nothing makes QP 1 anew.
	sed -i '/case NETDEV_GOING_DOWN:/,/break;/{/rxe_flush_qps/d}' "$source/rxe_net.c"
	build rdma_rxe "$cache/kernel/rxe_keeping_qp1.ko"
}

build_siw() {
	rm -rf "$root/siw"
	cp -r "$root/source/siw" "$root/"
	build siw "$updates/siw.ko"
}

build_softib() {
	rm -rf "$root/softib"
	cp -r "$here/softib" "$root/"
	build softib "$updates/softib.ko"
}

# when_changed FUNCTION FILE... runs the function unless it has run with these very files.
when_changed() {
	local stamp=$root/$1.sum sum
	sum=$(cat "${@:2}" | sha256sum)
	[ "$sum" != "$(cat "$stamp" 2>/dev/null)" ] || return 0
	"$1"
	depmod -b "$cache/kernel" "$version" 2>/dev/null
	echo "$sum" >"$stamp"
}

[ -d "$root" ] || make_root
mkdir -p "$updates"
when_changed build_rxe "$0"
when_changed build_siw "$0"
when_changed build_softib "$0" "$here"/softib/*
