// Package bpf is the gate's part in the kernel: its programs, and the maps that they read.
// It knows nothing of policy. The programs' source is in src, and generate.sh compiles it.
package bpf

//go:generate ./generate.sh
