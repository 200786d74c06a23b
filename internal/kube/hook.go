package kube

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	oci "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/claims"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/ldpreload"
)

// The subcommands that call RunHook and RunClaimHook.
const (
	HookCommand      = "container-hook"
	ClaimHookCommand = "claim-hook"
)

// hookArgs is the command line of a hook that the runtime runs.
func (c *Config) hookArgs(args ...string) []string {
	return append([]string{filepath.Join(c.libDir, "rdma-cm-plugin")}, args...)
}

func readState(input io.Reader) (state oci.State, err error) {
	if err := json.NewDecoder(input).Decode(&state); err != nil {
		return state, fmt.Errorf("the input is not the state of a container: %w", err)
	}
	return state, nil
}

// RunClaimHook fails if a new container lacks the VFs of a stored claim. input is the container's state, from the runtime.
func RunClaimHook(claimFile string, input io.Reader) error {
	state, err := readState(input)
	if err != nil {
		return err
	}
	return claims.CheckContainer(claimFile, state.Pid)
}

// RunHook has the library reach the programs of a new container that start without
// LD_PRELOAD, as under sshd and sudo. input is the container's state, from the runtime.
func RunHook(input io.Reader) error {
	state, err := readState(input)
	if err != nil {
		return err
	}
	config, err := os.ReadFile(filepath.Join(state.Bundle, "config.json"))
	if err != nil {
		return err
	}
	var spec oci.Spec
	if err := json.Unmarshal(config, &spec); err != nil {
		return fmt.Errorf("the container's config.json: %w", err)
	}
	if spec.Root == nil || spec.Process == nil {
		return errors.New("the container's config.json has no root, or no process")
	}
	root := spec.Root.Path
	if !filepath.IsAbs(root) {
		root = filepath.Join(state.Bundle, root)
	}
	return ldpreload.Add(root, append([]string{PreloadPath}, displaced(spec.Process.Env)...))
}

// displaced lists the libraries of the image's LD_PRELOAD, if the device plugin's has taken its place.
// containerd leaves both in the environment, where the later one counts.
func displaced(env []string) []string {
	var lists []string
	for _, variable := range env {
		if list, ok := strings.CutPrefix(variable, ldpreload.Variable+"="); ok {
			lists = append(lists, list)
		}
	}
	if len(lists) == 0 || lists[len(lists)-1] != PreloadPath {
		return nil
	}
	return slices.DeleteFunc(ldpreload.Split(lists[0]), func(library string) bool { return library == PreloadPath })
}
