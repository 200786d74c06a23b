#!/usr/bin/env bash
# Packs what make dist has built into dist/release. docs/releases.md lists the files.
set -euo pipefail
: "${RELEASE:?run make dist}" "${VERSION:?}" "${ARCHES:?}" "${SYSTEMS:?}" "${HELM:?}"
cd "$(dirname "$0")/../dist"

rm -rf release.new
mkdir release.new
trap 'rm -rf release.new' EXIT

# pack NAME FOLDER FILE...
pack() { tar --owner=0 --group=0 --numeric-owner -czf "release.new/$1.tar.gz" -C "${@:2}"; }

for arch in $ARCHES; do
	pack "rdma-cm-plugin-$RELEASE-linux-$arch" "$arch" \
		rdma-cm-plugin rdma-cm-plugin-cni rdma-cm-plugin-controller librdma-cm-preload.so
	for system in $SYSTEMS; do
		pack "kubectl-rdma-$RELEASE-$system-$arch" "kubectl/$system-$arch" kubectl-rdma
	done
done
cp rdma-cm-plugin-image.tar "release.new/rdma-cm-plugin-$RELEASE-image.tar"
"$HELM" package ../deploy/helm --destination release.new >/dev/null
if [ -e ../.git ]; then
	git -C .. archive --prefix rdma-cm-plugin/ --add-virtual-file "rdma-cm-plugin/VERSION:$VERSION" \
		-o "dist/release.new/rdma-cm-plugin-$RELEASE-source.tar.gz" HEAD
else
	echo "this is not a git checkout, so the source archive is left out" >&2
fi

checksums=$(cd release.new && sha256sum -- *)
echo "$checksums" >release.new/SHA256SUMS
rm -rf release
mv release.new release
ls release
