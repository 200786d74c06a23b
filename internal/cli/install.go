package cli

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

const thisProgram = "/proc/self/exe"

// findPlugin prefers the build that is the CNI plugin alone, if it lies beside this program.
func findPlugin() string {
	self, _ := os.Executable()
	lean := filepath.Join(filepath.Dir(self), "rdma-cm-plugin-cni")
	if _, err := os.Stat(lean); err == nil && self != "" {
		return lean
	}
	return thisProgram
}

// hookCommand never fails: that would stop a container which may well not need it.
func hookCommand() *cobra.Command {
	return &cobra.Command{Use: kube.HookCommand, Hidden: true, Short: "Add the preload library to a new container's /etc/ld.so.preload; the runtime calls it",
		Run: func(cmd *cobra.Command, _ []string) {
			if err := kube.RunHook(cmd.InOrStdin()); err != nil {
				cmd.PrintErrln("rdma-cm-plugin:", text.Safe(err.Error()))
			}
		}}
}

func claimHookCommand() *cobra.Command {
	return &cobra.Command{Use: kube.ClaimHookCommand + " FILE", Hidden: true, Args: cobra.ExactArgs(1), Short: "Fail if a new container lacks a claim's VFs; the runtime calls it",
		RunE: func(cmd *cobra.Command, args []string) error { return kube.RunClaimHook(args[0], cmd.InOrStdin()) }}
}

// labelForContainers lets SELinux's confined containers read and run a file, and not change it.
// A file without a label is on a node without SELinux.
func labelForContainers(path string) error {
	const attribute, label = "security.selinux", "system_u:object_r:container_ro_file_t:s0"
	if _, unlabelled := unix.Getxattr(path, attribute, nil); unlabelled != nil {
		return nil //nolint:nilerr // there is nothing to do
	}
	return unix.Setxattr(path, attribute, []byte(label), 0)
}

func installCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "install", Short: "Copy the CNI plugin and the preload library onto the node", Args: cobra.NoArgs}
	cniDir := cmd.Flags().String("cni-bin-dir", "/opt/cni/bin", "where the runtime looks for CNI plugins")
	libDir := cmd.Flags().String("lib-dir", kube.DefaultLibDir, "where containers get the preload library and this program from")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		library, err := findPreload()
		if err != nil {
			return err
		}
		if err := os.MkdirAll(*libDir, 0o755); err != nil {
			return err
		}
		// New files take their folder's type, so there is no moment when they lack it.
		if err := labelForContainers(*libDir); err != nil {
			cmd.PrintErrf("cannot give %s the SELinux type container_ro_file_t, so confined pods may not load the library: %v\n", *libDir, err)
		}
		for _, file := range [][2]string{{library, filepath.Join(*libDir, kube.PreloadName)},
			{thisProgram, filepath.Join(*libDir, "rdma-cm-plugin")}, {findPlugin(), filepath.Join(*cniDir, "rdma-cm-plugin")}} {
			content, err := os.ReadFile(file[0])
			if err == nil {
				err = atomicfile.Write(file[1], content, 0o755)
			}
			if err != nil {
				return err
			}
			fmt.Fprintln(cmd.OutOrStdout(), "installed", file[1])
		}
		return nil
	}
	return cmd
}
