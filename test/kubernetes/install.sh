#!/usr/bin/env bash
# Fetches Kubernetes, etcd and Helm from conda-forge, and a containerd with CDI
# and NRI from Debian 13, into the lab's cache. Run test/lab/install.sh first.
set -euo pipefail

cache=${RDMA_CM_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rdma-cm-plugin/lab}

if [ ! -x "$cache/kubernetes/bin/helm" ]; then
	if ! command -v micromamba >/dev/null; then
		echo "the Kubernetes tests need micromamba on PATH, to fetch Kubernetes and Helm" >&2
		exit 1
	fi
	micromamba create -y -q -p "$cache/kubernetes" -c conda-forge \
		kubernetes-server kubernetes-node kubernetes-client kubernetes-helm etcd
fi

if [ ! -d "$cache/containerd" ]; then
	# shellcheck source=test/lab/suite.sh
	. "$(dirname "$0")/../lab/suite.sh"
	use_suite trixie
	(cd "$work/debs" && apt-get "${private[@]}" download -qq containerd && apt-get download -qq runc 2>/dev/null)
	for deb in "$work"/debs/*.deb; do dpkg -x "$deb" "$work/containerd"; done
	mv "$work/containerd" "$cache/containerd"
fi
