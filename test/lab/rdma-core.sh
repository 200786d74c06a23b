#!/usr/bin/env bash
# Fetches rdma-core 65 from conda-forge into the lab's cache, since Debian's is older
# than what many containers have. Safe to run again.
set -euo pipefail

cache=${RDMA_CM_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rdma-cm-plugin/lab}
[ ! -x "$cache/rdma-core/bin/cmtime" ] || exit 0
if ! command -v micromamba >/dev/null; then
	echo "the lab needs micromamba on PATH, to fetch rdma-core 65" >&2
	exit 1
fi
micromamba create -y -q -p "$cache/rdma-core" -c conda-forge rdma-core=65
