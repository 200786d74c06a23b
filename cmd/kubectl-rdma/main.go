// Command kubectl-rdma inspects the RDMA of a cluster's pods. On PATH, it is kubectl rdma.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	_ "k8s.io/client-go/plugin/pkg/client/auth" // the kinds of credentials that kubectl takes

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// version is set by the Makefile.
var version = "devel"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := kubectl.NewCommand(version).ExecuteContext(ctx)
	stop()
	if err != nil {
		view.PrintError(os.Stderr, "kubectl rdma", err)
		os.Exit(1)
	}
}
