#!/bin/sh
# Prints the headline rows of the benchmarks' output as a table: table.sh FILE
set -eu
echo '| work | ratio of times | target | |'
echo '|---|---|---|---|'
grep '^HEADLINE ' "$1" | tr -d '\r' | sort -k 2,2n | cut -d ' ' -f 3-
