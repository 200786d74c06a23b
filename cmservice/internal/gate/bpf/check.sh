#!/usr/bin/env bash
# Fails unless the checked-in files are what generate.sh makes of src/.
set -euo pipefail
cd "$(dirname "$0")"

fresh=$(mktemp -d)
trap 'rm -r "$fresh"' EXIT
./generate.sh "$fresh"
for file in gate_bpfel.o gate_bpfel.go; do
	if ! cmp -s "$file" "$fresh/$file"; then
		echo "$file does not match the gate's source: run make generate" >&2
		exit 1
	fi
done
