#!/usr/bin/env bash
# Runs the tests of make test, as one stream of JSON. Its arguments go to go test.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

# The race detector would make cep's simulation six times slower, and client-go minutes slower
# to compile. Neither's tests share anything between goroutines.
without_race='/cep$|controller'
mapfile -t plain < <(go list ./... | grep -E "$without_race")
# The system tests take longest, so they start first.
mapfile -t raced < <(go list ./test/system ./... | grep -v -E "$without_race")

# A program with the race detector otherwise sleeps a second before it exits.
export GORACE=atexit_sleep_ms=0
status=0
# No result is cached: go test cannot see that a test depends on a program that it builds.
go test -json -count 1 "${plain[@]}" "$@" || status=$?
go test -json -count 1 -race -timeout 20m "${raced[@]}" "$@" || status=$?
exit "$status"
