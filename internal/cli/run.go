package cli

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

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
