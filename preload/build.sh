#!/bin/sh
# Builds the preload library: build.sh OUTPUT [compiler flags...]
#
# It is linked against no libc. Its symbols then carry no version and are
# found in whichever libc the program has, glibc of any age or musl.
set -eu
output=$1
shift
mkdir -p "$(dirname "$output")"
outline=
case $("${CC:-cc}" -dumpmachine) in aarch64*) outline=-mno-outline-atomics ;; esac
exec "${CC:-cc}" -std=gnu11 -O2 -Wall -Wextra -Wshadow -Wconversion -Werror -D_GNU_SOURCE -U_FORTIFY_SOURCE \
	-fPIC -fvisibility=hidden -shared -nostdlib -fno-stack-protector -Wl,-z,relro,-z,noexecstack ${outline:+"$outline"} "$@" \
	-o "$output" "$(dirname "$0")"/*.c
