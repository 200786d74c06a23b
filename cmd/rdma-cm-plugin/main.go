// Command rdma-cm-plugin is the CNI plugin when CNI_COMMAND is set, and else
// the agent and its command line.
package main

import (
	"os"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/standin"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/plugin/cni"
)

// version is set at link time.
var version = "devel"

func main() {
	if os.Getenv("CNI_COMMAND") != "" {
		os.Exit(cni.Main("rdma-cm-plugin "+version, standin.Disconnect))
	}
	os.Exit(cli.Main(version))
}
