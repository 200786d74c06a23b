package cli

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
)

func findPreload() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	places := []string{filepath.Join(filepath.Dir(self), kube.PreloadName), kube.PreloadPath}
	if chosen := os.Getenv("RDMA_CM_PRELOAD"); chosen != "" {
		places = []string{chosen}
	}
	for _, path := range places {
		if _, err := os.Stat(path); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", fmt.Errorf("the preload library is not at %s: build it with make build, or name it in RDMA_CM_PRELOAD", strings.Join(places, " or "))
}

func runCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "run -- PROGRAM [ARGUMENT...]", Short: "Run a librdmacm program through the agent", Args: cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			library, err := findPreload()
			if err != nil {
				return err
			}
			program, err := exec.LookPath(args[0])
			if err != nil {
				return err
			}
			if err := os.Setenv("LD_PRELOAD", strings.TrimSuffix(library+":"+os.Getenv("LD_PRELOAD"), ":")); err != nil {
				return err
			}
			return fmt.Errorf("running %s: %w", program, syscall.Exec(program, args, os.Environ()))
		}}
	cmd.Flags().SetInterspersed(false)
	return cmd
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
			{"/proc/self/exe", filepath.Join(*libDir, "rdma-cm-plugin")}, {"/proc/self/exe", filepath.Join(*cniDir, "rdma-cm-plugin")}} {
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
