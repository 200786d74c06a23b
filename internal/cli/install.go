package cli

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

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

func installCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "install", Short: "Copy the CNI plugin and the preload library onto the node", Args: cobra.NoArgs}
	cniDir := cmd.Flags().String("cni-bin-dir", "/opt/cni/bin", "where the runtime looks for CNI plugins")
	libDir := cmd.Flags().String("lib-dir", kube.DefaultLibDir, "where containers get the preload library and this program from")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		library, err := findPreload()
		if err != nil {
			return err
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
