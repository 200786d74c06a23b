// Command rdma-cm-plugin-controller is the part of a node's agent that speaks to the Kubernetes API.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// version is set at link time.
var version = "devel"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := controller.NewCommand(version).ExecuteContext(ctx)
	stop()
	if err != nil {
		view.PrintError(os.Stderr, "rdma-cm-plugin-controller", err)
		os.Exit(1)
	}
}
