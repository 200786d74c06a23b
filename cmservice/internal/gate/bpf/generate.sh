#!/usr/bin/env bash
# Compiles src/ into the object file and the Go types beside this script, or into the folder given.
# Both are checked in, so that building needs only Go. test/lab/install.sh installs the compiler.
set -euo pipefail
cd "$(dirname "$0")"

types=()
for name in device destination identity open_key approval_key admission named_key count_key count process report claim want outcome limit pseudo_qpn; do
	types+=(-type "$name")
done
# The programs read no registers, so one little-endian object serves amd64 and arm64.
go tool bpf2go -go-package bpf -output-dir "${1:-.}" -output-stem gate -target bpfel -tags linux -cc clang-19 -strip llvm-strip-19 \
	"${types[@]}" Gate src/gate.c -- -mcpu=v2 -Wall -Wextra -Wno-unused-parameter -Werror -idirafter "/usr/include/$(cc -print-multiarch)"
